//! Endpoints: creation and destruction, pending requests, flush, fence and checks.

use std::cell::{Cell, UnsafeCell};
use std::ffi::{c_uint, c_void};
use std::ptr;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;

use uct_abi::layout::BaseEp;
use uct_abi::sys::*;

use super::common::{Common, Iface};
use super::completion::{pointer, token};
use super::inbox::Ep;
use super::inside::Inside;
use super::status::{self, Outcome, guard, run};
use super::{log, reach};
use crate::efa::{AddressHandle, DataPath, Port};
use crate::proto::{self, Core, EndpointId, Flushed, Refusal};
use crate::rate_limit::Topic;

impl Common {
    fn announce(&self, endpoint: Option<(*const Ep, AddressHandle)>) {
        if self.inbox.post(endpoint) {
            self.wakeup.poke();
        }
    }
}

impl<Q: DataPath> Inside<'_, Q> {
    #[cold]
    #[inline(never)]
    pub fn empty_inbox(&self) {
        let (endpoints, short_of_handles) = self.common().inbox.take();
        for (ep, handle) in endpoints {
            // SAFETY: an endpoint leaves the inbox before it is destroyed.
            let ep = unsafe { &*ep };
            ep.id.set(self.with_core(|core| {
                core.create_endpoint(&ep.peer, handle, ptr::from_ref(ep).expose_provenance())
            }));
        }
        if short_of_handles {
            self.with_core(Core::probe_all);
        }
    }
}

/// An endpoint that an entry point is working on.
pub struct Target<'a, Q: DataPath> {
    pub iface: Inside<'a, Q>,
    pub id: EndpointId,
    is_joining: &'a Cell<bool>,
}

impl<'a, Q: DataPath> Target<'a, Q> {
    /// Runs the fast path of an operation, on an endpoint that the core may not know yet. Gives its
    /// status, unless it is left to the full path.
    ///
    /// # Safety
    /// As for [`Self::of`].
    #[inline(always)]
    pub unsafe fn attempt(
        ep: uct_ep_h,
        operation: impl FnOnce(&mut Core<Port<Q>>, EndpointId) -> bool,
    ) -> Option<ucs_status_t> {
        // SAFETY: the caller's promise.
        let (ep, iface) = unsafe { Self::parts(ep) };
        let done = || {
            iface.try_enter(false).is_some_and(|inside| inside.with_core(|core| operation(core, ep.id.get())))
        };
        guard(Some(UCS_ERR_IO_ERROR), || done().then_some(UCS_OK))
    }

    /// Whether an operation is likely to join earlier ones.
    ///
    /// # Safety
    /// As for [`Self::of`].
    #[inline(always)]
    pub unsafe fn is_joining(ep: uct_ep_h) -> bool {
        // SAFETY: the caller's promise.
        unsafe { Ep::of(ep) }.0.is_joining.get()
    }

    /// # Safety
    /// As for [`Self::of`].
    #[inline(always)]
    unsafe fn parts(ep: uct_ep_h) -> (&'a Ep, &'a Iface<Q>) {
        // SAFETY: the caller's promise.
        unsafe { (Ep::of(ep).0, Iface::of(Ep::of(ep).1)) }
    }

    /// The endpoint, known to the core. A forked child gets a refusal.
    ///
    /// # Safety
    /// `ep` is a live endpoint on an interface with this data path, which only this thread uses.
    #[inline(always)]
    pub unsafe fn of(ep: uct_ep_h) -> Outcome<Self> {
        // SAFETY: the caller's promise.
        let (ep, iface) = unsafe { Self::parts(ep) };
        let iface = iface.enter().ok_or(UCS_ERR_REJECTED)?;
        if ep.id.get() == EndpointId::NONE {
            iface.empty_inbox();
        }
        Ok(Self { iface, id: ep.id.get(), is_joining: &ep.is_joining })
    }

