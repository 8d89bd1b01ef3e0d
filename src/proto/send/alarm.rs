//! When to set and stop the alarm that brings the background thread to an open entry.
//!
//! Each change takes microseconds, and letting it go off takes more. So between frequent bursts it
//! keeps running, and is renewed by a progress call, in which the host is waiting anyway.

use std::time::Duration;

use crate::proto::agenda::{Agenda, Timer};
use crate::proto::nic::Nic;
use crate::proto::shared::Shared;

/// The longest that an open entry waits for a call.
const DELAY: Duration = Duration::from_micros(140);
/// A progress call renews or stops it when this much is left.
const NOTICE: Duration = Duration::from_micros(12);
/// A burst itself renews it when this much is left.
const MARGIN: Duration = Duration::from_micros(8);
/// By this long after a burst, the progress call that sealed it has returned.
const MOMENT: Duration = Duration::from_micros(2);
/// After a longer pause between bursts it is not worth keeping for the next.
const SHORT_PAUSE: Duration = Duration::from_micros(100);

#[derive(Clone, Copy)]
struct Times {
    goes_off: Duration,
    review: Duration,
}

#[derive(Default)]
pub struct Alarm {
    running: Option<Times>,
    /// A burst has followed closely on another since it was set.
    is_wanted: bool,
    last_end: Duration,
}

impl Alarm {
    /// Sees to it that it runs, for a burst that began after `pause`.
    #[inline(always)]
    pub fn require<N: Nic>(&mut self, io: &mut Shared<N>, now: Duration, pause: Duration) {
        self.is_wanted = pause < SHORT_PAUSE;
        if self.running.is_none_or(|times| times.goes_off < now + MARGIN) {
            self.set(io, now);
        }
    }

    /// Notes the end of a burst. If it would not outlast another such burst and its pause, it is best
    /// renewed early in the round trip that the host now waits for.
    pub fn note_end(&mut self, agenda: &mut Agenda, end: Duration) {
        let period = end.saturating_sub(std::mem::replace(&mut self.last_end, end));
        let is_worth_it = self.is_wanted && period < DELAY - NOTICE;
        if let Some(times) = self.running.as_mut().filter(|times| is_worth_it && times.review < end + period)
        {
            agenda.stop_timer(times.review, Timer::Alarm);
            times.review = times.review.min(end + MOMENT);
            agenda.start_timer(times.review, Timer::Alarm);
        }
    }

    /// Sets it again if it is likely to be needed. Returns whether it did.
    pub fn renew<N: Nic>(&mut self, io: &mut Shared<N>, now: Duration) -> bool {
        if self.is_wanted {
            self.set(io, now);
        }
        std::mem::take(&mut self.is_wanted)
    }

    /// Returns whether it was running.
    pub fn stop<N: Nic>(&mut self, io: &mut Shared<N>) -> bool {
        let Some(times) = self.running.take() else { return false };
        io.agenda.stop_timer(times.review, Timer::Alarm);
        io.nic.set_alarm(None);
        true
    }

    #[inline(never)]
    fn set<N: Nic>(&mut self, io: &mut Shared<N>, now: Duration) {
        let review = if self.is_wanted { now + DELAY - NOTICE } else { now };
        if let Some(earlier) = self.running.replace(Times { goes_off: now + DELAY, review }) {
            io.agenda.stop_timer(earlier.review, Timer::Alarm);
        }
        io.agenda.start_timer(review, Timer::Alarm);
        io.nic.set_alarm(Some(DELAY));
    }
}
