//! The rows that `make bench` runs, and their targets.

use anyhow::{Context, Result};

use crate::case::{
    Case,
    name::{GRAMMAR, Size},
};

/// What the plugin's column should reach.
#[derive(Clone, Debug)]
pub enum Target {
    /// The better rival's figure is at least this many times the plugin's.
    Gain(f64),
    /// Time, entries and memory are at most 1.5 times the plugin's in the named, earlier row.
    Flat(String),
    /// At most this many instructions more than in the named, earlier row.
    Dearer(String, f64),
    /// At most this many entries per message.
    Entries(f64),
    /// The median is under this.
    Below(f64),
    /// Every sample is under this.
    AlwaysBelow(f64),
    None,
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
    /// It has too many rows to count instructions, or to launch each as often.
    pub long: bool,
}

const NO_SLOWER: Target = Target::Gain(1.0);
/// On the model, a column that does the same trips and entries comes within this of another.
pub const TIE: f64 = 0.97;

/// The end-to-end targets.
const END_TO_END: &[(&str, f64)] = &[
    ("osu-pingpong-8", TIE),
    ("osu-send-8-x64", 2.2),
    ("osu-isend-8-x64", 2.2),
    ("osu-isend-8-x64-hint", 2.2),
    ("osu-isend-32-x64-hint", 2.2),
    ("osu-send-64-x64", 2.2),
    ("osu-isend-64-x64", 2.2),
    ("osu-isend-64-x64-hint", 2.2),
    ("osu-isend-8-x256-hint", 5.0),
    ("osu-isend-8-x1024-hint", 12.0),
    ("osu-isend-1k-x64-hint", 1.8),
    ("osu-isend-4k-x64-hint", TIE),
    ("osu-put-8-x64", 2.2),
    ("osu-put-8-x1024", 10.0),
    ("osu-put-4k-x64-400gbps", 1.6),
    ("osu-get-4k-x64-400gbps", 1.6),
];

/// The rows that the README shows, and that are run under the other assumptions too.
pub const HEADLINE: [&str; 10] = [
    "osu-pingpong-8",
    "osu-isend-8-x64-hint",
    "osu-isend-8-x256-hint",
    "osu-isend-8-x1024-hint",
    "osu-isend-1k-x64-hint",
    "osu-isend-8-x64-hint-p16",
    "osu-put-8-x64",
    "osu-put-8-x1024",
    "osu-put-4k-x64-400gbps",
    "osu-get-4k-x64-400gbps",
];
pub const OTHER_ASSUMPTIONS: [&str; 4] = ["5us", "15us", "1mps", "5mps"];
pub const LINKS: [u32; 3] = [100, 200, 400];
pub const PEER_COUNTS: [usize; 4] = [10, 100, 1000, 4000];

const HOST_TIME: &[(&str, f64)] = &[
    ("uct-am-8", 3.0),
    ("uct-am-8-drain", 3.0),
    ("uct-am-8-x64", 7.0),
    ("uct-am-64-x64", 6.0),
    ("uct-am-64-x64-wide", 6.0),
    ("uct-am-1k-x64", 3.0),
    ("uct-put-8-wide", 3.0),
    ("uct-put-8-x64", 3.3),
    ("uct-put-4k-x64-zcopy", 3.3),
    ("uct-get-4k-x64-zcopy", 3.3),
    ("ucp-tag-8", 2.0),
    ("ucp-tag-8-drain", 2.0),
    ("ucp-tag-8-x64", 3.3),
    ("ucp-tag-1k-x64", 2.0),
    ("ucp-tag-8k-x64", 2.0),
    ("ucp-atomic", 1.0),
    ("ucp-atomic-x64", 1.0),
    ("ucp-atomic-mute", 1.0),
    ("uct-am-8-verbs", 1.2),
    ("uct-am-8-x64-verbs", 1.2),
    ("uct-put-4k-x64-zcopy-verbs", 1.2),
];

