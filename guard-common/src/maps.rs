//! The keys and values of the pinned maps.
//!
//! These are a stored format: running domains keep them across an upgrade. None
//! has padding, and a change to any needs a new [`MAPS_VERSION`] and a migration.

use crate::Rights;

pub const MAPS_VERSION: u32 = 1;

pub const MAX_DOMAINS: usize = 256;
pub const MAX_ENTRIES: usize = 16_384;
pub const MAX_SEALS: usize = 65_536;
/// How deep in the tree a domain's or a target's cgroup may lie.
pub const MAX_CGROUP_LEVEL: u32 = 16;
/// The largest attach cap.
pub const MAX_ATTACHES: usize = 64;
/// How many entries that cover children one process can be under.
pub const MAX_LINEAGES: usize = 4;

/// The argument of `fcntl(F_GETFD)` with which the daemon asks for a file's [`FileFacts`].
///
/// `stat` will not do: on btrfs and overlayfs it gives other numbers than the hooks see.
pub const IDENTIFY_FILE: u64 = 0x6775_6172_645f_6964;

/// Never 0, and never used twice.
pub type DomainId = u64;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[repr(C)]
pub struct Domain {
    pub cgroup: u64,
    pub attach_window_ns: u64,
    pub attach_max: u32,
    pub cgroup_level: u32,
    /// Non-zero to report without denying.
    pub observe: u32,
    pub owner: u32,
    /// Non-zero where a runtime may put processes in the cgroup, and set them up there.
    pub adopted: u32,
    /// An adopted container's, by its inode; otherwise 0.
    pub mount_namespace: u32,
}

impl Domain {
    /// In `adopted`: containers start beneath the cgroup. A process there that has no label is
    /// their runtime, and has no limits until it runs a container's program.
    pub const CGROUP_PARENT: u32 = 2;
    /// The same, where the cgroup is a user's.
    pub const ROOTLESS_CGROUP_PARENT: u32 = 3;
}

/// What the programs count for a domain. The daemon only reads it.
#[derive(Clone, Copy, Debug)]
#[repr(C)]
pub struct Counts {
    pub lost_events: u64,
    /// When each counted attach happened; 0 for a slot never used.
    pub attaches: [u64; MAX_ATTACHES],
    /// The last counted attach, which further threads of its process share.
    pub last_attach_ns: u64,
    pub last_process: u32,
    pub last_thread: u32,
}

impl Counts {
    pub const EMPTY: Self = Self {
        lost_events: 0,
        attaches: [0; MAX_ATTACHES],
        last_attach_ns: 0,
        last_process: 0,
        last_thread: 0,
    };
}

/// The generation keeps a reused inode number from matching.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
#[repr(C)]
pub struct FileId {
    pub inode: u64,
    pub device: u32,
    pub generation: u32,
}

impl FileId {
    /// Stands for every character device with that major number. No filesystem has this device.
    pub const fn character_devices(major: u32) -> Self {
        Self {
            inode: major as u64,
            device: u32::MAX,
            generation: 0,
        }
    }
}

#[derive(Clone, Copy, Debug, Default)]
#[repr(C)]
pub struct FileFacts {
    pub id: FileId,
    pub owner: u32,
    pub mode: u32,
}

/// What an entry selects, for one domain.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
#[repr(C)]
pub struct EntryKey {
    pub domain: DomainId,
    pub kind: u32,
    pub uid: u32,
    /// A token, a cgroup's id, or an executable's inode.
    pub number: u64,
    pub device: u32,
    pub generation: u32,
}

impl EntryKey {
    pub const TOKEN: u32 = 1;
    pub const CGROUP: u32 = 2;
    pub const EXECUTABLE: u32 = 3;
    /// In an executable's key, in place of a domain: its children inherit [`Self::heir_token`].
    pub const ANY_DOMAIN: DomainId = 0;

    /// The processes whose [`Marks`] hold `token`.
    pub const fn token(domain: DomainId, token: u64) -> Self {
        Self {
            domain,
            kind: Self::TOKEN,
            uid: 0,
            number: token,
            device: 0,
            generation: 0,
        }
    }

    pub const fn cgroup(domain: DomainId, cgroup: u64) -> Self {
        Self {
            kind: Self::CGROUP,
            ..Self::token(domain, cgroup)
        }
    }

    pub const fn executable(domain: DomainId, file: FileId, uid: u32) -> Self {
        Self {
            domain,
            kind: Self::EXECUTABLE,
            uid,
            number: file.inode,
            device: file.device,
            generation: file.generation,
        }
    }

    /// The same for every domain that selects this executable and user.
    pub const fn heir_token(&self) -> u64 {
        const SPREAD: u64 = 0x9e37_79b9_7f4a_7c15;
        let file = self.number.wrapping_mul(SPREAD) ^ self.generation as u64;
        let place = (self.device as u64) << 32 | self.uid as u64;
        (file.wrapping_mul(SPREAD) ^ place).wrapping_mul(SPREAD) | 1
    }
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[repr(C)]
pub struct TargetEntry {
    /// On the boot clock; `u64::MAX` for never.
    pub expires_ns: u64,
    pub rights: Rights,
    /// The rest is for the daemon, which recovers its target lists from this map.
    pub pid: u32,
    pub started: u64,
    pub children: u32,
    /// The number of the policy's rule that made it, or one of the constants below.
    pub rule: u32,
}

impl TargetEntry {
    /// From a daemon that did not tell `guard allow` from an approval.
    pub const BY_EITHER: u32 = 0;
    pub const BY_OPERATOR: u32 = u32::MAX - 1;
    pub const BY_APPROVAL: u32 = u32::MAX;

