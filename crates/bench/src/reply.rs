//! What the process of a column tells the one that started it.

use std::ops::AddAssign;

use serde::{Deserialize, Serialize};

/// The function inside which callgrind collects.
pub const COUNTED_FUNCTION: &str = "srd_bench_counted";

#[derive(Debug, Serialize, Deserialize)]
pub enum Reply {
    /// What the process found itself to be running.
    Ready(String),
    /// The implementation has no such operation at this size.
    Unsupported,
    Sample(Sample),
}

/// Totals over some messages.
#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
pub struct Sample {
    pub messages: usize,
    /// The row's figure: nanoseconds, bytes or a percentage.
    pub cost: f64,
    /// On the model, the nanoseconds in which a host had something to do.
    pub busy: f64,
    /// Among many peers, the bytes that each takes. Not a total.
    pub bytes_per_peer: f64,
    pub entries: usize,
    /// Steps in which the device had work: one-way trips that had to follow each other.
    pub trips: usize,
    /// The timer's nanoseconds, and the number of windows that paid them.
    pub timer: f64,
    pub windows: usize,
}

impl Sample {
    pub fn per_message(&self, total: f64) -> f64 {
        total / self.messages as f64
    }
}

impl AddAssign for Sample {
    fn add_assign(&mut self, other: Self) {
        self.messages += other.messages;
        self.cost += other.cost;
        self.busy += other.busy;
        self.entries += other.entries;
        self.trips += other.trips;
        self.timer += other.timer;
        self.windows += other.windows;
    }
}