/// Sizes, windows and peer counts beside those of the targets.
pub const ODD_END_TO_END: &str = "osu-isend-8-x2-hint osu-isend-8-x3-hint osu-isend-8-x7-hint osu-isend-8-x17-hint \
    osu-isend-8-x10000-hint osu-isend-200-x33-hint osu-isend-3000-x17-hint osu-isend-9000-x17-hint \
    osu-isend-50000-x3-hint osu-isend-32k-x1-hint-400gbps osu-isend-32k-x4-hint-200gbps \
    osu-isend-64k-x4-hint-400gbps osu-isend-1k-x64 osu-isend-16k-x64 osu-send-1k-x64 osu-send-4k-x64 osu-send-64k-x16 \
    osu-isend-8-x1-hint-p16 osu-isend-8-x4-hint-p16 osu-isend-1k-x16-hint-p16 osu-isend-8-x16-hint-p5 \
    osu-pingpong-8-p16 osu-put-8-x1 osu-put-8-x3 osu-put-8-x64-scatter osu-put-8-x64-p16 osu-put-777-x33 \
    osu-put-4k-x64-scatter-400gbps osu-put-4k-x1024-scatter-400gbps osu-put-4k-x1024-400gbps \
    osu-put-128k-x64-400gbps osu-get-8-x1 osu-get-8-x64 osu-get-8-x64-scatter osu-get-777-x33 \
    osu-get-4k-x64-scatter-400gbps osu-get-4k-x16-p16-400gbps osu-get-128k-x64-400gbps";

const ODD_HOST_TIME: &str = "uct-am-1-x64 uct-am-21-x64 uct-am-32-x64 uct-am-33-x64 uct-am-80-x64-wide \
    uct-am-81-x64-wide uct-am-8-x64-bcopy uct-am-300-x64 uct-am-1k uct-am-4000-x64 uct-am-4000-x64-zcopy \
    uct-am-8-x2 uct-am-8-x7 uct-am-8-x17 uct-am-8-x200 uct-am-8-x64-reorder uct-am-1k-x64-reorder \
    uct-put-8 uct-put-81-x7-wide uct-put-777-x33 uct-get-8 uct-get-5000-x3-zcopy \
    ucp-tag-24-x5 ucp-tag-25-x5 ucp-tag-100-x300 ucp-tag-3000-x17 ucp-tag-9000-x17 ucp-tag-50000-x3 \
    ucp-tag-1k-x64-hint ucp-tag-8-x64-peer ucp-am-777-x9 ucp-stream-12345-x5 ucp-put-100-x7 ucp-get-100-x7";

/// # Panics
/// If the name is not that of a row.
pub fn case(name: &str) -> Case {
    name.parse().unwrap_or_else(|error| panic!("{name}: {error}"))
}

fn row(name: &str, target: Target) -> Row {
    Row { case: case(name), target }
}

fn gains(rows: &[(&str, f64)]) -> Vec<Row> {
    rows.iter().map(|&(name, gain)| row(name, Target::Gain(gain))).collect()
}

fn alike<S: AsRef<str>>(names: impl IntoIterator<Item = S>, target: Target) -> Vec<Row> {
    names.into_iter().map(|name| row(name.as_ref(), target.clone())).collect()
}

/// The first row, and others that should cost no more than it.
fn flat(names: impl IntoIterator<Item = String>) -> Vec<Row> {
    let names = Vec::from_iter(names);
    [alike(&names[..1], NO_SLOWER), alike(&names[1..], Target::Flat(names[0].clone()))].concat()
}

/// The ping-pong at a size, and the window of hinted sends. A window has at most 16 MiB, or two messages.
pub fn curve_rows(size: usize, gbps: u32) -> [String; 2] {
    let (window, size) = (((16 << 20) / size).clamp(2, 64), Size(size));
    [format!("osu-pingpong-{size}-{gbps}gbps"), format!("osu-isend-{size}-x{window}-hint-{gbps}gbps")]
}

fn curves() -> Vec<Row> {
    let curve = |gbps, which: usize| (0..=24).map(move |shift| curve_rows(1 << shift, gbps)[which].clone());
    alike(LINKS.into_iter().flat_map(|gbps| curve(gbps, 0).chain(curve(gbps, 1))), Target::Gain(TIE))
}

fn rma() -> Vec<Row> {
    let mut rows = vec![row("uct-put-8-x64-wide", NO_SLOWER)];
    for verb in ["put", "get"] {
        let uct = ["8-x64-bcopy", "4k-x64-bcopy", "8-x64-zcopy", "128k-x64-zcopy", "4m-x16-zcopy"];
        rows.extend(alike(uct.map(|rest| format!("uct-{verb}-{rest}")), NO_SLOWER));
        rows.push(row(&format!("ucp-{verb}-128k-x20000-scatter-peer"), NO_SLOWER));
    }
    rows.extend([
        row("ucp-put-128k-x20000-sgl-peer", NO_SLOWER),
        row("ucp-tag-4m-peer", Target::Entries(9.0)),
    ]);
    rows
}

