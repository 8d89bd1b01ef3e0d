//! One reading of every process that is asked about, and the rates between two.

use std::{collections::BTreeMap, time::Instant};

use anyhow::{Context, Result};

use super::{
    metrics::Metric,
    process::{self, Interface, Serial, Unreadable},
};

pub struct Sample {
    started: Instant,
    /// By process, and then in the order of opening.
    pub interfaces: BTreeMap<(u32, Serial), Interface>,
    /// The processes that are left out although they were named or use the plugin.
    pub unreadable: BTreeMap<u32, Unreadable>,
}

/// An interface, and what it has done since an earlier sample.
pub struct Row<'a> {
    pub pid: u32,
    pub interface: &'a Interface,
    earlier: Option<&'a Interface>,
    seconds: f64,
}

impl Sample {
    /// Reads the `named` processes, or all if there are none.
    pub fn take(named: &[u32]) -> Result<Self> {
        let pids = if named.is_empty() { process::all().context("cannot list /proc")? } else { named.into() };
        let mut sample =
            Self { started: Instant::now(), interfaces: BTreeMap::new(), unreadable: BTreeMap::new() };
        for pid in pids {
            match process::interfaces(pid) {
                Ok(found) => {
                    sample.interfaces.extend(found.into_iter().map(|(serial, it)| ((pid, serial), it)))
                }
                Err(why) if why.uses_plugin() || !named.is_empty() => _ = sample.unreadable.insert(pid, why),
                Err(_) => {}
            }
        }
        Ok(sample)
    }

    /// An interface that `earlier` lacks has opened since, with its counters at zero.
    pub fn since<'a>(&'a self, earlier: &'a Self) -> impl Iterator<Item = Row<'a>> {
        self.interfaces.iter().map(|(key, interface)| {
            let before = earlier.interfaces.get(key);
            let start = before.map_or(earlier.started, |before| before.read_at);
            Row { pid: key.0, interface, earlier: before, seconds: (interface.read_at - start).as_secs_f64() }
        })
    }
}

impl Row<'_> {
    pub fn value(&self, metric: &Metric) -> u64 {
        (metric.read)(&self.interface.counters)
    }

    /// The growth of a total, per second.
    pub fn rate(&self, metric: &Metric) -> f64 {
        let before = self.earlier.map_or(0, |earlier| (metric.read)(&earlier.counters));
        self.value(metric).saturating_sub(before) as f64 / self.seconds
    }
}
