//! Brings a queue pair back from the error state, whose only way out is a reset.
//!
//! On a reset libefa goes back to the start of the send ring, but keeps its phase and its list of
//! free request ids. No source says which phase the device then expects. So every request is flushed
//! first, and an odd lap is filled up, after which keeping the phase and clearing it are the same.

use std::time::Duration;

use efa_io::cq;
use efa_io::wqe::{Destination, Wqe};

use super::clock::now;
use super::data_path::{DataPath, Tally};
use super::error::Problem;
use crate::proto::AddressHandle;
use crate::proto::address::Gid;

/// How long the device may take to give back the requests of a stopped queue pair.
const FLUSH_TIME: Duration = Duration::from_secs(1);

/// See [`super::Port::recover`].
pub(super) fn recover<Q: DataPath>(
    queue: &mut Q,
    mut ended: impl FnMut(cq::Entry, Option<Gid>),
) -> Result<bool, Problem> {
    if queue.pair().is_running()? {
        return Ok(false);
    }
    queue.ring_receives();
    let flushed = flush(queue, &mut ended).and_then(|()| finish_odd_lap(queue));
    // Even if that failed, so that the device lets go of all memory.
    let reset = queue.pair().reset();
    flushed.and(reset)?;
    // SAFETY: it has just been reset, and the two steps before left the rings as `rewind` needs them.
    unsafe { queue.rewind() };
    queue.pair().bring_up().map(|()| true)
}

/// Has the device end every request, and hands each completion to `ended`.
fn flush<Q: DataPath>(queue: &mut Q, ended: &mut impl FnMut(cq::Entry, Option<Gid>)) -> Result<(), Problem> {
    queue.ring();
    queue.pair().flush()?;
    let deadline = now() + FLUSH_TIME;
    loop {
        let late = now() > deadline;
        while queue.has_completion()
            && let Some(completion) = queue.poll()
        {
            let unknown = completion.is_good_receive() && completion.ah == cq::UNKNOWN_AH;
            ended(completion, queue.unknown_sender().filter(|_| unknown));
        }
        let Tally { sends, receives, completions } = queue.tally();
        match sends.wrapping_add(receives).wrapping_sub(completions) {
            0 => return Ok(()),
            outstanding if late => return Err(Problem::Unflushed(outstanding)),
            _ => std::thread::yield_now(),
        }
    }
}

/// Posts empty messages, which a stopped queue pair flushes, until the send ring is on an even lap.
fn finish_odd_lap<Q: DataPath>(queue: &mut Q) -> Result<(), Problem> {
    let pair = queue.pair();
    let (ring, depth, own) = (pair.send_ring(), pair.plan().send_depth, pair.identity());
    let position = queue.tally().sends % (2 * ring);
    if position < ring {
        return Ok(());
    }
    let handle = pair.device().address_handle(own.gid).map_err(|error| error.problem)?;
    let mut filler = Q::Entry::default();
    filler
        .set_inline_send(Destination::new(handle.number(), own.qp, own.qkey), 0, &[][..])
        .expect("nothing fits any entry");
    let mut left = 2 * ring - position;
    while left > 0 {
        let batch = left.min(depth.into());
        (0..batch).for_each(|id| _ = queue.post_batched(&filler, id as u16));
        flush(queue, &mut |_, _| ())?;
        left -= batch;
    }
    Ok(())
}
