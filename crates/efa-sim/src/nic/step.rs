//! One step of the device.

use std::{slice, time::Duration};

use efa_fabric::wire::{Peers, Place, Tables};

/// What a step did and what it left.
#[derive(Clone, Copy, Default)]
pub struct Activity {
    pub fetched: usize,
    pub completed: usize,
    /// Requests are on their way, and further steps will bring them to an end.
    pub moving: bool,
    /// Requests wait for a receive, a timeout, the rate limit or the end of a fault.
    pub waiting: bool,
}

impl Activity {
    pub fn worked(&self) -> bool {
        self.fetched + self.completed > 0 || self.moving
    }
}

/// What one step works with.
pub struct Step<'a> {
    pub tables: Tables<'static>,
    pub peers: &'a mut Peers,
    /// Holds a send, or a piece of an RDMA whose local end the CPU may not touch.
    pub staging: &'a mut [u8],
    pub now: Duration,
    /// The interval between RNR retries has passed.
    pub retry: bool,
    pub bytes_left: usize,
    pub activity: Activity,
}

impl Step<'_> {
    /// Copies to the local place if `read` is set, and otherwise from it.
    pub fn copy(&mut self, local: Place, remote: Place, length: usize, read: bool) -> Result<(), u8> {
        if let Some(address) = local.local(&self.tables) {
            // SAFETY: the range is registered with the rights needed, and lent to the device until
            // the request completes.
            return unsafe {
                if read {
                    self.peers.read(&mut self.tables, remote, slice::from_raw_parts_mut(address, length))
                } else {
                    self.peers.write(&mut self.tables, remote, slice::from_raw_parts(address, length))
                }
            };
        }
        let (from, to) = if read { (remote, local) } else { (local, remote) };
        let size = self.staging.len();
        (0..length.max(1)).step_by(size).try_for_each(|offset| {
            let piece = &mut self.staging[..size.min(length - offset)];
            self.peers.read(&mut self.tables, from.after(offset), piece)?;
            self.peers.write(&mut self.tables, to.after(offset), piece)
        })
    }
}
