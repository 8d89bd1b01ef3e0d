//! The C entry points. They translate between UCX and the protocol, and hold no logic of it.
//!
//! UCX calls them under its own contract: the pointers are valid for the call, and one thread at a
//! time uses an interface. The exceptions are the creation of endpoints and the queries, which UCP
//! may run on its async thread, and which therefore keep off the protocol's core.

mod am;
mod atomic;
mod attributes;
mod built_in;
mod callbacks;
mod caller;
mod common;
mod completion;
mod component;
mod config;
mod costs;
mod endpoint;
mod entry;
mod environment;
mod failure;
mod iface;
mod inbox;
mod inside;
mod lent_keys;
mod limits;
mod loans;
mod log;
mod md;
mod nics;
mod observed;
mod open;
mod ops;
mod plugin;
mod published;
mod rdma_core;
mod reach;
mod refusal;
mod registration;
mod rma;
mod settings;
mod status;
mod vfs;

use std::ffi::{c_char, c_void};

/// The name of the component and of its transport.
const NAME: &str = "srd";

/// `text` as a C string in a fixed field, cut if need be.
fn c_name<const N: usize>(text: &str) -> [c_char; N] {
    std::array::from_fn(|index| {
        text.as_bytes().get(index).filter(|_| index < N - 1).map_or(0, |&byte| byte as c_char)
    })
}

/// A caller's array, whose pointer may be null if it is empty.
///
/// # Safety
/// `start` points to `length` elements that do not change during `'a`.
#[inline(always)]
unsafe fn array<'a, T>(start: *const T, length: usize) -> &'a [T] {
    // SAFETY: the caller's promise.
    if length == 0 { &[] } else { unsafe { std::slice::from_raw_parts(start, length) } }
}

/// A caller's bytes.
///
/// # Safety
/// As for [`array()`].
#[inline(always)]
unsafe fn bytes<'a>(start: *const c_void, length: usize) -> &'a [u8] {
    // SAFETY: the caller's promise.
    unsafe { array(start.cast(), length) }
}
