//! Shows where the instructions of one row go.

use std::{
    collections::HashMap,
    env,
    io::{self, Write},
    process::{Command, Stdio},
};

use anyhow::{Context, Result, ensure};

use crate::{
    case::{Case, Column},
    measure::count,
};

/// A line's leading count, and the rest of it.
fn counted(line: &str) -> Option<(f64, &str)> {
    let (first, rest) = line.trim_start().split_once(' ')?;
    Some((first.replace(',', "").parse::<u64>().ok()? as f64, rest.trim_start()))
}

/// Adds up each function's parts, which callgrind lists by the file that they were inlined from.
fn by_function<'a>(lines: impl Iterator<Item = &'a str>) -> Vec<(&'a str, f64)> {
    let mut totals = HashMap::<&str, f64>::new();
    for (total, place) in lines.filter_map(counted) {
        let function = place.split_once(':').map_or(place, |(_, function)| function);
        *totals.entry(function.split_once(" [/").map_or(function, |(name, _)| name)).or_default() += total;
    }
    let mut totals = Vec::from_iter(totals);
    totals.sort_by(|left, right| right.1.total_cmp(&left.1));
    totals
}

/// Prints instructions per message: by function, or as callgrind_annotate does with `options`.
pub fn show(case: &Case, column: Column, options: &[String]) -> Result<()> {
    ensure!(case.is_countable(), "{} has no instruction count", case.name);
    ensure!(case.columns().contains(&column), "{} has no {} column", case.name, column.name());
    let path = env::current_exe()?.with_file_name(format!("callgrind.{}.{}", case.name, column.name()));
    let sample = count(case, column, &path)?.sample;
    let mut annotate = Command::new("callgrind_annotate");
    annotate
        .args(["--auto=no", "--show-percs=no", "--threshold=99.9"])
        .args(options)
        .arg(&path)
        .stderr(Stdio::inherit());
    let output = annotate.output().context("cannot run callgrind_annotate")?;
    ensure!(output.status.success(), "callgrind_annotate failed");
    let text = String::from_utf8_lossy(&output.stdout);
    let lines = text.lines().skip_while(|line| !line.contains("PROGRAM TOTALS"));
    let row = |(place, total)| format!("{:9.2} {place}", sample.per_message(total));
    let rows: Vec<String> = if options.is_empty() {
        by_function(lines).into_iter().map(row).collect()
    } else {
        lines
            .map(|line| counted(line).map_or_else(|| line.into(), |(total, place)| row((place, total))))
            .collect()
    };
    // A reader such as `head` may stop early.
    _ = writeln!(io::stdout(), "Instructions per message, from {}:\n{}", path.display(), rows.join("\n"));
    Ok(())
}
