//! What the two ways to drive a queue pair have in common.

use super::queue_pair::QueuePair;
use crate::proto::Queue;

/// Requests that have gone to the device since the rings were last at their start, modulo 2³².
#[derive(Clone, Copy, Debug, Default)]
pub struct Tally {
    pub(super) sends: u32,
    pub(super) receives: u32,
    /// Those of either kind whose completions have been taken from the device.
    pub(super) completions: u32,
}

/// A way to drive a queue pair, which it owns.
///
/// It may move to another thread once it has rung for its entries: a fence covers one CPU's stores.
pub trait DataPath: Queue + Send + Sized + 'static {
    /// What users know it as.
    const NAME: &str;

    /// Takes over `pair`, or gives it back if the shape of its queues is not one that it knows.
    ///
    /// # Safety
    /// The methods of [`Queue`] check nothing, so whoever calls them on the result must keep these rules.
    /// - No more sends and receives are outstanding than the pair's plan has room for.
    /// - From its posting until its completion is polled or the result is dropped, a request has to
    ///   itself the memory that it writes, and nothing writes the memory that it reads.
    /// - For as long, the address handle that it names has a reference.
    /// - A forked child makes no call.
    unsafe fn attach(pair: Box<QueuePair>) -> Result<Self, Box<QueuePair>>;

    /// The queue pair.
    fn pair(&self) -> &QueuePair;

    /// Empties the completion channel and asks for an event on the next completion, if there is a channel.
    fn arm(&mut self);

    /// What the device has been given and has given back. Ring for all requests first.
    fn tally(&self) -> Tally;

    /// Goes back to the start of the send and receive rings, and zeroes the tally.
    ///
    /// # Safety
    /// The queue pair has been reset, with its send ring on an even lap and nothing outstanding.
    unsafe fn rewind(&mut self);
}
