//! The outcome of a non-blocking operation.

use crate::{Buffer, Span, Status, sys};
use std::ffi::c_void;

/// An operation that has finished, failed or is in flight. Drop it before its worker.
#[must_use]
pub struct Request {
    /// A `ucs_status_ptr_t`.
    raw: *mut c_void,
    api: &'static sys::Api,
    /// Held only by a request that did not finish at once.
    buffer: Option<Buffer>,
}

/// The parameters of an operation on a span.
#[inline]
pub(super) fn params(span: Span<'_>) -> sys::ucp_request_param_t {
    let op_attr_mask = if span.memh.is_null() { 0 } else { sys::UCP_OP_ATTR_FIELD_MEMH };
    sys::ucp_request_param_t { op_attr_mask, memh: span.memh, ..Default::default() }
}

/// The same, with the operation's own flags.
#[inline]
pub(super) fn params_with_flags(span: Span<'_>, flags: u32) -> sys::ucp_request_param_t {
    let params = params(span);
    sys::ucp_request_param_t {
        op_attr_mask: params.op_attr_mask | sys::UCP_OP_ATTR_FIELD_FLAGS,
        flags,
        ..params
    }
}

impl Request {
    #[inline]
    pub(super) fn new(api: &'static sys::Api, raw: *mut c_void, span: Option<Span<'_>>) -> Self {
        let mut request = Self { raw, api, buffer: None };
        if request.is_allocated() {
            request.buffer = span.map(|span| span.buffer.clone());
        }
        request
    }

    #[inline]
    fn is_allocated(&self) -> bool {
        !(-100..=0).contains(&(self.raw as isize))
    }

    /// `IN_PROGRESS`, or the outcome.
    #[inline]
    pub fn status(&self) -> Status {
        if !self.is_allocated() {
            return Status(self.raw as isize as i8);
        }
        // SAFETY: the request has not been freed.
        unsafe { self.api.ucp_request_check_status(self.raw) }
    }

    /// Whether it has finished or failed.
    #[inline]
    pub fn is_done(&self) -> bool {
        self.status() != Status::IN_PROGRESS
    }

    /// The sender's tag and the length, once a tag receive has succeeded.
    pub fn received(&self) -> Option<(u64, usize)> {
        let mut info = sys::ucp_tag_recv_info::default();
        // SAFETY: the request has not been freed.
        let done = self.is_allocated()
            && unsafe { self.api.ucp_tag_recv_request_test(self.raw, &mut info) } == Status::OK;
        done.then_some((info.sender_tag, info.length))
    }
}

impl Drop for Request {
    #[inline]
    fn drop(&mut self) {
        if self.is_allocated() {
            if !self.is_done() {
                // UCP goes on using the memory.
                std::mem::forget(self.buffer.take());
            }
            // SAFETY: freed once; UCP releases an unfinished request when it finishes.
            unsafe { self.api.ucp_request_free(self.raw) };
        }
    }
}
