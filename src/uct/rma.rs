//! Put and get.

use std::ffi::{c_uint, c_void};
use std::ops::Range;

use arrayvec::ArrayVec;
use efa_io::sq::Buffer;
use efa_io::wqe::{Rdma, Remote};
use uct_abi::sys::*;
use zerocopy::IntoBytes;

use super::am::piece_length;
use super::common::Common;
use super::completion::token;
use super::endpoint::Target;
use super::registration::Registration;
use super::status::{Outcome, run};
use super::{array, bytes};
use crate::efa::DataPath;
use crate::proto::{Fetch, MAX_SCATTER, Transfer};

#[inline(always)]
fn remote(address: u64, key: uct_rkey_t) -> Remote {
    Remote { address, key: key as u32 }
}

/// The one piece of a zero-copy operation, unless it is empty.
///
/// # Safety
/// The piece's handle is null or a live registration of ours.
#[inline(always)]
pub unsafe fn local_range(
    common: &Common,
    operation: &'static str,
    pieces: &[uct_iov_t],
    limit: usize,
    is_written: bool,
) -> Outcome<Option<Buffer>> {
    match pieces {
        // SAFETY: the caller's promise.
        [piece] => unsafe {
            registered(common, operation, piece.buffer, piece_length(piece), piece.memh, limit, is_written)
        },
        [] => Ok(None),
        _ => Err(reject_count(common, operation, pieces.len(), 1)),
    }
}

/// Checks a range against its registration, since the device may stop the queue pair for a bad one.
///
/// # Safety
/// `memh` is null or a live registration of ours.
#[inline(always)]
unsafe fn registered(
    common: &Common,
    operation: &'static str,
    start: *mut c_void,
    length: usize,
    memh: uct_mem_h,
    limit: usize,
    is_written: bool,
) -> Outcome<Option<Buffer>> {
    if length == 0 {
        return Ok(None);
    }
    common.check_length(operation, length, limit)?;
    // SAFETY: the caller's promise.
    let registration = unsafe { memh.cast::<Registration>().as_ref() };
    let region = registration.and_then(|it| if is_written { it.writable() } else { Some(it.region()) });
    let range = region.and_then(|region| region.range(start as u64, length as u32));
    range.map(Some).ok_or_else(|| reject_range(common, operation, start, length, registration))
}

#[cold]
#[inline(never)]
fn reject_range(
    common: &Common,
    operation: &str,
    start: *mut c_void,
    length: usize,
    registration: Option<&Registration>,
) -> ucs_status_t {
    let problem = match registration.map(Registration::region) {
        Some(region) if region.range(start as u64, length as u32).is_some() => {
            "are registered read-only; read into writable memory".into()
        }
        Some(region) => {
            let Range { start, end } = region.bounds();
            format!("are outside their registered region, {start:#x} to {end:#x}; register the whole range")
        }
        None => "have no memory handle; register the whole range".into(),
    };
    common.reject(
        UCS_ERR_INVALID_PARAM,
        format_args!("the {length} bytes at {start:p} of {operation} {problem}"),
    )
}

#[cold]
#[inline(never)]
pub fn reject_count(common: &Common, operation: &str, count: usize, limit: usize) -> ucs_status_t {
    common.reject(
        UCS_ERR_INVALID_PARAM,
        format_args!("{operation} has {count} elements, and the limit is {limit}; split the list"),
    )
}

pub unsafe extern "C" fn put_short<Q: DataPath>(
    ep: uct_ep_h,
    data: *const c_void,
    length: c_uint,
    address: u64,
    key: uct_rkey_t,
) -> ucs_status_t {
    // SAFETY: UCX passes our endpoint and the caller's bytes.
    unsafe {
        if Target::<Q>::is_joining(ep) {
            return put_short_joined::<Q>(ep, data, length, address, key);
        }
        Target::<Q>::attempt(ep, |core, id| {
            core.try_put_inline(id, remote(address, key), bytes(data, length as usize))
        })
        .unwrap_or_else(|| put_short_in_full::<Q>(ep, data, length, address, key))
    }
}

