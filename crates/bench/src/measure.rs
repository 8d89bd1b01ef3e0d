//! Measures a row: interleaved samples for time, and one run under callgrind for instructions.

use std::{
    collections::BTreeMap,
    fs,
    path::Path,
    thread,
    time::{Duration, Instant},
};

use anyhow::{Context, Result};

use crate::{
    case::{Case, Column},
    column::Sample,
    launch::Process,
};

/// A launch takes this many samples of each column, but stops at the least after [`PATIENCE`].
const ROUNDS: (usize, usize) = (3, 21);
const PATIENCE: Duration = Duration::from_millis(700);

/// How thoroughly to measure.
#[derive(Clone, clap::Args)]
pub struct Effort {
    /// Fresh processes per column, which differ in memory layout; a third as many in a sweep
    #[arg(long, default_value_t = 3, value_parser = clap::value_parser!(u8).range(1..))]
    pub launches: u8,
    /// Leave out the instruction counts, which take some seconds per row
    #[arg(long)]
    pub time_only: bool,
    /// Run these columns only
    #[arg(long, value_delimiter = ',', ignore_case = true)]
    pub columns: Vec<Column>,
}

/// One column of one row.
#[derive(Clone, Default)]
pub struct Figures {
    pub identity: String,
    /// In the order taken, so that equal positions in two columns are neighbours in time.
    pub samples: Vec<Sample>,
    pub instructions: Option<f64>,
}

/// The lower quartile, the median and the upper quartile.
pub fn quartiles(values: impl Iterator<Item = f64>) -> [f64; 3] {
    let mut values: Vec<f64> = values.collect();
    values.sort_by(f64::total_cmp);
    [0.25, 0.5, 0.75].map(|share| {
        let position = share * (values.len() - 1) as f64;
        let (below, above) = (values[position.floor() as usize], values[position.ceil() as usize]);
        below + (above - below) * position.fract()
    })
}

impl Figures {
    /// The median of a quantity per message.
    fn median(&self, quantity: impl Fn(&Sample) -> f64) -> f64 {
        quartiles(self.samples.iter().map(|sample| sample.per_message(quantity(sample))))[1]
    }

    pub fn cost(&self) -> f64 {
        self.median(|sample| sample.cost)
    }

    pub fn wqes(&self) -> f64 {
        self.median(|sample| sample.wqes as f64)
    }

    pub fn trips(&self) -> f64 {
        self.median(|sample| sample.trips as f64)
    }

    /// The quartiles of how many times more each sample of `other` cost than its neighbour here.
    pub fn gain_over(&self, other: &Self) -> [f64; 3] {
        quartiles(self.samples.iter().zip(&other.samples).map(|(own, other)| other.cost / own.cost))
    }
}

/// The columns that ran.
pub type Measured = BTreeMap<Column, Figures>;

/// One sample whose cost is instructions, with callgrind's profile left in `profile`.
pub fn count(case: &Case, column: Column, profile: &Path) -> Result<Sample> {
    let mut process =
        Process::start(case, column, Some(profile))?.context("the column lacks this operation")?;
    let sample = process.sample()?;
    process.finish()?;
    let text = fs::read_to_string(profile)?;
    let total = text.lines().rev().find_map(|line| line.strip_prefix("totals:")?.trim().parse::<u64>().ok());
    let total = total.filter(|&total| total > 0).context("callgrind counted no instruction")?;
    Ok(Sample { cost: total as f64, ..sample })
}

/// The instructions of each column. Counts do not depend on load, so these run at once.
pub fn count_all(case: &Case, columns: &[Column]) -> Result<Vec<Sample>> {
    let directory = tempfile::tempdir()?;
    let count = |column: Column| count(case, column, &directory.path().join(column.name()));
    thread::scope(|scope| {
        let threads: Vec<_> = columns.iter().map(|&column| scope.spawn(move || count(column))).collect();
        threads.into_iter().map(|thread| thread.join().expect("counting does not panic")).collect()
    })
}

fn launch(case: &Case, columns: &[Column], measured: &mut Measured) -> Result<()> {
    let started = columns.iter().filter_map(|&column| Process::start(case, column, None).transpose());
    let mut processes = started.collect::<Result<Vec<_>>>()?;
    let start = Instant::now();
    for round in 0..ROUNDS.1 {
        if round >= ROUNDS.0 && start.elapsed() > PATIENCE {
            break;
        }
        for process in &mut processes {
            measured.entry(process.column).or_default().samples.push(process.sample()?);
        }
        processes.reverse();
    }
    for process in &mut processes {
        process.finish()?;
        measured.entry(process.column).or_default().identity.clone_from(&process.identity);
    }
    Ok(())
}

pub fn measure(case: &Case, effort: &Effort) -> Result<Measured> {
    let wanted = |column: &Column| effort.columns.is_empty() || effort.columns.contains(column);
    let columns: Vec<Column> = case.columns().iter().copied().filter(wanted).collect();
    let mut measured = Measured::new();
    for _ in 0..effort.launches {
        launch(case, &columns, &mut measured)?;
    }
    if !effort.time_only && case.is_countable() {
        let counts = count_all(case, &Vec::from_iter(measured.keys().copied()))?;
        for (figures, count) in measured.values_mut().zip(counts) {
            // UCP may choose another protocol for valgrind's CPU, and that count would mislead.
            let same_protocol = (count.per_message(count.wqes as f64) - figures.wqes()).abs() < 0.1;
            figures.instructions = same_protocol.then_some(count.per_message(count.cost));
        }
    }
    Ok(measured)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_outlier_does_not_move_the_quartiles() {
        assert_eq!(quartiles([3.0, 1.0, 9000.0, 2.0, 4.0].into_iter()), [2.0, 3.0, 4.0]);
        assert_eq!(quartiles([1.0, 2.0].into_iter()), [1.25, 1.5, 1.75]);
    }
}
