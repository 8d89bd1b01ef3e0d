//! Fails if the plugin has lost its lead in instructions. It never looks at a clock.

use std::{fs, path::Path};

use anyhow::{Context, Result, ensure};

use crate::{
    case::{Case, Column},
    measure::count_all,
};

/// Checks each line of the budget: a row, and the most instructions that the plugin may take as a
/// percentage of the built-in's.
pub fn guard(budget: &Path) -> Result<()> {
    let text = fs::read_to_string(budget).with_context(|| format!("cannot read {}", budget.display()))?;
    let (mut rows, mut over) = (0, Vec::new());
    for line in text.lines().map(str::trim).filter(|line| !line.is_empty() && !line.starts_with('#')) {
        let parse = || {
            let (name, limit) = line.split_once(' ').context("the percentage is missing")?;
            anyhow::Ok((name.parse::<Case>()?, limit.trim().trim_end_matches('%').parse::<f64>()?))
        };
        let (case, limit) = parse().with_context(|| format!("bad line `{line}` in {}", budget.display()))?;
        let counts =
            count_all(&case, &[Column::Plugin, Column::BuiltIn]).with_context(|| case.name.clone())?;
        let [plugin, built_in] = [counts[0], counts[1]].map(|count| count.per_message(count.cost));
        let name = case.name;
        let share = 100.0 * plugin / built_in;
        println!(
            "{name:24} {plugin:5.0} instructions, {share:4.1}% of the built-in's {built_in:5.0} (budget {limit}%)"
        );
        over.extend((share > limit).then_some(name));
        rows += 1;
    }
    ensure!(rows > 0, "{} names no row", budget.display());
    ensure!(over.is_empty(), "over budget: {}; `srd-bench profile ROW` shows where they go", over.join(", "));
    Ok(())
}