/// Each further path is a function of its own, so that the first saves no registers for it.
#[inline(never)]
unsafe extern "C" fn put_short_joined<Q: DataPath>(
    ep: uct_ep_h,
    data: *const c_void,
    length: c_uint,
    address: u64,
    key: uct_rkey_t,
) -> ucs_status_t {
    // SAFETY: UCX passes our endpoint and the caller's bytes.
    unsafe {
        let is_short = length as usize <= Common::of((*ep).iface).limits.short_put;
        Target::<Q>::attempt(ep, |core, id| {
            is_short && core.try_join_put(id, remote(address, key), bytes(data, length as usize))
        })
        .unwrap_or_else(|| put_short_in_full::<Q>(ep, data, length, address, key))
    }
}

#[inline(never)]
unsafe extern "C" fn put_short_in_full<Q: DataPath>(
    ep: uct_ep_h,
    data: *const c_void,
    length: c_uint,
    address: u64,
    key: uct_rkey_t,
) -> ucs_status_t {
    run(|| {
        // SAFETY: as above.
        let (target, data) = unsafe { (Target::<Q>::of(ep)?, bytes(data, length as usize)) };
        target.common().check_length("put_short", data.len(), target.common().limits.short_put)?;
        target.start_joinable(|core, id| core.put(id, remote(address, key), data)).map(|()| UCS_OK)
    })
}

pub unsafe extern "C" fn put_bcopy<Q: DataPath>(
    ep: uct_ep_h,
    pack: uct_pack_callback_t,
    argument: *mut c_void,
    address: u64,
    key: uct_rkey_t,
) -> isize {
    // SAFETY: UCX passes our endpoint.
    unsafe {
        if Target::<Q>::is_joining(ep) {
            put_bcopy_joined::<Q>(ep, pack, argument, address, key)
        } else {
            put_bcopy_in_full::<Q>(ep, pack, argument, address, key)
        }
    }
}

/// A put that continues the open entry is packed aside, and needs no slot or buffer of its own.
#[inline(never)]
unsafe extern "C" fn put_bcopy_joined<Q: DataPath>(
    ep: uct_ep_h,
    pack: uct_pack_callback_t,
    argument: *mut c_void,
    address: u64,
    key: uct_rkey_t,
) -> isize {
    #[inline(never)]
    fn alone<Q: DataPath>(target: &Target<'_, Q>, remote: Remote, data: &[u8]) -> Outcome<()> {
        target.start_joinable(|core, id| core.put(id, remote, data))
    }
    run(|| {
        // SAFETY: as above.
        let (target, remote) = (unsafe { Target::<Q>::of(ep) }?, remote(address, key));
        let (common, id) = (target.common(), target.id);
        let continues = target.iface.with_core(|core| core.continues_put(id, remote));
        let Some((pack, mut scratch)) =
            pack.filter(|_| continues).and_then(|it| Some((it, common.scratch.take()?)))
        else {
            // SAFETY: as above.
            return Ok(unsafe { put_bcopy_in_full::<Q>(ep, pack, argument, address, key) });
        };
        // SAFETY: it holds the `max_bcopy` bytes that the callback may write.
        let length = unsafe { pack(scratch.as_mut_ptr().cast(), argument) };
        let started = common.check_length("put_bcopy", length, common.limits.segment.into()).and_then(|()| {
            let data = &scratch.as_bytes()[..length];
            let joins = target.iface.with_core(
                #[inline(always)]
                |core| core.try_join_put(id, remote, data),
            );
            if joins { Ok(()) } else { alone(&target, remote, data) }
        });
        common.scratch.set(Some(scratch));
        started.map(|()| length as isize)
    })
}

#[inline(never)]
unsafe extern "C" fn put_bcopy_in_full<Q: DataPath>(
    ep: uct_ep_h,
    pack: uct_pack_callback_t,
    argument: *mut c_void,
    address: u64,
    key: uct_rkey_t,
) -> isize {
    run(|| {
        // SAFETY: as above.
        let (target, pack) = (unsafe { Target::<Q>::of(ep) }?, pack.ok_or(UCS_ERR_INVALID_PARAM)?);
        let reservation = target.start(|core, id| core.reserve_put(id))?;
        let buffer = target.iface.with_core(|core| core.reserved_bytes(reservation).as_mut_ptr());
        // SAFETY: the buffer is reserved, and holds the `max_bcopy` bytes that the callback may write.
        let length = unsafe { pack(buffer.cast(), argument) };
        target.start_joinable(|core, _| core.commit_put(reservation, remote(address, key), length))?;
        Ok(length as isize)
    })
}

