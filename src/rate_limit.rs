//! Keeps a fault that repeats from flooding the log.

use std::collections::BTreeMap;
use std::fmt::Display;
use std::sync::{Mutex, PoisonError};
use std::time::{Duration, Instant};

const BURST: u32 = 5;
const PERIOD: Duration = Duration::from_secs(10);

/// Lets a few messages of each kind through in each period. Those of a kind differ only in numbers.
#[derive(Debug, Default)]
pub struct RateLimit(Mutex<BTreeMap<String, Window>>);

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
        let message = message.to_string();
        let kind = message.chars().filter(|it| it.is_alphabetic() && !it.is_ascii_hexdigit()).collect();
        let mut windows = self.0.lock().unwrap_or_else(PoisonError::into_inner);
        let window = windows.entry(kind).or_default();
        if window.start.is_none_or(|start| now - start >= PERIOD) {
            (window.start, window.passed) = (Some(now), 0);
        }
        if window.passed == BURST {
            window.suppressed += 1;
            return None;
        }
        window.passed += 1;
        Some(match std::mem::take(&mut window.suppressed) {
            0 => message,
            count => format!("{message} ({count} earlier messages were left out)"),
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn passes_a_burst_of_each_kind_and_counts_the_rest() {
        let (limit, start) = (RateLimit::default(), Instant::now());
        assert_eq!((0..100).filter_map(|n| limit.admit_at(start, format!("lost {n:x}"))).count(), 5);
        assert_eq!(limit.admit_at(start, "refused").unwrap(), "refused");
        assert_eq!(
            limit.admit_at(start + PERIOD, "lost").unwrap(),
            "lost (95 earlier messages were left out)"
        );
    }
}
