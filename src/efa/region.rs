//! Registered memory. Its bytes may be a GPU's, so the CPU touches them only after asking.

use std::io;
use std::os::fd::RawFd;
use std::ptr::NonNull;
use std::sync::Arc;

use efa_io::sq;

use super::device::Device;
use super::error::{Error, Problem};
use super::exposure::Reach;
use super::owned::created;
use super::sys::*;
use crate::proto::address::Capabilities;

/// Memory to register.
#[derive(Clone, Copy, Debug)]
pub struct Memory {
    /// Its address, which is also what requests name it by.
    pub address: u64,
    /// Its size.
    pub length: usize,
    /// A dmabuf that holds it, and its offset there.
    pub dmabuf: Option<(RawFd, u64)>,
}

/// One registration. Dropping it revokes its keys, and no other registration's.
pub struct Region {
    address: u64,
    length: u64,
    lkey: u32,
    rkey: u32,
    writable: bool,
    reach: Reach,
    /// None once it has been revoked.
    raw: Option<NonNull<ibv_mr>>,
    device: Arc<Device>,
}

// SAFETY: libibverbs ties no registration to a thread.
unsafe impl Send for Region {}
// SAFETY: only `revoke` uses the pointer.
unsafe impl Sync for Region {}

impl Device {
    /// Registers memory for sends and RDMA writes from it; if `writable`, for data to land in it;
    /// and for the RDMA of peers in `remote`.
    ///
    /// # Safety
    /// While the region lasts, a peer with its key may at any time read the memory if `remote` has
    /// `READ`, and write it if it is `writable` and `remote` has `WRITE`. The memory's owner allows that.
    pub unsafe fn register(
        self: &Arc<Self>,
        memory: Memory,
        writable: bool,
        remote: Capabilities,
    ) -> Result<Region, Error> {
        let remote = remote & self.info.served;
        let access = [
            (writable, IBV_ACCESS_LOCAL_WRITE),
            (writable && remote.contains(Capabilities::WRITE), IBV_ACCESS_REMOTE_WRITE),
            (remote.contains(Capabilities::READ), IBV_ACCESS_REMOTE_READ),
        ];
        let access = access.into_iter().filter(|&(wanted, _)| wanted).map(|(_, flag)| flag).sum();
        let Memory { address, length, dmabuf } = memory;
        let raw = self.register_raw(memory, access).map_err(|error| {
            let place = match dmabuf {
                Some((fd, offset)) => format!("at offset {offset} of dmabuf descriptor {fd}"),
                None => format!("at {address:#x}"),
            };
            self.error(Problem::Registration { length, place, error })
        })?;
        // SAFETY: the library has just returned this struct, filled in.
        let ibv_mr { lkey, rkey, .. } = unsafe { raw.read() };
        if remote.contains(Capabilities::WRITE) {
            // SAFETY: the caller lets peers write it, and `revoke` withdraws it.
            unsafe {
                self.exposure.add(
                    rkey,
                    address..address + length as u64,
                    writable,
                    Reach::new(dmabuf.is_some()),
                )
            };
        }
        Ok(Region {
            address,
            length: length as u64,
            lkey,
            rkey,
            writable,
            reach: Reach::new(dmabuf.is_some()),
            raw: Some(raw),
            device: self.clone(),
        })
    }

    /// Whether library and driver register a dmabuf: if so, they get as far as a bad descriptor.
    pub fn registers_dmabuf(&self) -> bool {
        let probe = Memory { address: 0, length: rustix::param::page_size(), dmabuf: Some((-1, 0)) };
        self.register_raw(probe, IBV_ACCESS_LOCAL_WRITE)
            .is_err_and(|error| error.raw_os_error() == Some(libc::EBADF))
    }

    fn register_raw(
        &self,
        Memory { address, length, dmabuf }: Memory,
        access: u32,
    ) -> io::Result<NonNull<ibv_mr>> {
        let library = self.library();
        // SAFETY: the domain is open, and the call touches no byte: the kernel checks the range and the descriptor.
        created(unsafe {
            match (dmabuf, library.ibv_reg_dmabuf_mr) {
                (None, _) => (library.ibv_reg_mr)(self.pd(), address as *mut _, length, access),
                (Some((fd, offset)), Some(register)) => {
                    register(self.pd(), offset, length, address, fd, access)
                }
                (Some(_), None) => return Err(io::Error::from_raw_os_error(libc::EOPNOTSUPP)),
            }
        })
    }
}

impl Region {
    /// Registers the same memory once more, for all access.
    ///
    /// # Safety
    /// As for [`Device::register`]. The memory is no dmabuf.
    pub unsafe fn register_writable(&self) -> Result<Self, Error> {
        let memory = Memory { address: self.address, length: self.length as usize, dmabuf: None };
        // SAFETY: the caller's promise.
        unsafe { self.device.register(memory, true, Capabilities::all()) }
    }

    /// The key for a peer's RDMA.
    pub fn rkey(&self) -> u32 {
        self.rkey
    }

    /// The key for requests, unless it has been revoked or is a parent process's.
    pub fn local_key(&self) -> Option<u32> {
        (self.raw.is_some() && self.device.origin().is_here()).then_some(self.lkey)
    }

    /// A part of the region as an entry names it, if all of that part is inside.
    #[inline(always)]
    pub fn range(&self, address: u64, length: u32) -> Option<sq::Buffer> {
        let room = self.length.checked_sub(address.wrapping_sub(self.address))?;
        (u64::from(length) <= room).then_some(sq::Buffer { length, key: self.lkey, address })
    }

    /// The addresses that it covers.
    pub fn bounds(&self) -> std::ops::Range<u64> {
        self.address..self.address + self.length
    }

    /// Whether data may land in it.
    pub fn is_writable(&self) -> bool {
        self.writable
    }

    /// Whether the CPU may read it.
    pub fn is_host_memory(&self) -> bool {
        self.reach.is_host_memory(self.address)
    }

    /// Deregisters it now, which leaves it empty.
    pub fn revoke(&mut self) {
        self.length = 0;
        let Some(raw) = self.raw.take().filter(|_| self.device.origin().is_here()) else { return };
        self.device.exposure.withdraw(self.rkey);
        // SAFETY: the registration is ours alone, and the device stays open. A request that still names it ends in an error.
        if unsafe { (self.device.library().ibv_dereg_mr)(raw.as_ptr()) } != 0 {
            tracing::error!(
                "{}",
                self.device.error(Problem::Call("ibv_dereg_mr", io::Error::last_os_error()))
            );
        }
    }
}

impl Drop for Region {
    fn drop(&mut self) {
        self.revoke();
    }
}
