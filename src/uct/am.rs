//! Active messages.

use std::ffi::{c_uint, c_void};

use arrayvec::ArrayVec;
use efa_io::wqe::{Payload, Prefixed};
use uct_abi::sys::*;
use uct_abi::wireup;

use super::common::Common;
use super::completion::token;
use super::endpoint::Target;
use super::registration::Registration;
use super::rma::{local_range, reject_count};
use super::status::{Outcome, run};
use super::{array, bytes};
use crate::efa::DataPath;
use crate::proto::wire::MESSAGE_IDS;
use crate::proto::{Core, Framed};

/// Most pieces in `am_zcopy`. UCP gives its active messages the short path only with three.
pub const MAX_PIECES: usize = 3;

/// Pieces of the caller's host memory.
struct Gathered<'a> {
    header: &'a [u8],
    pieces: &'a [uct_iov_t],
    length: usize,
}

impl<'a> Gathered<'a> {
    #[inline(always)]
    fn new(header: &'a [u8], pieces: &'a [uct_iov_t]) -> Self {
        Self {
            header,
            pieces,
            length: pieces.iter().map(piece_length).fold(header.len(), usize::saturating_add),
        }
    }
}

impl Payload for Gathered<'_> {
    #[inline(always)]
    fn length(&self) -> usize {
        self.length
    }

    #[inline(always)]
    fn copy_to(&self, target: &mut [u8]) {
        self.header.copy_to(target);
        let mut target = &mut target[self.header.len()..];
        for piece in self.pieces {
            // SAFETY: this is host memory of a call that has not returned.
            let piece = unsafe { bytes(piece.buffer, piece_length(piece)) };
            piece.copy_to(target);
            target = &mut target[piece.len()..];
        }
    }
}

/// Like UCX's own transports, this takes the items of a piece to be adjacent.
#[inline(always)]
pub fn piece_length(piece: &uct_iov_t) -> usize {
    piece.length.saturating_mul(piece.count as usize)
}

#[inline(always)]
fn check_id(common: &Common, id: u8) -> Outcome<()> {
    #[cold]
    #[inline(never)]
    fn reject(common: &Common, id: u8) -> ucs_status_t {
        common.reject(
            UCS_ERR_INVALID_PARAM,
            format_args!("active message id {id} is invalid; use one below {MESSAGE_IDS}"),
        )
    }
    if id < MESSAGE_IDS { Ok(()) } else { Err(reject(common, id)) }
}

#[inline(always)]
fn send<Q: DataPath>(target: &Target<'_, Q>, id: u8, payload: &(impl Payload + ?Sized)) -> Outcome {
    check_id(target.common(), id)?;
    target.start_joinable(|core, endpoint| core.send(endpoint, id, payload)).map(|()| UCS_OK)
}

pub unsafe extern "C" fn short<Q: DataPath>(
    ep: uct_ep_h,
    id: u8,
    header: u64,
    payload: *const c_void,
    length: c_uint,
) -> ucs_status_t {
    // SAFETY: UCX passes our endpoint and the caller's bytes.
    unsafe {
        if Target::<Q>::is_joining(ep) {
            return short_joined::<Q>(ep, id, header, payload, length);
        }
        let message = Prefixed(header, bytes(payload, length as usize));
        Target::<Q>::attempt(ep, |core, endpoint| {
            id < MESSAGE_IDS && core.try_send_inline(endpoint, id, &message)
        })
        .unwrap_or_else(|| short_in_full::<Q>(ep, id, header, payload, length))
    }
}

/// Each further path is a function of its own, so that the first saves no registers for it.
#[inline(never)]
unsafe extern "C" fn short_joined<Q: DataPath>(
    ep: uct_ep_h,
    id: u8,
    header: u64,
    payload: *const c_void,
    length: c_uint,
) -> ucs_status_t {
    // SAFETY: as above.
    unsafe {
        let message = Prefixed(header, bytes(payload, length as usize));
        Target::<Q>::attempt(
            ep,
            #[inline(always)]
            |core, endpoint| id < MESSAGE_IDS && core.try_join_message(endpoint, id, &message),
        )
        .unwrap_or_else(|| short_in_full::<Q>(ep, id, header, payload, length))
    }
}

#[inline(never)]
unsafe extern "C" fn short_in_full<Q: DataPath>(
    ep: uct_ep_h,
    id: u8,
    header: u64,
    payload: *const c_void,
    length: c_uint,
) -> ucs_status_t {
    // SAFETY: as above.
    run(|| unsafe { send(&Target::<Q>::of(ep)?, id, &Prefixed(header, bytes(payload, length as usize))) })
}

pub unsafe extern "C" fn short_iov<Q: DataPath>(
    ep: uct_ep_h,
    id: u8,
    iov: *const uct_iov_t,
    count: usize,
) -> ucs_status_t {
    // SAFETY: UCX passes our endpoint and the caller's pieces.
    unsafe {
        let message = Gathered::new(&[], array(iov, count));
        Target::<Q>::attempt(ep, |core, endpoint| {
            id < MESSAGE_IDS
                && (core.try_send_inline(endpoint, id, &message)
                    || core.try_join_message(endpoint, id, &message))
        })
        .unwrap_or_else(|| run(|| send(&Target::<Q>::of(ep)?, id, &message)))
    }
}

