//! What a `uct_mem_h` points to.
//!
//! UCP asks for every kind of access even to a send buffer, and reuses a registration for any. So each
//! gets all that its pages allow, and one that could not be written is tried again when that matters.

use std::sync::OnceLock;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;

use uct_abi::sys::*;

use super::md::Domain;
use crate::efa::{Error, Memory, Region};
use crate::proto::address::Capabilities;

pub struct Registration {
    region: Region,
    /// The same memory, if that was read-only and has become writable since.
    writable: OnceLock<Region>,
    /// It was registered for remote puts or gets.
    is_remote: bool,
    /// Its key has been packed for invalidation, or it is UCP's for rendezvous, which may invalidate
    /// it before it has packed the key.
    is_revocable: AtomicBool,
}

/// Whether a caller that asks with `flags` has no use for memory that it cannot write.
fn must_write(flags: u32) -> bool {
    let has = |access| flags & access != 0;
    has(UCT_MD_MEM_ACCESS_REMOTE_ATOMIC)
        || has(UCT_MD_MEM_ACCESS_LOCAL_WRITE | UCT_MD_MEM_ACCESS_REMOTE_PUT)
            && !has(UCT_MD_MEM_ACCESS_LOCAL_READ | UCT_MD_MEM_ACCESS_REMOTE_GET)
}

impl Registration {
    /// # Safety
    /// The memory's owner lets the holders of its key reach it.
    pub unsafe fn new(domain: &Domain, memory: Memory, flags: u32) -> Result<Self, Error> {
        // SAFETY: the caller's promise.
        let register = |writable| unsafe { domain.device.register(memory, writable, Capabilities::all()) };
        let region = register(true).or_else(|error| match error.problem.errno() {
            Some(libc::EFAULT) if memory.dmabuf.is_none() && !must_write(flags) => register(false),
            _ => Err(error),
        })?;
        Ok(Self {
            region,
            writable: OnceLock::new(),
            is_remote: flags & (UCT_MD_MEM_ACCESS_REMOTE_PUT | UCT_MD_MEM_ACCESS_REMOTE_GET) != 0,
            is_revocable: AtomicBool::new(flags & UCT_MD_MEM_FLAG_HIDE_ERRORS != 0),
        })
    }

    /// The region as it was registered, which can always be read.
    #[inline(always)]
    pub fn region(&self) -> &Region {
        &self.region
    }

    /// A region in which data may land, if the pages allow that now.
    #[inline(always)]
    pub fn writable(&self) -> Option<&Region> {
        if self.region.is_writable() { Some(&self.region) } else { self.register_writable() }
    }

    #[cold]
    #[inline(never)]
    fn register_writable(&self) -> Option<&Region> {
        self.writable.get().or_else(|| {
            // SAFETY: `new` has the owner's leave for any access, and the memory is no dmabuf.
            let region = unsafe { self.region.register_writable() }.ok()?;
            Some(self.writable.get_or_init(|| region))
        })
    }

    /// The key for a peer, which may have been asked to write.
    pub fn pack(&self, for_invalidation: bool) -> u32 {
        self.is_revocable.fetch_or(for_invalidation, Relaxed);
        self.writable().unwrap_or(&self.region).rkey()
    }

    /// Deregisters the memory, once no request names it.
    pub fn revoke(&mut self, domain: &Domain) {
        for region in std::iter::once(&mut self.region).chain(self.writable.get_mut()) {
            region.local_key().into_iter().for_each(|key| domain.lent_keys.wait_for(key));
            region.revoke();
        }
    }

    pub fn is_revocable(&self) -> bool {
        self.is_revocable.load(Relaxed)
    }

    pub fn is_remote(&self) -> bool {
        self.is_remote
    }
}
