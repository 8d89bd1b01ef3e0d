//! What UCT hands back later: completions, pending requests and received messages.

use crate::{Status, sys};
use std::cell::{Cell, UnsafeCell};
use std::ffi::{c_uint, c_void};
use std::{ptr, rc::Rc, slice};

/// Counts outstanding operations, and keeps the first error. Clones share the count, and it stays
/// alive while UCT holds it.
#[derive(Clone)]
pub struct Completion(Rc<CompletionState>);

#[repr(C)]
struct CompletionState {
    raw: UnsafeCell<sys::uct_completion_t>,
    calls: Cell<usize>,
    callback: Option<Box<dyn Fn(Status)>>,
}

impl Default for Completion {
    fn default() -> Self {
        Self::build(None)
    }
}

impl Completion {
    /// A completion that runs `callback` whenever its count reaches zero.
    pub fn with_callback(callback: impl Fn(Status) + 'static) -> Self {
        Self::build(Some(Box::new(callback)))
    }

    fn build(callback: Option<Box<dyn Fn(Status)>>) -> Self {
        unsafe extern "C" fn finished(raw: *mut sys::uct_completion_t) {
            // SAFETY: `raw` is the first field, and this takes over the reference that `hold` leaked.
            let this = Completion(unsafe { Rc::from_raw(raw.cast()) });
            this.0.calls.set(this.calls() + 1);
            if let Some(callback) = &this.0.callback {
                callback(this.status());
            }
        }
        let raw = sys::uct_completion_t { func: Some(finished), count: 0, status: Status::OK };
        Self(Rc::new(CompletionState { raw: UnsafeCell::new(raw), calls: Cell::new(0), callback }))
    }

    #[inline]
    fn raw(&self) -> *mut sys::uct_completion_t {
        Rc::as_ptr(&self.0).cast_mut().cast()
    }

    /// How many operations are outstanding.
    #[inline]
    pub fn outstanding(&self) -> i32 {
        // SAFETY: UCT writes it only inside calls from this thread.
        unsafe { (*self.raw()).count }
    }

    /// `OK`, or the first error.
    #[inline]
    pub fn status(&self) -> Status {
        // SAFETY: as above.
        unsafe { (*self.raw()).status }
    }

    /// How often the count has reached zero.
    pub fn calls(&self) -> usize {
        self.0.calls.get()
    }

    /// Counts one more operation, holding a reference for UCT while there are any.
    #[inline]
    fn hold(&self) {
        if self.outstanding() == 0 {
            std::mem::forget(self.clone());
        }
        // SAFETY: as above.
        unsafe { (*self.raw()).count += 1 };
    }

    /// Takes back a `hold` for an operation that UCT did not accept.
    #[inline]
    fn unhold(&self) {
        // SAFETY: as above, and the reference is the one that `hold` leaked.
        unsafe {
            (*self.raw()).count -= 1;
            if self.outstanding() == 0 {
                Rc::decrement_strong_count(Rc::as_ptr(&self.0));
            }
        }
    }

    /// Posts an operation that completes later if it returns `IN_PROGRESS`.
    #[inline(always)]
    pub(super) fn track(
        this: Option<&Self>,
        post: impl FnOnce(*mut sys::uct_completion_t) -> Status,
    ) -> Status {
        let Some(this) = this else { return post(ptr::null_mut()) };
        this.hold();
        let status = post(this.raw());
        if status != Status::IN_PROGRESS {
            this.unhold();
        }
        status
    }

    /// Makes a call that completes, now or later, unless it fails.
    pub(super) fn expect_one(&self, call: impl FnOnce(*mut sys::uct_completion_t) -> Status) -> Status {
        self.hold();
        let status = call(self.raw());
        if status.is_error() {
            self.unhold();
        }
        status
    }
}

/// A request that waits on an endpoint for resources. It can be queued again once it has left the
/// queue, and it stays alive while it is there.
#[derive(Clone)]
pub struct Pending(Rc<PendingState>);

