//! Workers: progress, receives and wakeup.

use super::request::params;
use super::{Context, Request};
use crate::library::{Release, api};
use crate::{Result, Span, Status, sys};
use std::os::fd::BorrowedFd;
use std::{any::Any, cell::RefCell, ffi::c_void, ptr, rc::Rc, slice};

/// A UCP worker, shared by its clones.
#[derive(Clone)]
pub struct Worker {
    raw: sys::ucp_worker_h,
    pub(super) api: &'static sys::Api,
    shared: Rc<Shared>,
}

struct Shared {
    _destroy: Release,
    kept: RefCell<Vec<Box<dyn Any>>>,
    context: Context,
}

impl Worker {
    /// A worker for one thread.
    pub fn new(context: &Context) -> Result<Self> {
        Self::with_thread_mode(context, sys::UCS_THREAD_MODE_SINGLE)
    }

    /// A worker in a `UCS_THREAD_MODE_*` mode.
    pub fn with_thread_mode(context: &Context, thread_mode: sys::ucs_thread_mode_t) -> Result<Self> {
        let (api, mut raw) = (api(), ptr::null_mut());
        let field_mask = sys::UCP_WORKER_PARAM_FIELD_THREAD_MODE.into();
        let params = sys::ucp_worker_params { field_mask, thread_mode, ..Default::default() };
        // SAFETY: the worker is destroyed once, before its handlers and its context go.
        let destroy = unsafe {
            api.ucp_worker_create(context.raw(), &params, &mut raw).check("ucp_worker_create")?;
            Release::new(move || api.ucp_worker_destroy(raw))
        };
        let shared = Shared { _destroy: destroy, kept: RefCell::default(), context: context.clone() };
        Ok(Self { raw, api, shared: Rc::new(shared) })
    }

    /// UCX's handle.
    #[inline]
    pub fn raw(&self) -> sys::ucp_worker_h {
        self.raw
    }

    /// Its context.
    pub fn context(&self) -> &Context {
        &self.shared.context
    }

    /// Keeps a callback's argument until the worker is destroyed.
    pub(super) fn keep(&self, argument: Box<dyn Any>) {
        self.shared.kept.borrow_mut().push(argument);
    }

    /// Its packed address.
    pub fn address(&self) -> Result<Vec<u8>> {
        let field_mask = sys::UCP_WORKER_ATTR_FIELD_ADDRESS.into();
        let mut attr = sys::ucp_worker_attr { field_mask, ..Default::default() };
        // SAFETY: the address is copied before it is released.
        unsafe {
            self.api.ucp_worker_query(self.raw, &mut attr).check("ucp_worker_query")?;
            let address = slice::from_raw_parts(attr.address.cast::<u8>(), attr.address_length).to_vec();
            self.api.ucp_worker_release_address(self.raw, attr.address);
            Ok(address)
        }
    }

    /// Makes progress, and returns the number of events.
    #[inline]
    pub fn progress(&self) -> u32 {
        // SAFETY: a live worker.
        unsafe { self.api.ucp_worker_progress(self.raw) }
    }

    /// Receives a message whose tag equals `tag` in the bits of `mask`.
    #[inline]
    pub fn tag_recv(&self, into: Span<'_>, tag: u64, mask: u64) -> Request {
        // Only an allocated request remembers the tag and length that it received.
        let mut params = params(into);
        params.op_attr_mask |= sys::UCP_OP_ATTR_FLAG_NO_IMM_CMPL;
        // SAFETY: the request keeps the buffer mapped.
        let raw =
            unsafe { self.api.ucp_tag_recv_nbx(self.raw, into.start.cast(), into.len, tag, mask, &params) };
        Request::new(self.api, raw, Some(into))
    }

