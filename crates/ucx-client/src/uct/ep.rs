//! Endpoints and their operations.

use super::iface::op;
use super::{Address, Completion, Iface, Iov, Pending, Rkey};
use crate::library::api;
use crate::{Atomic, Buffer, Operator, Result, Status, symbol, sys, version};
use std::ffi::{CStr, c_void};
use std::sync::OnceLock;
use std::{ptr, slice};

/// Names an endpoint in an error callback.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct EpId(pub(super) usize);

/// An endpoint connected to an interface.
pub struct Ep {
    raw: sys::uct_ep_h,
    iface: Iface,
}

impl Iface {
    /// Connects to an interface.
    pub fn connect(&self, address: &Address) -> Result<Ep> {
        self.connect_path(address, 0)
    }

    /// Connects to an interface over one of the device's paths.
    pub fn connect_path(&self, address: &Address, path_index: u32) -> Result<Ep> {
        let fields = sys::UCT_EP_PARAM_FIELD_IFACE
            | sys::UCT_EP_PARAM_FIELD_DEV_ADDR
            | sys::UCT_EP_PARAM_FIELD_DEV_ADDR_LENGTH
            | sys::UCT_EP_PARAM_FIELD_IFACE_ADDR
            | sys::UCT_EP_PARAM_FIELD_IFACE_ADDR_LENGTH
            | sys::UCT_EP_PARAM_FIELD_PATH_INDEX;
        let params = sys::uct_ep_params {
            field_mask: fields.into(),
            iface: self.raw(),
            dev_addr: address.device.as_ptr().cast(),
            dev_addr_length: address.device.len(),
            iface_addr: address.iface.as_ptr().cast(),
            iface_addr_length: address.iface.len(),
            path_index,
            ..Default::default()
        };
        let mut raw = ptr::null_mut();
        // SAFETY: both addresses come with their lengths.
        unsafe { api().uct_ep_create(&params, &mut raw) }.check("uct_ep_create")?;
        Ok(Ep { raw, iface: self.clone() })
    }
}

impl Drop for Ep {
    fn drop(&mut self) {
        // SAFETY: destroyed once, while its interface is open.
        unsafe { api().uct_ep_destroy(self.raw) };
    }
}

/// Calls the endpoint's slot in its interface's table.
macro_rules! ep_op {
    ($ep:expr, $slot:ident($($argument:expr),*)) => {
        // SAFETY: a live endpoint. Slices are read only during the call, registered memory stays mapped
        // while the device can reach it, and completions and pending requests keep themselves alive.
        unsafe { op!((*$ep.raw).iface, $slot($ep.raw $(, $argument)*)) }
    };
}

unsafe extern "C" fn pack_bytes(destination: *mut c_void, bytes: *mut c_void) -> usize {
    // SAFETY: `bytes` points to the caller's slice, which is within the transport's `max_bcopy`.
    unsafe {
        let bytes = *bytes.cast::<&[u8]>();
        ptr::copy_nonoverlapping(bytes.as_ptr(), destination.cast(), bytes.len());
        bytes.len()
    }
}

unsafe extern "C" fn unpack_bytes(destination: *mut c_void, data: *const c_void, len: usize) {
    // SAFETY: `destination` is a range of the length that was asked for.
    unsafe {
        slice::from_raw_parts_mut(destination.cast(), len)
            .copy_from_slice(slice::from_raw_parts(data.cast::<u8>(), len))
    };
}

/// The status of a call that returns the packed length.
#[inline]
fn packed(result: isize, len: usize) -> Status {
    debug_assert!(result < 0 || result == len as isize, "packed {len} bytes, but the call returned {result}");
    Status(result.min(0) as i8)
}