    #[inline(always)]
    pub fn common(&self) -> &'a Common {
        self.iface.common()
    }

    /// Starts an operation, and turns a refusal into its status.
    #[inline(always)]
    pub fn start<T>(
        &self,
        operation: impl FnOnce(&mut Core<Port<Q>>, EndpointId) -> Result<T, Refusal>,
    ) -> Outcome<T> {
        self.iface.with_core(|core| operation(core, self.id)).map_err(|refusal| refused(&self.iface, refusal))
    }

    /// The same for one that may begin or end a burst.
    #[inline(always)]
    pub fn start_joinable<T>(
        &self,
        operation: impl FnOnce(&mut Core<Port<Q>>, EndpointId) -> Result<T, Refusal>,
    ) -> Outcome<T> {
        self.start(
            #[inline(always)]
            |core, id| operation(core, id).inspect(|_| self.is_joining.set(core.is_in_burst())),
        )
    }

    /// Runs something that may leave work for the next progress call.
    pub fn defer<T>(&self, action: impl FnOnce(&mut Core<Port<Q>>, EndpointId) -> T) -> T {
        let result = self.iface.with_core(|core| action(core, self.id));
        self.iface.wake_for_deferred_work();
        result
    }
}

#[cold]
#[inline(never)]
fn refused<Q: DataPath>(iface: &Inside<'_, Q>, refusal: Refusal) -> ucs_status_t {
    match refusal {
        Refusal::NoResource => {
            iface.wake_for_deferred_work();
            UCS_ERR_NO_RESOURCE
        }
        Refusal::Failed(error) => status::of_error(error),
        Refusal::TooLong(limit) => iface.common().reject(
            UCS_ERR_INVALID_PARAM,
            format_args!(
                "the message length is above the {limit} bytes that both sides take; split it, or check \
                 UCX_SRD_SEG_SIZE"
            ),
        ),
        Refusal::Unsupported => iface.common().reject(
            UCS_ERR_UNSUPPORTED,
            "the peer lacks this kind of RDMA, or atomics; give both sides the same UCX_SRD_RDMA_READ, UCX_SRD_RDMA_WRITE and UCX_SRD_BACKGROUND",
        ),
    }
}

/// UCP may call this on its async thread, so it keeps off the core. Every path index shares the
/// peer's connection, since the device itself spreads packets over the fabric's paths.
pub unsafe extern "C" fn create(params: *const uct_ep_params_t, handle: *mut uct_ep_h) -> ucs_status_t {
    run(|| {
        // SAFETY: UCX passes parameters that name our interface.
        let (iface, common, peer) =
            unsafe { ((*params).iface, Common::of((*params).iface), reach::peer_of_new_endpoint(params)) };
        let peer = peer
            .map_err(|reason| common.reject(UCS_ERR_UNREACHABLE, format_args!("cannot connect: {reason}")))?;
        let address_handle = common.device.address_handle(peer.identity.gid).map_err(|error| {
            common.announce(None);
            log::limited(&common.errors, Topic::AddressHandle, UCS_LOG_LEVEL_ERROR, &error);
            status::of_problem(&error.problem)
        })?;
        let base = UnsafeCell::new(BaseEp { iface, stats: ptr::null_mut() });
        let ep = Box::into_raw(Box::new(Ep {
            base,
            id: Cell::new(EndpointId::NONE),
            is_joining: Cell::new(false),
            has_queued: AtomicBool::new(false),
            peer,
        }));
        // SAFETY: the box starts with room for the base, and UCX passes an output.
        unsafe {
            let (class, mut built) = (common.host.variables.uct_base_ep_t_class, 1);
            let status = (common.host.functions.uct_base_ep_t_init)(ep.cast(), class, &mut built, iface);
            if status != UCS_OK {
                (common.host.functions.ucs_class_call_cleanup_chain)(class, ep.cast(), built);
                drop(Box::from_raw(ep));
                return Err(status);
            }
            *handle = ep.cast();
        }
        common.announce(Some((ep, address_handle)));
        Ok(UCS_OK)
    })
}