pub unsafe extern "C" fn get_bcopy<Q: DataPath>(
    ep: uct_ep_h,
    unpack: uct_unpack_callback_t,
    argument: *mut c_void,
    length: usize,
    address: u64,
    key: uct_rkey_t,
    comp: *mut uct_completion_t,
) -> ucs_status_t {
    run(|| {
        // SAFETY: UCX passes our endpoint.
        let (target, unpack) = (unsafe { Target::<Q>::of(ep) }?, unpack.ok_or(UCS_ERR_INVALID_PARAM)?);
        if length == 0 {
            return Ok(UCS_OK);
        }
        target.common().check_length("get_bcopy", length, target.common().limits.segment.into())?;
        let fetch =
            Fetch { unpack: [unpack as *mut c_void, argument].map(|it| it.expose_provenance()), length };
        target
            .start(|core, id| core.fetch(id, remote(address, key), fetch, token(comp)))
            .map(|()| UCS_INPROGRESS)
    })
}

const fn direction(write: bool) -> (Rdma, &'static str) {
    if write { (Rdma::Write, "put_zcopy") } else { (Rdma::Read, "get_zcopy") }
}

/// An empty put still goes to the peer's device, so that it notices a dead peer.
#[cold]
#[inline(never)]
fn empty<Q: DataPath>(target: &Target<'_, Q>, direction: Rdma) -> Outcome {
    if direction == Rdma::Write {
        target.start(|core, id| core.send_noop(id, None)).map(|()| UCS_OK)
    } else {
        Ok(UCS_OK)
    }
}

pub unsafe extern "C" fn zcopy<Q: DataPath, const WRITE: bool>(
    ep: uct_ep_h,
    iov: *const uct_iov_t,
    count: usize,
    address: u64,
    key: uct_rkey_t,
    comp: *mut uct_completion_t,
) -> ucs_status_t {
    let (direction, name) = direction(WRITE);
    run(|| {
        // SAFETY: UCX passes our endpoint.
        let target = unsafe { Target::<Q>::of(ep) }?;
        // SAFETY: UCX passes the caller's pieces, registered with our domain.
        let local = unsafe {
            local_range(target.common(), name, array(iov, count), target.common().limits.rdma, !WRITE)
        }?;
        let Some(local) = local else { return empty(&target, direction) };
        let transfer = Transfer { local, remote: remote(address, key) };
        target.start(|core, id| core.transfer(id, direction, transfer, token(comp))).map(|()| UCS_INPROGRESS)
    })
}

pub unsafe extern "C" fn scatter<Q: DataPath, const WRITE: bool>(
    ep: uct_ep_h,
    buffers: *const *mut c_void,
    lengths: *const usize,
    handles: *const uct_mem_h,
    addresses: *const u64,
    keys: *const uct_rkey_t,
    repeats: *const usize,
    _strides: *const usize,
    count: usize,
    comp: *mut uct_completion_t,
) -> ucs_status_t {
    let (direction, name) = direction(WRITE);
    // SAFETY: UCX passes our endpoint, and arrays of `count` elements registered with our domain.
    run(|| unsafe {
        let target = Target::<Q>::of(ep)?;
        let common = target.common();
        if count > MAX_SCATTER {
            return Err(reject_count(common, "the scatter-gather list", count, MAX_SCATTER));
        }
        if !repeats.is_null() && array(repeats, count).iter().any(|&repeat| repeat != 1) {
            return Err(common.reject(
                UCS_ERR_UNSUPPORTED,
                "a scatter-gather element repeats with a stride; list each block",
            ));
        }
        let mut transfers = ArrayVec::<Transfer, MAX_SCATTER>::new();
        for index in 0..count {
            let local = registered(
                common,
                name,
                *buffers.add(index),
                *lengths.add(index),
                *handles.add(index),
                common.limits.rdma,
                !WRITE,
            )?;
            transfers.extend(
                local
                    .map(|local| Transfer { local, remote: remote(*addresses.add(index), *keys.add(index)) }),
            );
        }
        if transfers.is_empty() {
            return empty(&target, direction);
        }
        target.start(|core, id| core.scatter(id, direction, &transfers, token(comp)))?;
        target.iface.wake_for_deferred_work();
        Ok(UCS_INPROGRESS)
    })
}
