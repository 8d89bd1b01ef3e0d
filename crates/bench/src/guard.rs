//! Fails if the plugin's own instructions have risen. It never looks at a clock.

use std::{fmt::Write, fs, path::Path};

use anyhow::{Context, Result, ensure};

use crate::{
    case::{Case, Column},
    measure::count_all,
};

/// The compiler and target of this build, and so of the plugin beside it.
const TOOLCHAIN: &str = env!("SRD_TOOLCHAIN");
/// The share by which a count may exceed its budget: with the budget's toolchain, and with another.
const SLACK: (f64, f64) = (0.005, 0.25);
/// What rounding may add.
const ROUNDING: f64 = 0.05;

const HEADING: &str = "\
# The instructions that the plugin's own library takes per message, sender and receiver together.
# `make bench-guard` fails if one has risen, and `make bench-budget` rewrites them. Add a row by name.
";

#[derive(Debug, Default)]
struct Budget {
    toolchain: String,
    rows: Vec<(Case, f64)>,
}

impl Budget {
    fn parse(text: &str) -> Result<Self> {
        let mut budget = Self::default();
        for line in text.lines().map(str::trim).filter(|line| !line.is_empty() && !line.starts_with('#')) {
            let (name, rest) = line.split_once(char::is_whitespace).unwrap_or((line, "0"));
            if name == "toolchain" {
                rest.trim().clone_into(&mut budget.toolchain);
            } else {
                let row = || anyhow::Ok((name.parse()?, rest.trim().parse()?));
                budget.rows.push(row().with_context(|| format!("bad line `{line}`"))?);
            }
        }
        ensure!(!budget.rows.is_empty(), "it names no row");
        Ok(budget)
    }

    fn slack(&self) -> f64 {
        if self.toolchain == TOOLCHAIN { SLACK.0 } else { SLACK.1 }
    }

    /// The rows whose counts are too high.
    fn exceeded(&self, counts: &[f64]) -> Vec<&str> {
        let rows = self.rows.iter().zip(counts);
        let over = rows.filter(|((_, limit), count)| **count > limit * (1.0 + self.slack()) + ROUNDING);
        over.map(|((case, _), _)| &*case.name).collect()
    }
}

/// Counts each row of the budget. Then either compares the counts with it, or writes them there.
pub fn guard(path: &Path, rewrite: bool) -> Result<()> {
    let read = || Budget::parse(&fs::read_to_string(path)?);
    let budget = read().with_context(|| format!("cannot read {}", path.display()))?;
    let jobs = Vec::from_iter(budget.rows.iter().map(|(case, _)| (case, Column::Plugin)));
    let counts = count_all(&jobs)?;
    let mut text = format!("{HEADING}toolchain {TOOLCHAIN}\n");
    for ((Case { name, .. }, limit), count) in budget.rows.iter().zip(&counts) {
        let (own, change, total) = (count.plugin, count.plugin - limit, count.total);
        println!(
            "{name:28} {own:7.1} instructions ({change:+.1}), and {total:.1} with UCX, libc and the harness"
        );
        writeln!(text, "{name:28} {own:7.1}")?;
    }
    if rewrite {
        return Ok(fs::write(path, text)?);
    }
    if budget.toolchain != TOOLCHAIN {
        let (theirs, percent) = (&budget.toolchain, 100.0 * budget.slack());
        println!(
            "The budget is for {theirs} and this is {TOOLCHAIN}, so a count may exceed it by {percent}%."
        );
    }
    let over = budget.exceeded(&Vec::from_iter(counts.iter().map(|count| count.plugin)));
    ensure!(
        over.is_empty(),
        "over budget: {}. `srd-bench profile ROW` shows where they go, and `make bench-budget` accepts them",
        over.join(", ")
    );
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn two_more_instructions_exceed_the_budget_of_this_toolchain_only() {
        let budget = |toolchain| Budget::parse(&format!("toolchain {toolchain}\nuct-am 200\nuct-put\t100\n"));
        assert_eq!(budget(TOOLCHAIN).unwrap().exceeded(&[202.0, 100.0]), ["uct-am"]);
        assert_eq!(budget("another").unwrap().exceeded(&[202.0, 130.0]), ["uct-put"]);
        assert!(Budget::parse("# nothing\n").is_err() && Budget::parse("uct-am 48%").is_err());
    }
}
