//! Atomic operations, on words of 32 and 64 bits.

use efa_io::wqe::Remote;
use uct_abi::sys::*;

use super::completion::token;
use super::endpoint::Target;
use super::status::{Outcome, run};
use crate::efa::DataPath;
use crate::proto::Token;
use crate::proto::atomic::{Atomic, Operator, Width};

/// The operations that can be posted. The swaps only fetch.
pub const POSTED: u64 =
    1 << UCT_ATOMIC_OP_ADD | 1 << UCT_ATOMIC_OP_AND | 1 << UCT_ATOMIC_OP_OR | 1 << UCT_ATOMIC_OP_XOR;
/// Those that can fetch.
pub const FETCHING: u64 = POSTED | 1 << UCT_ATOMIC_OP_SWAP | 1 << UCT_ATOMIC_OP_CSWAP;

pub trait Word: Copy + Default + Into<u64> {
    const WIDTH: Width;
}

impl Word for u32 {
    const WIDTH: Width = Width::Bits32;
}

impl Word for u64 {
    const WIDTH: Width = Width::Bits64;
}

#[inline(always)]
fn operator<Q: DataPath>(target: &Target<'_, Q>, code: uct_atomic_op_t) -> Outcome<Operator> {
    Ok(match code {
        UCT_ATOMIC_OP_ADD => Operator::Add,
        UCT_ATOMIC_OP_AND => Operator::And,
        UCT_ATOMIC_OP_OR => Operator::Or,
        UCT_ATOMIC_OP_XOR => Operator::Xor,
        UCT_ATOMIC_OP_SWAP => Operator::Swap,
        _ => {
            let message =
                format_args!("this call has no atomic operation {code}; use add, and, or, xor or swap");
            return Err(target.common().reject(UCS_ERR_UNSUPPORTED, message));
        }
    })
}

#[inline(always)]
fn atomic<W: Word>(operator: Operator, operand: W, compare: W, address: u64, key: uct_rkey_t) -> Atomic {
    let remote = Remote { address, key: key as u32 };
    Atomic { remote, width: W::WIDTH, operator, operand: operand.into(), compare: compare.into() }
}

#[inline(never)]
fn start<Q: DataPath>(
    target: &Target<'_, Q>,
    atomic: &Atomic,
    result: Option<Token>,
    done: Option<Token>,
) -> Outcome<()> {
    target.start(|core, id| core.atomic(id, atomic, result, done))?;
    // A sleeping worker has to learn of the timer that watches the peer meanwhile.
    target.common().wakeup.poke();
    Ok(())
}

#[inline(always)]
fn start_fetching<Q: DataPath, W>(
    target: &Target<'_, Q>,
    atomic: &Atomic,
    result: *mut W,
    comp: *mut uct_completion_t,
) -> Outcome {
    start(target, atomic, token(result), token(comp)).map(|()| UCS_INPROGRESS)
}

pub unsafe extern "C" fn post<Q: DataPath, W: Word>(
    ep: uct_ep_h,
    code: uct_atomic_op_t,
    value: W,
    address: u64,
    key: uct_rkey_t,
) -> ucs_status_t {
    run(|| {
        // SAFETY: UCX passes our endpoint.
        let target = unsafe { Target::<Q>::of(ep) }?;
        let atomic = atomic(operator(&target, code)?, value, W::default(), address, key);
        start(&target, &atomic, None, None).map(|()| UCS_OK)
    })
}

pub unsafe extern "C" fn fetch<Q: DataPath, W: Word>(
    ep: uct_ep_h,
    code: uct_atomic_op_t,
    value: W,
    result: *mut W,
    address: u64,
    key: uct_rkey_t,
    comp: *mut uct_completion_t,
) -> ucs_status_t {
    run(|| {
        // SAFETY: UCX passes our endpoint.
        let target = unsafe { Target::<Q>::of(ep) }?;
        start_fetching(
            &target,
            &atomic(operator(&target, code)?, value, W::default(), address, key),
            result,
            comp,
        )
    })
}

pub unsafe extern "C" fn compare_swap<Q: DataPath, W: Word>(
    ep: uct_ep_h,
    compare: W,
    swap: W,
    address: u64,
    key: uct_rkey_t,
    result: *mut W,
    comp: *mut uct_completion_t,
) -> ucs_status_t {
    run(|| {
        // SAFETY: UCX passes our endpoint.
        let target = unsafe { Target::<Q>::of(ep) }?;
        start_fetching(&target, &atomic(Operator::CompareSwap, swap, compare, address, key), result, comp)
    })
}