#[inline]
fn raw_iov(iov: &[Iov<'_>]) -> *const sys::uct_iov_t {
    iov.as_ptr().cast()
}

impl Ep {
    /// UCX's handle.
    #[inline]
    pub fn raw(&self) -> sys::uct_ep_h {
        self.raw
    }

    /// Its name in [`Iface::errors`].
    pub fn id(&self) -> EpId {
        EpId(self.raw as usize)
    }

    /// Its interface.
    pub fn iface(&self) -> &Iface {
        &self.iface
    }

    /// Sends an 8-byte header and a payload.
    #[inline]
    pub fn am_short(&self, id: u8, header: u64, payload: &[u8]) -> Status {
        ep_op!(self, ep_am_short(id, header, payload.as_ptr().cast(), payload.len() as u32))
    }

    /// Sends the pieces as one short message.
    #[inline]
    pub fn am_short_iov(&self, id: u8, iov: &[Iov<'_>]) -> Status {
        ep_op!(self, ep_am_short_iov(id, raw_iov(iov), iov.len()))
    }

    /// Packs and sends up to `max_bcopy` bytes, with `UCT_SEND_FLAG_*` flags.
    #[inline]
    pub fn am_bcopy(&self, id: u8, mut bytes: &[u8], flags: u32) -> Status {
        let argument = (&raw mut bytes).cast();
        packed(ep_op!(self, ep_am_bcopy(id, Some(pack_bytes), argument, flags)), bytes.len())
    }

    /// Sends a copied header and registered memory.
    #[inline]
    pub fn am_zcopy(&self, id: u8, header: &[u8], iov: &[Iov<'_>], done: Option<&Completion>) -> Status {
        let (start, len) = (header.as_ptr().cast(), header.len() as u32);
        Completion::track(done, |comp| {
            ep_op!(self, ep_am_zcopy(id, start, len, raw_iov(iov), iov.len(), 0, comp))
        })
    }

    /// Writes up to `max_short` bytes.
    #[inline]
    pub fn put_short(&self, bytes: &[u8], remote: u64, rkey: &Rkey) -> Status {
        ep_op!(self, ep_put_short(bytes.as_ptr().cast(), bytes.len() as u32, remote, rkey.raw()))
    }

    /// Packs and writes up to `max_bcopy` bytes.
    #[inline]
    pub fn put_bcopy(&self, mut bytes: &[u8], remote: u64, rkey: &Rkey) -> Status {
        let argument = (&raw mut bytes).cast();
        packed(ep_op!(self, ep_put_bcopy(Some(pack_bytes), argument, remote, rkey.raw())), bytes.len())
    }

    /// Writes registered memory.
    #[inline]
    pub fn put_zcopy(&self, iov: &[Iov<'_>], remote: u64, rkey: &Rkey, done: Option<&Completion>) -> Status {
        Completion::track(done, |comp| {
            ep_op!(self, ep_put_zcopy(raw_iov(iov), iov.len(), remote, rkey.raw(), comp))
        })
    }

    /// Reads through the transport's buffer, and copies to `into`, whose region must outlive the read.
    #[inline]
    pub fn get_bcopy(&self, into: Iov<'_>, remote: u64, rkey: &Rkey, done: Option<&Completion>) -> Status {
        let sys::uct_iov_t { buffer, length, .. } = into.0;
        Completion::track(done, |comp| {
            ep_op!(self, ep_get_bcopy(Some(unpack_bytes), buffer, length, remote, rkey.raw(), comp))
        })
    }

    /// Reads into registered memory.
    #[inline]
    pub fn get_zcopy(&self, iov: &[Iov<'_>], remote: u64, rkey: &Rkey, done: Option<&Completion>) -> Status {
        Completion::track(done, |comp| {
            ep_op!(self, ep_get_zcopy(raw_iov(iov), iov.len(), remote, rkey.raw(), comp))
        })
    }

    /// Writes each element to its own address. `UNSUPPORTED` before UCX 1.22.
    pub fn put_sgl(&self, list: &Sgl, done: Option<&Completion>) -> Status {
        static PUT: OnceLock<Option<SglFunction>> = OnceLock::new();
        list.post(&PUT, c"uct_ep_put_sgl_zcopy", self, done)
    }

    /// Reads each element from its own address. `UNSUPPORTED` before UCX 1.23.
    pub fn get_sgl(&self, list: &Sgl, done: Option<&Completion>) -> Status {
        static GET: OnceLock<Option<SglFunction>> = OnceLock::new();
        list.post(&GET, c"uct_ep_get_sgl_zcopy", self, done)
    }

    /// Posts an atomic operation, or with `fetch` has the old value put in a buffer that outlives it.
    pub fn atomic(
        &self,
        atomic: Atomic,
        remote: u64,
        rkey: &Rkey,
        fetch: Option<(&Buffer, &Completion)>,
    ) -> Status {
        let (Atomic { operator, operand, bytes }, key) = (atomic, rkey.raw());
        let (code, narrow) = (operator.codes().0, operand as u32);
        let Some((result, done)) = fetch else {
            return match bytes {
                4 => ep_op!(self, ep_atomic32_post(code, narrow, remote, key)),
                _ => ep_op!(self, ep_atomic64_post(code, operand, remote, key)),
            };
        };
        let result = result.span(0..bytes).start;
        Completion::track(Some(done), |comp| match (operator, bytes) {
            (Operator::SwapIf(old), 4) => {
                ep_op!(self, ep_atomic_cswap32(old as u32, narrow, remote, key, result.cast(), comp))
            }
            (Operator::SwapIf(old), _) => {
                ep_op!(self, ep_atomic_cswap64(old, operand, remote, key, result.cast(), comp))
            }
            (_, 4) => ep_op!(self, ep_atomic32_fetch(code, narrow, result.cast(), remote, key, comp)),
            _ => ep_op!(self, ep_atomic64_fetch(code, operand, result.cast(), remote, key, comp)),
        })
    }

    /// Queues a request. `BUSY` means that a send would succeed now.
    #[inline]
    pub fn pending_add(&self, request: &Pending) -> Status {
        let raw = request.clone().into_raw();
        let status = ep_op!(self, ep_pending_add(raw, 0));
        if status != Status::OK {
            // SAFETY: the queue did not take the reference.
            drop(unsafe { Pending::from_raw(raw) });
        }
        status
    }

    /// Takes the queued requests back, in order.
    pub fn pending_purge(&self) -> Vec<Pending> {
        unsafe extern "C" fn push(request: *mut sys::uct_pending_req_t, purged: *mut c_void) {
            // SAFETY: `purged` is the vector below, and the queue gives up its reference.
            unsafe { (*purged.cast::<Vec<Pending>>()).push(Pending::from_raw(request)) };
        }
        let mut purged = Vec::new();
        let argument = (&raw mut purged).cast();
        ep_op!(self, ep_pending_purge(Some(push), argument));
        purged
    }

    /// Flushes with `UCT_FLUSH_FLAG_*` flags.
    #[inline]
    pub fn flush(&self, flags: u32, done: Option<&Completion>) -> Status {
        Completion::track(done, |comp| ep_op!(self, ep_flush(flags, comp)))
    }

    /// Orders later operations after earlier ones.
    #[inline]
    pub fn fence(&self) -> Status {
        ep_op!(self, ep_fence(0))
    }

    /// Probes the peer; a dead one reaches the error handler.
    pub fn check(&self, done: Option<&Completion>) -> Status {
        Completion::track(done, |comp| ep_op!(self, ep_check(0, comp)))
    }

    /// Fails the endpoint as if its peer had died.
    pub fn invalidate(&self) -> Status {
        let takes_flags = version().is_ok_and(|version| version < (1, 21, 0));
        // SAFETY: a live endpoint, and either no flags or an empty field mask.
        unsafe { api().uct_ep_invalidate(self.raw, if takes_flags { ptr::null() } else { &0 }) }
    }

    /// Whether this is the address of its peer.
    pub fn is_connected(&self, address: &Address) -> bool {
        let params = sys::uct_ep_is_connected_params_t {
            field_mask: 0b11,
            device_addr: address.device.as_ptr().cast(),
            iface_addr: address.iface.as_ptr().cast(),
            ep_addr: ptr::null(),
        };
        // SAFETY: a live endpoint.
        unsafe { api().uct_ep_is_connected(self.raw, &params) != 0 }
    }
}

type SglFunction = unsafe extern "C" fn(
    sys::uct_ep_h,
    *const *mut c_void,
    *const usize,
    *const sys::uct_mem_h,
    *const u64,
    *const sys::uct_rkey_t,
    *const usize,
    *const usize,
    usize,
    *mut sys::uct_completion_t,
) -> Status;

/// A scatter-gather list. Its regions and keys must be alive when it is posted.
#[derive(Default)]
pub struct Sgl {
    buffers: Vec<*mut c_void>,
    lengths: Vec<usize>,
    memhs: Vec<sys::uct_mem_h>,
    remotes: Vec<u64>,
    rkeys: Vec<sys::uct_rkey_t>,
}

impl Sgl {
    /// Appends an element.
    pub fn push(&mut self, local: Iov<'_>, remote: u64, rkey: &Rkey) {
        self.buffers.push(local.0.buffer);
        self.lengths.push(local.0.length);
        self.memhs.push(local.0.memh);
        self.remotes.push(remote);
        self.rkeys.push(rkey.raw());
    }

    fn post(
        &self,
        cache: &OnceLock<Option<SglFunction>>,
        name: &CStr,
        ep: &Ep,
        done: Option<&Completion>,
    ) -> Status {
        // SAFETY: both operations have this type.
        let Some(function) = cache.get_or_init(|| unsafe { symbol(name) }) else {
            return Status::UNSUPPORTED;
        };
        let Self { buffers, lengths, memhs, remotes, rkeys } = self;
        // SAFETY: the five arrays have one length; counts and strides are optional.
        Completion::track(done, |comp| unsafe {
            let (local, none) = (buffers.as_ptr(), ptr::null());
            let (remotes, rkeys) = (remotes.as_ptr(), rkeys.as_ptr());
            function(
                ep.raw,
                local,
                lengths.as_ptr(),
                memhs.as_ptr(),
                remotes,
                rkeys,
                none,
                none,
                buffers.len(),
                comp,
            )
        })
    }
}
