//! Address handles, one per remote device. Duplicates would be one object in the device, and
//! destroying either would abort the requests of both, so they are shared and counted.

use std::collections::hash_map::Entry;
use std::ptr::NonNull;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use rustc_hash::FxHashMap;

use super::device::{Device, PORT, checked, created};
use super::error::{Error, Problem};
use super::sys::*;
use crate::proto::{self, address::Gid};

struct Cached {
    raw: NonNull<ibv_ah>,
    number: u16,
    references: usize,
}

#[derive(Default)]
struct Tables {
    by_gid: FxHashMap<Gid, Cached>,
    by_number: FxHashMap<u16, NonNull<ibv_ah>>,
}

/// The address handles of a protection domain.
#[derive(Default)]
pub(super) struct HandleCache {
    tables: Mutex<Tables>,
    /// How many have been destroyed, each freeing its number for another.
    destroyed: AtomicU64,
}

/// The last answer of [`HandleCache::raw`], which spares the next call the lock.
#[derive(Default)]
pub(super) struct Recent(Option<((u16, u64), NonNull<ibv_ah>)>);

impl HandleCache {
    fn lock(&self) -> MutexGuard<'_, Tables> {
        self.tables.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// The verbs object with this number. It lasts while the caller's reference to the handle does.
    #[inline]
    pub fn raw(&self, number: u16, recent: &mut Recent) -> Option<NonNull<ibv_ah>> {
        let key = (number, self.destroyed.load(Relaxed));
        if recent.0.is_none_or(|(known, _)| known != key) {
            recent.0 = self.lock().by_number.get(&number).map(|&raw| (key, raw));
        }
        recent.0.map(|(_, raw)| raw)
    }
}

/// A reference to an address handle.
pub struct AddressHandle {
    device: Arc<Device>,
    gid: Gid,
    number: u16,
}

impl Device {
    /// Finds or creates the address handle for a remote device. Any thread may call this.
    pub fn address_handle(self: &Arc<Self>, gid: Gid) -> Result<AddressHandle, Error> {
        let tables = &mut *self.handles.lock();
        let cached = match tables.by_gid.entry(gid) {
            Entry::Occupied(entry) => entry.into_mut(),
            Entry::Vacant(entry) => {
                let cached = entry.insert(self.create_handle(gid).map_err(|problem| self.error(problem))?);
                tables.by_number.insert(cached.number, cached.raw);
                cached
            }
        };
        cached.references += 1;
        Ok(AddressHandle { device: self.clone(), gid, number: cached.number })
    }

    /// How many address handles it has.
    pub fn address_handles(&self) -> usize {
        self.handles.lock().by_gid.len()
    }

    fn create_handle(&self, gid: Gid) -> Result<Cached, Problem> {
        let library = self.library();
        let mut attr = ibv_ah_attr { is_global: 1, port_num: PORT, ..Default::default() };
        attr.grh.dgid.raw = gid.0;
        let mut efa = efadv_ah_attr::default();
        // SAFETY: the domain is open, the query is told its struct's size, and a new handle is unused.
        unsafe {
            let limit = self.info.max_address_handles;
            let raw = created((library.ibv_create_ah)(self.pd(), &mut attr));
            let raw = raw.map_err(|error| Problem::AddressHandle { gid, error, limit })?;
            checked(
                "efadv_query_ah",
                (library.efadv_query_ah)(raw.as_ptr(), &mut efa, size_of_val(&efa) as u32),
            )
            .inspect_err(|_| _ = (library.ibv_destroy_ah)(raw.as_ptr()))?;
            Ok(Cached { raw, number: efa.ahn, references: 0 })
        }
    }
}

impl proto::AddressHandle for AddressHandle {
    fn number(&self) -> u16 {
        self.number
    }
}

impl Clone for AddressHandle {
    fn clone(&self) -> Self {
        self.device.handles.lock().by_gid.entry(self.gid).and_modify(|cached| cached.references += 1);
        Self { device: self.device.clone(), ..*self }
    }
}

impl Drop for AddressHandle {
    fn drop(&mut self) {
        if !self.device.origin().is_here() {
            return;
        }
        let tables = &mut *self.device.handles.lock();
        let Entry::Occupied(mut entry) = tables.by_gid.entry(self.gid) else { return };
        entry.get_mut().references -= 1;
        if entry.get().references == 0 {
            tables.by_number.remove(&self.number);
            self.device.handles.destroyed.fetch_add(1, Relaxed);
            // SAFETY: that was the last reference, and the lock keeps anyone from making a duplicate meanwhile.
            unsafe { (self.device.library().ibv_destroy_ah)(entry.remove().raw.as_ptr()) };
        }
    }
}