#[repr(C)]
struct PendingState {
    raw: UnsafeCell<sys::uct_pending_req_t>,
    send: Box<dyn Fn() -> Status>,
}

impl Pending {
    /// A request that runs `send`. `OK` takes it off the queue; `IN_PROGRESS` and errors keep it there.
    pub fn new(send: impl Fn() -> Status + 'static) -> Self {
        unsafe extern "C" fn dispatch(raw: *mut sys::uct_pending_req_t) -> Status {
            // SAFETY: the queue holds a reference, which it gives up only on `OK`.
            let this = unsafe { Pending::from_raw(raw) };
            let status = (this.0.send)();
            if status != Status::OK {
                std::mem::forget(this);
            }
            status
        }
        let raw = UnsafeCell::new(sys::uct_pending_req_t { func: Some(dispatch), ..Default::default() });
        Self(Rc::new(PendingState { raw, send: Box::new(send) }))
    }

    pub(super) fn into_raw(self) -> *mut sys::uct_pending_req_t {
        Rc::into_raw(self.0).cast_mut().cast()
    }

    /// # Safety
    /// `raw` came from `into_raw`, whose reference this takes over.
    pub(super) unsafe fn from_raw(raw: *mut sys::uct_pending_req_t) -> Self {
        // SAFETY: the caller's promise.
        Self(unsafe { Rc::from_raw(raw.cast()) })
    }
}

impl PartialEq for Pending {
    fn eq(&self, other: &Self) -> bool {
        Rc::ptr_eq(&self.0, &other.0)
    }
}

/// An active message, while its handler runs.
pub struct Message {
    data: *mut u8,
    len: usize,
    flags: c_uint,
    headroom: usize,
    kept: bool,
}

impl Message {
    /// Its bytes. Those of `am_short` start with the 8-byte header.
    #[inline]
    pub fn data(&self) -> &[u8] {
        // SAFETY: valid while the handler runs.
        unsafe { slice::from_raw_parts(self.data, self.len) }
    }

    /// Keeps the buffer past the handler, if the transport allows that for this message.
    pub fn keep(&mut self) -> Option<Descriptor> {
        if self.kept || self.flags & sys::UCT_CB_PARAM_FLAG_DESC == 0 {
            return None;
        }
        self.kept = true;
        Some(Descriptor {
            start: self.data.wrapping_sub(self.headroom),
            headroom: self.headroom,
            len: self.len,
        })
    }
}

/// A handler with the interface's headroom.
pub(super) struct Handler<F>(pub F, pub usize);

impl<F: Fn(&mut Message)> Handler<F> {
    pub(super) unsafe extern "C" fn call(
        this: *mut c_void,
        data: *mut c_void,
        len: usize,
        flags: c_uint,
    ) -> Status {
        // SAFETY: the interface keeps its handlers until it is closed.
        let Self(handler, headroom) = unsafe { &*this.cast::<Self>() };
        let mut message = Message { data: data.cast(), len, flags, headroom: *headroom, kept: false };
        handler(&mut message);
        if message.kept { Status::IN_PROGRESS } else { Status::OK }
    }
}

/// A kept receive buffer, released on drop. Drop it after its handler returns and before its interface.
pub struct Descriptor {
    start: *mut u8,
    headroom: usize,
    len: usize,
}

impl Descriptor {
    /// The message.
    pub fn data(&self) -> &[u8] {
        // SAFETY: the buffer is ours until it is released.
        unsafe { slice::from_raw_parts(self.start.add(self.headroom), self.len) }
    }

    /// The bytes before the message, which belong to the receiver.
    pub fn headroom(&mut self) -> &mut [u8] {
        // SAFETY: as above.
        unsafe { slice::from_raw_parts_mut(self.start, self.headroom) }
    }
}

impl Drop for Descriptor {
    fn drop(&mut self) {
        // SAFETY: `uct_iface_release_desc`: the word before the descriptor points to its release function.
        unsafe {
            let release = self.start.cast::<*mut sys::uct_recv_desc>().sub(1).read_unaligned();
            (*release).cb.unwrap_unchecked()(release, self.start.cast());
        }
    }
}
