//! The efa-direct column: the Rust side of `libfabric/direct.c`.

use std::ffi::{CStr, c_char};

use anyhow::{Result, ensure};

use super::{
    harness,
    libfabric::{library, range},
    payload::{Inbox, Payload, Piece},
    verbs::receive_size,
};
use crate::case::{Case, Verb};

type Open = unsafe extern "C" fn(&libc::iovec, &libc::iovec, usize) -> *const c_char;
type Deliver = unsafe extern "C" fn(&Inbox, *const u8, usize);

pub struct Link {
    verb: Verb,
    inbox: &'static Inbox,
    post: unsafe extern "C" fn(Verb, *const Piece, usize),
    poll_sender: extern "C" fn() -> usize,
    poll_receiver: extern "C" fn(Deliver, &Inbox) -> usize,
}

impl Link {
    /// Returns the link, and the provider and fabric that libfabric chose.
    pub fn open(verb: Verb, case: &Case, payload: &Payload) -> Result<(Self, String)> {
        let library = library()?;
        let (local, remote) = payload.local_and_remote();
        // SAFETY: the types are those of direct.c, which is never unloaded, and the buffers are
        // never freed.
        unsafe {
            let open = library.get::<Open>(b"efa_direct_open")?;
            let identity =
                CStr::from_ptr(open(&range(local), &range(remote), receive_size(verb, case))).to_str()?;
            ensure!(identity.ends_with("provider efa, fabric efa-direct"), "found {identity}");
            let link = Self {
                verb,
                inbox: payload.inbox,
                post: *library.get(b"efa_direct_post")?,
                poll_sender: *library.get(b"efa_direct_poll_sender")?,
                poll_receiver: *library.get(b"efa_direct_poll_receiver")?,
            };
            Ok((link, identity.into()))
        }
    }
}

impl harness::Link for Link {
    #[inline]
    fn post(&mut self, burst: &'static [Piece]) {
        if self.verb == Verb::Send {
            self.inbox.expect(burst);
        }
        // SAFETY: the pieces are registered, and no more than the send queue holds.
        unsafe { (self.post)(self.verb, burst.as_ptr(), burst.len()) };
    }

    #[inline]
    fn poll_sender(&mut self) -> usize {
        (self.poll_sender)()
    }

    #[inline]
    fn poll_receiver(&mut self) -> usize {
        (self.poll_receiver)(Inbox::deliver, self.inbox)
    }

    /// Each message is one WQE, whose completion the harness polls for in any case.
    #[inline]
    fn sending(&self) -> usize {
        0
    }

    #[inline]
    fn receiving(&self) -> bool {
        self.inbox.is_waiting()
    }
}
