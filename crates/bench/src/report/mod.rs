//! Runs suites, and presents the results on the terminal and in the documentation.

mod plot;
mod table;

use std::{collections::BTreeSet, env, fs, path::Path};

use anyhow::{Context, Result};

use crate::{
    measure::{Effort, measure, quartiles},
    suite::Suite,
};
use table::Table;

const LEGEND: &str = "\
Host cost per message on the software device, whose own time is left out. These are not EFA timings.
A cell is ns / instructions / WQEs (trips, if several), or bytes in a memory row.
Gain is the built-in's cost over the plugin's: the median, and the quartiles.";

/// Measures every row, and prints each as it is done.
pub fn run(suites: Vec<Suite>, effort: &Effort) -> Result<Vec<Table>> {
    println!("{LEGEND}");
    let mut tables = Vec::new();
    for suite in suites {
        let lighter = Effort { time_only: true, launches: effort.launches.div_ceil(3), ..effort.clone() };
        let effort = if suite.sweep { &lighter } else { effort };
        let mut table = Table { suite, results: Vec::new() };
        print!("\n## {}\n\n{}", table.suite.name, table.heading());
        for row in table.suite.rows.clone() {
            let measured = measure(&row.case, effort).with_context(|| format!("row {}", row.case.name))?;
            print!("{}", table.line(&row, &measured));
            table.results.push(measured);
        }
        tables.push(table);
    }
    print!("\n{}", summary(&tables));
    Ok(tables)
}

/// The machine, what each column proved itself to be, the timer, and the count of targets met.
fn summary(tables: &[Table]) -> String {
    let columns = || tables.iter().flat_map(|table| table.results.iter().flatten());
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
    let verdicts =
        tables.iter().flat_map(|table| table.rows().filter_map(|(row, found)| table.verdict(row, found)));
    let (met, missed): (Vec<_>, Vec<_>) = verdicts.partition(|&(_, met)| met);
    text + &format!("- Targets: {} met, {} missed\n", met.len(), missed.len())
}

/// Replaces what stands between `<!-- NAME -->` and the next `<!-- end -->`.
fn splice(page: &str, name: &str, content: &str) -> Result<String> {
    let marker = format!("<!-- {name} -->\n");
    let (before, rest) =
        page.split_once(&marker).with_context(|| format!("the page has no marker for {name}"))?;
    let end = rest.find("<!-- end -->").with_context(|| format!("{name} has no end marker"))?;
    Ok(format!("{before}{marker}{content}{}", &rest[end..]))
}

/// Measures every suite, rewrites the page's generated parts, and draws the plot beside it.
pub fn publish(path: &Path, effort: &Effort) -> Result<()> {
    let read = || fs::read_to_string(path).with_context(|| format!("cannot read {}", path.display()));
    let suites = crate::suite::all();
    // Find a missing marker before the long run, not after it.
    suites
        .iter()
        .map(|suite| suite.name)
        .chain(["run"])
        .try_fold(read()?, |page, name| splice(&page, name, ""))?;
    let tables = run(suites, effort)?;
    let mut page = splice(&read()?, "run", &summary(&tables))?;
    for table in &tables {
        page = splice(&page, table.suite.name, &table.markdown())?;
        if table.suite.name == "sweep" {
            plot::draw(table, &path.with_extension("svg"))?;
        }
    }
    Ok(fs::write(path, page)?)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn splicing_replaces_one_part_only() {
        let page = "a\n<!-- x -->\nold\n<!-- end -->\n<!-- y -->\nkept\n<!-- end -->\n";
        assert_eq!(splice(page, "x", "new\n").unwrap(), page.replace("old", "new"));
        assert!(splice(page, "z", "").is_err());
    }
}
