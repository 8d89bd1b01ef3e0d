//! The tables of the documentation, and the rows that they need.

use std::collections::BTreeMap;

use anyhow::{Context, Result};

use super::format::{self, gain, short, table, time};
use crate::{
    case::{Column, Work, name::Size},
    measure::{Effort, Figures, Measured, count_all, measure},
    suite::{self, HEADLINE, LINKS, ODD_END_TO_END, OTHER_ASSUMPTIONS, PEER_COUNTS, TIE},
};

const HOST_TIME: [(&str, &str); 12] = [
    ("uct-am-8", "UCT message of 8 B, one at a time"),
    ("uct-am-8-x64", "UCT messages of 8 B, bursts of 64"),
    ("uct-am-64-x64", "UCT messages of 64 B, bursts of 64"),
    ("uct-put-4k-x64-zcopy", "UCT zero-copy puts of 4 KiB, bursts of 64"),
    ("ucp-tag-8", "UCP tag of 8 B, one at a time"),
    ("ucp-tag-8-x64", "UCP tags of 8 B, bursts of 64"),
    ("ucp-tag-1k-x64", "UCP tags of 1 KiB, bursts of 64"),
    ("ucp-atomic", "UCP atomic swap, on a target that polls"),
    ("ucp-atomic-mute", "The same, if that target has never sent anything"),
    ("mpi-window-8-x64", "Open MPI, 64 `MPI_Isend` of 8 B"),
    ("uct-am-8-verbs", "Verbs path: UCT message of 8 B, one at a time"),
    ("uct-am-8-x64-verbs", "Verbs path: UCT messages of 8 B, bursts of 64"),
];

/// The rows that have been measured, each once.
pub struct Results {
    effort: Effort,
    rows: BTreeMap<String, Measured>,
}

fn column(measured: &Measured, column: Column) -> Result<&Figures> {
    measured.get(column).with_context(|| format!("the report needs the {} column", column.name()))
}

fn median_gain(measured: &Measured) -> Result<f64> {
    Ok(measured.gain().context("the report needs the plugin and a rival")?[1])
}

/// A row on the model, in words.
fn label(name: &str) -> String {
    let case = suite::case(name);
    let pattern = case.pattern().map(|pattern| pattern.to_string()).unwrap_or_default();
    if case.assumptions.gbps == LINKS[0] {
        pattern
    } else {
        format!("{pattern}, {} Gb/s", case.assumptions.gbps)
    }
}

impl Results {
    pub fn new(effort: &Effort) -> Self {
        Self { effort: Effort { time_only: true, ..effort.clone() }, rows: BTreeMap::new() }
    }

    fn measure(&mut self, name: &str, effort: &Effort) -> Result<&Measured> {
        if !self.rows.contains_key(name) {
            let measured = measure(&suite::case(name), effort)?;
            println!("{name} {}", measured.gain().map(|[_, median, _]| gain(median)).unwrap_or_default());
            self.rows.insert(name.to_owned(), measured);
        }
        Ok(&self.rows[name])
    }

    fn thorough(&mut self, name: &str) -> Result<&Measured> {
        self.measure(name, &self.effort.clone())
    }

    pub fn quick(&mut self, name: &str) -> Result<&Measured> {
        self.measure(name, &self.effort.lighter())
    }

    pub fn headline(&mut self) -> Result<String> {
        let mut rows = Vec::new();
        for name in HEADLINE {
            let measured = self.thorough(name)?;
            let cost = |of| column(measured, of).map(|figures| time(figures.cost()));
            let costs = [cost(Column::Plugin)?, cost(Column::BuiltIn)?, cost(Column::Libfabric)?];
            rows.push([&[label(name)][..], &costs, &[gain(median_gain(measured)?)]].concat());
        }
        Ok(table(
            &["Time per operation, on the model", "Plugin", "Built-in `srd`", "libfabric `efa`", "Gain"],
            &rows,
        ))
    }

    pub fn assumptions(&mut self) -> Result<String> {
        let mut rows = Vec::new();
        for name in HEADLINE {
            let mut row = vec![label(name)];
            for other in OTHER_ASSUMPTIONS {
                row.push(gain(median_gain(self.quick(&format!("{name}-{other}"))?)?));
            }
            rows.push(row);
        }
        Ok(table(
            &["Gain", "Trip of 5 µs", "Trip of 15 µs", "1 million entries/s", "5 million entries/s"],
            &rows,
        ))
    }

