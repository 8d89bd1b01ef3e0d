//! Reads what a gtest program prints: its list of cases, and the course of a run.

use std::collections::VecDeque;
use std::time::{Duration, Instant};

const KEPT_LINES: usize = 200;

/// How a case ended.
#[derive(Clone, Debug, PartialEq)]
pub enum Verdict {
    Passed,
    /// With the cause.
    Failed(String),
    /// By the case itself, with its message.
    Skipped(String),
    /// By the bridge, with the reason.
    Excluded(String),
}

/// One case and what became of it.
#[derive(Clone, Debug)]
pub struct Outcome {
    pub name: String,
    pub verdict: Verdict,
    pub time: Duration,
    /// The end of what the case printed.
    pub output: String,
}

impl Outcome {
    pub fn without_run(name: &str, verdict: Verdict) -> Self {
        Self { name: name.to_owned(), verdict, time: Duration::ZERO, output: String::new() }
    }
}

/// The full names in the output of `--gtest_list_tests`, which UCX mixes with its own messages.
pub fn listed_cases(listing: &str) -> Vec<String> {
    let mut suite = None;
    let mut cases = Vec::new();
    for line in listing.lines() {
        let entry = line.split("  #").next().unwrap_or(line);
        let word = entry.trim();
        if word.is_empty() || word.contains(' ') {
            continue;
        }
        match suite {
            Some(suite) if entry.starts_with("  ") => cases.push(format!("{suite}{word}")),
            _ if word.ends_with('.') => suite = Some(word),
            _ => {}
        }
    }
    cases
}

/// Follows a run line by line.
#[derive(Default)]
pub struct Transcript {
    running: Option<Running>,
    recent: VecDeque<String>,
}

struct Running {
    name: String,
    start: Instant,
    skip_message: Option<String>,
}

impl Transcript {
    /// Takes the next line, and gives the outcome of the case that it ends.
    pub fn read(&mut self, line: &str) -> Option<Outcome> {
        if let Some(name) = case_after("[ RUN      ] ", line) {
            self.recent.clear();
            self.running = Some(Running { name: name.to_owned(), start: Instant::now(), skip_message: None });
        }
        if self.recent.len() == KEPT_LINES {
            self.recent.pop_front();
        }
        self.recent.push_back(line.to_owned());

        let running = self.running.as_mut()?;
        if let Some((_, message)) = line.split_once("[     SKIP ]") {
            let message = message.trim();
            let bare = message.strip_prefix('(').and_then(|rest| rest.strip_suffix(')'));
            running.skip_message = Some(bare.unwrap_or(message).to_owned());
        }
        let ends_with = |marker| case_after(marker, line) == Some(&running.name);
        let verdict = if ends_with("[  FAILED  ] ") {
            Verdict::Failed("a check failed".into())
        } else if ends_with("[  SKIPPED ] ") {
            Verdict::Skipped(String::new())
        } else if ends_with("[       OK ] ") {
            // UCX prints OK for a case that skipped.
            running.skip_message.take().map_or(Verdict::Passed, Verdict::Skipped)
        } else {
            return None;
        };
        self.end(verdict)
    }

    /// Ends the running case, if there is one.
    pub fn end(&mut self, verdict: Verdict) -> Option<Outcome> {
        let Running { name, start, .. } = self.running.take()?;
        Some(Outcome { name, verdict, time: start.elapsed(), output: self.take_output() })
    }

    /// What has been printed since a case last started or ended.
    pub fn take_output(&mut self) -> String {
        self.recent.drain(..).map(|line| line + "\n").collect()
    }
}

/// A marker can follow output that lacks its newline.
fn case_after<'a>(marker: &str, line: &'a str) -> Option<&'a str> {
    line.split_once(marker)?.1.split([' ', ',']).next()
}

#[cfg(test)]
mod tests {
    use super::*;

    fn verdicts(text: &str) -> Vec<Verdict> {
        let mut transcript = Transcript::default();
        text.lines().filter_map(|line| transcript.read(line)).map(|outcome| outcome.verdict).collect()
    }

    #[test]
    fn listing_gives_full_names_and_ignores_messages() {
        let listing = "[     INFO ] rc_x is not available.\n\
                       srd/am.\n  short/0  # GetParam() = srd/efa_0:1\n  short/mt_4/1  # GetParam() = x.\n\
                       [1.5] [host:7:0]  a.c:1  UCX  WARN  noise.\n  bcopy/0\n\
                       typed/0.  # TypeParam = int\n  one\n";
        assert_eq!(
            listed_cases(listing),
            ["srd/am.short/0", "srd/am.short/mt_4/1", "srd/am.bcopy/0", "typed/0.one"]
        );
    }

    #[test]
    fn ok_after_skip_is_skipped_and_the_next_case_is_not() {
        let text = "[ RUN      ] a.b/0 <srd>\n[     SKIP ] (!check_caps(X))\n[       OK ] a.b/0 (1 ms)\n\
                    [ RUN      ] a.c/0 <srd>\n[       OK ] a.c/0 (1 ms)\n\
                    [ RUN      ] a.d/0\n[     SKIP ] \n[       OK ] a.d/0 (0 ms)\n\
                    [ RUN      ] a.e\n[  SKIPPED ] a.e (0 ms)\n";
        let skipped = |message: &str| Verdict::Skipped(message.into());
        assert_eq!(verdicts(text), [skipped("!check_caps(X)"), Verdict::Passed, skipped(""), skipped("")]);
    }

    #[test]
    fn failure_wins_over_skip_and_counts_once_despite_the_summary() {
        let text = "[ RUN      ] a.b/0\n[     SKIP ] (x)\n[  FAILED  ] a.b/0, where GetParam() = srd (2 ms)\n\
                    [  FAILED  ] 1 test, listed below:\n[  FAILED  ] a.b/0, where GetParam() = srd\n";
        assert!(matches!(verdicts(text)[..], [Verdict::Failed(_)]));
    }

    #[test]
    fn only_the_running_case_can_end_even_in_the_middle_of_a_line() {
        assert_eq!(verdicts("[ RUN      ] a.b/1\n[       OK ] a.b/10 (1 ms)\n"), []);
        assert_eq!(verdicts("[ RUN      ] a.b/1\n4k 8k [       OK ] a.b/1 (1 ms)\n"), [Verdict::Passed]);
    }

    #[test]
    fn a_flood_of_output_keeps_its_end() {
        let mut transcript = Transcript::default();
        transcript.read("[ RUN      ] a.b");
        for line in 0..10_000 {
            transcript.read(&line.to_string());
        }
        let output = transcript.end(Verdict::Passed).unwrap().output;
        assert_eq!((output.lines().count(), output.lines().last()), (KEPT_LINES, Some("9999")));
    }
}
