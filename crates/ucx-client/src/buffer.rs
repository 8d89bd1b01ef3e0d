//! Memory that a device may read and write while the program holds it.

use std::ops::Range;
use std::os::fd::{AsRawFd, BorrowedFd};
use std::{ptr, rc::Rc};

/// A mapping or a part of one, shared by its clones. Its bytes are copied in and out, never borrowed,
/// because a device or another process may change them.
#[derive(Clone)]
pub struct Buffer(Rc<Mapping>);

struct Mapping {
    start: *mut u8,
    len: usize,
    /// The buffer that this is a part of.
    whole: Option<Buffer>,
}

impl Drop for Mapping {
    fn drop(&mut self) {
        if self.whole.is_none() {
            // SAFETY: the mapping is ours, and every user of it holds a clone.
            unsafe { libc::munmap(self.start.cast(), self.len.max(1)) };
        }
    }
}

impl Buffer {
    /// `len` zero bytes.
    pub fn new(len: usize) -> Self {
        Self::map(len, libc::PROT_READ | libc::PROT_WRITE, libc::MAP_PRIVATE | libc::MAP_ANONYMOUS, -1)
    }

    /// A copy of `bytes`.
    pub fn from_bytes(bytes: &[u8]) -> Self {
        let buffer = Self::new(bytes.len());
        buffer.write(0, bytes);
        buffer
    }

    /// The first `len` bytes of a file, mapped so that any access by the CPU faults, as GPU memory is.
    pub fn inaccessible(file: BorrowedFd<'_>, len: usize) -> Self {
        Self::map(len, libc::PROT_NONE, libc::MAP_SHARED, file.as_raw_fd())
    }

    fn map(len: usize, protection: i32, flags: i32, fd: i32) -> Self {
        // SAFETY: a new mapping, at an address that the kernel chooses.
        let start = unsafe { libc::mmap(ptr::null_mut(), len.max(1), protection, flags, fd, 0) };
        assert!(start != libc::MAP_FAILED, "cannot map {len} bytes: {}", std::io::Error::last_os_error());
        Self(Rc::new(Mapping { start: start.cast(), len, whole: None }))
    }

    /// A range as a buffer of its own, which shares the memory.
    pub fn part(&self, range: Range<usize>) -> Self {
        let Span { start, len, .. } = self.span(range);
        Self(Rc::new(Mapping { start, len, whole: Some(self.clone()) }))
    }

    /// The first byte.
    #[inline]
    pub fn as_ptr(&self) -> *mut u8 {
        self.0.start
    }

    /// The first byte, as a peer names it.
    #[inline]
    pub fn address(&self) -> u64 {
        self.0.start as u64
    }

    /// The size in bytes.
    #[inline]
    pub fn size(&self) -> usize {
        self.0.len
    }

    /// A part of the buffer.
    #[inline]
    pub fn span(&self, range: Range<usize>) -> Span<'_> {
        assert!(range.start <= range.end && range.end <= self.size(), "range outside the buffer");
        let start = self.as_ptr().wrapping_add(range.start);
        Span { buffer: self, start, len: range.end - range.start, memh: ptr::null_mut() }
    }

    /// The whole buffer.
    #[inline]
    pub fn all(&self) -> Span<'_> {
        self.span(0..self.size())
    }

    /// Copies `bytes` to `offset`.
    pub fn write(&self, offset: usize, bytes: &[u8]) {
        let span = self.span(offset..offset + bytes.len());
        // SAFETY: the span is inside the mapping, which no reference points into.
        unsafe { ptr::copy_nonoverlapping(bytes.as_ptr(), span.start, span.len) };
    }

    /// Copies a range out.
    pub fn read(&self, range: Range<usize>) -> Vec<u8> {
        let span = self.span(range);
        let mut bytes = vec![0; span.len];
        // SAFETY: the span is inside the mapping.
        unsafe { ptr::copy_nonoverlapping(span.start, bytes.as_mut_ptr(), span.len) };
        bytes
    }

    /// Copies everything out.
    pub fn to_vec(&self) -> Vec<u8> {
        self.read(0..self.size())
    }
}

/// A range of a [`Buffer`], as UCP's operations take it.
#[derive(Clone, Copy)]
pub struct Span<'a> {
    pub(crate) buffer: &'a Buffer,
    pub(crate) start: *mut u8,
    pub(crate) len: usize,
    pub(crate) memh: crate::sys::ucp_mem_h,
}
