//! Tells a peer that is slow from a device that acknowledges packets and drops them, as one may do
//! with those for an earlier owner of a queue pair number.
//!
//! Time cannot tell, since a process may be stopped for long. Its receive queue can: a peer answers
//! each question that it takes out of that queue, and its device refuses packets once the queue is
//! full. So if far more questions than it holds go through with no answer, nobody is there.

use std::num::NonZeroU16;
use std::time::Duration;

use crate::proto::wire::HALF_WINDOW;

/// For this long, each reminder asks once.
const PATIENCE: Duration = Duration::from_secs(3);
/// From then on each asks a round. So many rounds are more than the peer's queue and our window hold.
const FILLING_ROUNDS: u8 = 6;
/// The others give a peer that has just resumed the time to answer.
const ROUNDS: u8 = 8;

/// How far the questions since the peer's last answer have got.
#[derive(Clone, Copy)]
struct Open {
    since: Duration,
    rounds: u8,
    unsent: u16,
}

pub struct Challenge {
    /// Questions in a round. None if the peer answers only when its application calls.
    round: Option<u16>,
    open: Option<Open>,
}

impl Challenge {
    pub fn new(peer_depth: Option<NonZeroU16>) -> Self {
        let round = |depth: NonZeroU16| {
            ((u32::from(depth.get()) + 2 * HALF_WINDOW) / u32::from(FILLING_ROUNDS) + 1) as u16
        };
        Self { round: peer_depth.map(round), open: None }
    }

    /// Wants an answer from now on, unless it does already or the peer need not give one.
    pub fn open(&mut self, now: impl FnOnce() -> Duration) {
        if self.round.is_some() {
            self.open.get_or_insert_with(|| Open { since: now(), rounds: 0, unsent: 0 });
        }
    }

    pub fn is_open(&self) -> bool {
        self.open.is_some()
    }

    pub fn close(&mut self) {
        self.open = None;
    }

    /// Has more questions asked, once all the earlier ones have left. Returns false if nobody is there.
    pub fn press(&mut self, now: Duration) -> bool {
        let (Some(round), Some(open @ Open { unsent: 0, .. })) = (self.round, &mut self.open) else {
            return true;
        };
        let is_overdue = now >= open.since + PATIENCE;
        open.rounds += u8::from(is_overdue);
        open.unsent = if is_overdue { round } else { 1 };
        open.rounds <= ROUNDS
    }

    pub fn has_unsent(&self) -> bool {
        self.open.is_some_and(|open| open.unsent > 0)
    }

    pub fn note_sent(&mut self) {
        self.open.iter_mut().for_each(|open| open.unsent = open.unsent.saturating_sub(1));
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// How many seconds of reminders it takes to give up on a peer whose device takes `most` questions.
    fn verdict_after(depth: u16, mut most: u32) -> Option<u64> {
        let mut challenge = Challenge::new(NonZeroU16::new(depth));
        challenge.open(Duration::default);
        (0..1000).find(|&second| {
            let lives = challenge.press(Duration::from_secs(second));
            while challenge.has_unsent() && most > 0 {
                challenge.note_sent();
                most -= 1;
            }
            !lives
        })
    }

    #[test]
    fn only_a_device_that_takes_more_than_the_queue_holds_is_given_up() {
        for depth in [1, 64, 1024, u16::MAX] {
            assert_eq!(verdict_after(depth, u32::MAX), Some(11));
            assert_eq!(verdict_after(depth, u32::from(depth) + 2 * HALF_WINDOW), None);
        }
        assert_eq!(verdict_after(0, u32::MAX), None);
    }
}
