//! References to address handles, and the verbs calls behind them.

use std::ptr;
use std::sync::Arc;
use std::time::Duration;

use super::clock::now;
use super::device::{Device, PORT};
use super::error::{Error, Problem};
use super::library::checked;
use super::owned::Owned;
use super::sys::*;
use crate::proto::{self, address::Gid};

/// A reference to an address handle.
pub struct AddressHandle {
    device: Arc<Device>,
    gid: Gid,
    number: u16,
}

impl Device {
    /// Finds or creates the address handle for a remote device. Any thread may call this.
    pub fn address_handle(self: &Arc<Self>, gid: Gid) -> Result<AddressHandle, Error> {
        let number = self.handles.acquire(gid, now, || self.create_handle(gid));
        Ok(AddressHandle {
            number: number.map_err(|problem| self.error(problem))?,
            device: self.clone(),
            gid,
        })
    }

    /// How many address handles are in use.
    pub fn address_handles(&self) -> usize {
        self.handles.used()
    }

    /// Gives back an address handle that has been unused for a while, for other processes to have.
    /// Returns how soon to call again. Any thread may call this.
    pub fn expire_handles(&self) -> Option<Duration> {
        self.origin().is_here().then(|| self.handles.expire(now))?
    }

    fn create_handle(&self, gid: Gid) -> Result<(u16, Owned<ibv_ah>), Problem> {
        let (library, limit) = (self.library(), self.info.max_address_handles);
        let mut attr = ibv_ah_attr { is_global: 1, port_num: PORT, ..Default::default() };
        attr.grh.dgid.raw = gid.0;
        // SAFETY: the domain is open, and the device drops its cache, where the handle goes, first.
        let handle =
            unsafe { Owned::new((library.ibv_create_ah)(self.pd(), &mut attr), library.ibv_destroy_ah) }
                .map_err(|error| Problem::AddressHandle { gid, error, limit })?;
        let mut efa = efadv_ah_attr::default();
        // SAFETY: the handle is live, and the query is told its struct's size.
        let result = unsafe { (library.efadv_query_ah)(handle.as_ptr(), &mut efa, size_of_val(&efa) as u32) };
        checked("efadv_query_ah", result).map(|()| (efa.ahn, handle))
    }
}

impl proto::AddressHandle for AddressHandle {
    fn number(&self) -> u16 {
        self.number
    }
}

impl Clone for AddressHandle {
    fn clone(&self) -> Self {
        self.device.handles.share(self.gid);
        Self { device: self.device.clone(), ..*self }
    }
}

impl Drop for AddressHandle {
    fn drop(&mut self) {
        if self.device.origin().is_here() {
            self.device.handles.release(self.gid, now);
        }
    }
}

/// While one of these lives, the device keeps unused address handles.
pub(super) struct HandleKeeper(Arc<Device>);

impl HandleKeeper {
    pub fn new(device: &Arc<Device>) -> Self {
        device.handles.add_keeper();
        Self(device.clone())
    }
}

impl Drop for HandleKeeper {
    fn drop(&mut self) {
        if self.0.origin().is_here() {
            self.0.handles.remove_keeper(now());
        }
    }
}

/// Finds the verbs object for a handle's number. It remembers its last answer, which spares it the lock.
pub(super) struct HandleLookup {
    device: Arc<Device>,
    /// The number asked for, and the count of retired handles at that time.
    asked: (u16, u64),
    answer: *mut ibv_ah,
}

impl HandleLookup {
    pub fn new(device: &Arc<Device>) -> Self {
        Self { device: device.clone(), asked: (0, u64::MAX), answer: ptr::null_mut() }
    }

    /// The object lasts while the caller's reference to the handle does.
    #[inline(always)]
    pub fn find(&mut self, number: u16) -> Option<*mut ibv_ah> {
        let asked = (number, self.device.handles.retired());
        if asked == self.asked { Some(self.answer) } else { self.look_up(asked) }
    }

    #[inline(never)]
    fn look_up(&mut self, asked: (u16, u64)) -> Option<*mut ibv_ah> {
        (self.answer, self.asked) = (self.device.handles.inspect(asked.0, Owned::as_ptr)?, asked);
        Some(self.answer)
    }
}
