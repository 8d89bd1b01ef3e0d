//! A queue pair, its data path and its buffers, as the protocol's NIC.

use std::io;
use std::ptr::{self, NonNull};
use std::sync::Arc;
use std::time::Duration;

use efa_io::sq;

use super::device::Device;
use super::error::{Error, Problem};
use super::handle::AddressHandle;
use super::queue_pair::QueuePair;
use super::region::{Memory, Region};
use super::wakeup::{self, Wakeup};
use crate::proto::address::{Capabilities, Gid};
use crate::proto::wire::SEND_HEADROOM;
use crate::proto::{Nic, Pool, Queue, Registered};
use crate::rate_limit::RateLimit;

const CACHE_LINE: usize = 64;
const HUGE_PAGE: usize = 2 << 20;

/// A way to drive a queue pair.
pub trait DataPath: Queue + Sized {
    /// What users know it as.
    const NAME: &str;
    /// Whether [`Queue::has_completion`] leaves the device alone.
    const LOOKS_WITHOUT_TAKING: bool;

    /// Takes over the queues of `pair`, unless their shape is not one that it knows.
    ///
    /// # Safety
    /// Nothing else drives them, before or after, and `pair` outlives every use of the result.
    unsafe fn attach(pair: &QueuePair) -> Option<Self>;

    /// Asks for an event on the next completion, after `events_read` more have been read.
    fn arm(&mut self, events_read: u32);
}

/// Where a receive buffer's bytes are.
#[derive(Clone, Copy, Debug)]
pub struct BufferLayout {
    /// Its size.
    pub segment: u16,
    /// Bytes before it that the host may use.
    pub headroom: usize,
    /// A power of two, to which its address plus `align_offset` is aligned.
    pub align: usize,
    /// See `align`.
    pub align_offset: usize,
}

/// The NIC of one interface.
pub struct Port<Q> {
    queue: Q,
    /// Before the chunks, so that the device has stopped using them when they go.
    pair: QueuePair,
    chunks: Vec<(Region, Mapping)>,
    layout: BufferLayout,
    warnings: RateLimit,
}

impl<Q: DataPath> Port<Q> {
    /// Gives `pair` back if the data path cannot drive it.
    pub fn new(pair: QueuePair, layout: BufferLayout) -> Result<Self, QueuePair> {
        // SAFETY: the port owns the pair, and no other data path has attached to it.
        let Some(queue) = (unsafe { Q::attach(&pair) }) else { return Err(pair) };
        Ok(Self { queue, pair, chunks: Vec::new(), layout, warnings: RateLimit::default() })
    }

    /// The descriptor to sleep on, if device and library have events.
    pub fn wakeup(&self) -> Result<Option<Wakeup>, Error> {
        let channel = self.pair.channel();
        channel
            .map(Wakeup::new)
            .transpose()
            .map_err(|error| self.device().error(Problem::Call("epoll or timerfd", error)))
    }

    /// Asks for an event on the next completion. Poll once more after this.
    pub fn arm(&mut self) {
        if self.pair.channel().is_some() {
            self.queue.arm(self.pair.take_events());
        }
    }

    fn device(&self) -> &Arc<Device> {
        &self.pair.device
    }
}

impl<Q: DataPath> Nic for Port<Q> {
    type Queue = Q;
    type Buffer = Buffer;
    type Handle = AddressHandle;
    type Error = Error;

    #[inline(always)]
    fn queue(&mut self) -> &mut Q {
        &mut self.queue
    }

    fn allocate(&mut self, pool: Pool, count: usize) -> Result<Vec<Buffer>, Error> {
        let BufferLayout { segment, headroom, align, align_offset } = self.layout;
        let (length, headroom, align, align_offset) = match pool {
            Pool::Send => (SEND_HEADROOM + usize::from(segment), 0, CACHE_LINE, 0),
            Pool::Receive => (segment.into(), headroom, align.max(CACHE_LINE), align_offset),
        };
        let stride = (headroom + length).next_multiple_of(align);
        let mapping = Mapping::new(align + count * stride);
        let mapping = mapping.map_err(|error| self.device().error(Problem::Call("mmap", error)))?;
        let base = mapping.start.as_ptr().expose_provenance();
        let memory = Memory { address: base as u64, length: mapping.length, dmabuf: None };
        let region = self.device().register(memory, true, Capabilities::empty())?;

        let first = (base + headroom + align_offset).next_multiple_of(align) - align_offset;
        let ranges =
            (0..count).filter_map(|index| region.range((first + index * stride) as u64, length as u32));
        let buffers = ranges.map(Buffer).collect();
        self.chunks.push((region, mapping));
        Ok(buffers)
    }

    fn resolve(&mut self, gid: Gid) -> Result<AddressHandle, Error> {
        self.device().address_handle(gid)
    }

    fn warn(&mut self, error: Error) {
        if let Some(message) = self.warnings.admit(error) {
            tracing::warn!("{message}");
        }
    }

    #[inline]
    fn now(&self) -> Duration {
        wakeup::now()
    }
}

/// A buffer in one of a port's chunks. Only the port's core has it, and drops it with the port.
pub struct Buffer(sq::Buffer);

impl Registered for Buffer {
    #[inline(always)]
    fn range(&self) -> sq::Buffer {
        self.0
    }

    #[inline(always)]
    fn bytes(&mut self) -> &mut [u8] {
        let start = ptr::with_exposed_provenance_mut(self.0.address as usize);
        // SAFETY: the range is this buffer's alone, in a chunk that the port keeps mapped, and the
        // caller keeps off it while the device has it.
        unsafe { std::slice::from_raw_parts_mut(start, self.0.length as usize) }
    }
}

/// Anonymous memory. It goes through the C library, where UCX watches for memory that goes away.
struct Mapping {
    start: NonNull<u8>,
    length: usize,
}

impl Mapping {
    fn new(length: usize) -> io::Result<Self> {
        let (protection, flags) =
            (libc::PROT_READ | libc::PROT_WRITE, libc::MAP_PRIVATE | libc::MAP_ANONYMOUS);
        // SAFETY: a new anonymous mapping touches nothing else, and the advice is about it alone.
        unsafe {
            let start = libc::mmap(ptr::null_mut(), length, protection, flags, -1, 0);
            let mapped = NonNull::new(start.cast()).filter(|_| start != libc::MAP_FAILED);
            let mapped = mapped.ok_or_else(io::Error::last_os_error)?;
            if length >= HUGE_PAGE {
                libc::madvise(start, length, libc::MADV_HUGEPAGE);
            }
            Ok(Self { start: mapped, length })
        }
    }
}

impl Drop for Mapping {
    fn drop(&mut self) {
        // SAFETY: the mapping is ours, and its registration has gone.
        unsafe { libc::munmap(self.start.as_ptr().cast(), self.length) };
    }
}
