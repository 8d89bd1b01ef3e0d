//! The checked-in reasons for which cases are left out or may skip.

use anyhow::{Context, Result, bail};
use wildmatch::WildMatch;

/// What a paragraph of `exceptions.txt` says about its cases. That file explains each.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Kind {
    Exclude,
    Private,
    Slow,
    Alone,
    Gentle,
    Shallow,
    Skip,
}

pub struct Exceptions(Vec<Rule>);

struct Rule {
    kind: Kind,
    reason: String,
    name: WildMatch,
    message: WildMatch,
}

impl Exceptions {
    pub fn checked_in() -> Result<Self> {
        Self::parse(include_str!("../exceptions.txt")).context("exceptions.txt")
    }

    pub fn parse(text: &str) -> Result<Self> {
        let mut rules = Vec::new();
        let mut heading = None;
        for (number, line) in (1..).zip(text.lines()) {
            if line.trim().is_empty() || line.starts_with('#') {
                heading = None;
            } else if line.starts_with(' ') {
                let (kind, reason) =
                    heading.with_context(|| format!("line {number}: cases without a reason"))?;
                let (name, message) = line.trim().split_once(' ').unwrap_or((line.trim(), "*"));
                rules.push(Rule {
                    kind,
                    reason: String::from(reason),
                    name: WildMatch::new(&format!("srd/{name}")),
                    message: WildMatch::new(message.trim()),
                });
            } else {
                heading = Some(match line.split_once(": ") {
                    Some(("exclude", reason)) => (Kind::Exclude, reason),
                    Some(("private", reason)) => (Kind::Private, reason),
                    Some(("slow", reason)) => (Kind::Slow, reason),
                    Some(("alone", reason)) => (Kind::Alone, reason),
                    Some(("gentle", reason)) => (Kind::Gentle, reason),
                    Some(("shallow", reason)) => (Kind::Shallow, reason),
                    Some(("skip", reason)) => (Kind::Skip, reason),
                    _ => {
                        bail!(
                            "line {number}: expected a kind that the file's head names, a colon and a reason"
                        )
                    }
                });
            }
        }
        Ok(Self(rules))
    }

    /// The reason that lists this case under one of these kinds.
    pub fn reason_of(&self, kinds: &[Kind], case: &str) -> Option<&str> {
        self.reason(case, |rule| kinds.contains(&rule.kind))
    }

    /// Why this case is expected to skip with this message.
    pub fn reason_to_skip(&self, case: &str, message: &str) -> Option<&str> {
        self.reason(case, |rule| rule.kind == Kind::Skip && rule.message.matches(message))
    }

    fn reason(&self, case: &str, applies: impl Fn(&Rule) -> bool) -> Option<&str> {
        self.0.iter().find(|rule| rule.name.matches(case) && applies(rule)).map(|rule| rule.reason.as_str())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const TEXT: &str = "# Notes\nskip: No atomics.\n  amo_*\n  mix.* *atomics*\n\nslow: Minutes.\n  perf.*\n";

    #[test]
    fn a_skip_must_match_name_and_message() {
        let exceptions = Exceptions::parse(TEXT).unwrap();
        assert_eq!(exceptions.reason_to_skip("srd/amo_add.x/0", ""), Some("No atomics."));
        assert_eq!(exceptions.reason_to_skip("srd/mix.x/0", "needs atomics"), Some("No atomics."));
        assert_eq!(exceptions.reason_to_skip("srd/mix.x/0", "needs put"), None);
        assert_eq!(exceptions.reason_to_skip("srd/perf.x/0", ""), None);
    }

    #[test]
    fn only_the_given_kinds_apply() {
        let exceptions = Exceptions::parse(TEXT).unwrap();
        assert_eq!(exceptions.reason_of(&[Kind::Slow], "srd/perf.x/0"), Some("Minutes."));
        assert_eq!(exceptions.reason_of(&[Kind::Exclude], "srd/perf.x/0"), None);
    }

    #[test]
    fn cases_need_a_kind_and_a_reason() {
        for text in ["  a.*\n", "skip:\n  a.*\n", "ignore: Why.\n  a.*\n", "skip: Why.\n  a.*\n\n  b.*\n"] {
            assert!(Exceptions::parse(text).err().unwrap().to_string().starts_with("line "), "{text}");
        }
    }

    #[test]
    fn the_checked_in_file_parses() {
        assert!(!Exceptions::checked_in().unwrap().0.is_empty());
    }
}
