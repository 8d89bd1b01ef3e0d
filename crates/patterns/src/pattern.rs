//! The patterns, and where their data lies.

use std::{fmt, ops::Range};

use crate::port::Style;

/// Most bytes that the messages of one window take at different places. Further ones reuse them.
const MOST_MESSAGE_BYTES: usize = 16 << 20;
/// Room for the answer to a window.
const ANSWER_ROOM: usize = 4096;

/// What one lap of a pattern does.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Kind {
    /// A blocking message to each peer and back, as `osu_latency`.
    PingPong,
    /// A window of messages to each peer, and then its short answer, as `osu_bw`.
    Send(Style),
    /// A window of puts to each peer, and then a flush, as `osu_put_bw`.
    Put,
    /// The same with gets, as `osu_get_bw`.
    Get,
}

/// A host's place in a pattern.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Role {
    /// The host that starts each lap. Its partners are the peers, in order.
    Leader,
    /// One of the others, whose only partner is the leader.
    Peer(usize),
}

/// Traffic between a leader and its peers.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Pattern {
    /// What a lap does.
    pub kind: Kind,
    /// Bytes in each operation, at least 1.
    pub size: usize,
    /// Operations for each peer in a lap. The leader takes the peers in turn, one operation each.
    pub window: usize,
    /// The number of peers.
    pub peers: usize,
    /// Puts and gets go to places in random order with gaps between them, not to consecutive ones.
    pub scattered: bool,
}

impl Pattern {
    /// The pattern with one peer and consecutive places.
    pub const fn new(kind: Kind, size: usize, window: usize) -> Self {
        Self { kind, size, window, peers: 1, scattered: false }
    }

    /// The operations in a lap. A ping-pong counts each way.
    pub fn messages(&self) -> usize {
        self.peers * if self.kind == Kind::PingPong { 2 } else { self.window }
    }

    /// The numbers of the peers whose data a host holds.
    pub(crate) fn peers_of(&self, role: Role) -> Range<usize> {
        match role {
            Role::Leader => 0..self.peers,
            Role::Peer(number) => number..number + 1,
        }
    }

    /// Bytes of memory that a host needs: for each partner a source, a sink and room for the answer.
    pub fn memory(&self, role: Role) -> usize {
        self.peers_of(role).len() * self.share()
    }

    pub(crate) fn share(&self) -> usize {
        2 * self.area() + ANSWER_ROOM
    }

    /// The size of a source or a sink.
    pub(crate) fn area(&self) -> usize {
        (self.place_count() * self.stride()).next_multiple_of(4096)
    }

    fn stride(&self) -> usize {
        self.size << u8::from(self.scattered)
    }

    fn place_count(&self) -> usize {
        match self.kind {
            Kind::PingPong => 1,
            Kind::Send(_) => (MOST_MESSAGE_BYTES / self.size).clamp(1, self.window),
            Kind::Put | Kind::Get => self.window,
        }
    }

    /// The offsets that a window uses in the source and in the sink, in order.
    pub(crate) fn places(&self) -> Vec<usize> {
        let mut places = Vec::from_iter((0..self.place_count()).map(|place| place * self.stride()));
        if self.scattered {
            fastrand::Rng::with_seed(1).shuffle(&mut places);
        }
        places
    }
}

impl fmt::Display for Pattern {
    /// In words, as in "64 puts of 4 KiB, consecutive".
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let size = match self.size.trailing_zeros() {
            20.. => format!("{} MiB", self.size >> 20),
            10.. => format!("{} KiB", self.size >> 10),
            _ => format!("{} B", self.size),
        };
        let (window, order) = (self.window, if self.scattered { "scattered" } else { "consecutive" });
        match self.kind {
            Kind::PingPong => write!(f, "Ping-pong of {size}"),
            Kind::Send(Style::Blocking) => write!(f, "{window} blocking sends of {size}"),
            Kind::Send(Style::NonBlocking) => write!(f, "{window} non-blocking sends of {size}"),
            Kind::Send(Style::Hinted) => write!(f, "{window} hinted sends of {size}"),
            Kind::Put => write!(f, "{window} {order} puts of {size}"),
            Kind::Get => write!(f, "{window} {order} gets of {size}"),
        }?;
        if self.peers > 1 { write!(f, " for each of {} peers", self.peers) } else { Ok(()) }
    }
}
