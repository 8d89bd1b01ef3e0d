//! Runs cases in a child process, so that a crash or a hang costs one case.

use std::io::{BufRead, BufReader};
use std::process::{Command, Stdio};
use std::sync::mpsc::{self, RecvTimeoutError};
use std::time::{Duration, Instant};

use anyhow::{Context, Result};

use crate::transcript::{Outcome, Transcript, Verdict};

/// Runs `cases` in one gtest process until they end, or it dies, or a case takes longer than `timeout`.
///
/// Gives an outcome for at least one case. The others are for the next process.
pub fn run(mut gtest: Command, cases: &[String], timeout: Duration) -> Result<Vec<Outcome>> {
    let (reader, writer) = std::io::pipe()?;
    gtest.arg(format!("--gtest_filter={}", cases.join(":")));
    gtest.stdin(Stdio::null()).stdout(writer.try_clone()?).stderr(writer);
    let mut child =
        gtest.spawn().with_context(|| format!("cannot start {}", gtest.get_program().display()))?;
    drop(gtest); // It holds the pipe open.

    let (sender, lines) = mpsc::sync_channel(1024);
    std::thread::spawn(move || {
        let mut lines = BufReader::new(reader).split(b'\n').map_while(Result::ok);
        lines.try_for_each(|line| sender.send(String::from_utf8_lossy(&line).into_owned()))
    });

    let mut transcript = Transcript::default();
    let mut outcomes = Vec::new();
    let mut deadline = Instant::now() + timeout;
    let hung = loop {
        let Some(left) = deadline.checked_duration_since(Instant::now()) else { break true };
        match lines.recv_timeout(left) {
            Ok(line) => {
                if let Some(outcome) = transcript.read(&line) {
                    outcomes.push(outcome);
                    deadline = Instant::now() + timeout;
                }
            }
            Err(end) => break end == RecvTimeoutError::Timeout,
        }
    };
    if hung {
        child.kill()?;
    }
    let status = child.wait()?;

    let cause = if hung { format!("hung for {timeout:?}") } else { format!("the process ended ({status})") };
    let reported_failure = outcomes.iter().any(|outcome| matches!(outcome.verdict, Verdict::Failed(_)));
    let orderly = status.success() || (status.code() == Some(1) && reported_failure);
    if let Some(outcome) = transcript.end(Verdict::Failed(cause.clone())) {
        outcomes.push(outcome);
    } else if let Some(last) = outcomes.last_mut().filter(|_| !orderly) {
        last.verdict = Verdict::Failed(format!("after this case, {cause}"));
        last.output += &transcript.take_output();
    }
    outcomes.retain(|outcome| cases.contains(&outcome.name));
    if outcomes.is_empty() {
        let verdict = Verdict::Failed(format!("never started: {cause}"));
        outcomes
            .push(Outcome { output: transcript.take_output(), ..Outcome::without_run(&cases[0], verdict) });
    }
    Ok(outcomes)
}

#[cfg(test)]
mod tests {
    use super::*;

    const FIRST_PASSES: &str = "echo '[ RUN      ] a.x'; echo '[       OK ] a.x (0 ms)'";

    fn run_script(script: &str, timeout: Duration) -> Vec<String> {
        let mut shell = Command::new("sh");
        shell.args(["-c", script]);
        let outcomes = run(shell, &["a.x".into(), "a.y".into(), "a.z".into()], timeout).unwrap();
        outcomes.iter().map(|outcome| format!("{} {:?}", outcome.name, outcome.verdict)).collect()
    }

    fn run_to_end(script: &str) -> Vec<String> {
        run_script(script, Duration::from_secs(60))
    }

    #[test]
    fn a_crash_fails_the_running_case_alone() {
        let outcomes = run_to_end(&format!("{FIRST_PASSES}; echo '[ RUN      ] a.y'; kill -KILL $$"));
        assert_eq!(outcomes, ["a.x Passed", "a.y Failed(\"the process ended (signal: 9 (SIGKILL))\")"]);
    }

    #[test]
    fn a_clean_exit_inside_a_case_is_no_pass() {
        assert_eq!(
            run_to_end("echo '[ RUN      ] a.x'"),
            ["a.x Failed(\"the process ended (exit status: 0)\")"]
        );
    }

    #[test]
    fn a_hang_is_ended_whether_silent_or_talkative() {
        for hang in ["exec sleep 600", "while echo busy; do sleep 0.01; done"] {
            let outcomes =
                run_script(&format!("echo '[ RUN      ] a.x'; {hang}"), Duration::from_millis(500));
            assert!(
                matches!(&outcomes[..], [only] if only.starts_with("a.x Failed") && only.contains("hung"))
            );
        }
    }

    #[test]
    fn a_crash_at_exit_fails_the_last_case() {
        let outcomes = run_to_end(&format!("{FIRST_PASSES}; exit 1"));
        assert_eq!(outcomes, ["a.x Failed(\"after this case, the process ended (exit status: 1)\")"]);
    }

    #[test]
    fn the_exit_status_of_a_failed_case_blames_no_other() {
        let outcomes =
            run_to_end(&format!("echo '[ RUN      ] a.y'; echo '[  FAILED  ] a.y'; {FIRST_PASSES}; exit 1"));
        assert_eq!(outcomes[1], "a.x Passed");
    }

    #[test]
    fn a_program_that_runs_nothing_fails_a_case() {
        assert_eq!(
            run_to_end("printf '\\377'"),
            ["a.x Failed(\"never started: the process ended (exit status: 0)\")"]
        );
    }
}
