//! What a NIC does where no source settles it.

use std::time::Duration;

use efa_io::cq::status;
use serde::{Deserialize, Serialize};

/// Defines the ways in which a NIC may behave, and `Any`.
macro_rules! choice {
    ($(#[$about:meta])* $name:ident { $($(#[$doc:meta])* $way:ident,)+ }) => {
        $(#[$about])*
        #[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
        pub enum $name {
            $($(#[$doc])* $way,)+
            /// One of the others, drawn from the fabric's seed each time.
            Any,
        }

        impl $name {
            /// Every way but `Any`.
            pub const WAYS: &[Self] = &[$(Self::$way),+];

            /// This way, or one that `dice` picks if it is `Any`.
            pub fn draw(self, dice: &mut fastrand::Rng) -> Self {
                if self == Self::Any { Self::WAYS[dice.usize(..Self::WAYS.len())] } else { self }
            }
        }
    };
}

choice! {
    /// What becomes of a request that presents the wrong qkey to a live queue pair.
    WrongQkey {
        /// The sender is told what it would be of a dead peer.
        Refused,
        /// A send is dropped, and completes with success. RDMA is refused.
        Dropped,
        /// It is carried out.
        Unchecked,
    }
}

choice! {
    /// What follows when memory is deregistered before a request that names it has completed.
    Deregistration {
        /// The request gets status 5 if it has yet to touch the memory.
        Fails,
        /// The request gets status 1, though it may have been delivered.
        Flushes,
        /// The queue pair enters the SQE state: every request is flushed, and receives go on.
        StopsSending,
        /// The queue pair enters the error state: requests and receives are flushed.
        Stops,
    }
}

choice! {
    /// The status of a request to a queue pair that is gone or in the error state.
    DeadPeer {
        /// Status 9.
        Absent,
        /// Status 8.
        Reset,
        /// Status 13.
        Unresponsive,
        /// Status 15.
        Unreachable,
    }
}

impl DeadPeer {
    /// The status, drawn by `dice` for `Any`.
    pub fn status(self, dice: &mut fastrand::Rng) -> u8 {
        match self.draw(dice) {
            Self::Reset => status::REMOTE_RESET,
            Self::Unresponsive => status::UNRESPONSIVE,
            Self::Unreachable => status::UNREACHABLE,
            Self::Absent | Self::Any => status::REMOTE_BAD_QP,
        }
    }
}

choice! {
    /// What becomes of a completion queue that asks for a channel.
    Channels {
        /// It gets it.
        Work,
        /// Creating the channel itself fails, with `EOPNOTSUPP`.
        Missing,
        /// Creating the queue fails, with `EINVAL`, `ENOMEM` or `EOPNOTSUPP`.
        Refused,
        /// It gets it, and never gives it back. After [`Channels::SUPPLY`] of these, the process
        /// gets `ENOMEM` for every queue with a channel.
        Leaked,
    }
}

impl Channels {
    /// Channels that a process can leak.
    pub const SUPPLY: u32 = 64;
}

/// How a NIC reads each open point. A chance of one in 0 means never.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Choices {
    /// What it does with a wrong qkey that it receives.
    pub wrong_qkey: WrongQkey,
    /// What it does when memory in flight is deregistered.
    pub deregistration: Deregistration,
    /// How it reports a dead peer.
    pub dead_peer: DeadPeer,
    /// How long it takes to do so.
    pub dead_peer_delay: Duration,
    /// The chance that a request to a live peer, or its answer, is lost and times out.
    pub timeout_one_in: u32,
    /// The chance that a request puts its own queue pair in the error state.
    pub stop_one_in: u32,
    /// A queue pair in the error state cannot be reset, which gives `EINVAL`.
    pub refuses_reset: bool,
    /// The chance that a packet's sender is called unknown although it has an address handle.
    pub unknown_sender_one_in: u32,
    /// A completion queue that asks for senders' GIDs gets `EINVAL`, although the driver offers them.
    pub refuses_senders: bool,
    /// What it does with completion channels.
    pub channels: Channels,
    /// How long creating or destroying an address handle blocks.
    pub handle_time: Duration,
}

impl Choices {
    /// The kindest reading of each point.
    pub const KIND: Self = Self {
        wrong_qkey: WrongQkey::Refused,
        deregistration: Deregistration::Fails,
        dead_peer: DeadPeer::Absent,
        dead_peer_delay: Duration::ZERO,
        timeout_one_in: 0,
        stop_one_in: 0,
        refuses_reset: false,
        unknown_sender_one_in: 0,
        refuses_senders: false,
        channels: Channels::Work,
        handle_time: Duration::ZERO,
    };
    /// Every reading, drawn by seed. It neither stops a queue pair nor times out without a cause,
    /// since no correct program could then be sure to finish.
    pub const HARSH: Self = Self {
        wrong_qkey: WrongQkey::Any,
        deregistration: Deregistration::Any,
        dead_peer: DeadPeer::Any,
        dead_peer_delay: Duration::from_millis(20),
        unknown_sender_one_in: 8,
        channels: Channels::Any,
        handle_time: Duration::from_millis(2),
        ..Self::KIND
    };
}
