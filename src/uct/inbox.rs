//! UCX's handle of an endpoint, and how a new one gets to the core.

use std::cell::{Cell, UnsafeCell};
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::{Mutex, PoisonError};

use uct_abi::layout::BaseEp;
use uct_abi::sys::*;

use crate::efa::AddressHandle;
use crate::proto::EndpointId;
use crate::proto::address::Address;

/// What a `uct_ep_h` points to.
#[repr(C)]
pub struct Ep {
    pub base: UnsafeCell<BaseEp>,
    /// [`EndpointId::NONE`] while it is in the inbox.
    pub id: Cell<EndpointId>,
    /// Its last operation was in a burst, so the next one tries first to join.
    pub is_joining: Cell<bool>,
    /// It may have pending requests. UCP also purges on its async thread, mostly where there are none.
    pub has_queued: AtomicBool,
    pub peer: Address,
}

/// Carries new endpoints to the core from whichever thread created them.
#[derive(Default)]
pub struct Inbox {
    news: AtomicBool,
    has_had_endpoint: AtomicBool,
    /// The device had no address handle for one.
    short_of_handles: AtomicBool,
    endpoints: Mutex<Vec<(*const Ep, AddressHandle)>>,
}

impl Inbox {
    #[inline(always)]
    pub fn has_news(&self) -> bool {
        self.news.load(SeqCst)
    }

    pub fn has_had_endpoint(&self) -> bool {
        self.has_had_endpoint.load(Relaxed)
    }

    /// Leaves an endpoint for the core, or word that one found no address handle. Returns whether that is news.
    pub fn post(&self, endpoint: Option<(*const Ep, AddressHandle)>) -> bool {
        if let Some(endpoint) = endpoint {
            self.endpoints.lock().unwrap_or_else(PoisonError::into_inner).push(endpoint);
            self.has_had_endpoint.store(true, Relaxed);
        } else {
            self.short_of_handles.store(true, Relaxed);
        }
        !self.news.swap(true, SeqCst)
    }

    /// Takes the endpoints, and whether address handles were short.
    pub fn take(&self) -> (Vec<(*const Ep, AddressHandle)>, bool) {
        self.news.store(false, SeqCst);
        let endpoints = std::mem::take(&mut *self.endpoints.lock().unwrap_or_else(PoisonError::into_inner));
        (endpoints, self.short_of_handles.swap(false, Relaxed))
    }
}

impl Ep {
    /// # Safety
    /// `ep` is a live endpoint of ours during `'a`.
    #[inline(always)]
    pub unsafe fn of<'a>(ep: uct_ep_h) -> (&'a Self, uct_iface_h) {
        // SAFETY: the caller's promise.
        unsafe { (&*ep.cast(), (*ep).iface) }
    }
}
