//! The memfd that holds every ring and doorbell of this process.
//!
//! Command descriptors are copies of it, so libefa's `mmap` keys are plain offsets.

use std::{
    io,
    os::fd::{AsRawFd, OwnedFd},
    sync::{Arc, atomic::AtomicU32},
};

use efa_fabric::wire::{RingFile, Rings};
use rustix::{
    fs::{FallocateFlags, MemfdFlags, SeekFrom, fallocate, ftruncate, memfd_create, seek},
    io::Errno,
};

/// The file position of every command descriptor, by which it is recognised.
pub const MARK: u64 = 0xefa << 28;
/// The file starts with this many send doorbells, side by side so that a look at all is cheap.
const DOORBELLS: usize = 1 << 16;

pub struct Memory {
    file: OwnedFd,
    doorbells: Rings,
    /// Offsets are never reused, so a stale mapping cannot reach a new ring.
    end: u64,
}

impl Memory {
    pub fn new() -> io::Result<Self> {
        let file = memfd_create("efa-sim", MemfdFlags::CLOEXEC)?;
        let end = 4 * DOORBELLS;
        ftruncate(&file, end as u64)?;
        seek(&file, SeekFrom::Start(MARK))?;
        Ok(Self { doorbells: Rings::map(&file, 0, end)?, file, end: end as u64 })
    }

    pub fn command_descriptor(&self) -> Result<OwnedFd, Errno> {
        rustix::io::fcntl_dupfd_cloexec(&self.file, 0)
    }

    #[inline]
    pub fn doorbell(&self, key: usize) -> &AtomicU32 {
        self.doorbells.word(4 * key)
    }

    /// The offset in the file of a send doorbell.
    pub fn doorbell_offset(key: usize) -> Result<u64, Errno> {
        if key < DOORBELLS { Ok(4 * key as u64) } else { Err(Errno::NOMEM) }
    }

    /// A control page and `bytes` of rings, all zero.
    pub fn allocate(&mut self, bytes: usize, serial: u64) -> Result<(RingFile, Arc<Rings>), Errno> {
        let length = Rings::start() + bytes.next_multiple_of(Rings::start());
        let range = RingFile { fd: self.file.as_raw_fd(), offset: self.end, length: length as u64, serial };
        ftruncate(&self.file, self.end + range.length)?;
        self.end += range.length;
        let rings = Rings::map(&self.file, range.offset, length).map_err(|_| Errno::NOMEM)?;
        Ok((range, Arc::new(rings)))
    }

    /// Zeroes a range and frees its pages.
    pub fn clear(&self, range: &RingFile) {
        let _ = fallocate(
            &self.file,
            FallocateFlags::PUNCH_HOLE | FallocateFlags::KEEP_SIZE,
            range.offset,
            range.length,
        );
    }
}