pub unsafe extern "C" fn destroy<Q: DataPath>(ep: uct_ep_h) {
    // SAFETY: `create` boxed it, and UCX is done with it.
    guard((), || unsafe {
        let Ok(target) = Target::<Q>::of(ep) else { return };
        let host = target.common().host;
        proto::destroy_endpoint(&target.iface, target.id);
        target.iface.wake_for_deferred_work();
        (host.functions.ucs_class_call_cleanup_chain)(host.variables.uct_base_ep_t_class, ep.cast(), -1);
        drop(Box::from_raw(ep.cast::<Ep>()));
    });
}

pub unsafe extern "C" fn pending_add<Q: DataPath>(
    ep: uct_ep_h,
    request: *mut uct_pending_req_t,
    _flags: c_uint,
) -> ucs_status_t {
    run(|| {
        // SAFETY: UCX passes our endpoint.
        let target = unsafe { Target::<Q>::of(ep) }.map_err(|_| UCS_ERR_BUSY)?;
        let request = token(request).ok_or(UCS_ERR_INVALID_PARAM)?;
        // SAFETY: as above.
        unsafe { Ep::of(ep) }.0.has_queued.store(true, Relaxed);
        Ok(if target.defer(|core, id| core.add_pending(id, request)) { UCS_OK } else { UCS_ERR_BUSY })
    })
}

pub unsafe extern "C" fn pending_purge<Q: DataPath>(
    ep: uct_ep_h,
    callback: uct_pending_purge_callback_t,
    argument: *mut c_void,
) {
    // SAFETY: UCX passes our endpoint. The callback may destroy it, so the requests come off first.
    guard((), || unsafe {
        if !Ep::of(ep).0.has_queued.swap(false, Relaxed) {
            return;
        }
        let Ok(target) = Target::<Q>::of(ep) else { return };
        // The request that is running may yet go back into the queue.
        Ep::of(ep).0.has_queued.store(target.common().progressing.get(), Relaxed);
        for request in target.defer(Core::take_pending) {
            if let Some(callback) = callback {
                callback(pointer(request), argument);
            }
        }
    });
}

fn of_flushed(flushed: Flushed) -> ucs_status_t {
    if flushed == Flushed::Done { UCS_OK } else { UCS_INPROGRESS }
}

/// A completed write is in the target's memory, so a local and a remote flush are the same.
pub unsafe extern "C" fn flush<Q: DataPath>(
    ep: uct_ep_h,
    flags: c_uint,
    comp: *mut uct_completion_t,
) -> ucs_status_t {
    run(|| {
        // SAFETY: UCX passes our endpoint.
        let Ok(target) = (unsafe { Target::<Q>::of(ep) }) else { return Ok(UCS_OK) };
        if flags & UCT_FLUSH_FLAG_CANCEL != 0 {
            return Ok(of_flushed(target.defer(|core, id| core.cancel(id, token(comp)))));
        }
        target.start(|core, id| core.flush(id, token(comp))).map(of_flushed)
    })
}

pub unsafe extern "C" fn fence<Q: DataPath>(ep: uct_ep_h, _flags: c_uint) -> ucs_status_t {
    run(|| {
        // SAFETY: UCX passes our endpoint.
        unsafe { Target::<Q>::of(ep) }?.defer(Core::fence);
        Ok(UCS_OK)
    })
}

pub unsafe extern "C" fn check<Q: DataPath>(
    ep: uct_ep_h,
    flags: c_uint,
    comp: *mut uct_completion_t,
) -> ucs_status_t {
    run(|| {
        // SAFETY: UCX passes our endpoint.
        let target = unsafe { Target::<Q>::of(ep) }?;
        if flags != 0 {
            return Err(target.common().reject(UCS_ERR_INVALID_PARAM, "ep_check has no flags; pass 0"));
        }
        target
            .defer(|core, id| core.check(id, token(comp)))
            .map(of_flushed)
            .map_err(|it| refused(&target.iface, it))
    })
}

pub unsafe extern "C" fn invalidate<Q: DataPath>(ep: uct_ep_h) -> ucs_status_t {
    run(|| {
        // SAFETY: UCX passes our endpoint.
        unsafe { Target::<Q>::of(ep) }?.defer(Core::invalidate);
        Ok(UCS_OK)
    })
}
