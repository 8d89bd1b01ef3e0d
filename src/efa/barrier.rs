//! Orders the CPU's accesses to the rings as the device sees them. Rust's own fences order them
//! only between CPUs, and not at all for write-combining memory.

use std::arch::asm;
#[cfg(target_arch = "x86_64")]
use std::sync::atomic::{Ordering, compiler_fence};

#[cfg(not(any(target_arch = "x86_64", target_arch = "aarch64")))]
compile_error!("EFA hosts are x86-64 or aarch64");

/// Finishes all earlier stores, write-combined ones too. It goes before the first entry of a batch,
/// so that the entry cannot overtake the previous doorbell or its own payload, and after the last.
#[inline(always)]
pub fn flush_writes() {
    // SAFETY: a barrier changes no state.
    unsafe {
        #[cfg(target_arch = "x86_64")]
        asm!("sfence", options(nostack, preserves_flags));
        #[cfg(target_arch = "aarch64")]
        asm!("dsb st", options(nostack, preserves_flags));
    }
}

/// Orders stores to host memory before a doorbell.
#[inline(always)]
pub fn to_device() {
    #[cfg(target_arch = "x86_64")]
    compiler_fence(Ordering::Release);
    #[cfg(target_arch = "aarch64")]
    // SAFETY: a barrier changes no state.
    unsafe {
        asm!("dmb oshst", options(nostack, preserves_flags));
    }
}

/// Orders a load before later loads and stores: a completion's phase before the rest of it and the
/// payload, and all of it before the doorbell that gives its place back.
#[inline(always)]
pub fn from_device() {
    #[cfg(target_arch = "x86_64")]
    compiler_fence(Ordering::Acquire);
    #[cfg(target_arch = "aarch64")]
    // SAFETY: a barrier changes no state.
    unsafe {
        asm!("dmb oshld", options(nostack, preserves_flags));
    }
}

/// Orders a doorbell before a later look at the completion queue.
#[inline(always)]
pub fn full() {
    // SAFETY: a barrier changes no state.
    unsafe {
        #[cfg(target_arch = "x86_64")]
        asm!("mfence", options(nostack, preserves_flags));
        #[cfg(target_arch = "aarch64")]
        asm!("dsb sy", options(nostack, preserves_flags));
    }
}

/// Stores 64 bytes to the send queue, whole and in ascending order, so that they combine.
///
/// # Safety
/// `target` is 64 writable bytes, aligned to 8.
#[inline(always)]
pub unsafe fn store_line(target: *mut u64, words: [u64; 8]) {
    #[cfg(target_arch = "x86_64")]
    for (index, word) in words.into_iter().enumerate() {
        // SAFETY: this is one of the eight aligned, writable words that the caller names.
        unsafe { target.add(index).write_volatile(word) };
    }
    #[cfg(target_arch = "aarch64")]
    // SAFETY: the store covers just the caller's 64 writable bytes, and both types are plain bytes of that size.
    unsafe {
        let [a, b, c, d]: [std::arch::aarch64::uint64x2_t; 4] = std::mem::transmute(words);
        asm!(
            "st1 {{v0.2d, v1.2d, v2.2d, v3.2d}}, [{target}]",
            target = in(reg) target, in("v0") a, in("v1") b, in("v2") c, in("v3") d,
            options(nostack, preserves_flags),
        );
    }
}
