//! Keeps a fault that repeats from flooding the log.

use std::fmt::Display;
use std::panic::Location;
use std::sync::{Mutex, PoisonError};
use std::time::{Duration, Instant};

use crate::proto::Cause;

const BURST: u32 = 5;
const PERIOD: Duration = Duration::from_secs(10);

/// What a message is about. A flood on one topic hides nothing on another.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Topic {
    /// A caller's mistake, by the check that found it.
    Misuse(&'static Location<'static>),
    /// Memory that the device does not register.
    Registration,
    /// An address handle that it does not give.
    AddressHandle,
    /// A completion channel that it does not give.
    Channel,
    /// A setting that it does not follow.
    Setting,
    /// Any other trouble with it.
    Device,
    /// A peer that cannot be reached.
    Unreachable,
    /// An endpoint that has failed for this cause.
    Failure(Cause),
}

/// Lets a few messages on each topic through in each period.
#[derive(Debug, Default)]
pub struct RateLimit(Mutex<Vec<Window>>);

#[derive(Debug)]
struct Window {
    topic: Topic,
    start: Instant,
    passed: u32,
    suppressed: u64,
}

impl RateLimit {
    /// The text to log for `message`, unless it is to be left out.
    pub fn admit(&self, topic: Topic, message: impl Display) -> Option<String> {
        self.admit_at(Instant::now(), topic, message)
    }

    fn admit_at(&self, now: Instant, topic: Topic, message: impl Display) -> Option<String> {
        let mut windows = self.0.lock().unwrap_or_else(PoisonError::into_inner);
        let index = windows.iter().position(|window| window.topic == topic).unwrap_or_else(|| {
            windows.push(Window { topic, start: now, passed: 0, suppressed: 0 });
            windows.len() - 1
        });
        let window = &mut windows[index];
        if now - window.start >= PERIOD {
            (window.start, window.passed) = (now, 0);
        }
        if window.passed == BURST {
            window.suppressed += 1;
            return None;
        }
        window.passed += 1;
        Some(match std::mem::take(&mut window.suppressed) {
            0 => message.to_string(),
            count => format!("{message} ({count} earlier messages were left out)"),
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn passes_a_burst_on_each_topic_and_counts_the_rest() {
        let (limit, start) = (RateLimit::default(), Instant::now());
        let lost = |status| Topic::Failure(Cause::Completion(status));
        assert_eq!((0..100).filter_map(|n| limit.admit_at(start, lost(9), n)).count(), 5);
        assert_eq!(limit.admit_at(start, lost(7), "refused").unwrap(), "refused");
        assert_eq!(
            limit.admit_at(start + PERIOD, lost(9), "lost").unwrap(),
            "lost (95 earlier messages were left out)"
        );
    }
}
