//! A queue pair, its data path and its buffers, as the protocol's NIC.

use std::os::fd::BorrowedFd;
use std::sync::Arc;
use std::time::Duration;

use efa_io::cq;

use super::arena::{Arena, Buffer, Shape};
use super::data_path::{DataPath, Tally};
use super::device::Device;
use super::error::{Error, Problem};
use super::handle::AddressHandle;
use super::queue_pair::QueuePair;
use super::timer::Alarm;
use super::wakeup::Wakeup;
use super::{clock, recovery};
use crate::proto::address::Gid;
use crate::proto::atomic::{Atomic, Denial};
use crate::proto::wire::SEND_HEADROOM;
use crate::proto::{Nic, Pool};
use crate::rate_limit::{RateLimit, Topic};

const CACHE_LINE: usize = 64;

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

/// The NIC of one interface. Nothing in it is tied to a thread, so it is `Send`, as its buffers and handles are.
pub struct Port<Q> {
    queue: Q,
    arena: Arena,
    layout: BufferLayout,
    warnings: RateLimit,
    alarm: Option<Arc<Alarm>>,
}

/// Compiles only while that is so.
fn _is_send<Q: DataPath>(all: (Port<Q>, Buffer, AddressHandle)) -> impl Send {
    all
}

impl<Q: DataPath> Port<Q> {
    /// Gives `pair` back if the data path cannot drive it.
    ///
    /// # Safety
    /// Whoever drives the port keeps the rules of [`DataPath::attach`], and so neither drops a buffer
    /// nor takes its bytes while a request names it. The protocol's core does, given settings from the
    /// pair's plan, and a host that keeps them for the memory that it passes in.
    pub unsafe fn new(pair: Box<QueuePair>, layout: BufferLayout) -> Result<Self, Box<QueuePair>> {
        // SAFETY: only the port's driver reaches the queue, and the caller vouches for that.
        let queue = unsafe { Q::attach(pair) }?;
        Ok(Self { queue, arena: Arena::default(), layout, warnings: RateLimit::default(), alarm: None })
    }

    /// The descriptor that a completion makes readable after [`Self::arm`]. Where the device gives no
    /// completion channel it is a timer, which fires within 10 ms whether there has been one or not.
    pub fn channel(&self) -> BorrowedFd<'_> {
        self.queue.pair().completions().channel()
    }

    /// What a worker sleeps on.
    pub fn wakeup(&self) -> Result<Wakeup, Error> {
        Wakeup::new(self.channel())
            .map_err(|error| self.device().error(Problem::Call("epoll or timerfd", error)))
    }

    /// Gives it the alarm that [`Nic::set_alarm`] sets.
    pub fn add_alarm(&mut self) -> Result<(), Error> {
        let alarm =
            Alarm::new().map_err(|error| self.device().error(Problem::Call("timerfd_create", error)))?;
        self.alarm = Some(Arc::new(alarm));
        Ok(())
    }

    /// That alarm.
    pub fn alarm(&self) -> Option<&Arc<Alarm>> {
        self.alarm.as_ref()
    }

    /// Empties the channel, and asks for an event on the next completion. Poll once more after this.
    pub fn arm(&mut self) {
        let Some(ticker) = self.queue.pair().completions().ticker() else { return self.queue.arm() };
        let Tally { sends, completions, .. } = self.queue.tally();
        ticker.arm(sends.wrapping_add(completions));
    }

    /// Brings the queue pair back if the device has stopped it. Returns false, having done nothing, if
    /// it is running: requests are flushed for other reasons too.
    ///
    /// `ended` gets the completion of every outstanding request, with the sender that
    /// [`crate::proto::Queue::unknown_sender`] would give. Some may be successes. After that the rings
    /// are empty, no earlier request completes, and number and qkey are as before.
    ///
    /// After an error the queue pair is of no more use, and the remaining requests never complete.
    pub fn recover(&mut self, ended: impl FnMut(cq::Entry, Option<Gid>)) -> Result<bool, Error> {
        recovery::recover(&mut self.queue, ended)
            .map_err(|problem| self.device().error(Problem::Stopped(problem.into())))
    }

    fn device(&self) -> &Arc<Device> {
        self.queue.pair().device()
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
        let plain =
            |length: usize| Shape { length: length as u32, headroom: 0, align: CACHE_LINE, align_offset: 0 };
        let shape = match pool {
            Pool::Send => plain(SEND_HEADROOM + usize::from(segment)),
            Pool::Receive => {
                Shape { length: segment.into(), headroom, align: align.max(CACHE_LINE), align_offset }
            }
        };
        self.arena.allocate(self.queue.pair().device(), shape, count)
    }

    fn resolve(&mut self, gid: Gid) -> Result<AddressHandle, Error> {
        self.device().address_handle(gid)
    }

    fn device_of(&self, number: u16) -> Option<Gid> {
        self.device().handles.device_of(number)
    }

    #[inline]
    fn apply(&mut self, atomic: &Atomic) -> Result<u64, Denial> {
        self.device().exposure.apply(atomic)
    }

    fn set_alarm(&mut self, delay: Option<Duration>) {
        self.alarm.as_ref().map(|alarm| alarm.set(delay));
    }

    fn recover(&mut self, ended: impl FnMut(cq::Entry, Option<Gid>)) -> Result<bool, Error> {
        if !Port::recover(self, ended)? {
            return Ok(false);
        }
        let name = &self.device().info.name;
        let message = format!(
            "{name}: the device stopped the queue pair, which has been restarted; see the kernel log"
        );
        if let Some(message) = self.warnings.admit(Topic::Device, message) {
            tracing::warn!("{message}");
        }
        Ok(true)
    }

    fn warn(&mut self, error: Error) {
        let topic = match error.problem {
            Problem::AddressHandle { .. } => Topic::AddressHandle,
            Problem::Registration { .. } => Topic::Registration,
            _ => Topic::Device,
        };
        if let Some(message) = self.warnings.admit(topic, error) {
            tracing::warn!("{message}");
        }
    }

    #[inline]
    fn now(&self) -> Duration {
        clock::now()
    }
}
