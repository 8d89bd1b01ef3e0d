//! Each way in which UCP may choose otherwise under the plugin, and why we want that.

use super::observe::{Job, Method::*, Protocol};
use std::fmt;

const SEGMENT: usize = 8928;

#[derive(Clone, Copy)]
pub struct Endpoint<'a> {
    pub job: &'a Job,
    pub ranks: u32,
    pub handles_errors: bool,
}

impl Endpoint<'_> {
    /// Shared memory has no peer error handling.
    pub fn maps_memory(self) -> bool {
        let allowed =
            self.job.transports.as_ref().is_none_or(|list| list.contains("sm") != list.starts_with('^'));
        allowed && !self.job.between_hosts && !self.handles_errors
    }
}

impl fmt::Display for Endpoint<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Job { transports, profile, nics, between_hosts, .. } = self.job;
        let place = if *between_hosts { "between hosts" } else { "within a host" };
        let mode = if self.handles_errors { "peer" } else { "none" };
        write!(
            f,
            "{transports:?}, {nics} x {} Gb/s, {} ranks, {place}, error mode {mode}",
            profile.gbps, self.ranks
        )
    }
}

/// The transports in one role.
pub struct Lanes<'a> {
    pub endpoint: Endpoint<'a>,
    pub role: &'a str,
    pub built_in: &'a [String],
    pub plugin: &'a [String],
}

impl Lanes<'_> {
    /// How many lanes on srd are the whole difference.
    fn added(&self) -> Option<usize> {
        let others = |lanes: &[String]| lanes.iter().filter(|&it| it != "srd").cloned().collect::<Vec<_>>();
        self.plugin
            .len()
            .checked_sub(self.built_in.len())
            .filter(|_| others(self.built_in) == others(self.plugin))
    }
}

/// The protocols for one size of one operation.
pub struct Protocols<'a> {
    pub endpoint: Endpoint<'a>,
    pub operation: &'a str,
    pub size: usize,
    pub built_in: &'a Protocol,
    pub plugin: &'a Protocol,
    /// Where rendezvous starts, under the built-in and under the plugin.
    pub thresholds: [usize; 2],
}

impl Protocols<'_> {
    fn is_send(&self) -> bool {
        self.operation.contains("_send")
    }

    fn on_srd(&self) -> bool {
        [self.built_in, self.plugin].iter().flat_map(|it| &it.transports).all(|transport| transport == "srd")
    }

    /// One is eager and the other rendezvous, for a send without a hint.
    fn straddles(&self) -> bool {
        !self.operation.contains('(')
            && (self.built_in.method == Rendezvous) != (self.plugin.method == Rendezvous)
    }
}

/// A reason, and whether it accounts for a difference.
type ForLanes = (&'static str, fn(&Lanes<'_>) -> bool);
type ForProtocols = (&'static str, fn(&Protocols<'_>) -> bool);

pub const LANES: &[ForLanes] = &[
    ("The plugin can revoke a key, so RDMA stays under peer error handling.", |it| {
        it.role == "rma_bw" && it.endpoint.handles_errors && it.added().is_some()
    }),
    ("The plugin serves all 32 NICs, and the built-in 16.", |it| {
        it.role == "rma_bw" && it.endpoint.job.nics == 32 && it.added() == Some(16)
    }),
    ("The plugin has short puts, and offers them where they take nothing from shared memory.", |it| {
        it.role == "rma" && !it.endpoint.maps_memory() && it.added() == Some(1)
    }),
    ("The plugin carries out atomics.", |it| it.role == "amo" && it.added() == Some(1)),
];

pub const PROTOCOLS: &[ForProtocols] = &[
    ("A message that fits a packet is copied into one, where others can join it.", |it| {
        it.is_send() && it.on_srd() && it.size < SEGMENT && [Short, Copy].contains(&it.plugin.method)
    }),
    ("A call that waits for its buffer would wait a round trip of 20 us for zero-copy, not 2 us.", |it| {
        it.operation.contains("fast-completion")
            && it.on_srd()
            && (it.built_in.method, it.plugin.method) == (ZeroCopy, Copy)
    }),
    ("Rendezvous starts within a sixth of where it does under the built-in.", |it| {
        it.straddles() && it.thresholds[0].abs_diff(it.thresholds[1]) < it.thresholds[0] / 6
    }),
    (
        "Where ranks share a NIC, the built-in's threshold swings from 7 KB to 1.4 MB. Ours stays near one rank's.",
        |it| {
            it.straddles()
                && it.on_srd()
                && it.endpoint.ranks > 1
                && (16 << 10..=512 << 10).contains(&it.thresholds[1])
        },
    ),
    (
        "Under peer error handling the built-in has no RDMA, so it sends messages where the plugin reads or writes.",
        |it| {
            let by_rdma = it.plugin.method == Rendezvous || it.built_in.method == Emulation;
            it.endpoint.handles_errors && by_rdma
        },
    ),
    (
        "On a shared NIC, UCP rates small hinted gets alike either way, and nanoseconds tip it. Zero-copy is no loss.",
        |it| {
            it.operation == "get(multi)"
                && it.endpoint.ranks > 1
                && it.size <= 4096
                && it.plugin.method == ZeroCopy
        },
    ),
    (
        "One link of 100 Gb/s is slower than entries and copies, so eager saves two trips and loses nothing.",
        |it| {
            let slow = it.endpoint.job.profile.gbps == 100 && it.endpoint.job.nics == 1;
            slow && it.is_send()
                && it.on_srd()
                && it.size < 100 << 10
                && [Copy, ZeroCopy].contains(&it.plugin.method)
        },
    ),
    ("Two packets take no more entries than a rendezvous, and two trips less.", |it| {
        it.operation.ends_with("send(multi)")
            && it.on_srd()
            && it.size < 2 * SEGMENT
            && [Copy, ZeroCopy].contains(&it.plugin.method)
    }),
    (
        "The built-in copies an active message for want of a second piece. The plugin sends it as it does a tag.",
        |it| {
            let eager_as_a_tag = it.built_in.method == Copy || it.size < 3 * SEGMENT;
            it.operation.starts_with("am_send")
                && it.on_srd()
                && it.plugin.method == ZeroCopy
                && eager_as_a_tag
        },
    ),
    ("Over several rails UCP rates a small put or get alike either way. Copied, it takes one entry.", |it| {
        !it.is_send() && it.built_in.transports.len() > 1 && it.size <= 4096 && it.plugin.method == Copy
    }),
    (
        "A get with the hint of a call that waits is copied as such a put is, also where it would add `cma` as a rail.",
        |it| {
            it.operation == "get(fast-completion)"
                && it.built_in.transports.contains(&"srd".into())
                && (it.built_in.method, it.plugin.method) == (ZeroCopy, Copy)
        },
    ),
    ("A short put needs no request, and a wide entry holds it inline.", |it| {
        it.operation.starts_with("put") && it.on_srd() && it.size <= 1024 && it.plugin.method == Short
    }),
    ("A trip through the NIC takes 10 us and not 1, so shared memory serves for longer.", |it| {
        let uses_nic = |protocol: &Protocol| protocol.transports.iter().any(|transport| transport == "srd");
        !it.endpoint.job.between_hosts && uses_nic(it.built_in) && !uses_nic(it.plugin)
    }),
];
