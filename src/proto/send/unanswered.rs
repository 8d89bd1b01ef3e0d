//! A connection's atomic operations that wait for the peer's answer.

use std::collections::VecDeque;

use crate::proto::atomic::{MAX_UNANSWERED, Width};
use crate::proto::ids::{EndpointId, Token};

/// What to do when the answer comes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Awaited {
    pub endpoint: EndpointId,
    /// How many flushes the endpoint had started.
    pub epoch: u32,
    pub completion: Option<Token>,
    /// Where the host wants the value from before.
    pub result: Option<(Token, Width)>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum State {
    Awaited(Awaited),
    /// Its endpoint no longer waits, but it counts towards the limit until it is answered.
    Abandoned,
    Answered,
}

/// In the order sent, which is how the peer numbers them. Answers come in any order.
#[derive(Default)]
pub struct Unanswered {
    /// The number of the first.
    first: u32,
    states: VecDeque<State>,
}

impl Unanswered {
    pub fn len(&self) -> usize {
        self.states.len()
    }

    pub fn is_full(&self) -> bool {
        self.len() >= MAX_UNANSWERED
    }

    pub fn push(&mut self, awaited: Awaited) {
        self.states.push_back(State::Awaited(awaited));
    }

    /// Notes the answer to operation `number`. Returns it, if it was still awaited.
    pub fn answer(&mut self, number: u32) -> Option<Awaited> {
        let state = std::mem::replace(
            self.states.get_mut(number.wrapping_sub(self.first) as usize)?,
            State::Answered,
        );
        while self.states.front() == Some(&State::Answered) {
            self.states.pop_front();
            self.first = self.first.wrapping_add(1);
        }
        if let State::Awaited(awaited) = state { Some(awaited) } else { None }
    }

    /// Gives up an endpoint's operations, and returns them.
    pub fn abandon(&mut self, endpoint: EndpointId) -> Vec<Awaited> {
        let take = |state: &mut State| match *state {
            State::Awaited(awaited) if awaited.endpoint == endpoint => {
                *state = State::Abandoned;
                Some(awaited)
            }
            _ => None,
        };
        self.states.iter_mut().filter_map(take).collect()
    }

    #[cfg(test)]
    pub fn awaited(&self) -> impl Iterator<Item = &Awaited> {
        self.states
            .iter()
            .filter_map(|state| if let State::Awaited(awaited) = state { Some(awaited) } else { None })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn answers_count_once_in_any_order_and_across_the_wrap() {
        let mut unanswered = Unanswered { first: u32::MAX, ..Default::default() };
        let awaited =
            |epoch| Awaited { endpoint: EndpointId(epoch % 2), epoch, completion: None, result: None };
        (0..3).for_each(|epoch| unanswered.push(awaited(epoch)));
        assert_eq!(
            (unanswered.answer(1), unanswered.answer(1), unanswered.answer(2)),
            (Some(awaited(2)), None, None)
        );
        assert_eq!(unanswered.abandon(EndpointId(1)), [awaited(1)]);
        assert_eq!((unanswered.answer(u32::MAX), unanswered.len()), (Some(awaited(0)), 2));
        assert_eq!((unanswered.answer(0), unanswered.len()), (None, 0));
    }
}