    /// Sets the handler of an active message id.
    pub fn on_am<F: Fn(Message<'_>) + 'static>(&self, id: u32, handler: F) -> Result<()> {
        let handler = Box::new((handler, self.raw));
        let fields = sys::UCP_AM_HANDLER_PARAM_FIELD_ID
            | sys::UCP_AM_HANDLER_PARAM_FIELD_CB
            | sys::UCP_AM_HANDLER_PARAM_FIELD_ARG;
        let arg = (&raw const *handler).cast_mut().cast();
        let params = sys::ucp_am_handler_param {
            field_mask: fields.into(),
            id,
            flags: 0,
            cb: Some(handle_am::<F>),
            arg,
        };
        self.keep(handler);
        // SAFETY: the boxed handler is kept until the worker is destroyed.
        unsafe { self.api.ucp_worker_set_am_recv_handler(self.raw, &params) }
            .check("ucp_worker_set_am_recv_handler")
    }

    /// Completes once everything issued on any endpoint has.
    pub fn flush(&self) -> Request {
        // SAFETY: a live worker.
        Request::new(self.api, unsafe { self.api.ucp_worker_flush_nbx(self.raw, &Default::default()) }, None)
    }

    /// Orders later RMA after earlier RMA.
    pub fn fence(&self) -> Status {
        // SAFETY: a live worker.
        unsafe { self.api.ucp_worker_fence(self.raw) }
    }

    /// The descriptor that becomes readable after [`Worker::arm`]. It needs `UCP_FEATURE_WAKEUP`.
    pub fn event_fd(&self) -> Result<BorrowedFd<'_>> {
        let mut fd = -1;
        // SAFETY: the descriptor is open as long as the worker.
        unsafe {
            self.api.ucp_worker_get_efd(self.raw, &mut fd).check("ucp_worker_get_efd")?;
            Ok(BorrowedFd::borrow_raw(fd))
        }
    }

    /// Asks for the next event. `BUSY` means that progress has work.
    pub fn arm(&self) -> Status {
        // SAFETY: a live worker.
        unsafe { self.api.ucp_worker_arm(self.raw) }
    }
}

/// An active message, while its handler runs.
pub struct Message<'a> {
    /// The sender's header.
    pub header: &'a [u8],
    /// The length of the data.
    pub len: usize,
    data: *mut c_void,
    rendezvous: bool,
    worker: sys::ucp_worker_h,
}

impl Message<'_> {
    /// The data, unless it is still at the sender.
    #[inline]
    pub fn data(&self) -> Option<&[u8]> {
        // SAFETY: eager data is valid while the handler runs.
        (!self.rendezvous).then(|| unsafe { bytes(self.data, self.len) })
    }

    /// Fetches data that is still at the sender.
    pub fn fetch(self, into: Span<'_>) -> Request {
        assert!(self.rendezvous, "the data has already arrived");
        // SAFETY: the descriptor is valid in its handler, and the request keeps the buffer mapped.
        let raw = unsafe {
            api().ucp_am_recv_data_nbx(self.worker, self.data, into.start.cast(), into.len, &params(into))
        };
        Request::new(api(), raw, Some(into))
    }
}

/// # Safety
/// `start` points to `len` bytes, or `len` is 0.
#[inline]
unsafe fn bytes<'a>(start: *const c_void, len: usize) -> &'a [u8] {
    // SAFETY: the caller's promise.
    if len == 0 { &[] } else { unsafe { slice::from_raw_parts(start.cast(), len) } }
}

unsafe extern "C" fn handle_am<F: Fn(Message<'_>)>(
    argument: *mut c_void,
    header: *const c_void,
    header_len: usize,
    data: *mut c_void,
    len: usize,
    params: *const sys::ucp_am_recv_param,
) -> Status {
    // SAFETY: `argument` is what `on_am` boxed, and the rest is valid during the call.
    let ((handler, worker), header, attributes) = unsafe {
        (&*argument.cast::<(F, sys::ucp_worker_h)>(), bytes(header, header_len), (*params).recv_attr)
    };
    let rendezvous = attributes & u64::from(sys::UCP_AM_RECV_ATTR_FLAG_RNDV) != 0;
    handler(Message { header, len, data, rendezvous, worker: *worker });
    Status::OK
}
