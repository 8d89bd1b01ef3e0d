//! What UCX has logged. A warning or error that a test does not take fails it.

use ucx_client::log::{self, Level, Line};

/// Takes the log, and returns the lines that contain every one of `words`, in any letter case.
#[track_caller]
pub fn expect_log(words: &[&str]) -> Vec<Line> {
    let lines = log::take();
    let has_all =
        |line: &&Line| words.iter().all(|word| line.text.to_lowercase().contains(&word.to_lowercase()));
    let matching: Vec<Line> = lines.iter().filter(has_all).cloned().collect();
    assert!(!matching.is_empty(), "no message has {words:?}: {lines:#?}");
    matching
}

/// Takes the log, and returns the lines of `diag` level and above.
pub fn take_complaints() -> Vec<Line> {
    log::take().into_iter().filter(|line| line.level <= Level::Diag).collect()
}

#[track_caller]
pub fn expect_quiet_log() {
    let loud: Vec<Line> = log::take().into_iter().filter(|line| line.level <= Level::Warn).collect();
    assert!(loud.is_empty(), "unexpected messages: {loud:#?}");
}
