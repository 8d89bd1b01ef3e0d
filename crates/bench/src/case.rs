//! What a row measures, which its name spells out, and the implementations that run it.

use std::{fmt, str::FromStr};

use anyhow::{Context, Result, bail, ensure};

/// The grammar of a row's name.
pub const GRAMMAR: &str = "\
A row is WORK[-SIZE][-xBURST][-OPTION]..., such as uct-am-64-x16-wide or ucp-put-128k.
  WORK    uct-{am,put,get}  ucp-{tag,am,stream,put,get}  mpi-{pingpong,alltoall}
          life-{open,connect,first,idle,heap,pinned}
  OPTION  wide            128-byte entries
          verbs           the plugin's verbs data path
          drain           poll both sides until they are idle, not only until the work is in
          reorder         the device reorders
          bcopy, zcopy    UCT: this call, not the first of short, bcopy and zcopy that fits
          eN              UCT: take turns among N endpoints
          peer            UCP: peer error handling
          scatter, sgl    UCP: scattered pieces of 4 KiB up to SIZE; sgl posts them as one list
          limited         UCP: a stream with BURST sends outstanding, at 2 million WQEs a second";

/// An implementation.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, clap::ValueEnum)]
pub enum Column {
    Plugin,
    BuiltIn,
    EfaDirect,
    Floor,
}

impl Column {
    pub const ALL: [Self; 4] = [Self::Plugin, Self::BuiltIn, Self::EfaDirect, Self::Floor];

    pub fn name(self) -> &'static str {
        ["plugin", "built-in", "efa-direct", "floor"][self as usize]
    }
}

/// An operation of the device, and of UCT.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(C)]
pub enum Verb {
    Send,
    Put,
    Get,
}

/// An operation of UCP.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Protocol {
    Tag,
    Am,
    Stream,
    Put,
    Get,
}

/// An MPI exchange.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Exchange {
    PingPong,
    AllToAll,
}

impl Exchange {
    pub fn ranks(self) -> usize {
        if self == Self::PingPong { 2 } else { 4 }
    }
}

/// A cost of having interfaces and endpoints.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Life {
    Open,
    Connect,
    FirstMessage,
    IdleProgress,
    HeapPerEndpoint,
    PinnedPerInterface,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Work {
    Uct(Verb),
    Ucp(Protocol),
    Mpi(Exchange),
    Life(Life),
}

const WORKS: [(&str, Work); 16] = [
    ("uct-am", Work::Uct(Verb::Send)),
    ("uct-put", Work::Uct(Verb::Put)),
    ("uct-get", Work::Uct(Verb::Get)),
    ("ucp-tag", Work::Ucp(Protocol::Tag)),
    ("ucp-am", Work::Ucp(Protocol::Am)),
    ("ucp-stream", Work::Ucp(Protocol::Stream)),
    ("ucp-put", Work::Ucp(Protocol::Put)),
    ("ucp-get", Work::Ucp(Protocol::Get)),
    ("mpi-pingpong", Work::Mpi(Exchange::PingPong)),
    ("mpi-alltoall", Work::Mpi(Exchange::AllToAll)),
    ("life-open", Work::Life(Life::Open)),
    ("life-connect", Work::Life(Life::Connect)),
    ("life-first", Work::Life(Life::FirstMessage)),
    ("life-idle", Work::Life(Life::IdleProgress)),
    ("life-heap", Work::Life(Life::HeapPerEndpoint)),
    ("life-pinned", Work::Life(Life::PinnedPerInterface)),
];

/// A family of UCT calls.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Call {
    Short,
    Bcopy,
    Zcopy,
}

/// Send queue depth of the efa-direct and floor columns, which have no pending queue.
pub const BARE_SENDS: usize = 256;
/// The smallest scattered piece.
pub const LEAST_PIECE: usize = 4096;

/// One row. [`GRAMMAR`] explains the fields.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Case {
    pub name: String,
    pub work: Work,
    pub size: usize,
    pub burst: usize,
    pub endpoints: usize,
    pub call: Option<Call>,
    pub wide: bool,
    pub verbs: bool,
    pub drain: bool,
    pub reorder: bool,
    pub peer: bool,
    pub scatter: bool,
    pub sgl: bool,
    pub limited: bool,
}

