//! How the slots are shared among connections, and the fence that holds all of them back.

use crate::proto::settings::Settings;

pub struct Shares {
    /// Free slots above which an operation needs no closer look.
    threshold: usize,
    /// Nothing may start until all earlier operations have completed.
    fenced: bool,
    depth: usize,
    finite_retry: bool,
}

impl Shares {
    pub fn new(settings: &Settings) -> Self {
        let mut shares = Self {
            threshold: 0,
            fenced: false,
            depth: settings.send_depth.into(),
            finite_retry: settings.finite_retry,
        };
        shares.set_fenced(false);
        shares
    }

    /// Whether no connection can be over its share, no pending request is short, and no fence is up.
    #[inline(always)]
    pub fn is_ample(&self, free: usize) -> bool {
        free > self.threshold
    }

    /// A request cannot be taken back from the device, so a peer that is dead, or not ready on a
    /// device that retries forever, keeps its slots. Each share shrinks with the free slots, which
    /// leaves some for the others.
    pub fn is_used_up(&self, held: usize, free: usize, connections: usize) -> bool {
        if self.finite_retry { connections > 1 && held >= 4 * free } else { 2 * held >= free }
    }

    /// The slots that are left to pending requests while any wait for some.
    pub fn kept_for_pending(&self) -> usize {
        self.depth / 4
    }

    pub fn is_fenced(&self) -> bool {
        self.fenced
    }

    pub fn set_fenced(&mut self, fenced: bool) {
        self.fenced = fenced;
        self.threshold = match (fenced, self.finite_retry) {
            (true, _) => self.depth,
            (false, true) => self.depth / 4,
            (false, false) => self.depth * 2 / 3,
        };
    }
}
