//! Endpoints and their operations.

use super::request::{params, params_with_flags};
use super::{Request, Worker};
use crate::library::{api, text};
use crate::{Atomic, Buffer, Operator, Result, Span, Status, sys};
use std::ffi::c_void;
use std::ptr;
use std::rc::Rc;
use std::sync::Mutex;

/// What UCP does when the peer is lost.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ErrorMode {
    /// Nothing is promised.
    None,
    /// Every request completes, and the endpoint reports the error.
    Peer,
}

/// A UCP endpoint. Unless it is closed, it lasts until its worker is destroyed.
pub struct Ep {
    raw: sys::ucp_ep_h,
    worker: Worker,
    errors: Option<Box<Mutex<Vec<Status>>>>,
}

/// An unpacked remote key. Drop it before its endpoint is closed.
pub struct Rkey(sys::ucp_rkey_h);

impl Rkey {
    /// UCX's handle.
    pub fn raw(&self) -> sys::ucp_rkey_h {
        self.0
    }
}

impl Drop for Rkey {
    fn drop(&mut self) {
        // SAFETY: destroyed once.
        unsafe { api().ucp_rkey_destroy(self.0) };
    }
}

unsafe extern "C" fn record_error(errors: *mut c_void, _ep: sys::ucp_ep_h, status: Status) {
    // SAFETY: the list outlives the endpoint, or its closing, after which UCP calls no handler.
    unsafe { &*errors.cast::<Mutex<Vec<Status>>>() }.lock().unwrap().push(status);
}

impl Worker {
    /// Connects to what another worker's [`Worker::address`] gave.
    pub fn connect(&self, address: &[u8], mode: ErrorMode) -> Result<Ep> {
        let field_mask = sys::UCP_EP_PARAM_FIELD_REMOTE_ADDRESS.into();
        let peer = sys::ucp_ep_params { field_mask, address: address.as_ptr().cast(), ..Default::default() };
        // SAFETY: a packed worker address.
        unsafe { self.create_ep(peer, mode) }
    }

    /// # Safety
    /// The fields of `params` that name the peer are valid.
    pub(super) unsafe fn create_ep(&self, mut params: sys::ucp_ep_params, mode: ErrorMode) -> Result<Ep> {
        let errors = Box::new(Mutex::new(Vec::new()));
        if mode == ErrorMode::Peer {
            params.field_mask |=
                u64::from(sys::UCP_EP_PARAM_FIELD_ERR_HANDLING_MODE | sys::UCP_EP_PARAM_FIELD_ERR_HANDLER);
            params.err_mode = sys::UCP_ERR_HANDLING_MODE_PEER;
            params.err_handler =
                sys::ucp_err_handler { cb: Some(record_error), arg: (&raw const *errors).cast_mut().cast() };
        }
        let mut raw = ptr::null_mut();
        // SAFETY: the caller's promise.
        unsafe { self.api.ucp_ep_create(self.raw(), &params, &mut raw) }.check("ucp_ep_create")?;
        Ok(Ep { raw, worker: self.clone(), errors: Some(errors) })
    }
}

impl Drop for Ep {
    fn drop(&mut self) {
        if let Some(errors) = self.errors.take() {
            self.worker.keep(errors);
        }
    }
}

/// Starts an operation on a span, which is the function's second and third argument.
macro_rules! start {
    ($ep:expr, $function:ident($span:expr $(, $argument:expr)*), $params:expr) => {{
        let api = $ep.worker.api;
        // SAFETY: a live endpoint, and the request keeps the buffer mapped.
        let raw = unsafe { api.$function($ep.raw, $span.start.cast(), $span.len, $($argument,)* &$params) };
        Request::new(api, raw, Some($span))
    }};
}

impl Ep {
    /// UCX's handle.
    #[inline]
    pub fn raw(&self) -> sys::ucp_ep_h {
        self.raw
    }

    /// Every call of its error handler so far.
    pub fn errors(&self) -> Vec<Status> {
        self.errors.as_ref().map_or_else(Vec::new, |errors| errors.lock().unwrap().clone())
    }

