//! The answers that a stream owes for the atomic operations that it has carried out.

use std::collections::VecDeque;

use crate::proto::atomic::{Answer, Denial, MAX_UNANSWERED};

#[derive(Default)]
pub struct Answers {
    /// Operations so far.
    count: u32,
    unsent: VecDeque<Answer>,
    /// The last of those ends in an operation that needs no answer of its own, so more may join it.
    is_open: bool,
    in_device: usize,
}

impl Answers {
    /// Notes what came of the next operation.
    #[inline(always)]
    pub fn push(&mut self, outcome: Result<u64, Denial>, fetches: bool) {
        let has_room = self.unsent.len() < MAX_UNANSWERED;
        match self.unsent.back_mut() {
            Some(last) if self.is_open && usize::from(last.count) < MAX_UNANSWERED => {
                (last.count, last.outcome) = (last.count + 1, outcome);
            }
            _ if has_room => self.unsent.push_back(Answer { first: self.count, count: 1, outcome }),
            // Only a sender that breaks the protocol has more unanswered.
            _ => {}
        }
        self.count = self.count.wrapping_add(1);
        self.is_open = has_room && outcome.is_ok() && !fetches;
    }

    pub fn has_unsent(&self) -> bool {
        !self.unsent.is_empty()
    }

    pub fn in_device(&self) -> usize {
        self.in_device
    }

    /// The next to post.
    pub fn pop(&mut self) -> Option<Answer> {
        let answer = self.unsent.pop_front()?;
        self.is_open &= self.has_unsent();
        self.in_device += 1;
        Some(answer)
    }

    /// One that was posted has completed. If it may not have arrived, it goes again.
    pub fn note_completion(&mut self, answer: Answer, delivered: bool) {
        self.in_device -= 1;
        if !delivered {
            self.unsent.push_front(answer);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_run_ends_with_a_fetch_a_denial_or_its_posting() {
        let mut answers = Answers::default();
        for (outcome, fetches) in [(Ok(0), false), (Ok(7), true), (Err(Denial::Key), false), (Ok(0), false)] {
            answers.push(outcome, fetches);
        }
        let runs: Vec<_> = std::iter::from_fn(|| answers.pop()).collect();
        let parts = runs.iter().map(|it| (it.first, it.count, it.outcome));
        assert!(parts.eq([(0, 2, Ok(7)), (2, 1, Err(Denial::Key)), (3, 1, Ok(0))]));
        answers.note_completion(runs[0], false);
        answers.push(Ok(1), false);
        assert_eq!((answers.pop(), answers.pop().map(|it| it.first)), (Some(runs[0]), Some(4)));
    }
}