fn scale() -> Vec<Row> {
    let backlog = |work| flat([1000, 10_000].map(|count| format!("{work}-8-x{count}")));
    let endpoints = flat([10, 100, 1000, 10_000].map(|count| format!("uct-am-8-x10-e{count}")));
    [endpoints, backlog("uct-am"), backlog("ucp-tag")].concat()
}

/// The row of a direction among so many peers.
pub fn crowd_row(direction: &str, peers: usize) -> String {
    format!("peers-{direction}-x10-p{peers}")
}

fn thread() -> Vec<Row> {
    let mut rows = Vec::new();
    // Each of these makes about one call for each message.
    for name in ["life-idle", "uct-am-8-x64", "uct-put-4k-x64-zcopy"] {
        let without = format!("{name}-nothread");
        rows.extend([row(&without, Target::None), row(name, Target::Dearer(without, 5.0))]);
    }
    rows.extend(alike(["thread-polling-n1", "thread-polling-n32"], Target::Below(0.2)));
    rows.extend(alike(["thread-sleeping-n1", "thread-sleeping-n32"], Target::Below(0.1)));
    rows.extend([row("thread-sending-n1", Target::None), row("thread-first", Target::AlwaysBelow(20e6))]);
    rows.extend([row("thread-later", Target::None), row("thread-tail", Target::Below(200e3))]);
    rows
}

/// Each work at every `step`th power of two up to 16 MiB, in bursts of up to `burst` messages.
fn sweep(works: &[&str], step: usize, burst: usize) -> Vec<Row> {
    let rows_of = |work| {
        (0..=24).step_by(step).map(move |shift| {
            let count = burst.min((64 << 20) >> shift);
            let option = if burst == 1 { String::new() } else { format!("-x{count}") };
            format!("{work}-{}{option}", Size(1 << shift))
        })
    };
    alike(works.iter().flat_map(rows_of), NO_SLOWER)
}

pub fn all() -> Vec<Suite> {
    let short = |name, rows| Suite { name, rows, long: false };
    let long = |name, rows| Suite { name, rows, long: true };
    let protocols = ["ucp-tag", "ucp-am", "ucp-stream", "ucp-put", "ucp-get"];
    let assumptions =
        HEADLINE.iter().flat_map(|name| OTHER_ASSUMPTIONS.map(|other| format!("{name}-{other}")));
    let crowds = ["incast", "fanout"].map(|way| flat(PEER_COUNTS.map(|peers| crowd_row(way, peers))));
    let windows = ["mpi-window-8-x64", "mpi-window-64-x64", "mpi-window-8-x1024"];
    let windows =
        [alike(windows, Target::Entries(0.125)), alike(["mpi-window-1k-x64"], Target::Entries(0.25))];
    vec![
        short("model", gains(END_TO_END)),
        long("assumptions", alike(assumptions, Target::Gain(TIE))),
        long("curves", curves()),
        long("model-odd", alike(ODD_END_TO_END.split(' '), Target::Gain(TIE))),
        short("main", gains(HOST_TIME)),
        short("rma", rma()),
        short("scale", scale()),
        short("peers", crowds.concat()),
        short("thread", thread()),
        short("life", alike(["life-open", "life-connect", "life-first", "life-idle"], NO_SLOWER)),
        short("memory", vec![row("life-heap", Target::Below(256.0)), row("life-pinned", NO_SLOWER)]),
        short("odd", alike(ODD_HOST_TIME.split(' '), NO_SLOWER)),
        long("sweep", sweep(&protocols, 1, 1)),
        long("bursts", sweep(&protocols, 2, 64)),
        long("mpi-windows", windows.concat()),
        long("mpi", sweep(&["mpi-pingpong", "mpi-alltoall"], 2, 1)),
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
            rows.push(Row { case, target: Target::None });
        }
        for found in matches {
            if rows.iter().all(|row| row.case != found.case) {
                rows.push(found.clone());
            }
        }
    }
    suites.extend((!rows.is_empty()).then_some(Suite { name: "rows", rows, long: false }));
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