    /// The transport and device of each lane.
    pub fn lanes(&self) -> Result<Vec<(String, String)>> {
        let mut entries = [sys::ucp_transport_entry_t::default(); 64];
        let transports = sys::ucp_transports_t {
            entries: entries.as_mut_ptr(),
            num_entries: entries.len() as u32,
            entry_size: size_of::<sys::ucp_transport_entry_t>(),
        };
        let field_mask = sys::UCP_EP_ATTR_FIELD_TRANSPORTS.into();
        let mut attr = sys::ucp_ep_attr { field_mask, transports, ..Default::default() };
        // SAFETY: UCP fills at most `num_entries` entries, with strings that live as long as the context.
        unsafe {
            api().ucp_ep_query(self.raw, &mut attr).check("ucp_ep_query")?;
            let filled = &entries[..attr.transports.num_entries as usize];
            Ok(filled.iter().map(|lane| (text(lane.transport_name), text(lane.device_name))).collect())
        }
    }

    /// Unpacks what the peer's [`super::Memory::pack`] gave.
    pub fn unpack(&self, packed: &[u8]) -> Result<Rkey> {
        let mut raw = ptr::null_mut();
        // SAFETY: a packed remote key.
        unsafe { api().ucp_ep_rkey_unpack(self.raw, packed.as_ptr().cast(), &mut raw) }
            .check("ucp_ep_rkey_unpack")?;
        Ok(Rkey(raw))
    }

    /// Sends a tagged message.
    #[inline]
    pub fn tag_send(&self, data: Span<'_>, tag: u64) -> Request {
        start!(self, ucp_tag_send_nbx(data, tag), params(data))
    }

    /// Sends a tagged message, and completes only once it is matched.
    pub fn tag_send_sync(&self, data: Span<'_>, tag: u64) -> Request {
        start!(self, ucp_tag_send_sync_nbx(data, tag), params(data))
    }

    /// Sends an active message with `UCP_AM_SEND_FLAG_*` flags.
    #[inline]
    pub fn am_send(&self, id: u32, header: &'static [u8], data: Span<'_>, flags: u32) -> Request {
        let (api, params) = (self.worker.api, params_with_flags(data, flags));
        // SAFETY: a live endpoint, and the request keeps the buffer mapped.
        let raw = unsafe {
            api.ucp_am_send_nbx(
                self.raw,
                id,
                header.as_ptr().cast(),
                header.len(),
                data.start.cast(),
                data.len,
                &params,
            )
        };
        Request::new(api, raw, Some(data))
    }

    /// Appends to the stream.
    #[inline]
    pub fn stream_send(&self, data: Span<'_>) -> Request {
        start!(self, ucp_stream_send_nbx(data), params(data))
    }

    /// Fills the whole span from the stream.
    #[inline]
    pub fn stream_recv(&self, into: Span<'_>) -> Request {
        start!(
            self,
            ucp_stream_recv_nbx(into, &mut 0),
            params_with_flags(into, sys::UCP_STREAM_RECV_FLAG_WAITALL)
        )
    }

    /// Writes remote memory. The data is there after a flush.
    #[inline]
    pub fn put(&self, data: Span<'_>, remote: u64, rkey: &Rkey) -> Request {
        start!(self, ucp_put_nbx(data, remote, rkey.0), params(data))
    }

    /// Reads remote memory.
    #[inline]
    pub fn get(&self, into: Span<'_>, remote: u64, rkey: &Rkey) -> Request {
        start!(self, ucp_get_nbx(into, remote, rkey.0), params(into))
    }

    /// Posts an atomic operation, or fetches the old value into `result`.
    pub fn atomic(&self, atomic: Atomic, remote: u64, rkey: &Rkey, result: Option<&Buffer>) -> Request {
        let (api, Atomic { operator, mut operand, bytes }) = (self.worker.api, atomic);
        // UCP takes the value to compare with as the operand, and the new one from the result.
        if let (Operator::SwapIf(old), Some(result)) = (operator, result) {
            result.write(0, &std::mem::replace(&mut operand, old).to_le_bytes()[..bytes]);
        }
        let result = result.map(|result| result.span(0..bytes));
        let params = sys::ucp_request_param_t {
            op_attr_mask: sys::UCP_OP_ATTR_FIELD_DATATYPE
                | result.map_or(0, |_| sys::UCP_OP_ATTR_FIELD_REPLY_BUFFER),
            datatype: (bytes as u64) << sys::UCP_DATATYPE_SHIFT,
            reply_buffer: result.map_or(ptr::null_mut(), |result| result.start.cast()),
            ..Default::default()
        };
        let (code, operand) = (operator.codes().1, Rc::new(operand));
        // SAFETY: the worker keeps the operand, and the request the result, until the operation is over.
        let raw = unsafe {
            api.ucp_atomic_op_nbx(self.raw, code, Rc::as_ptr(&operand).cast(), 1, remote, rkey.0, &params)
        };
        let request = Request::new(api, raw, result);
        if !request.is_done() {
            self.worker.keep(Box::new(operand));
        }
        request
    }

