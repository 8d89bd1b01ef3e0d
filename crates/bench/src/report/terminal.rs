//! Runs suites, and prints each row with its target.

use std::collections::BTreeSet;

use anyhow::Result;

use super::format::{self, short};
use crate::{
    case::{Case, Column, Work},
    measure::{Effort, Figures, Measured, measure},
    suite::{Row, Suite, Target},
};

const LEGEND: &str = "\
All figures are per message, and from the software device. None is an EFA timing. A cell is:
  osu     ns end to end on the model / ns in which a host was busy / entries
  peers   ns of one host / instructions / entries / bytes per peer
  others  ns of both hosts / instructions / entries (trips, if several); or the row's bytes or percentage
Gain is the cost of the better of built-in and libfabric over the plugin's: the median, and the quartiles.";

/// How far [`Target::Flat`] lets a figure grow.
const FLAT: f64 = 1.5;

fn cell(case: &Case, figures: &Figures) -> String {
    let optional =
        [figures.busy(), figures.instructions.unwrap_or(0.0), figures.entries(), figures.bytes_per_peer()];
    let parts = [figures.cost()].into_iter().chain(optional.into_iter().filter(|&part| part > 0.0));
    let text = parts.map(short).collect::<Vec<_>>().join(" / ");
    let single = case.burst == 1 && matches!(case.work, Work::Ucp(_)) && figures.trips() > 1.0;
    if single { format!("{text} ({})", short(figures.trips())) } else { text }
}

/// The target in words and whether it is met, if the columns that it needs ran.
fn verdict(target: &Target, measured: &Measured, earlier: &[(&Row, Measured)]) -> Option<(String, bool)> {
    let plugin = measured.get(Column::Plugin)?;
    let base = |name: &str| earlier.iter().find(|(row, _)| row.case.name == name)?.1.get(Column::Plugin);
    Some(match *target {
        Target::Gain(gain) => (format!("{gain}x"), measured.gain()?[1] >= gain),
        Target::Entries(most) => (format!("{most} entries"), plugin.entries() <= most),
        Target::Below(limit) => (format!("under {}", short(limit)), plugin.cost() < limit),
        Target::AlwaysBelow(limit) => (
            format!("worst ({}) under {}", short(plugin.worst_cost()), short(limit)),
            plugin.worst_cost() < limit,
        ),
        Target::Dearer(ref name, most) => {
            let more = plugin.instructions? - base(name)?.instructions?;
            (format!("+{most} instructions ({more:+.1})"), more <= most)
        }
        Target::Flat(ref name) => {
            let base = base(name)?;
            let ratios =
                [Figures::cost, Figures::entries, Figures::bytes_per_peer].map(|of| of(plugin) / of(base));
            let growth = ratios.into_iter().fold(0.0, f64::max);
            (format!("flat ({growth:.2})"), growth <= FLAT)
        }
        Target::None => return None,
    })
}

fn gain(quartiles: Option<[f64; 3]>) -> String {
    let text =
        |[low, gain, high]: [f64; 3]| format!("{} ({}–{})", format::gain(gain), short(low), short(high));
    quartiles.map(text).unwrap_or_default()
}

/// Measures and prints a suite. Adds the names of the rows that miss their targets to `missed`.
fn run_suite(suite: &Suite, effort: &Effort, missed: &mut Vec<String>) -> Result<Vec<Measured>> {
    let effort = &if suite.long { effort.lighter() } else { effort.clone() };
    let columns = BTreeSet::from_iter(suite.rows.iter().flat_map(|row| effort.columns_of(&row.case)));
    let has_baseline = columns.contains(&Column::Baseline);
    let mut titles = vec![("Row", suite.rows.iter().map(|row| row.case.name.len()).max().unwrap_or(0))];
    titles.extend(columns.iter().map(|column| (column.name(), 22)));
    titles.extend([("Gain", 19)].into_iter().chain(has_baseline.then_some(("Over baseline", 19))));
    titles.push(("Target", 18));
    let (titles, widths): (Vec<_>, Vec<_>) =
        titles.into_iter().map(|(text, width)| (text.into(), width)).unzip();
    print!("\n## {}\n\n{}", suite.name, format::heading(&titles, &widths));

    let mut results = Vec::new();
    for row @ Row { case, target } in &suite.rows {
        let measured = measure(case, effort)?;
        let figures = |column| measured.get(column);
        let mut cells = vec![case.name.clone()];
        cells.extend(
            columns.iter().map(|&column| figures(column).map(|of| cell(case, of)).unwrap_or_default()),
        );
        cells.push(gain(measured.gain()));
        let builds = figures(Column::Plugin).zip(figures(Column::Baseline));
        cells.extend(has_baseline.then(|| gain(builds.map(|(new, old)| new.gain_over(old)))));
        cells.push(match verdict(target, &measured, &results) {
            Some((words, true)) => format!("{words}: met"),
            Some((words, false)) => {
                missed.push(case.name.clone());
                format!("{words}: MISSED")
            }
            None => String::new(),
        });
        print!("{}", format::line(&cells, &widths));
        results.push((row, measured));
    }
    Ok(results.into_iter().map(|(_, measured)| measured).collect())
}

/// Measures every row, and prints each as it is done.
pub fn run(suites: &[Suite], effort: &Effort) -> Result<()> {
    println!("{LEGEND}");
    let (mut results, mut missed) = (Vec::new(), Vec::new());
    for suite in suites {
        results.extend(run_suite(suite, effort, &mut missed)?);
    }
    print!("\n{}", format::circumstances(results.iter()));
    if !missed.is_empty() {
        println!("- Missed: {}", missed.join(" "));
    }
    Ok(())
}
