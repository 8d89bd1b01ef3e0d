//! The completions of transfers that share an entry.

use rustc_hash::FxHashMap;

use crate::proto::ids::Token;
use crate::proto::slots::Slot;

/// Lists are reused, so that nothing allocates in steady state.
#[derive(Default)]
pub struct Spans {
    posted: FxHashMap<Slot, Vec<Token>>,
    spare: Vec<Vec<Token>>,
}

impl Spans {
    pub fn empty_list(&mut self) -> Vec<Token> {
        self.spare.pop().unwrap_or_default()
    }

    pub fn insert(&mut self, slot: Slot, completions: Vec<Token>) {
        self.posted.insert(slot, completions);
    }

    /// Hands out the completions of the entry that was in `slot`, if it was a span.
    pub fn take(&mut self, slot: Slot, each: impl FnMut(Token)) {
        if let Some(mut completions) = self.posted.remove(&slot) {
            completions.drain(..).for_each(each);
            self.spare.push(completions);
        }
    }

    #[cfg(test)]
    pub fn slots(&self) -> impl Iterator<Item = Slot> {
        self.posted.keys().copied()
    }
}