pub unsafe extern "C" fn bcopy<Q: DataPath>(
    ep: uct_ep_h,
    id: u8,
    pack: uct_pack_callback_t,
    argument: *mut c_void,
    flags: c_uint,
) -> isize {
    run(|| {
        // SAFETY: UCX passes our endpoint.
        let (target, pack) = (unsafe { Target::<Q>::of(ep) }?, pack.ok_or(UCS_ERR_INVALID_PARAM)?);
        check_id(target.common(), id)?;
        let is_keepalive = flags & UCT_SEND_FLAG_PEER_CHECK != 0;
        let reservation = target.start(|core, endpoint| {
            if is_keepalive { core.reserve_keepalive(endpoint) } else { core.reserve_message(endpoint) }
        })?;
        let buffer = target.iface.with_core(|core| core.reserved_bytes(reservation).as_mut_ptr());
        // SAFETY: the buffer is reserved, and holds the `max_bcopy` bytes that the callback may write.
        let length = unsafe { pack(buffer.cast(), argument) };
        // SAFETY: the callback has written that much, and no more than this is read of it.
        let starts_wireup = id == wireup::ID
            && wireup::expects_peer_errors(unsafe { bytes(buffer.cast(), length.min(wireup::PREFIX_LEN)) });
        target.start(|core, _| core.commit_message(reservation, id, length))?;
        // UCP starts its keepalive only once the peer has answered this.
        if starts_wireup && target.common().caller.is_ucp {
            target.defer(Core::guard);
        }
        Ok(length as isize)
    })
}

pub unsafe extern "C" fn zcopy<Q: DataPath>(
    ep: uct_ep_h,
    id: u8,
    header: *const c_void,
    header_length: c_uint,
    iov: *const uct_iov_t,
    count: usize,
    _flags: c_uint,
    comp: *mut uct_completion_t,
) -> ucs_status_t {
    run(|| {
        // SAFETY: UCX passes our endpoint and the caller's header and pieces.
        let (target, header, pieces) =
            unsafe { (Target::<Q>::of(ep)?, bytes(header, header_length as usize), array(iov, count)) };
        let common = target.common();
        check_id(common, id)?;
        common.check_length("am_zcopy header", header.len(), common.limits.header)?;
        if pieces.len() > 1 {
            // SAFETY: UCX passes pieces that are registered with our domain.
            return unsafe { send_pieces(&target, id, header, pieces, comp) };
        }
        // SAFETY: likewise.
        match unsafe { local_range(common, "am_zcopy", pieces, common.limits.zero_copy, false) }? {
            Some(data) => send_framed(&target, id, Framed { header, data, footer: &[] }, comp),
            None => send_copy(&target, id, &Gathered::new(header, &[])),
        }
    })
}

#[inline(always)]
fn send_framed<Q: DataPath>(
    target: &Target<'_, Q>,
    id: u8,
    message: Framed<'_>,
    comp: *mut uct_completion_t,
) -> Outcome {
    target
        .start(|core, endpoint| core.send_zero_copy(endpoint, id, message, token(comp)))
        .map(|()| UCS_INPROGRESS)
}

/// An entry has room for the header and one piece. A short second piece is copied, and so are all if
/// there are more. What the CPU cannot read takes a second packet.
///
/// # Safety
/// Each piece's handle is null or a live registration of ours.
#[inline(never)]
unsafe fn send_pieces<Q: DataPath>(
    target: &Target<'_, Q>,
    id: u8,
    header: &[u8],
    pieces: &[uct_iov_t],
    comp: *mut uct_completion_t,
) -> Outcome {
    let (common, message) = (target.common(), Gathered::new(header, pieces));
    if pieces.len() > MAX_PIECES {
        return Err(reject_count(common, "am_zcopy", pieces.len(), MAX_PIECES));
    }
    common.check_length("am_zcopy", message.length, common.limits.zero_copy)?;
    let mut ranges = ArrayVec::<_, MAX_PIECES>::new();
    let mut is_host = ArrayVec::<_, MAX_PIECES>::new();
    for piece in pieces {
        // SAFETY: the caller's promise, and a piece with a range has a handle.
        unsafe {
            let Some(range) =
                local_range(common, "am_zcopy", std::slice::from_ref(piece), usize::MAX, false)?
            else {
                continue;
            };
            ranges.push(range);
            is_host.push((*piece.memh.cast::<Registration>()).region().is_host_memory());
        }
    }
    match (&ranges[..], &is_host[..]) {
        (&[data], _) => send_framed(target, id, Framed { header, data, footer: &[] }, comp),
        (&[data, last], [_, true]) if last.length <= data.length => {
            // SAFETY: it is the caller's host memory.
            let footer = unsafe {
                bytes(std::ptr::with_exposed_provenance(last.address as usize), last.length as usize)
            };
            send_framed(target, id, Framed { header, data, footer }, comp)
        }
        _ if is_host.iter().all(|&is_host| is_host) => send_copy(target, id, &message),
        _ => {
            target.start(|core, endpoint| core.send_split(endpoint, id, header, &ranges, token(comp)))?;
            target.iface.wake_for_deferred_work();
            Ok(UCS_INPROGRESS)
        }
    }
}

#[inline(never)]
fn send_copy<Q: DataPath>(target: &Target<'_, Q>, id: u8, message: &Gathered<'_>) -> Outcome {
    send(target, id, message)
}
