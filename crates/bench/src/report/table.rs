//! Results as Markdown tables, which also read well on a terminal.

use std::collections::BTreeSet;

use crate::{
    case::{Column, Size, Work},
    measure::{Figures, Measured},
    suite::{Row, Suite, Target},
};

/// How far [`Target::Flat`] lets a cost grow.
const FLAT: f64 = 1.5;

/// A number with about three significant digits.
fn short(value: f64) -> String {
    match value {
        1e6.. => format!("{:.2}M", value / 1e6),
        1e4.. => format!("{:.0}k", value / 1e3),
        99.95.. => format!("{value:.0}"),
        9.995.. => format!("{value:.1}"),
        _ => format!("{value:.2}").trim_end_matches(".00").to_owned(),
    }
}

fn line(cells: &[(String, usize)]) -> String {
    cells.iter().map(|(text, width)| format!("| {text:width$} ")).collect::<String>() + "|\n"
}

fn heading(cells: &[(String, usize)]) -> String {
    let rule: Vec<_> = cells.iter().map(|&(_, width)| ("-".repeat(width), width)).collect();
    line(cells) + &line(&rule)
}

/// A suite, and the results of its first rows.
pub struct Table {
    pub suite: Suite,
    pub results: Vec<Measured>,
}

impl Table {
    pub fn rows(&self) -> impl Iterator<Item = (&Row, &Measured)> {
        self.suite.rows.iter().zip(&self.results)
    }

    fn columns(&self) -> &'static [Column] {
        self.suite
            .rows
            .iter()
            .map(|row| row.case.columns())
            .max_by_key(|columns| columns.len())
            .unwrap_or(&[])
    }

    /// Pads a row's name, its columns, its gains and its target.
    fn cells(
        &self,
        name: &str,
        columns: Vec<String>,
        gains: [String; 2],
        target: String,
    ) -> Vec<(String, usize)> {
        let name_width = self.suite.rows.iter().map(|row| row.case.name.len()).max().unwrap_or(0);
        let gains = gains.into_iter().zip([19, 15]).take(self.columns().len() / 2);
        let columns = columns.into_iter().map(|cell| (cell, 19));
        [(name.to_owned(), name_width)]
            .into_iter()
            .chain(columns)
            .chain(gains)
            .chain([(target, 22)])
            .collect()
    }

    pub fn heading(&self) -> String {
        let names = self.columns().iter().map(|column| column.name().to_owned()).collect();
        heading(&self.cells("Row", names, ["Gain".into(), "Over efa-direct".into()], "Target".into()))
    }

    /// The target in words and whether it is met, if the columns that it needs ran.
    pub fn verdict(&self, row: &Row, measured: &Measured) -> Option<(String, bool)> {
        let plugin = measured.get(&Column::Plugin)?;
        Some(match row.target {
            Target::Gain(gain) => {
                (format!("{gain}x"), plugin.gain_over(measured.get(&Column::BuiltIn)?)[1] >= gain)
            }
            Target::Wqes(most) => (format!("{most} WQEs"), plugin.wqes() <= most),
            Target::Bytes(limit) => (format!("{limit} bytes"), plugin.cost() < limit),
            Target::Flat(name) => {
                let (_, base) = self.rows().find(|(row, _)| row.case.name == name)?;
                let growth = plugin.cost() / base.get(&Column::Plugin)?.cost();
                (format!("flat ({growth:.2})"), growth <= FLAT)
            }
        })
    }

    pub fn line(&self, row: &Row, measured: &Measured) -> String {
        let case = &row.case;
        let cell = |figures: &Figures| {
            let wqes = Some(figures.wqes()).filter(|&wqes| wqes > 0.0);
            let parts = [Some(figures.cost()), figures.instructions, wqes].into_iter().flatten();
            let text = parts.map(short).collect::<Vec<_>>().join(" / ");
            let single = case.burst == 1 && matches!(case.work, Work::Ucp(_)) && figures.trips() > 1.0;
            if single { format!("{text} ({})", short(figures.trips())) } else { text }
        };
        let columns = self.columns().iter().map(|column| measured.get(column).map(cell).unwrap_or_default());
        let gain = |column| Some(measured.get(&Column::Plugin)?.gain_over(measured.get(&column)?));
        let gains = [
            gain(Column::BuiltIn)
                .map(|[low, gain, high]| format!("{}x ({}–{})", short(gain), short(low), short(high))),
            gain(Column::EfaDirect).map(|[_, gain, _]| format!("{}x", short(gain))),
        ];
        let verdict = self.verdict(row, measured);
        let target =
            verdict.map(|(target, met)| format!("{target}: {}", if met { "met" } else { "**missed**" }));
        line(&self.cells(
            &case.name,
            columns.collect(),
            gains.map(Option::unwrap_or_default),
            target.unwrap_or_default(),
        ))
    }

    /// The rows of a sweep, grouped by their work and labelled with it.
    pub fn series(&self) -> Vec<(String, Vec<(usize, &Measured)>)> {
        let rows: Vec<_> = self.rows().collect();
        let label = |row: &Row| row.case.name.split('-').take(2).collect::<Vec<_>>().join("-");
        let groups = rows.chunk_by(|(left, _), (right, _)| left.case.work == right.case.work);
        groups
            .map(|group| {
                (label(group[0].0), group.iter().map(|&(row, found)| (row.case.size, found)).collect())
            })
            .collect()
    }

    /// The gain by size and work. docs/performance.md explains the marks.
    fn grid(&self) -> String {
        let series = self.series();
        let padded = |cells: Vec<String>| cells.into_iter().map(|cell| (cell, 12)).collect::<Vec<_>>();
        let labels = series.iter().map(|(label, _)| label.clone());
        let mut text = heading(&padded(["Bytes".into()].into_iter().chain(labels).collect()));
        for size in BTreeSet::from_iter(self.suite.rows.iter().map(|row| row.case.size)) {
            let cell = |points: &[(usize, &Measured)]| {
                let (_, measured) = points.iter().find(|point| point.0 == size)?;
                let (plugin, built_in) = (measured.get(&Column::Plugin)?, measured.get(&Column::BuiltIn)?);
                let [low, gain, high] = plugin.gain_over(built_in);
                let bold = if gain < 1.0 { "**" } else { "" };
                let about = if (low..=high).contains(&1.0) { "≈" } else { "" };
                let trips = match plugin.trips() / built_in.trips() {
                    1.1.. => " ↑",
                    ..0.9 => " ↓",
                    _ => "",
                };
                Some(format!("{about}{bold}{}x{bold}{trips}", short(gain)))
            };
            let cells = series.iter().map(|(_, points)| cell(points).unwrap_or_default());
            text += &line(&padded([Size(size).to_string()].into_iter().chain(cells).collect()));
        }
        text
    }

    pub fn markdown(&self) -> String {
        if self.suite.sweep {
            return self.grid();
        }
        self.rows().fold(self.heading(), |text, (row, measured)| text + &self.line(row, measured))
    }
}
