//! Address handles, which are found by domain and GID for every packet that arrives.

use std::hash::BuildHasher;

use rustc_hash::FxBuildHasher;

use super::{Handle, Slots, records::Nic};

pub(super) struct Handles<'a> {
    pub nic: &'a mut Nic,
    pub rows: &'a mut [Handle],
}

impl Handles<'_> {
    fn slots(&mut self) -> Slots<'_, Handle> {
        Slots { marks: &mut self.nic.handles, rows: self.rows }
    }

    /// The start of the chain that holds such a handle. A link is a slot plus one.
    fn chain(&mut self, domain: u32, gid: &[u8; 16]) -> &mut u16 {
        let chains = &mut self.nic.handle_chains;
        &mut chains[FxBuildHasher.hash_one((domain, gid)) as usize % chains.len()]
    }

    fn link(&mut self, slot: usize) {
        let Handle { domain, gid, .. } = self.rows[slot];
        self.rows[slot].next = std::mem::replace(self.chain(domain, &gid), slot as u16 + 1);
    }

    pub fn find(&mut self, domain: u32, gid: &[u8; 16]) -> Option<usize> {
        let slot = |link: u16| usize::from(link).checked_sub(1);
        std::iter::successors(slot(*self.chain(domain, gid)), |&earlier| slot(self.rows[earlier].next))
            .find(|&slot| self.rows[slot].domain == domain && self.rows[slot].gid == *gid)
    }

    pub fn insert(&mut self, handle: Handle) -> Option<usize> {
        let slot = self.slots().insert(handle)?;
        self.link(slot);
        self.nic.counters.address_handles += 1;
        Some(slot)
    }

    pub fn remove(&mut self, slot: usize) {
        let Handle { domain, gid, .. } = self.rows[slot];
        self.slots().remove(slot);
        self.nic.counters.address_handles -= 1;
        let mut link = std::mem::take(self.chain(domain, &gid));
        while let Some(member) = usize::from(link).checked_sub(1) {
            link = self.rows[member].next;
            if member != slot {
                self.link(member);
            }
        }
    }

    /// Builds the chains afresh, after rows have gone or a process was killed while changing them.
    pub fn relink(&mut self) {
        self.nic.handle_chains.fill(0);
        let live: Vec<_> = self.slots().live().map(|(slot, _)| slot).collect();
        live.into_iter().for_each(|slot| self.link(slot));
    }
}