    /// Its guard revokes it when the approved call is over.
    pub const fn may_be_an_approval(&self) -> bool {
        matches!(self.rule, Self::BY_APPROVAL | Self::BY_EITHER)
    }

    pub const fn is_from_the_policy(&self) -> bool {
        !matches!(
            self.rule,
            Self::BY_EITHER | Self::BY_OPERATOR | Self::BY_APPROVAL
        )
    }

    /// Whether it gives `rights` at the time `now_ns`.
    #[inline(always)]
    pub const fn gives(&self, rights: Rights, now_ns: u64) -> bool {
        self.rights.contains(rights) && now_ns < self.expires_ns
    }
}

/// The tokens that a process carries. It is task storage, so a reused PID has none.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[repr(C)]
pub struct Marks {
    /// Stays with this process.
    pub own: u64,
    /// Passed on at fork.
    pub lineages: [u64; MAX_LINEAGES],
    /// Passed on at fork, from an executable whose entry covers children.
    pub heir: u64,
}

impl Marks {
    pub fn tokens(self) -> impl Iterator<Item = u64> {
        let all = self.lineages.into_iter().chain([self.own, self.heir]);
        all.filter(|token| *token != 0)
    }
}

/// On a target that a domain has taken control of, and on what it forks.
/// Such a process has the domain's limits for as long as the entry exists.
#[derive(Clone, Copy, Debug, Default)]
#[repr(C)]
pub struct Hold {
    pub entry: EntryKey,
    /// Non-zero for a child forked under trace, which the entry covers too.
    pub covered: u64,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
#[repr(C)]
pub struct SealKey {
    /// [`EntryKey::ANY_DOMAIN`] for a seal against every domain.
    pub domain: DomainId,
    pub file: FileId,
}

/// The bits of a seal.
pub mod seal {
    /// Neither it nor anything beneath it can be opened or connected to.
    pub const HIDDEN: u32 = 1;
    /// Neither it nor anything beneath it can be changed.
    pub const READ_ONLY: u32 = 2;
    /// It cannot be moved or removed.
    pub const ANCHORED: u32 = 4;
    /// A process that runs it is never a target.
    pub const GUARD_PROGRAM: u32 = 8;
    /// What was sealed. An overlay over two filesystems can give a folder a file's number.
    const FOLDER: u32 = 16;
    const NO_FOLDER: u32 = 32;

    /// The bit to add to a seal on something with that `mode`.
    pub const fn kind(mode: u32) -> u32 {
        match mode & 0o170_000 {
            0o040_000 => FOLDER,
            _ => NO_FOLDER,
        }
    }

    /// A seal that names no kind is for both, and must stay so when it is merged with another.
    pub const fn with_kinds(bits: u32) -> u32 {
        match bits & (FOLDER | NO_FOLDER) {
            0 => bits | FOLDER | NO_FOLDER,
            _ => bits,
        }
    }

    /// Whether `bits` are meant for something with that `mode`.
    pub const fn fits(bits: u32, mode: u32) -> bool {
        with_kinds(bits) & kind(mode) != 0
    }
}

#[cfg(test)]
mod tests {
    use core::mem::offset_of;

    use super::*;

    /// The offset of each field, then the size.
    macro_rules! layout {
        ($type:ty: $($field:ident)+) => {
            [$(offset_of!($type, $field),)+ size_of::<$type>()]
        };
    }

    #[test]
    fn version_1_keeps_its_layout() {
        assert_eq!(MAPS_VERSION, 1);
        let domain = layout!(Domain: cgroup attach_window_ns attach_max cgroup_level observe owner adopted mount_namespace);
        assert_eq!(domain, [0, 8, 16, 20, 24, 28, 32, 36, 40]);
        let ledger = layout!(Counts: lost_events attaches last_attach_ns last_process last_thread);
        assert_eq!(ledger, [0, 8, 520, 528, 532, 536]);
        assert_eq!(
            layout!(EntryKey: domain kind uid number device generation),
            [0, 8, 12, 16, 24, 28, 32]
        );
        assert_eq!(
            layout!(TargetEntry: expires_ns rights pid started children rule),
            [0, 8, 12, 16, 24, 28, 32]
        );
        assert_eq!(layout!(Marks: own lineages heir), [0, 8, 40, 48]);
        assert_eq!(layout!(Hold: entry covered), [0, 32, 40]);
        assert_eq!(layout!(FileId: inode device generation), [0, 8, 12, 16]);
        assert_eq!(layout!(FileFacts: id owner mode), [0, 16, 20, 24]);
        assert_eq!(layout!(SealKey: domain file), [0, 8, 24]);
        let event =
            layout!(crate::DenialEvent: domain time_ns operation number enforced actor target file);
        assert_eq!(event, [0, 8, 16, 20, 24, 32, 56, 80, 128]);
    }

    #[test]
    fn a_stored_seal_without_a_kind_holds_for_folders_and_files() {
        let (folder, file) = (0o040_700, 0o100_600);
        let on_a_file = seal::READ_ONLY | seal::kind(file);
        assert!(seal::fits(on_a_file, file) && !seal::fits(on_a_file, folder));
        assert!(seal::fits(seal::HIDDEN, folder) && seal::fits(seal::HIDDEN, file));
        assert!(seal::fits(
            seal::with_kinds(seal::HIDDEN) | on_a_file,
            folder
        ));
    }
}
