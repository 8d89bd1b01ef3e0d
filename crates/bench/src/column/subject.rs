//! What a column's process measures.

use anyhow::Result;

use super::meter::Meter;

/// Seconds after which a sample counts as stalled, and the process gets `SIGALRM`.
const STALL_SECONDS: u32 = 120;

/// Something to measure.
pub trait Subject {
    /// Does one sample's work.
    fn run(&mut self, meter: &mut Meter) -> Result<()>;
    /// Moves fresh data over the same path, and compares every byte.
    fn check(&mut self, meter: &mut Meter) -> Result<()>;
    /// Does what has to come before the process exits. A subject is never dropped.
    fn finish(&mut self) -> Result<()> {
        Ok(())
    }
}

/// Ends the process if `work` stalls.
pub fn watched<T>(work: impl FnOnce() -> T) -> T {
    // SAFETY: the call only sets a timer.
    let alarm = |seconds| unsafe { libc::alarm(seconds) };
    alarm(STALL_SECONDS);
    let result = work();
    alarm(0);
    result
}
