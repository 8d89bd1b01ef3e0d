//! The figures that users see, and how each follows from the counters.

use srd_counters::{Cargo, Snapshot};

pub struct Metric {
    pub name: &'static str,
    pub help: &'static str,
    pub read: fn(&Snapshot) -> u64,
}

/// Makes a constant of each metric, and a list of them.
macro_rules! metrics {
    ($(#[$about:meta])* $list:ident { $($constant:ident: $name:literal, $help:literal, $read:expr;)* }) => {
        $(pub const $constant: Metric = Metric { name: $name, help: $help, read: $read };)*
        $(#[$about])*
        pub const $list: &[Metric] = &[$($constant),*];
    };
}

metrics! {
    /// Counted from the opening of the interface.
    TOTALS {
        MESSAGES: "messages", "Active messages sent.", |it| it.traffic(Cargo::Message).operations();
        PUTS: "puts", "RDMA writes started.", |it| it.traffic(Cargo::Put).operations();
        GETS: "gets", "RDMA reads started.", |it| it.traffic(Cargo::Get).operations();
        ATOMICS: "atomics", "Atomic operations started.", |it| it.traffic(Cargo::Atomic).operations();
        ENTRIES: "entries", "Send queue entries posted.", Snapshot::entries;
        BYTES: "bytes", "Payload of all entries.", Snapshot::bytes;
        PUT_BYTES: "put_bytes", "The part of it written by RDMA.", |it| it.traffic(Cargo::Put).bytes;
        GET_BYTES: "get_bytes", "The part of it read by RDMA.", |it| it.traffic(Cargo::Get).bytes;
        RECEIVED: "received_packets", "Packets received.", |it| it.received;
        REORDERED: "reordered_packets", "Packets that arrived before an earlier one.", |it| it.reordered;
        DROPPED: "dropped_packets", "Packets discarded as malformed, replayed or unknown.", |it| it.dropped;
        RETRIES: "retries", "Packets sent again because the receiver was not ready.", |it| it.retries;
        ERRORS: "errors", "Endpoints that have failed.", |it| it.peer_errors;
    }
}

metrics! {
    /// True of the moment.
    GAUGES {
        PEERS_OUT: "peers_out", "Peers that the interface sends to.", |it| it.connections;
        PEERS_IN: "peers_in", "Peers that send to the interface.", |it| it.streams;
        BACKLOG: "backlog", "Requests that wait for the device or for a peer.", |it| it.backlog;
    }
}
