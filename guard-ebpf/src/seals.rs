//! The seals that keep a domain from the guard's files, and from what lies beneath its folders.

use guard_common::DomainId;
use guard_common::lookup::has_seal;

use crate::maps::Pinned;
use crate::objects::{Dentry, Inode};
use crate::sys::{self, Walk};

/// How many steps up from a file are searched for a seal, the file itself included.
const MAX_DEPTH: u32 = 16;

/// Whether `inode` itself has one of the seals `wanted`.
#[inline(always)]
pub fn has_own_seal(domain: DomainId, inode: Inode, wanted: u32) -> bool {
    has_seal(&Pinned, domain, inode.id(), wanted, || inode.mode().into())
}

/// Whether `file` has one of the seals `own`, or it or a folder above it one of `inherited`.
#[inline(never)]
pub fn is_sealed(domain: DomainId, file: Dentry, own: u32, inherited: u32) -> bool {
    let mut search = Search {
        domain,
        here: file,
        wanted: own | inherited,
        inherited,
        found: 0,
    };
    // A dozen programs call this. Followed turn by turn, it would be most of their time to load.
    sys::hide(&mut search);
    sys::repeat(&mut search, MAX_DEPTH);
    search.found != 0
}

struct Search {
    domain: DomainId,
    here: Dentry,
    wanted: u32,
    inherited: u32,
    found: u64,
}

impl Walk for Search {
    #[inline(always)]
    fn step(&mut self) -> bool {
        if has_own_seal(self.domain, self.here.inode(), self.wanted) {
            self.found = 1;
            return false;
        }
        let (below, parent) = (self.here, self.here.parent());
        (self.here, self.wanted) = (parent, self.inherited);
        parent != below
    }
}
