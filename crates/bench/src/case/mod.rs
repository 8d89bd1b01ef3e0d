//! What a row measures, and the implementations that run it.

pub mod name;

use srd_patterns::{Kind, Pattern};

use crate::model::Assumptions;

/// An implementation.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, clap::ValueEnum)]
pub enum Column {
    Plugin,
    /// Another build of the plugin.
    Baseline,
    BuiltIn,
    Libfabric,
    EfaDirect,
    Floor,
}

impl Column {
    /// What a user could run instead of the plugin.
    pub const RIVALS: [Self; 2] = [Self::BuiltIn, Self::Libfabric];

    pub fn name(self) -> &'static str {
        match self {
            Self::Plugin => "plugin",
            Self::Baseline => "baseline",
            Self::BuiltIn => "built-in",
            Self::Libfabric => "libfabric",
            Self::EfaDirect => "efa-direct",
            Self::Floor => "floor",
        }
    }

    pub fn is_plugin(self) -> bool {
        matches!(self, Self::Plugin | Self::Baseline)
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
    /// A 64-bit swap.
    Atomic,
}

/// An MPI exchange.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Exchange {
    PingPong,
    /// A burst of `MPI_Isend` to one rank, and its answer.
    Window,
    AllToAll,
}

impl Exchange {
    pub fn ranks(self) -> usize {
        if self == Self::AllToAll { 4 } else { 2 }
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

/// The direction of messages between one interface and many.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Direction {
    Incast,
    FanOut,
}

/// What a process does while its background thread is watched.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Conduct {
    Polling,
    Sending,
    Sleeping,
}

/// Which answer of a target that makes no calls is timed.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Answer {
    First,
    Later,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Work {
    /// End to end, on the model of a NIC.
    Osu(Kind),
    Uct(Verb),
    Ucp(Protocol),
    Mpi(Exchange),
    Crowd(Direction),
    Life(Life),
    ThreadShare(Conduct),
    ThreadAnswer(Answer),
    /// The time until the end of a burst leaves, if the sender makes no further call.
    ThreadTail,
}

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
/// Most NICs over which a row's peers are spread. Each is still a queue pair and a link of its own.
const PEER_NICS: usize = 4;

/// One row. [`name::GRAMMAR`] explains the fields.
#[derive(Clone, Debug, PartialEq)]
pub struct Case {
    pub name: String,
    pub work: Work,
    pub size: usize,
    pub burst: usize,
    pub endpoints: usize,
    pub peers: usize,
    /// The NICs that a watched process has open.
    pub open_nics: usize,
    pub call: Option<Call>,
    pub assumptions: Assumptions,
    pub wide: bool,
    pub verbs: bool,
    pub no_thread: bool,
    pub drain: bool,
    pub reorder: bool,
    pub peer_errors: bool,
    pub hint: bool,
    pub mute: bool,
    pub scatter: bool,
    pub sgl: bool,
}

impl Case {
    /// The implementations that can do this work.
    pub fn columns(&self) -> Vec<Column> {
        let bare = self.burst <= BARE_SENDS
            && self.endpoints == 1
            && self.call != Some(Call::Bcopy)
            && !self.reorder;
        let others: &[Column] = match self.work {
            Work::Osu(_) => &Column::RIVALS,
            Work::Uct(_) if bare => &[Column::BuiltIn, Column::EfaDirect, Column::Floor],
            _ if self.is_in_real_time() => return vec![Column::Plugin],
            _ => &[Column::BuiltIn],
        };
        [&[Column::Plugin, Column::Baseline], others].concat()
    }

    /// The NICs of its fabric.
    pub fn nics(&self) -> usize {
        match self.work {
            Work::Mpi(exchange) => exchange.ranks(),
            Work::Osu(_) | Work::Crowd(_) => 1 + self.peers.min(PEER_NICS),
            Work::ThreadShare(_) => self.open_nics,
            _ => 2,
        }
    }

    /// The pattern of a row on the model.
    pub fn pattern(&self) -> Option<Pattern> {
        let Work::Osu(kind) = self.work else { return None };
        Some(Pattern {
            kind,
            size: self.size,
            window: self.burst,
            peers: self.peers,
            scattered: self.scatter,
        })
    }

    /// Whether the plugin's background thread runs, and the plugin sees the real clock.
    pub fn is_in_real_time(&self) -> bool {
        matches!(self.work, Work::ThreadShare(_) | Work::ThreadAnswer(_) | Work::ThreadTail)
    }

    /// Whether the instructions are a property of the code alone, and in one process.
    pub fn is_countable(&self) -> bool {
        match self.work {
            Work::Life(life) => !matches!(life, Life::HeapPerEndpoint | Life::PinnedPerInterface),
            Work::Crowd(_) => self.peers <= 1000,
            work => matches!(work, Work::Uct(_) | Work::Ucp(_)),
        }
    }

    /// Whether the data moves toward the side that posts.
    pub fn is_get(&self) -> bool {
        matches!(self.work, Work::Uct(Verb::Get) | Work::Ucp(Protocol::Get))
    }

    /// Bursts in a sample: enough to lap every ring and to use every endpoint, if the data is small.
    pub fn bursts(&self) -> usize {
        (self.endpoints.max(4096).min((64 << 20) / self.size) / self.burst).max(1)
    }
}
