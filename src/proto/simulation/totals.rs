//! How often each thing happened.

use std::collections::BTreeMap;
use std::fmt;

#[derive(Debug, Default, PartialEq, Eq)]
pub struct Totals(BTreeMap<&'static str, u64>);

impl Totals {
    const KINDS: usize = 22;

    pub fn count(&mut self, what: &'static str) {
        self.add_to(what, 1);
    }

    pub fn add_to(&mut self, what: &'static str, amount: u64) {
        *self.0.entry(what).or_default() += amount;
    }

    pub fn add(&mut self, other: Self) {
        other.0.into_iter().for_each(|(what, amount)| self.add_to(what, amount));
    }

    pub fn get(&self, what: &str) -> u64 {
        self.0.get(what).copied().unwrap_or(0)
    }

    pub fn assert_all_happened(&self) {
        assert_eq!(self.0.values().filter(|&&amount| amount > 0).count(), Self::KINDS, "{self}");
    }
}

impl fmt::Display for Totals {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.iter().try_for_each(|(what, amount)| writeln!(f, "{amount:>12} {what}"))
    }
}
