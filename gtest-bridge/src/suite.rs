//! One run over the selected cases: what to leave out, how to batch the rest, and what is a failure.

use std::collections::HashSet;
use std::sync::Mutex;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use efa_fabric::{Choices, Profile};
use rayon::prelude::*;
use srd_launch::Srd;

use crate::batch;
use crate::exceptions::{Exceptions, Kind};
use crate::launcher::Launcher;
use crate::report::{Group, Tally, suite_of};
use crate::transcript::{Outcome, Verdict};

/// Few enough to share the work evenly, and enough to make up for starting a process.
const CASES_PER_PROCESS: usize = 40;
/// What our own cases expect depends on the NIC, so they also run on these: no wide entries, and
/// the first generation, which takes the verbs path.
const FURTHER_PROFILES: [&str; 2] = ["v2", "v1"];

/// Settings under which a few hundred small messages fill the send queue.
const SHALLOW_QUEUE: [(&str, &str); 2] = [("UCX_SRD_JOIN", "n"), ("UCX_SRD_TX_QUEUE_LEN", "1024")];

pub struct Suite<'a> {
    pub filter: &'a str,
    pub exceptions: &'a Exceptions,
    pub quick: bool,
    pub jobs: usize,
    pub timeout: Duration,
    pub interrupted: &'a AtomicBool,
}

struct Batch {
    launcher: Launcher,
    cases: Vec<String>,
    /// Tells these outcomes from those of the same cases on another device.
    suffix: String,
}

impl Suite<'_> {
    pub fn run(&self, launcher: &Launcher) -> Result<Vec<Outcome>> {
        let (batches, left_out) = self.plan(launcher)?;
        let total: usize = batches.iter().map(|batch| batch.cases.len()).sum();
        let device = if launcher.profile.is_some() { "the software device" } else { "this machine's NICs" };
        println!("Running {total} cases with {} on {device}, seed {}.", launcher.srd.title(), launcher.seed);

        let start = Instant::now();
        let finished = Mutex::new(Vec::new());
        let run_and_report = |batch: &Batch| -> Result<()> {
            let outcomes = self.run_batch(batch)?;
            let mut finished = finished.lock().expect("no panic under the lock");
            let (done, seconds) = (finished.len() + outcomes.len(), start.elapsed().as_secs());
            let (suite, tally) = (suite_of(&batch.cases[0]), Tally::of(&outcomes));
            println!("[{done:>4}/{total} {seconds:>4} s] {suite}{}: {tally}", batch.suffix);
            finished.extend(outcomes);
            Ok(())
        };
        let needs_all_cores = |case: &String| self.exceptions.reason_of(&[Kind::Alone], case).is_some();
        let (alone, together): (Vec<_>, Vec<_>) =
            batches.iter().partition(|batch| batch.cases.iter().any(needs_all_cores));
        let threads = rayon::ThreadPoolBuilder::new().num_threads(self.jobs).build()?;
        threads.install(|| together.into_iter().par_bridge().try_for_each(run_and_report))?;
        alone.into_iter().try_for_each(run_and_report)?;

        let mut outcomes = finished.into_inner()?;
        outcomes.extend(left_out);
        outcomes.sort_by(|a, b| a.name.cmp(&b.name));
        Ok(outcomes)
    }

    fn plan(&self, launcher: &Launcher) -> Result<(Vec<Batch>, Vec<Outcome>)> {
        let listed = launcher.list(self.filter)?;
        ensure!(
            !listed.is_empty(),
            "no case matches `{}`; check the filter, and that there is an EFA device that {} serves",
            self.filter,
            launcher.srd.title()
        );
        let mut unwanted = vec![Kind::Exclude];
        unwanted.extend(self.quick.then_some(Kind::Slow));
        let is_harsh = launcher.profile.is_some_and(|profile| profile.choices != Choices::KIND);
        unwanted.extend(is_harsh.then_some(Kind::Gentle));
        if launcher.srd == Srd::Plugin {
            launcher.ensure_plugin_serves_srd()?;
            unwanted.push(Kind::Private);
        }

        let (mut cases, mut left_out) = (Vec::new(), Vec::new());
        for case in listed {
            match self.exceptions.reason_of(&unwanted, &case) {
                Some(reason) => left_out.push(Outcome::without_run(&case, Verdict::Excluded(reason.into()))),
                None => cases.push(case),
            }
        }

        let mut batches = Vec::new();
        let suites = cases.chunk_by(|a, b| suite_of(a) == suite_of(b));
        for cases in suites.flat_map(|suite| suite.chunks(CASES_PER_PROCESS)) {
            batches.push(Batch { launcher: launcher.clone(), cases: cases.to_vec(), suffix: String::new() });
            if launcher.profile == Some(Profile::default()) && Group::of(&cases[0]) == Group::Own {
                for name in FURTHER_PROFILES {
                    let launcher = Launcher { profile: Some(name.parse()?), ..launcher.clone() };
                    batches.push(Batch { launcher, cases: cases.to_vec(), suffix: format!("@{name}") });
                }
            }
        }
        Ok((batches, left_out))
    }

    /// Starts another process after each crash or hang.
    fn run_batch(&self, batch: &Batch) -> Result<Vec<Outcome>> {
        let mut remaining = batch.cases.clone();
        let is_shallow = |case: &String| self.exceptions.reason_of(&[Kind::Shallow], case).is_some();
        let shallow = batch.launcher.srd == Srd::Plugin && batch.cases.iter().any(is_shallow);
        let mut outcomes = Vec::new();
        while !remaining.is_empty() {
            for mut outcome in batch.launcher.with_command(|mut gtest| {
                gtest.envs(SHALLOW_QUEUE.into_iter().filter(|_| shallow));
                batch::run(gtest, &remaining, self.timeout)
            })? {
                ensure!(!self.interrupted.load(Ordering::Relaxed), "interrupted");
                remaining.retain(|case| *case != outcome.name);
                outcome.name += &batch.suffix;
                if batch.launcher.srd == Srd::Plugin {
                    judge_skip(&mut outcome, self.exceptions);
                }
                if let Verdict::Failed(cause) = &outcome.verdict {
                    println!("\nFAILED {}: {cause}\n{}", outcome.name, outcome.output);
                }
                outcomes.push(outcome);
            }
        }
        Ok(outcomes)
    }
}

