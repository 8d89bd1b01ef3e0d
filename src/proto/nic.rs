//! What the protocol needs from a device.

use std::fmt::Display;
use std::sync::Arc;
use std::time::Duration;

use efa_io::wqe::Wqe;
use efa_io::{cq, rq, sq};

use super::address::Gid;
use super::atomic::{Atomic, Denial};

/// A send queue, a receive queue and their completion queue.
///
/// Nothing here is checked, and [`crate::efa::DataPath::attach`] has the rules that the core keeps.
/// It counts credits: it never has more requests outstanding than a queue holds.
pub trait Queue {
    /// A send queue entry.
    type Entry: Wqe;

    /// Posts `entry` and rings the doorbell.
    fn post(&mut self, entry: &Self::Entry, id: u16);

    /// Posts `entry`, which may wait for [`Queue::ring`]. Returns whether the doorbell rang.
    fn post_batched(&mut self, entry: &Self::Entry, id: u16) -> bool;

    /// Rings for any entries that wait. Returns whether there were some.
    fn ring(&mut self) -> bool;

    /// Posts a receive, which may wait for [`Queue::ring_receives`].
    fn post_receive(&mut self, descriptor: rq::Descriptor);

    /// Hands the posted receives to the device.
    fn ring_receives(&mut self);

    /// Whether [`Queue::poll`] would return a completion.
    fn has_completion(&mut self) -> bool;

    /// Takes the next completion.
    fn poll(&mut self) -> Option<cq::Entry>;

    /// The device that the packet just polled came from, if the queue reports that. It does so only
    /// in place of an address handle.
    fn unknown_sender(&self) -> Option<Gid> {
        None
    }
}

/// The entry type of a NIC's send queue.
pub(super) type Entry<N> = <<N as Nic>::Queue as Queue>::Entry;

/// A buffer in registered memory.
pub trait Registered {
    /// The whole buffer, as an entry names it.
    fn range(&self) -> sq::Buffer;

    /// The bytes. The caller keeps off them while a request names the buffer.
    fn bytes(&mut self) -> &mut [u8];
}

/// A reference to the address handle for a peer's device. The handle lasts while one exists.
pub trait AddressHandle: Clone {
    /// The number that entries and completions use.
    fn number(&self) -> u16;
}

impl<H: AddressHandle> AddressHandle for Arc<H> {
    fn number(&self) -> u16 {
        H::number(self)
    }
}

/// The use of a buffer.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Pool {
    /// Holds [`super::wire::SEND_HEADROOM`] and a segment.
    Send,
    /// Holds a segment.
    Receive,
}

/// A queue pair and the resources around it.
pub trait Nic {
    /// The rings.
    type Queue: Queue;
    /// A registered buffer, valid while the NIC lives.
    type Buffer: Registered;
    /// An address handle.
    type Handle: AddressHandle;
    /// Why a resource was refused, in words for the user.
    type Error: Display;

    /// The rings.
    fn queue(&mut self) -> &mut Self::Queue;

    /// Allocates and registers `count` buffers.
    fn allocate(&mut self, pool: Pool, count: usize) -> Result<Vec<Self::Buffer>, Self::Error>;

    /// Finds or creates the address handle for a device.
    fn resolve(&mut self, gid: Gid) -> Result<Self::Handle, Self::Error>;

    /// The device that has the address handle with this number.
    fn device_of(&self, number: u16) -> Option<Gid>;

    /// Carries out a peer's atomic operation on registered memory. Returns the value from before.
    fn apply(&mut self, atomic: &Atomic) -> Result<u64, Denial>;

    /// Has [`super::Core::visit`] called after `delay`, in place of any earlier such call.
    fn set_alarm(&mut self, delay: Option<Duration>);

    /// Restarts the queue pair if the device has stopped it, and returns whether it had.
    ///
    /// `ended` then gets the completion of every outstanding request, with its unknown sender, and
    /// the rings are empty. After an error the device has let go of all, but is of no more use.
    fn recover(&mut self, ended: impl FnMut(cq::Entry, Option<Gid>)) -> Result<bool, Self::Error>;

    /// Tells the user about a refusal that no call of theirs can return.
    fn warn(&mut self, error: Self::Error);

    /// A monotonic clock.
    fn now(&self) -> Duration;
}
