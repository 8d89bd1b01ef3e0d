//! What a process holds and allocates.

use super::VALGRIND;
use std::{cell::Cell, ffi::c_void, fs};

thread_local! {
    static ALLOCATIONS: Cell<usize> = const { Cell::new(0) };
}

/// Defines allocator functions that count and then call glibc's. They serve every library too.
macro_rules! counted {
    ($($name:ident = $real:ident($($argument:ident: $type:ty),*);)*) => {$(
        #[unsafe(no_mangle)]
        unsafe extern "C" fn $name($($argument: $type),*) -> *mut c_void {
            unsafe extern "C" {
                fn $real($($argument: $type),*) -> *mut c_void;
            }
            ALLOCATIONS.set(ALLOCATIONS.get() + 1);
            // SAFETY: the caller's arguments, unchanged.
            unsafe { $real($($argument),*) }
        }
    )*};
}

counted! {
    malloc = __libc_malloc(size: usize);
    calloc = __libc_calloc(count: usize, size: usize);
    realloc = __libc_realloc(old: *mut c_void, size: usize);
    memalign = __libc_memalign(alignment: usize, size: usize);
}

#[unsafe(no_mangle)]
unsafe extern "C" fn posix_memalign(result: *mut *mut c_void, alignment: usize, size: usize) -> i32 {
    // SAFETY: the caller's arguments, unchanged.
    unsafe {
        *result = memalign(alignment, size);
        if (*result).is_null() { libc::ENOMEM } else { 0 }
    }
}

/// How often this thread allocates during `action`.
pub fn allocations(action: impl FnOnce()) -> usize {
    let before = ALLOCATIONS.get();
    action();
    ALLOCATIONS.get() - before
}

/// Leaves `action` out of the count.
pub fn uncounted<T>(action: impl FnOnce() -> T) -> T {
    let before = ALLOCATIONS.get();
    let result = action();
    ALLOCATIONS.set(before);
    result
}

/// The process's private writable memory and its open descriptors.
#[derive(Debug)]
pub struct Footprint {
    bytes: usize,
    descriptors: usize,
}

impl Footprint {
    pub fn now() -> Self {
        let status = fs::read_to_string("/proc/self/status").unwrap();
        let data = status.lines().find_map(|line| line.strip_prefix("VmData:")).unwrap();
        let kib: usize = data.trim_end_matches("kB").trim().parse().unwrap();
        Self { bytes: kib << 10, descriptors: fs::read_dir("/proc/self/fd").unwrap().count() }
    }

    /// Checks that the process has grown by under 1 MiB, and by no more descriptors than the software
    /// device keeps for its peers. Valgrind holds freed memory back, so there only descriptors count.
    #[track_caller]
    pub fn expect_level(&self) {
        let now = Self::now();
        assert!(*VALGRIND || now.bytes < self.bytes + (1 << 20), "memory grew from {self:?} to {now:?}");
        assert!(now.descriptors <= self.descriptors + 8, "descriptors grew from {self:?} to {now:?}");
    }
}
