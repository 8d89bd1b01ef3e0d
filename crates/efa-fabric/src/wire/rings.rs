//! A shared mapping that other processes change at any time.

use std::{
    io,
    os::fd::AsFd,
    ptr,
    sync::{
        LazyLock,
        atomic::{AtomicU32, Ordering::Relaxed},
    },
};

use rustix::mm::{MapFlags, ProtFlags, mmap, munmap};

/// Offsets in the control page that precedes the rings of a queue pair or completion queue.
pub mod control {
    pub const RQ_DOORBELL: usize = 0x80;
    pub const CQ_DOORBELL: usize = 0xc0;
    /// The last arming write, where doorbells are trapped.
    pub const LAST_ARM: usize = 0x100;
    /// The command number and arm bit of the write that raised the last event.
    pub const FIRED: usize = 0x104;
    /// Send doorbells so far, where they are trapped.
    pub const SQ_RINGS: usize = 0x108;
    /// The most entries that one of them covered since the device last looked.
    pub const SQ_LARGEST_STEP: usize = 0x10c;
    /// Entries written so far, a word for each ring of a completion queue.
    pub const PRODUCED: usize = 0x140;
}

#[derive(Debug)]
pub struct Rings {
    base: *mut u8,
    length: usize,
}

// SAFETY: the mapping belongs to no thread, and safe methods touch it only through atomics.
unsafe impl Send for Rings {}
// SAFETY: as above.
unsafe impl Sync for Rings {}

impl Rings {
    pub fn map(file: impl AsFd, offset: u64, length: usize) -> io::Result<Self> {
        let access = ProtFlags::READ | ProtFlags::WRITE;
        // SAFETY: the kernel picks the address, so nothing is replaced.
        let base = unsafe { mmap(ptr::null_mut(), length, access, MapFlags::SHARED, file, offset) }?;
        Ok(Self { base: base.cast(), length })
    }

    /// Where the first ring starts.
    pub fn start() -> usize {
        static PAGE_SIZE: LazyLock<usize> = LazyLock::new(rustix::param::page_size);
        *PAGE_SIZE
    }

    pub(super) fn base(&self) -> *mut u8 {
        self.base
    }

    #[inline]
    fn words(&self, offset: usize, count: usize) -> &[AtomicU32] {
        assert!(offset.is_multiple_of(4) && offset + 4 * count <= self.length);
        // SAFETY: the range is aligned and mapped for as long as `self` lives.
        unsafe { std::slice::from_raw_parts(self.base.add(offset).cast(), count) }
    }

    #[inline]
    pub fn word(&self, offset: usize) -> &AtomicU32 {
        &self.words(offset, 1)[0]
    }

    #[inline]
    pub fn read(&self, offset: usize, bytes: &mut [u8]) {
        for (word, chunk) in self.words(offset, bytes.len() / 4).iter().zip(bytes.as_chunks_mut().0) {
            *chunk = word.load(Relaxed).to_ne_bytes();
        }
    }

    #[inline]
    pub fn write(&self, offset: usize, bytes: &[u8]) {
        for (word, chunk) in self.words(offset, bytes.len() / 4).iter().zip(bytes.as_chunks().0) {
            word.store(u32::from_ne_bytes(*chunk), Relaxed);
        }
    }
}

impl Drop for Rings {
    fn drop(&mut self) {
        // SAFETY: this is the mapping that `map` made, and no reference into it outlives `self`.
        let _ = unsafe { munmap(self.base.cast(), self.length) };
    }
}
