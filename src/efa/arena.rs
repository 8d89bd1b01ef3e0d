//! The memory of a port's buffers: registered chunks, each given back with the last of its buffers.
//!
//! The driver picks one page size for a whole registration, and the NIC needs a translation for each
//! page. So a chunk is made of whole, aligned huge pages wherever that wastes little, and what one
//! allocation leaves of it goes to the next.

use std::io;
use std::ptr;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Weak};

use efa_io::sq;

use super::device::Device;
use super::error::{Error, Problem};
use super::region::{Memory, Region};
use crate::proto::Registered;
use crate::proto::address::Capabilities;

const HUGE_PAGE: usize = 2 << 20;
/// Rounding up may add one part in so many to the memory that a port needs.
const SPARE_SHARE: usize = 4;

/// The size and placing of a buffer.
#[derive(Clone, Copy)]
pub(super) struct Shape {
    pub length: u32,
    /// Bytes before it that belong to it.
    pub headroom: usize,
    /// Its address plus `align_offset` is a multiple of this.
    pub align: usize,
    pub align_offset: usize,
}

impl Shape {
    /// The address of a buffer that takes no byte before `free`.
    fn place(&self, free: usize) -> usize {
        (free + self.headroom + self.align_offset).next_multiple_of(self.align) - self.align_offset
    }

    /// Enough bytes for `count` buffers, wherever they start.
    fn room_for(&self, count: usize) -> usize {
        let stride = (self.headroom + self.length as usize).next_multiple_of(self.align);
        stride.saturating_mul(count).saturating_add(self.align).min(isize::MAX as usize)
    }
}

/// A buffer in registered memory, which it keeps mapped and registered.
pub struct Buffer {
    range: sq::Buffer,
    _chunk: Arc<Chunk>,
}

impl Registered for Buffer {
    #[inline(always)]
    fn range(&self) -> sq::Buffer {
        self.range
    }

    #[inline(always)]
    fn bytes(&mut self) -> &mut [u8] {
        let start = ptr::with_exposed_provenance_mut(self.range.address as usize);
        // SAFETY: the range is inside our chunk, and the arena gives out no byte twice. Whoever made the
        // port has promised that nobody calls this while a request names the buffer.
        unsafe { std::slice::from_raw_parts_mut(start, self.range.length as usize) }
    }
}

/// Gives out buffers.
#[derive(Default)]
pub(super) struct Arena {
    newest: Weak<Chunk>,
    /// The first address in it that has not been given out.
    free: usize,
    /// Bytes in all live chunks.
    pinned: Arc<AtomicUsize>,
}

impl Arena {
    /// Gives `count` buffers, or none.
    pub fn allocate(
        &mut self,
        device: &Arc<Device>,
        shape: Shape,
        count: usize,
    ) -> Result<Vec<Buffer>, Error> {
        let (mut chunk, mut free, mut buffers) = (self.newest.upgrade(), self.free, Vec::new());
        while buffers.len() < count {
            let address = shape.place(free);
            if let Some(chunk) = &chunk
                && let Some(range) = chunk.region.range(address as u64, shape.length)
            {
                buffers.push(Buffer { range, _chunk: chunk.clone() });
                free = address + shape.length as usize;
                continue;
            }
            let (least, needed) = (shape.room_for(1), shape.room_for(count - buffers.len()));
            let length = chunk_length(least, needed, self.pinned.load(Relaxed));
            let create = |length| Chunk::new(device, length, &self.pinned);
            // Rounding up must not be what takes a process past its limit.
            let new =
                create(length).or_else(|error| if length == needed { Err(error) } else { create(needed) })?;
            (free, chunk) = (new.mapping.start, Some(Arc::new(new)));
        }
        (self.newest, self.free) = (chunk.as_ref().map_or_else(Weak::new, Arc::downgrade), free);
        Ok(buffers)
    }
}

/// The size of the next chunk, when `needed` bytes are missing and it is of no use with fewer than `least`.
fn chunk_length(least: usize, needed: usize, pinned: usize) -> usize {
    let (down, up) = (needed - needed % HUGE_PAGE, needed.next_multiple_of(HUGE_PAGE));
    if up - needed <= (pinned + needed) / SPARE_SHARE {
        up
    } else if down >= least {
        down
    } else {
        needed
    }
}

struct Chunk {
    /// First, so that the device has lost the memory by the time that it is unmapped.
    region: Region,
    mapping: Mapping,
    pinned: Arc<AtomicUsize>,
}

impl Chunk {
    fn new(device: &Arc<Device>, length: usize, pinned: &Arc<AtomicUsize>) -> Result<Self, Error> {
        let mapping = Mapping::new(length).map_err(|error| device.error(Problem::Call("mmap", error)))?;
        let memory = Memory { address: mapping.start as u64, length, dmabuf: None };
        // SAFETY: peers get no access.
        let region = unsafe { device.register(memory, true, Capabilities::empty()) }?;
        pinned.fetch_add(length, Relaxed);
        Ok(Self { region, mapping, pinned: pinned.clone() })
    }
}

impl Drop for Chunk {
    fn drop(&mut self) {
        self.pinned.fetch_sub(self.mapping.length, Relaxed);
    }
}

/// Anonymous memory. It goes through the C library, where UCX watches for memory that goes away.
struct Mapping {
    start: usize,
    length: usize,
}

impl Mapping {
    /// A multiple of a huge page is aligned to one, and the kernel is asked for such pages.
    fn new(length: usize) -> io::Result<Self> {
        if !length.is_multiple_of(HUGE_PAGE) {
            return Self::anywhere(length);
        }
        let (_before, rest) =
            Self::anywhere(length + HUGE_PAGE)?.split(|start| start.next_multiple_of(HUGE_PAGE));
        let (aligned, _after) = rest.split(|start| start + length);
        // SAFETY: the range is the new mapping, and this advice changes none of its bytes.
        unsafe {
            libc::madvise(ptr::with_exposed_provenance_mut(aligned.start), length, libc::MADV_HUGEPAGE)
        };
        Ok(aligned)
    }

    fn anywhere(length: usize) -> io::Result<Self> {
        let (protection, flags) =
            (libc::PROT_READ | libc::PROT_WRITE, libc::MAP_PRIVATE | libc::MAP_ANONYMOUS);
        // SAFETY: without an address, the kernel picks a range that nothing uses.
        match unsafe { libc::mmap(ptr::null_mut(), length, protection, flags, -1, 0) } {
            libc::MAP_FAILED => Err(io::Error::last_os_error()),
            start => Ok(Self { start: start.expose_provenance(), length }),
        }
    }

    /// Cuts it in two, at the page boundary that `at` gives for its start.
    fn split(mut self, at: impl FnOnce(usize) -> usize) -> (Self, Self) {
        let start = at(self.start);
        let second = Self { start, length: self.start + self.length - start };
        self.length -= second.length;
        (self, second)
    }
}

impl Drop for Mapping {
    fn drop(&mut self) {
        if self.length > 0 {
            // SAFETY: the range is ours alone, and every buffer in it held the chunk that is now going.
            unsafe { libc::munmap(ptr::with_exposed_provenance_mut(self.start), self.length) };
        }
    }
}
