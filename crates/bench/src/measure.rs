//! Measures a row: interleaved samples for time, and one run under callgrind for instructions.

use std::{
    collections::BTreeMap,
    env,
    path::Path,
    thread,
    time::{Duration, Instant},
};

use anyhow::{Context, Result};

use crate::{
    callgrind::Instructions,
    case::{Case, Column},
    launch::{BASELINE, Process},
    reply::Sample,
};

/// A launch takes this many samples of each column, but stops at the least when its time is up.
const ROUNDS: (usize, usize) = (3, 21);

/// How thoroughly to measure.
#[derive(Clone, clap::Args)]
pub struct Effort {
    /// Fresh processes per column, which differ in memory layout; a third as many in a long suite
    #[arg(long, default_value_t = 3, value_parser = clap::value_parser!(u8).range(1..))]
    pub launches: u8,
    /// Milliseconds after which a launch takes no more than three samples of each column
    #[arg(long, default_value_t = 400)]
    pub patience: u64,
    /// Leave out the instruction counts, which take some seconds per row
    #[arg(long)]
    pub time_only: bool,
    /// Run these columns only. `baseline` is the libuct_srd.so that SRD_BENCH_BASELINE names
    #[arg(long, value_delimiter = ',', ignore_case = true)]
    pub columns: Vec<Column>,
}

impl Effort {
    /// The columns of a row that are to run.
    pub fn columns_of(&self, case: &Case) -> Vec<Column> {
        let wanted = |column: &Column| match self.columns[..] {
            [] => *column != Column::Baseline || env::var_os(BASELINE).is_some(),
            _ => self.columns.contains(column),
        };
        case.columns().into_iter().filter(wanted).collect()
    }

    /// The effort for a suite of many rows.
    pub fn lighter(&self) -> Self {
        Self {
            time_only: true,
            launches: self.launches.div_ceil(3),
            patience: self.patience / 4,
            ..self.clone()
        }
    }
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

    pub fn worst_cost(&self) -> f64 {
        self.samples.iter().map(|sample| sample.per_message(sample.cost)).fold(0.0, f64::max)
    }

    pub fn busy(&self) -> f64 {
        self.median(|sample| sample.busy)
    }

    pub fn entries(&self) -> f64 {
        self.median(|sample| sample.entries as f64)
    }

    pub fn trips(&self) -> f64 {
        self.median(|sample| sample.trips as f64)
    }

    pub fn bytes_per_peer(&self) -> f64 {
        quartiles(self.samples.iter().map(|sample| sample.bytes_per_peer))[1]
    }

    /// The quartiles of how many times more each sample of `other` cost than its neighbour here.
    pub fn gain_over(&self, other: &Self) -> [f64; 3] {
        quartiles(self.samples.iter().zip(&other.samples).map(|(own, other)| other.cost / own.cost))
    }
}

/// The columns that ran.
#[derive(Clone, Default)]
pub struct Measured(pub BTreeMap<Column, Figures>);

impl Measured {
    pub fn get(&self, column: Column) -> Option<&Figures> {
        self.0.get(&column)
    }

    /// The better of the rivals.
    pub fn rival(&self) -> Option<(Column, &Figures)> {
        let rivals = Column::RIVALS.into_iter().filter_map(|column| Some((column, self.get(column)?)));
        rivals.min_by(|left, right| left.1.cost().total_cmp(&right.1.cost()))
    }

    /// The quartiles of the plugin's gain over that one.
    pub fn gain(&self) -> Option<[f64; 3]> {
        Some(self.get(Column::Plugin)?.gain_over(self.rival()?.1))
    }
}

/// What callgrind counted, per message.
pub struct Count {
    pub total: f64,
    pub plugin: f64,
    pub sample: Sample,
}

/// Counts one sample, and leaves callgrind's profile in `profile`.
pub fn count(case: &Case, column: Column, profile: &Path) -> Result<Count> {
    let mut process = Process::start(case, column, Some(profile))?;
    process.identity()?.context("the column lacks this operation")?;
    let sample = process.sample()?;
    process.finish()?;
    let Instructions { total, plugin } = Instructions::read(profile)?;
    Ok(Count { total: sample.per_message(total as f64), plugin: sample.per_message(plugin as f64), sample })
}

/// Counts do not depend on load, so each CPU takes one at a time.
pub fn count_all(jobs: &[(&Case, Column)]) -> Result<Vec<Count>> {
    let count = |&(case, column): &(&Case, Column)| {
        count(case, column, tempfile::NamedTempFile::new()?.path())
            .with_context(|| format!("row {}", case.name))
    };
    let share = jobs.len().div_ceil(thread::available_parallelism().map_or(1, usize::from)).max(1);
    thread::scope(|scope| {
        let start = |jobs: &[_]| {
            let jobs = jobs.to_vec();
            scope.spawn(move || Vec::from_iter(jobs.iter().map(count)))
        };
        let threads = Vec::from_iter(jobs.chunks(share).map(start));
        threads.into_iter().flat_map(|thread| thread.join().expect("counting does not panic")).collect()
    })
}

fn launch(case: &Case, effort: &Effort, measured: &mut Measured) -> Result<()> {
    let start = |column| Process::start(case, column, None);
    let mut processes = Vec::new();
    for mut process in effort.columns_of(case).into_iter().map(start).collect::<Result<Vec<_>>>()? {
        if let Some(identity) = process.identity()? {
            measured.0.entry(process.column).or_default().identity = identity;
            processes.push(process);
        }
    }
    let end = Instant::now() + Duration::from_millis(effort.patience);
    for _ in (0..ROUNDS.1).take_while(|&round| round < ROUNDS.0 || Instant::now() < end) {
        for process in &mut processes {
            measured.0.entry(process.column).or_default().samples.push(process.sample()?);
        }
        processes.reverse();
    }
    processes.iter_mut().for_each(Process::dismiss);
    processes.iter_mut().try_for_each(Process::finish)
}

pub fn measure(case: &Case, effort: &Effort) -> Result<Measured> {
    let mut measured = Measured::default();
    for _ in 0..effort.launches {
        launch(case, effort, &mut measured).with_context(|| format!("row {}", case.name))?;
    }
    if !effort.time_only && case.is_countable() {
        let counts = count_all(&Vec::from_iter(measured.0.keys().map(|&column| (case, column))))?;
        for (figures, Count { total, sample, .. }) in measured.0.values_mut().zip(counts) {
            // UCP may choose another protocol for valgrind's CPU, and that count would mislead.
            let same_protocol = (sample.per_message(sample.entries as f64) - figures.entries()).abs() < 0.1;
            figures.instructions = same_protocol.then_some(total);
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

    #[test]
    fn the_gain_is_over_the_better_rival() {
        let figures = |cost| Figures {
            samples: vec![Sample { messages: 1, cost, ..Sample::default() }],
            ..Figures::default()
        };
        let costs =
            [(Column::Plugin, 2.0), (Column::BuiltIn, 8.0), (Column::Libfabric, 6.0), (Column::Floor, 1.0)];
        assert_eq!(
            Measured(costs.map(|(column, cost)| (column, figures(cost))).into()).gain(),
            Some([3.0; 3])
        );
    }
}
