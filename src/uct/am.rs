//! Active messages.

use std::ffi::{c_uint, c_void};

use efa_io::wqe::{Payload, Prefixed};
use uct_abi::sys::*;

use super::callbacks::token;
use super::endpoint::Target;
use super::iface::Common;
use super::rma::local_range;
use super::status::{Outcome, run};
use super::{array, bytes};
use crate::efa::DataPath;
use crate::proto::wire::MESSAGE_IDS;

/// Pieces of the caller's host memory.
struct Gathered<'a> {
    pieces: &'a [uct_iov_t],
    length: usize,
}

impl Payload for Gathered<'_> {
    #[inline(always)]
    fn length(&self) -> usize {
        self.length
    }

    #[inline(always)]
    fn copy_to(&self, mut target: &mut [u8]) {
        for piece in self.pieces {
            // SAFETY: `short_iov` was given this memory, and has not returned.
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
    target.start(|core, endpoint| core.send(endpoint, id, payload)).map(|()| UCS_OK)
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
        let message = Prefixed(header, bytes(payload, length as usize));
        Target::<Q>::attempt(ep, |core, endpoint| {
            id < MESSAGE_IDS && core.try_send_inline(endpoint, id, &message)
        })
        .unwrap_or_else(|| short_in_full::<Q>(ep, id, header, payload, length))
    }
}

/// Apart, so that the inline path above stays small.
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
        let pieces = array(iov, count);
        let message =
            Gathered { pieces, length: pieces.iter().map(piece_length).fold(0, usize::saturating_add) };
        Target::<Q>::attempt(ep, |core, endpoint| {
            id < MESSAGE_IDS && core.try_send_inline(endpoint, id, &message)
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
        target.start(|core, _| core.commit_message(reservation, id, length))?;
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
        // SAFETY: as above.
        match unsafe { local_range(common, "am_zcopy", pieces, common.limits.message) }? {
            Some(data) => target
                .start(|core, endpoint| core.send_zero_copy(endpoint, id, header, data, token(comp)))
                .map(|()| UCS_INPROGRESS),
            None => send_header_alone(&target, id, header),
        }
    })
}

#[cold]
#[inline(never)]
fn send_header_alone<Q: DataPath>(target: &Target<'_, Q>, id: u8, header: &[u8]) -> Outcome {
    send(target, id, header)
}
