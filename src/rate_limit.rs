//! Keeps a fault that repeats from flooding the log.

use std::fmt::Display;
use std::sync::{Mutex, PoisonError};
use std::time::{Duration, Instant};

const BURST: u32 = 5;
const PERIOD: Duration = Duration::from_secs(10);

/// Lets a few messages through in each period.
#[derive(Debug, Default)]
pub struct RateLimit(Mutex<Window>);

#[derive(Debug, Default)]
struct Window {
    start: Option<Instant>,
    passed: u32,
    suppressed: u64,
}

impl RateLimit {
    /// The text to log for `message`, unless it is to be left out.
    pub fn admit(&self, message: impl Display) -> Option<String> {
        self.admit_at(Instant::now(), message)
    }

    fn admit_at(&self, now: Instant, message: impl Display) -> Option<String> {
        let mut window = self.0.lock().unwrap_or_else(PoisonError::into_inner);
        if window.start.is_none_or(|start| now - start >= PERIOD) {
            (window.start, window.passed) = (Some(now), 0);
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
    fn passes_a_burst_and_then_counts_the_rest() {
        let (limit, start) = (RateLimit::default(), Instant::now());
        assert_eq!((0..100).filter_map(|_| limit.admit_at(start, "lost")).count(), 5);
        assert_eq!(
            limit.admit_at(start + PERIOD, "lost").unwrap(),
            "lost (95 earlier messages were left out)"
        );
    }
}
