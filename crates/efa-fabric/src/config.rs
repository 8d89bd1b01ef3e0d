//! The settings of a fabric, fixed when it is created.

use std::{ops::RangeInclusive, time::Duration};

use serde::{Deserialize, Serialize};
use zerocopy::FromBytes;

use crate::{Choices, Error, NicId, Profile};

/// Most memory regions on a fabric. The low bits of a key are the region's slot.
pub const REGIONS: usize = 1 << 18;

/// A machine on the fabric. Its processes see only its NICs.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct HostConfig {
    /// Number of NICs, up to 32.
    pub nics: usize,
    /// What they can do.
    pub profile: Profile,
}

/// What each NIC has for all its processes. A call past a limit fails with `ENOMEM`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, FromBytes)]
#[repr(C)]
pub struct Limits {
    /// Queue pairs, up to 32,768. There are as many protection domains, and twice as many
    /// completion queues.
    pub queue_pairs: u64,
    /// Address handles, up to 65,535.
    pub address_handles: u64,
    /// Memory regions, up to 262,144.
    pub regions: u64,
    /// Registered bytes, in whole pages.
    pub pinned_bytes: u64,
    /// Registered pages.
    pub pinned_pages: u64,
}

impl Default for Limits {
    fn default() -> Self {
        Self {
            queue_pairs: 256,
            address_handles: 1024,
            regions: REGIONS as u64,
            pinned_bytes: u64::MAX,
            pinned_pages: u64::MAX,
        }
    }
}

/// What makes the device work.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Stepping {
    /// A thread in each process, and each call of UCX's progress.
    Automatic,
    /// Only [`Device::step`](crate::Device::step), in the process that posted, and a wait that
    /// keeps calling `sched_yield` without one.
    Manual,
}

/// What follows when a process breaks a rule of the rings. It is always printed and recorded.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum OnViolation {
    /// The process that noticed aborts.
    Abort,
    /// The request completes with an error status, and the run goes on.
    Continue,
}

/// A fabric's hosts and behaviour.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Config {
    /// The hosts, numbered from 0.
    pub hosts: Vec<HostConfig>,
    /// Limits of each NIC.
    pub limits: Limits,
    /// Seeds reordering, the chance of faults and the NICs' choices.
    pub seed: u64,
    /// Deliver and complete requests in a random order.
    pub reorder: bool,
    /// What makes the device work.
    pub stepping: Stepping,
    /// What follows a violation.
    pub on_violation: OnViolation,
    /// Entries that a queue pair may send per second of device time.
    pub wqe_rate: Option<u64>,
    /// How long a request without an answer takes to fail.
    pub timeout: Duration,
    /// Give a new queue pair the lowest free number. Otherwise numbers come round late.
    pub reuse_qp_numbers: bool,
    /// Catch every doorbell write with a signal, at a few microseconds each. This makes the
    /// doorbell count, the batch limit and arming exact. Otherwise doorbells are sampled.
    pub trap_doorbells: bool,
    /// Register mock GPU memory (a `PROT_NONE` mapping) by address. Otherwise that gives `EFAULT`.
    pub gpu_by_address: bool,
    /// Page size for pinning and for the alignment rule of dmabuf registration.
    pub page_size: u64,
    /// NUMA nodes over which each host's NICs and CPUs are spread.
    pub numa_nodes: usize,
}

impl Default for Config {
    fn default() -> Self {
        Self::new(2, 1, Profile::default())
    }
}

impl Config {
    /// `hosts` equal hosts with `nics` NICs each.
    pub fn new(hosts: usize, nics: usize, profile: Profile) -> Self {
        Self {
            hosts: vec![HostConfig { nics, profile }; hosts],
            limits: Limits::default(),
            seed: 0,
            reorder: false,
            stepping: Stepping::Automatic,
            on_violation: OnViolation::Abort,
            wqe_rate: None,
            timeout: Duration::from_millis(100),
            reuse_qp_numbers: true,
            trap_doorbells: false,
            gpu_by_address: false,
            page_size: 4096,
            numa_nodes: 1,
        }
    }

    /// One host with one NIC for each profile.
    pub fn with_profiles(profiles: impl IntoIterator<Item = Profile>) -> Self {
        Self {
            hosts: profiles.into_iter().map(|profile| HostConfig { nics: 1, profile }).collect(),
            ..Self::default()
        }
    }

    /// Turns reordering on.
    pub fn reorder(self, seed: u64) -> Self {
        Self { reorder: true, seed, ..self }
    }

    /// Gives every host's NICs these choices.
    pub fn choose(mut self, choices: Choices) -> Self {
        self.hosts.iter_mut().for_each(|host| host.profile.choices = choices);
        self
    }

    /// Leaves stepping to the process.
    pub fn manual(self) -> Self {
        Self { stepping: Stepping::Manual, ..self }
    }

    /// Every NIC, host by host.
    pub fn nics(&self) -> impl Iterator<Item = NicId> {
        let of_host =
            |(number, host): (usize, &HostConfig)| (0..host.nics).map(move |index| NicId::new(number, index));
        self.hosts.iter().enumerate().flat_map(of_host)
    }

    pub(crate) fn validate(&self) -> Result<(), Error> {
        within("number of hosts", self.hosts.len() as u64, 1..=256)?;
        for HostConfig { nics, profile } in &self.hosts {
            within("number of NICs of a host", *nics as u64, 0..=32)?;
            within("number of rings in a completion queue", profile.sub_cqs.into(), 1..=4)?;
            within("largest send", profile.max_message.into(), 256..=65535)?;
            within("least send queue depth", profile.min_sq_depth.into(), 0..=2048)?;
            within("link speed in Gb/s", profile.gbps.into(), 25..=3200)?;
        }
        within("limit on queue pairs", self.limits.queue_pairs, 1..=32768)?;
        within("limit on address handles", self.limits.address_handles, 0..=65535)?;
        within("limit on memory regions", self.limits.regions, 0..=REGIONS as u64)?;
        within("WQE rate", self.wqe_rate.unwrap_or(1), 1..=1_000_000_000)?;
        within("number of NUMA nodes", self.numa_nodes as u64, 1..=8)?;
        if !self.page_size.is_power_of_two() {
            return Err(Error::Invalid(format!("the page size is {}; use a power of two", self.page_size)));
        }
        Ok(())
    }
}

fn within(what: &str, value: u64, range: RangeInclusive<u64>) -> Result<(), Error> {
    if range.contains(&value) {
        return Ok(());
    }
    Err(Error::Invalid(format!("the {what} is {value}; use {} to {}", range.start(), range.end())))
}