    /// Writes each element to its own address, from UCX 1.22. The list must outlive the request.
    pub fn put_sgl(&self, list: &mut Sgl) -> Request {
        // Each mask selects the first three arrays.
        *list.descriptors = (
            sys::ucp_dt_local_sgl_t {
                field_mask: 0b111,
                buffers: list.buffers.as_ptr(),
                lengths: list.lengths.as_ptr(),
                memhs: list.memhs.as_ptr(),
                ..Default::default()
            },
            sys::ucp_dt_remote_sgl_t {
                field_mask: 0b111,
                remote_addrs: list.remotes.as_ptr(),
                lengths: list.lengths.as_ptr(),
                rkeys: list.rkeys.as_ptr(),
            },
        );
        let (api, count, (local, remote)) = (self.worker.api, list.buffers.len(), &*list.descriptors);
        let params = sys::ucp_request_param_t {
            op_attr_mask: sys::UCP_OP_ATTR_FIELD_DATATYPE
                | sys::UCP_OP_ATTR_FIELD_REMOTE_DATATYPE
                | sys::UCP_OP_ATTR_FIELD_REMOTE
                | sys::UCP_OP_ATTR_FIELD_REMOTE_COUNT,
            datatype: sys::UCP_DATATYPE_SGL.into(),
            remote_datatype: sys::UCP_DATATYPE_SGL.into(),
            remote: ptr::from_ref(remote).cast(),
            remote_count: count,
            ..Default::default()
        };
        // SAFETY: the arrays have one length, and each element brings its own address and key.
        let raw = unsafe {
            api.ucp_put_nbx(self.raw, ptr::from_ref(local).cast(), count, u64::MAX, ptr::null_mut(), &params)
        };
        Request::new(api, raw, None)
    }

    /// Completes once everything issued on the endpoint has, at both ends.
    #[inline]
    pub fn flush(&self) -> Request {
        let api = self.worker.api;
        // SAFETY: a live endpoint.
        Request::new(api, unsafe { api.ucp_ep_flush_nbx(self.raw, &Default::default()) }, None)
    }

    /// Closes the endpoint: after a flush, or with `force` by cancelling what is in flight.
    pub fn close(mut self, force: bool) -> Request {
        let api = self.worker.api;
        let flags = if force { sys::UCP_EP_CLOSE_FLAG_FORCE } else { 0 };
        let params = sys::ucp_request_param_t {
            op_attr_mask: sys::UCP_OP_ATTR_FIELD_FLAGS,
            flags,
            ..Default::default()
        };
        // SAFETY: closed once, since this consumes the handle.
        let raw = unsafe { api.ucp_ep_close_nbx(self.raw, &params) };
        self.errors = None;
        Request::new(api, raw, None)
    }
}

/// A scatter-gather list. Its memory and keys must outlive the requests that use it.
#[derive(Default)]
pub struct Sgl {
    buffers: Vec<*mut c_void>,
    lengths: Vec<usize>,
    memhs: Vec<sys::ucp_mem_h>,
    remotes: Vec<u64>,
    rkeys: Vec<sys::ucp_rkey_h>,
    descriptors: Box<(sys::ucp_dt_local_sgl_t, sys::ucp_dt_remote_sgl_t)>,
}

impl Sgl {
    /// Appends a span of a [`super::Memory`].
    pub fn push(&mut self, local: Span<'_>, remote: u64, rkey: &Rkey) {
        self.buffers.push(local.start.cast());
        self.lengths.push(local.len);
        self.memhs.push(local.memh);
        self.remotes.push(remote);
        self.rkeys.push(rkey.0);
    }
}
