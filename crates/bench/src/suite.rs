//! The rows that `make bench` runs, and their targets.

use anyhow::{Context, Result};

use crate::case::{Case, GRAMMAR, Size};

/// What the plugin's column should reach.
#[derive(Clone, Copy, Debug)]
pub enum Target {
    /// The built-in's figure is at least this many times the plugin's.
    Gain(f64),
    /// At most 1.5 times the plugin's figure in the named, earlier row.
    Flat(&'static str),
    /// At most this many WQEs per message.
    Wqes(f64),
    /// Under this many bytes.
    Bytes(f64),
}

#[derive(Clone)]
pub struct Row {
    pub case: Case,
    pub target: Target,
}

/// One table.
pub struct Suite {
    pub name: &'static str,
    pub rows: Vec<Row>,
    /// A sweep has too many rows to count instructions, and is reported as a grid by size.
    pub sweep: bool,
}

const NO_SLOWER: Target = Target::Gain(1.0);

fn row(name: &str, target: Target) -> Row {
    Row { case: name.parse().expect("the suites' rows are well-formed"), target }
}

fn main_rows() -> Vec<Row> {
    let gains = [
        ("uct-am-8", 4.0),
        ("uct-am-8-drain", 4.0),
        ("uct-am-8-x64", 4.0),
        ("uct-am-64-x64-wide", 4.0),
        ("uct-am-1k-x64", 3.0),
        ("uct-put-8-wide", 4.0),
        ("uct-put-8-wide-drain", 4.0),
        ("uct-put-8-x64", 3.3),
        ("uct-put-4k-x64-zcopy", 3.3),
        ("uct-get-4k-x64-zcopy", 3.3),
        ("ucp-tag-8", 2.0),
        ("ucp-tag-8-drain", 2.0),
        ("ucp-tag-8-x64", 2.0),
        ("ucp-tag-1k-x64", 2.0),
        ("ucp-tag-8k-x64", 2.0),
    ];
    gains.map(|(name, gain)| row(name, Target::Gain(gain))).into()
}

fn rma_rows() -> Vec<Row> {
    let mut rows = vec![row("uct-put-8-x64-wide", NO_SLOWER)];
    for verb in ["put", "get"] {
        rows.extend([
            row(&format!("uct-{verb}-8-x64-bcopy"), NO_SLOWER),
            row(&format!("uct-{verb}-4k-x64-bcopy"), Target::Gain(2.0)),
            row(&format!("uct-{verb}-8-x64-zcopy"), NO_SLOWER),
            row(&format!("uct-{verb}-4k-x64-zcopy"), Target::Gain(2.0)),
            row(&format!("uct-{verb}-128k-x64-zcopy"), NO_SLOWER),
            row(&format!("uct-{verb}-4m-x16-zcopy"), NO_SLOWER),
            row(&format!("ucp-{verb}-128k-x20000-scatter-peer"), NO_SLOWER),
        ]);
    }
    rows.extend([row("ucp-put-128k-x20000-sgl-peer", NO_SLOWER), row("ucp-tag-4m-peer", Target::Wqes(9.0))]);
    rows
}

fn scale_rows() -> Vec<Row> {
    let mut rows = vec![row("uct-am-8-x64-e1", NO_SLOWER)];
    let endpoints = [10, 100, 1000, 10_000].map(|count| format!("uct-am-8-x64-e{count}"));
    rows.extend(endpoints.map(|name| row(&name, Target::Flat("uct-am-8-x64-e1"))));
    rows.extend([
        row("uct-am-8-x1000", NO_SLOWER),
        row("uct-am-8-x10000", Target::Flat("uct-am-8-x1000")),
        row("ucp-tag-8-x1000", NO_SLOWER),
        row("ucp-tag-8-x10000", Target::Flat("ucp-tag-8-x1000")),
    ]);
    rows
}

fn odd_rows() -> Vec<Row> {
    let names = "uct-am-1-x64 uct-am-21-x64 uct-am-32-x64 uct-am-33-x64 uct-am-80-x64-wide uct-am-81-x64-wide \
        uct-am-8-x64-bcopy uct-am-300-x64 uct-am-1k uct-am-4000-x64 uct-am-4000-x64-zcopy \
        uct-am-8-x2 uct-am-8-x7 uct-am-8-x17 uct-am-8-x200 uct-am-8-x64-reorder uct-am-1k-x64-reorder \
        uct-put-8 uct-put-81-x7-wide uct-put-777-x33 uct-get-8 uct-get-5000-x3-zcopy \
        ucp-tag-24-x5 ucp-tag-25-x5 ucp-tag-100-x300 ucp-tag-3000-x17 ucp-tag-9000-x17 ucp-tag-50000-x3 \
        ucp-tag-8-x64-peer ucp-am-777-x9 ucp-stream-12345-x5 ucp-put-100-x7 ucp-get-100-x7 \
        uct-am-8-verbs uct-am-8-x64-verbs uct-put-4k-x64-zcopy-verbs";
    names.split_whitespace().map(|name| row(name, NO_SLOWER)).collect()
}

/// Each work at every `step`th power of two up to 16 MiB, in bursts of up to `burst` messages.
fn sweep_rows(works: &[&str], step: usize, burst: usize) -> Vec<Row> {
    let rows_of = |work| {
        (0..=24).step_by(step).map(move |shift| {
            let count = burst.min((64 << 20) >> shift);
            let option = if burst == 1 { String::new() } else { format!("-x{count}") };
            row(&format!("{work}-{}{option}", Size(1 << shift)), NO_SLOWER)
        })
    };
    works.iter().flat_map(rows_of).collect()
}

pub fn all() -> Vec<Suite> {
    let table = |name, rows| Suite { name, rows, sweep: false };
    let sweep = |name, rows| Suite { name, rows, sweep: true };
    let protocols = ["ucp-tag", "ucp-am", "ucp-stream", "ucp-put", "ucp-get"];
    let backlog = vec![
        row("uct-am-8-x10000", Target::Wqes(0.125)),
        row("ucp-tag-8-x10000", Target::Wqes(0.125)),
        row("ucp-tag-8-x256-limited", Target::Gain(5.0)),
    ];
    let life = ["life-open", "life-connect", "life-first", "life-idle"].map(|name| row(name, NO_SLOWER));
    vec![
        table("main", main_rows()),
        table("rma", rma_rows()),
        table("backlog", backlog),
        table("scale", scale_rows()),
        table("life", life.into()),
        table("memory", vec![row("life-heap", Target::Bytes(256.0)), row("life-pinned", NO_SLOWER)]),
        table("odd", odd_rows()),
        sweep("sweep", sweep_rows(&protocols, 1, 1)),
        sweep("bursts", sweep_rows(&protocols, 2, 64)),
        sweep("mpi", sweep_rows(&["mpi-pingpong", "mpi-alltoall"], 2, 1)),
    ]
}

/// The suites that the words name, then one of the other rows: `PREFIX*` takes those of every suite
/// that begin so, and any well-formed name is a row. No word means all suites.
pub fn select(words: &[String]) -> Result<Vec<Suite>> {
    if words.is_empty() {
        return Ok(all());
    }
    let known: Vec<Row> = all().into_iter().flat_map(|suite| suite.rows).collect();
    let (mut suites, mut rows) = (Vec::new(), Vec::<Row>::new());
    for word in words.iter().map(|word| word.to_ascii_lowercase()) {
        let wanted =
            |name: &str| word.strip_suffix('*').map_or(name == word, |prefix| name.starts_with(prefix));
        let matches: Vec<&Row> = known.iter().filter(|row| wanted(&row.case.name)).collect();
        if let Some(suite) = all().into_iter().find(|suite| suite.name == word) {
            suites.push(suite);
        } else if matches.is_empty() {
            let case = word.parse().with_context(|| {
                let names: Vec<&str> = all().iter().map(|suite| suite.name).collect();
                format!("`{word}` is neither a row nor one of the suites {}.\n{GRAMMAR}", names.join(", "))
            })?;
            rows.push(Row { case, target: NO_SLOWER });
        }
        for found in matches {
            if rows.iter().all(|row| row.case != found.case) {
                rows.push(found.clone());
            }
        }
    }
    suites.extend((!rows.is_empty()).then_some(Suite { name: "rows", rows, sweep: false }));
    Ok(suites)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn words_select_suites_prefixes_and_new_rows() {
        let suites = select(&["Main", "life-p*", "ucp-tag-77-x3"].map(String::from)).unwrap();
        let names: Vec<&str> = suites[1].rows.iter().map(|row| &*row.case.name).collect();
        assert_eq!((suites[0].name, &names[..]), ("main", &["life-pinned", "ucp-tag-77-x3"][..]));
        assert!(select(&["nothing*".into()]).is_err());
    }
}
