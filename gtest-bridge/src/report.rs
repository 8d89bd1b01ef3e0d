//! Counts outcomes, and writes them for people and as JUnit XML.

use std::collections::BTreeMap;
use std::fmt::{self, Write};

use anyhow::Result;
use quick_junit::{NonSuccessKind, Report, TestCase, TestCaseStatus, TestSuite};

use crate::transcript::{Outcome, Verdict};

/// The sets of suites that are counted apart.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Group {
    Upstream,
    TagTransfer,
    MemoryDomain,
    Own,
}

impl Group {
    pub fn of(case: &str) -> Self {
        match suite_of(case) {
            "srd/test_ucp_tag_xfer" => Self::TagTransfer,
            suite if suite.starts_with("srd/test_md") => Self::MemoryDomain,
            suite if suite.starts_with("srd/plugin_") => Self::Own,
            _ => Self::Upstream,
        }
    }

    fn title(self) -> &'static str {
        match self {
            Self::Upstream => "UCX's srd cases",
            Self::TagTransfer => "Tag transfer",
            Self::MemoryDomain => "Memory domain",
            Self::Own => "Our own cases",
        }
    }
}

pub fn suite_of(case: &str) -> &str {
    case.split_once('.').map_or(case, |(suite, _)| suite)
}

#[derive(Default)]
pub struct Tally {
    pub passed: usize,
    pub failed: usize,
    /// Includes the excluded.
    skipped: usize,
    excluded: usize,
}

impl Tally {
    pub fn of<'a>(outcomes: impl IntoIterator<Item = &'a Outcome>) -> Self {
        let mut tally = Self::default();
        for outcome in outcomes {
            match outcome.verdict {
                Verdict::Passed => tally.passed += 1,
                Verdict::Failed(_) => tally.failed += 1,
                Verdict::Skipped(_) | Verdict::Excluded(_) => tally.skipped += 1,
            }
            tally.excluded += usize::from(matches!(outcome.verdict, Verdict::Excluded(_)));
        }
        tally
    }

    /// A run in which nothing passed has shown nothing.
    pub fn is_success(&self) -> bool {
        self.failed == 0 && self.passed > 0
    }
}

impl fmt::Display for Tally {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "{} passed, {} failed, {} skipped", self.passed, self.failed, self.skipped)
    }
}

fn grouped<'a, K: Ord>(outcomes: &'a [Outcome], key: impl Fn(&'a str) -> K) -> BTreeMap<K, Vec<&'a Outcome>> {
    let mut groups = BTreeMap::<K, Vec<_>>::new();
    for outcome in outcomes {
        groups.entry(key(&outcome.name)).or_default().push(outcome);
    }
    groups
}

/// The failures, a line for each group, and the total as the last line.
pub fn summary(outcomes: &[Outcome]) -> Result<String> {
    let mut text = String::new();
    for outcome in outcomes {
        if let Verdict::Failed(cause) = &outcome.verdict {
            writeln!(text, "FAILED {}: {cause}", outcome.name)?;
        }
    }
    for (group, outcomes) in grouped(outcomes, Group::of) {
        let tally = Tally::of(outcomes);
        writeln!(text, "{:<16} {tally} ({} of them not started)", group.title(), tally.excluded)?;
    }
    write!(text, "{}", Tally::of(outcomes))?;
    Ok(text)
}

pub fn junit(title: &str, outcomes: &[Outcome]) -> Result<String> {
    let mut report = Report::new(title);
    for (name, outcomes) in grouped(outcomes, suite_of) {
        let mut suite = TestSuite::new(name);
        suite.set_time(outcomes.iter().map(|outcome| outcome.time).sum());
        suite.add_test_cases(outcomes.into_iter().map(junit_case));
        report.add_test_suite(suite);
    }
    Ok(report.to_string()?)
}

fn junit_case(outcome: &Outcome) -> TestCase {
    let mut status = match outcome.verdict {
        Verdict::Passed => TestCaseStatus::success(),
        Verdict::Failed(_) => TestCaseStatus::non_success(NonSuccessKind::Failure),
        Verdict::Skipped(_) | Verdict::Excluded(_) => TestCaseStatus::skipped(),
    };
    match &outcome.verdict {
        Verdict::Passed => &mut status,
        Verdict::Failed(cause) => status.set_message(cause).set_description(&outcome.output),
        Verdict::Skipped(reason) | Verdict::Excluded(reason) => status.set_message(reason),
    };
    let (suite, name) = outcome.name.split_once('.').unwrap_or(("", &outcome.name));
    let mut case = TestCase::new(name, status);
    case.set_classname(suite).set_time(outcome.time);
    case
}

#[cfg(test)]
mod tests {
    use super::*;

    fn outcomes() -> Vec<Outcome> {
        let failed = Outcome::without_run("srd/test_md_fork.b/0", Verdict::Failed("hung".into()));
        vec![
            Outcome::without_run("srd/am.a/0", Verdict::Passed),
            Outcome::without_run("srd/am.b/0", Verdict::Skipped("no \"atomics\"".into())),
            Outcome::without_run("srd/am.c/0", Verdict::Excluded("private".into())),
            Outcome::without_run("srd/test_ucp_tag_xfer.a/0", Verdict::Passed),
            Outcome { output: "a < b\0".into(), ..failed },
        ]
    }

    #[test]
    fn summary_counts_groups_apart_and_ends_with_the_total() {
        assert_eq!(
            summary(&outcomes()).unwrap(),
            "FAILED srd/test_md_fork.b/0: hung\n\
             UCX's srd cases  1 passed, 0 failed, 2 skipped (1 of them not started)\n\
             Tag transfer     1 passed, 0 failed, 0 skipped (0 of them not started)\n\
             Memory domain    0 passed, 1 failed, 0 skipped (0 of them not started)\n\
             2 passed, 1 failed, 2 skipped"
        );
    }

    #[test]
    fn success_needs_a_pass_and_no_failure() {
        let outcomes = outcomes();
        assert!(Tally::of(&outcomes[..4]).is_success());
        for bad in [&outcomes[..], &outcomes[1..3], &[]] {
            assert!(!Tally::of(bad).is_success());
        }
    }

    #[test]
    fn junit_has_every_case_and_escapes_output() {
        let xml = junit("plugin", &outcomes()).unwrap();
        assert_eq!(["<testcase ", "<skipped ", "<failure "].map(|tag| xml.matches(tag).count()), [5, 2, 1]);
        assert!(xml.contains(">a &lt; b</failure>") && xml.contains("no &quot;atomics&quot;"), "{xml}");
    }
}
