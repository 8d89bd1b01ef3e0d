//! An endpoint's flushes. Completions come in any order, so each operation carries the number of
//! flushes before it, and each flush counts down its own operations.

use std::collections::VecDeque;

use crate::proto::fault::{Error, Status};
use crate::proto::ids::Token;

/// Waits for the operations that an endpoint started since its previous flush.
struct Marker {
    remaining: u32,
    completion: Token,
    status: Status,
}

/// Oldest first.
#[derive(Default)]
pub struct Flushes {
    markers: VecDeque<Marker>,
    /// Operations that the markers wait for.
    covered: u32,
}

impl Flushes {
    pub fn is_empty(&self) -> bool {
        self.markers.is_empty()
    }

    /// Adds a flush behind `outstanding` operations.
    pub fn push(&mut self, outstanding: u32, completion: Token, status: Status) {
        self.markers.push_back(Marker { remaining: outstanding - self.covered, completion, status });
        self.covered = outstanding;
    }

    /// Makes each flush so far end with `error`.
    pub fn fail(&mut self, error: Error) {
        for marker in &mut self.markers {
            marker.status = marker.status.and(Err(error));
        }
    }

    /// Counts the end of an operation after which `age` flushes have started. Returns whether it was
    /// the last of its marker.
    #[inline(always)]
    pub fn count(&mut self, age: u32) -> bool {
        let Some(marker) = self.markers.get_mut(self.markers.len() - age as usize) else { return false };
        marker.remaining -= 1;
        self.covered -= 1;
        marker.remaining == 0
    }

    /// Whether that would be the last.
    #[inline(always)]
    pub fn would_finish(&self, age: u32) -> bool {
        self.markers.get(self.markers.len() - age as usize).is_some_and(|marker| marker.remaining == 1)
    }

    /// Counts the end of that last one, if there is no other flush and this one succeeds. Gives its token.
    #[inline(always)]
    pub fn finish_sole(&mut self) -> Option<Token> {
        self.markers.front().filter(|marker| self.markers.len() == 1 && marker.status.is_ok())?;
        self.covered = 0;
        self.markers.pop_front().map(|marker| marker.completion)
    }

    pub fn pop_finished(&mut self) -> Option<(Token, Status)> {
        self.markers.front().filter(|marker| marker.remaining == 0)?;
        self.markers.pop_front().map(|marker| (marker.completion, marker.status))
    }

    #[cfg(test)]
    pub fn assert_consistent(&self) {
        assert_eq!(self.covered, self.markers.iter().map(|marker| marker.remaining).sum());
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_later_flush_waits_for_the_operations_of_an_earlier_one() {
        let (mut flushes, [first, second]) = (Flushes::default(), [1, 2].map(|it| Token::new(it).unwrap()));
        flushes.push(1, first, Ok(()));
        flushes.fail(Error::Canceled);
        flushes.push(2, second, Ok(()));
        assert!(!flushes.count(0), "it started after both");
        assert!(flushes.count(1) && flushes.pop_finished().is_none());
        assert!(flushes.count(2));
        assert_eq!(flushes.pop_finished(), Some((first, Err(Error::Canceled))));
        assert_eq!(flushes.pop_finished(), Some((second, Ok(()))));
    }
}
