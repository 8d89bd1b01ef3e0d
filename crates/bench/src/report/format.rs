//! Numbers, tables and the description of a run, in Markdown that also reads well on a terminal.

use std::{collections::BTreeSet, env, fs};

use crate::measure::{Measured, quartiles};

/// A number with about three significant digits.
pub fn short(value: f64) -> String {
    match value {
        1e6.. => format!("{:.2}M", value / 1e6),
        1e5.. => format!("{:.0}k", value / 1e3),
        1e4.. => format!("{:.1}k", value / 1e3),
        99.95.. => format!("{value:.0}"),
        9.995.. => format!("{value:.1}"),
        0.0995.. | 0.0 | ..0.0 => format!("{value:.2}").trim_end_matches(".00").to_owned(),
        _ => format!("{value:.3}"),
    }
}

/// Nanoseconds, with their unit.
pub fn time(nanoseconds: f64) -> String {
    match nanoseconds {
        999_500.0.. => format!("{} ms", short(nanoseconds / 1e6)),
        999.5.. => format!("{} µs", short(nanoseconds / 1e3)),
        _ => format!("{} ns", short(nanoseconds)),
    }
}

pub fn gain(value: f64) -> String {
    if value < 9.995 { format!("{value:.2}x") } else { format!("{value:.1}x") }
}

/// One line of a table, with each cell padded to its width.
pub fn line(cells: &[String], widths: &[usize]) -> String {
    cells.iter().zip(widths).map(|(text, width)| format!("| {text:width$} ")).collect::<String>() + "|\n"
}

pub fn heading(titles: &[String], widths: &[usize]) -> String {
    line(titles, widths) + &line(&Vec::from_iter(widths.iter().map(|&width| "-".repeat(width))), widths)
}

/// A whole table.
pub fn table(titles: &[&str], rows: &[Vec<String>]) -> String {
    let titles = Vec::from_iter(titles.iter().map(ToString::to_string));
    let width = |column: usize| rows.iter().chain([&titles]).map(|row| row[column].chars().count()).max();
    let widths = Vec::from_iter((0..titles.len()).filter_map(width));
    rows.iter().fold(heading(&titles, &widths), |text, row| text + &line(row, &widths))
}

/// The machine, what each column proved itself to be, the user's settings and the timer.
pub fn circumstances<'a>(results: impl Iterator<Item = &'a Measured> + Clone) -> String {
    let columns = || results.clone().flat_map(|measured| &measured.0);
    let cpus = fs::read_to_string("/proc/cpuinfo").unwrap_or_default();
    let field = |name| {
        cpus.lines().find_map(|line| Some(line.strip_prefix(name)?.split_once(": ")?.1)).unwrap_or("?")
    };
    let count = std::thread::available_parallelism().map_or(1, usize::from);
    let (model, family, arch) = (field("model name"), field("cpu family"), env::consts::ARCH);
    let mut text = format!("- Machine: {model} (family {family}, {arch}), {count} CPUs\n");
    for (column, identity) in
        BTreeSet::from_iter(columns().map(|(column, figures)| (column, &figures.identity)))
    {
        text += &format!("- {}: {identity}\n", column.name());
    }
    for (name, value) in env::vars_os().filter(|(name, _)| name.as_encoded_bytes().starts_with(b"UCX_")) {
        text += &format!("- Setting: {}={}\n", name.display(), value.display());
    }
    let timed = columns().flat_map(|(_, figures)| &figures.samples).filter(|sample| sample.windows > 0);
    let timers: Vec<f64> = timed.map(|sample| sample.timer / sample.windows as f64).collect();
    if !timers.is_empty() {
        text += &format!("- Timer: {:.1} ns per window, subtracted\n", quartiles(timers.into_iter())[1]);
    }
    text
}
