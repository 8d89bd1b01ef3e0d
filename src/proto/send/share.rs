//! How the slots are shared among connections, and the fence that holds all of them back.
//!
//! A request cannot be taken back from the device, so a dead or stalled peer keeps its slots. Half
//! of the slots are therefore only for connections that hold none. Of the other half a connection
//! gets fewer than remain free, so each that gets stuck leaves as many as it takes.

pub struct Shares {
    /// Free slots above which an operation needs no closer look.
    threshold: usize,
    /// Nothing may start until all earlier operations have completed.
    fenced: bool,
    depth: usize,
}

impl Shares {
    pub fn new(depth: u16) -> Self {
        let mut shares = Self { threshold: 0, fenced: false, depth: depth.into() };
        shares.set_fenced(false);
        shares
    }

    /// Whether no connection can be over its share, no pending request is short, and no fence is up.
    #[inline(always)]
    pub fn is_ample(&self, free: usize) -> bool {
        free > self.threshold
    }

    /// Whether a connection that holds `held` slots has to wait for one of its own.
    pub fn is_used_up(&self, held: usize, free: usize) -> bool {
        held > 0 && held + self.depth / 2 >= free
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
        self.threshold = if fenced { self.depth } else { (self.depth + self.depth / 2) / 2 };
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// What each of a row of peers gets, if none of them ever gives a slot back.
    fn greedy_peers(depth: u16) -> Vec<usize> {
        let (shares, mut free) = (Shares::new(depth), usize::from(depth));
        let take = || {
            let held = (0..=free).find(|&held| held == free || shares.is_used_up(held, free - held))?;
            assert!(!shares.is_ample(free - held), "the fast path would go past a share");
            free -= held;
            Some(held).filter(|&held| held > 0)
        };
        std::iter::from_fn(take).collect()
    }

    #[test]
    fn a_lone_peer_gets_a_quarter_and_half_as_many_peers_as_slots_get_one() {
        assert_eq!(greedy_peers(2048)[..3], [512, 256, 128]);
        for depth in [1, 2, 3, 5, 16, 100, 2048] {
            assert!(greedy_peers(depth).len() > usize::from(depth) / 2);
        }
    }
}