    pub fn host_time(&mut self) -> Result<String> {
        let mut rows = Vec::new();
        for (name, label) in HOST_TIME {
            let is_mpi = matches!(suite::case(name).work, Work::Mpi(_));
            let measured = if is_mpi { self.quick(name)? } else { self.thorough(name)? };
            let (plugin, built_in) = (column(measured, Column::Plugin)?, column(measured, Column::BuiltIn)?);
            let bare = |of| measured.get(of).map(|figures| short(figures.cost())).unwrap_or_default();
            rows.push(vec![
                label.to_owned(),
                short(plugin.cost()),
                short(built_in.cost()),
                bare(Column::EfaDirect),
                gain(median_gain(measured)?),
                short(plugin.entries()),
            ]);
        }
        Ok(table(
            &["ns per operation", "Plugin", "Built-in", "efa-direct", "Gain", "Plugin's entries"],
            &rows,
        ))
    }

    pub fn peers(&mut self) -> Result<String> {
        let mut rows = Vec::new();
        for peers in PEER_COUNTS {
            let cases =
                ["incast", "fanout"].map(|direction| suite::case(&suite::crowd_row(direction, peers)));
            let countable = cases.iter().filter(|case| case.is_countable());
            let counts = count_all(&Vec::from_iter(countable.map(|case| (case, Column::Plugin))))?;
            for (index, label) in ["Incast from", "Fan-out to"].into_iter().enumerate() {
                let measured = self.quick(&cases[index].name)?;
                let (plugin, built_in) =
                    (column(measured, Column::Plugin)?, column(measured, Column::BuiltIn)?);
                let both =
                    |of: fn(&Figures) -> f64| format!("{} ({})", short(of(plugin)), short(of(built_in)));
                let instructions = counts.get(index).map(|count| short(count.total)).unwrap_or_default();
                let (label, entries) = (format!("{label} {peers}"), short(plugin.entries()));
                rows.push(vec![
                    label,
                    both(Figures::cost),
                    instructions,
                    entries,
                    both(Figures::bytes_per_peer),
                ]);
            }
        }
        rows.sort_by_key(|row| row[0].starts_with("Fan"));
        Ok(table(
            &["Plugin (built-in)", "ns per message", "Instructions", "Entries", "Bytes per peer"],
            &rows,
        ))
    }

    pub fn thread(&mut self) -> Result<String> {
        let mut rows = Vec::new();
        for (name, label) in [
            ("thread-polling-n1", "Share of a core while the process polls, 1 NIC"),
            ("thread-polling-n32", "The same with 32 NICs"),
            ("thread-sleeping-n1", "Share of a core while it sleeps, 1 NIC"),
            ("thread-sleeping-n32", "The same with 32 NICs"),
            ("thread-sending-n1", "Share of a core while it sends bursts without a pause"),
        ] {
            let share = column(self.quick(name)?, Column::Plugin)?.cost();
            rows.push(vec![label.to_owned(), format!("{share:.3}%")]);
        }
        let first = column(self.thorough("thread-first")?, Column::Plugin)?;
        let first = format!("{}, at worst {}", time(first.cost()), time(first.worst_cost()));
        rows.push(vec!["First answer of a target that has just stopped polling".into(), first]);
        let later = column(self.quick("thread-later")?, Column::Plugin)?;
        rows.push(vec!["Its later answers".into(), time(later.cost())]);
        let tail = column(self.thorough("thread-tail")?, Column::Plugin)?;
        rows.push(vec!["End of a burst after which the sender makes no call".into(), time(tail.cost())]);
        Ok(table(&["Background thread", "Measured"], &rows))
    }

    /// Every row measured so far in which a rival wins, after a look at further ones.
    pub fn losses(&mut self) -> Result<String> {
        let sizes = || (0..=24).step_by(4).map(|shift| 1 << shift);
        let curves = sizes().flat_map(|size| suite::curve_rows(size, LINKS[1]));
        let host = (10..=20).step_by(2).map(|shift| format!("ucp-tag-{}", Size(1 << shift)));
        for name in ODD_END_TO_END.split(' ').map(String::from).chain(curves).chain(host) {
            self.quick(&name)?;
        }
        let mut losses = Vec::new();
        for (name, measured) in &self.rows {
            let (Some([_, median, high]), Some((rival, theirs))) = (measured.gain(), measured.rival()) else {
                continue;
            };
            if median < TIE && high < 1.0 {
                let kind = if suite::case(name).pattern().is_some() { "End to end" } else { "Host time" };
                let (ours, theirs) = (column(measured, Column::Plugin)?.cost(), theirs.cost());
                let cells =
                    [kind.into(), time(ours), format!("{} ({})", time(theirs), rival.name()), gain(median)];
                losses.push((kind, median, [&[format!("`{name}`")][..], &cells].concat()));
            }
        }
        losses.sort_by(|left, right| left.0.cmp(right.0).then(left.1.total_cmp(&right.1)));
        let rows = Vec::from_iter(losses.into_iter().map(|(.., row)| row));
        if rows.is_empty() {
            return Ok("There is no such row.\n".into());
        }
        Ok(table(&["Row", "Measure", "Plugin", "Better rival", "Gain"], &rows))
    }

    pub fn circumstances(&mut self) -> Result<String> {
        Ok(format::circumstances(self.rows.values()))
    }
}