impl Case {
    /// The implementations that can do this work.
    pub fn columns(&self) -> &'static [Column] {
        let bare = matches!(self.work, Work::Uct(_))
            && self.burst <= BARE_SENDS
            && self.endpoints == 1
            && self.call != Some(Call::Bcopy)
            && !self.reorder;
        &Column::ALL[..if bare { 4 } else { 2 }]
    }

    /// Whether the figure is bytes, not time.
    pub fn is_memory(&self) -> bool {
        matches!(self.work, Work::Life(Life::HeapPerEndpoint | Life::PinnedPerInterface))
    }

    /// Whether the instructions are a property of the code alone, and in one process.
    pub fn is_countable(&self) -> bool {
        !(self.is_memory() || self.limited || matches!(self.work, Work::Mpi(_)))
    }

    /// Whether the data moves toward the side that posts.
    pub fn is_get(&self) -> bool {
        matches!(self.work, Work::Uct(Verb::Get) | Work::Ucp(Protocol::Get))
    }

    /// Bursts in a sample: enough to lap every ring and to use every endpoint, if the data is small.
    pub fn bursts(&self) -> usize {
        (self.endpoints.max(4096).min((64 << 20) / self.size) / self.burst).max(1)
    }

    fn set(&mut self, word: &str) -> Result<()> {
        let (uct, ucp) = (matches!(self.work, Work::Uct(_)), matches!(self.work, Work::Ucp(_)));
        let put = self.work == Work::Ucp(Protocol::Put);
        let sized = !matches!(self.work, Work::Life(_));
        match word {
            "wide" => self.wide = true,
            "verbs" => self.verbs = true,
            "drain" if uct || ucp => self.drain = true,
            "reorder" if self.work == Work::Uct(Verb::Send) || ucp => self.reorder = true,
            "bcopy" if uct => self.call = Some(Call::Bcopy),
            "zcopy" if uct => self.call = Some(Call::Zcopy),
            "peer" if ucp => self.peer = true,
            "scatter" if ucp && (put || self.is_get()) => self.scatter = true,
            "sgl" if put => (self.scatter, self.sgl) = (true, true),
            "limited" if self.work == Work::Ucp(Protocol::Tag) => self.limited = true,
            _ => match (word.strip_prefix('x'), word.strip_prefix('e')) {
                (Some(count), _) if uct || ucp => self.burst = number(count, 100_000)?,
                (_, Some(count)) if uct => self.endpoints = number(count, 100_000)?,
                _ if sized && word.starts_with(|c: char| c.is_ascii_digit()) => {
                    self.size = number(word, 64 << 20)?
                }
                _ => bail!("`{word}` is no option of this work"),
            },
        }
        Ok(())
    }
}

/// A count from 1 to `most`, with an optional binary `k` or `m`.
fn number(text: &str, most: usize) -> Result<usize> {
    let (digits, unit) = match (text.strip_suffix('k'), text.strip_suffix('m')) {
        (Some(digits), _) => (digits, 1 << 10),
        (_, Some(digits)) => (digits, 1 << 20),
        _ => (text, 1),
    };
    let value = digits.parse::<usize>().ok().and_then(|count| count.checked_mul(unit));
    value.filter(|value| (1..=most).contains(value)).with_context(|| format!("`{text}` is not 1 to {most}"))
}

/// A size as a name spells it.
pub struct Size(pub usize);

impl fmt::Display for Size {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.0.trailing_zeros() {
            20.. => write!(f, "{}m", self.0 >> 20),
            10.. => write!(f, "{}k", self.0 >> 10),
            _ => write!(f, "{}", self.0),
        }
    }
}

impl FromStr for Case {
    type Err = anyhow::Error;

    fn from_str(name: &str) -> Result<Self> {
        let name = name.to_ascii_lowercase();
        let words: Vec<&str> = name.split('-').collect();
        let (head, options) = words.split_at(words.len().min(2));
        let (_, work) =
            WORKS.into_iter().find(|(known, _)| *known == head.join("-")).context("no such work")?;
        let mut case = Self {
            name: name.clone(),
            work,
            size: 8,
            burst: 1,
            endpoints: 1,
            call: None,
            wide: false,
            verbs: false,
            drain: false,
            reorder: false,
            peer: false,
            scatter: false,
            sgl: false,
            limited: false,
        };
        options.iter().try_for_each(|word| case.set(word))?;
        if case.scatter {
            ensure!((LEAST_PIECE..=1 << 20).contains(&case.size), "scattered pieces are 4k to 1m");
        } else {
            ensure!(case.size * case.burst <= 1 << 30, "a burst is at most 1 GiB");
        }
        Ok(case)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_name_sets_the_fields_in_any_letter_case() {
        let case: Case = "UCT-put-4K-x64-zcopy-wide-e10".parse().unwrap();
        assert_eq!((case.work, case.size, case.burst, case.endpoints), (Work::Uct(Verb::Put), 4096, 64, 10));
        assert_eq!((case.call, case.wide), (Some(Call::Zcopy), true));
        assert_eq!(case.columns(), [Column::Plugin, Column::BuiltIn]);
    }

    #[test]
    fn a_name_that_cannot_run_is_refused() {
        for name in [
            "",
            "uct",
            "uct-tag",
            "uct-am-0",
            "uct-am-x0",
            "uct-am-peer",
            "ucp-put-8-scatter",
            "ucp-am-64m-x64",
        ] {
            assert!(name.parse::<Case>().is_err(), "{name}");
        }
    }
}