/// A lost capability shows as a skip, so one without a listed reason is a failure.
fn judge_skip(outcome: &mut Outcome, exceptions: &Exceptions) {
    if let Verdict::Skipped(message) = &outcome.verdict {
        outcome.verdict = match exceptions.reason_to_skip(&outcome.name, message) {
            Some(reason) => Verdict::Skipped(format!("{reason} ({message})")),
            None => Verdict::Failed(format!("skipped without a reason in exceptions.txt ({message})")),
        };
    }
}

/// Fails the plugin's cases that skip though they pass on the built-in, and describes the difference.
pub fn compare(plugin: &mut [Outcome], built_in: &[Outcome]) -> String {
    let passed = built_in.iter().filter(|outcome| outcome.verdict == Verdict::Passed);
    let passed: HashSet<_> = passed.map(|outcome| &outcome.name).collect();
    let (mut both, mut only_plugin, mut left_out) = (0, 0, 0);
    for outcome in plugin.iter_mut().filter(|outcome| Group::of(&outcome.name) != Group::Own) {
        match (&outcome.verdict, passed.contains(&outcome.name)) {
            (Verdict::Passed, true) => both += 1,
            (Verdict::Passed, false) => only_plugin += 1,
            (Verdict::Excluded(_), true) => left_out += 1,
            (Verdict::Skipped(reason), true) => {
                outcome.verdict =
                    Verdict::Failed(format!("skipped, but passes on the built-in srd: {reason}"));
            }
            _ => {}
        }
    }
    format!(
        "Of UCX's cases, {both} pass on both, {only_plugin} only on the plugin, \
         and {left_out} that are tied to the built-in only there."
    )
}

#[cfg(test)]
mod tests {
    use super::*;

    fn skipped() -> Verdict {
        Verdict::Skipped("unsupported".into())
    }

    #[test]
    fn a_new_skip_fails() {
        let exceptions = Exceptions::parse("skip: No atomics.\n  amo.*\n").unwrap();
        let [mut listed, mut new] =
            ["srd/amo.a", "srd/am.a"].map(|name| Outcome::without_run(name, skipped()));
        judge_skip(&mut listed, &exceptions);
        judge_skip(&mut new, &exceptions);
        assert_eq!(listed.verdict, Verdict::Skipped("No atomics. (unsupported)".into()));
        assert!(matches!(new.verdict, Verdict::Failed(_)));
    }

    #[test]
    fn a_skip_fails_where_the_built_in_passes() {
        use Verdict::{Excluded, Passed};
        let numbered = |verdicts: [Verdict; 5]| -> Vec<_> {
            (0..)
                .zip(verdicts)
                .map(|(i, verdict)| Outcome::without_run(&format!("srd/a.{i}"), verdict))
                .collect()
        };
        let mut plugin = numbered([Passed, Passed, Excluded("private".into()), skipped(), skipped()]);
        let text = compare(&mut plugin, &numbered([Passed, skipped(), Passed, Passed, skipped()]));
        assert!(text.contains("1 pass on both, 1 only on the plugin, and 1 that"), "{text}");
        assert!(matches!(plugin[3].verdict, Verdict::Failed(_)));
        assert_eq!(plugin[4].verdict, skipped());
    }
}
