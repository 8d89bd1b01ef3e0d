//! The size of the heap.

/// Bytes that `malloc` has handed out. `mallinfo2` would not link on glibc before 2.33.
pub fn heap() -> usize {
    // SAFETY: the call only reads the allocator's totals.
    let totals = unsafe { libc::mallinfo() };
    (totals.uordblks as u32).wrapping_add(totals.hblkhd as u32) as usize
}
