//! Tells a network file system from a local one.

use std::fs::File;
use std::os::unix::fs::MetadataExt;

use nix::sys::stat::{major, minor};

const FUSE_MAGIC: u32 = 0x6573_5546;

/// The name of the network file system that `file` is on. `None` if it is not known to be on one.
pub fn network_name(file: &File) -> Option<&'static str> {
    // The field's width and sign differ between architectures, but every magic has 32 bits.
    match rustix::fs::fstatfs(file).ok()?.f_type as u32 {
        FUSE_MAGIC => by_fuse_type(&mount_type(file)?),
        magic => by_magic(magic),
    }
}

fn by_magic(magic: u32) -> Option<&'static str> {
    Some(match magic {
        0x6969 => "NFS",
        0x517b | 0xff53_4d42 | 0xfe53_4d42 => "SMB",
        0x5346_414f | 0x6b41_4653 => "AFS",
        0x00c3_6400 => "CephFS",
        0x0102_1997 => "9P",
        0x7375_7245 => "Coda",
        0x0116_1970 => "GFS2",
        0x7461_636f => "OCFS2",
        0x0bd0_0bd0 => "Lustre",
        0x4750_4653 => "GPFS",
        _ => return None,
    })
}

/// All FUSE file systems have one magic, and many are local, such as a rootless container's root.
fn by_fuse_type(mount_type: &str) -> Option<&'static str> {
    let driver = mount_type.strip_prefix("fuse.")?;
    let known = [
        "sshfs",
        "glusterfs",
        "ceph-fuse",
        "rclone",
        "s3fs",
        "gcsfuse",
    ];
    known.into_iter().find(|name| *name == driver)
}

fn mount_type(file: &File) -> Option<String> {
    let device = file.metadata().ok()?.dev();
    let device = format!("{}:{}", major(device), minor(device));
    let mounts = procfs::process::Process::myself().ok()?.mountinfo().ok()?;
    let mount = mounts.into_iter().find(|mount| mount.majmin == device)?;
    Some(mount.fs_type)
}

#[cfg(test)]
mod tests {
    use nix::sys::statfs::{self, FsType};

    use super::*;

    #[test]
    fn only_network_file_systems_are_named() {
        let name = |kind: FsType| by_magic(kind.0 as u32);
        assert_eq!(name(statfs::NFS_SUPER_MAGIC), Some("NFS"));
        assert_eq!(name(statfs::SMB_SUPER_MAGIC), Some("SMB"));
        assert_eq!(name(statfs::AFS_SUPER_MAGIC), Some("AFS"));
        for local in [
            statfs::EXT4_SUPER_MAGIC,
            statfs::BTRFS_SUPER_MAGIC,
            statfs::TMPFS_MAGIC,
            statfs::OVERLAYFS_SUPER_MAGIC,
        ] {
            assert_eq!(name(local), None);
        }
        assert_eq!(by_fuse_type("fuse.sshfs"), Some("sshfs"));
        assert_eq!(by_fuse_type("fuse.fuse-overlayfs"), None);
    }

    #[test]
    fn the_type_of_a_mount_is_found() {
        let file = File::open("/proc").unwrap();
        assert_eq!(mount_type(&file).as_deref(), Some("proc"));
    }
}
