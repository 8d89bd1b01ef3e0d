//! Tells a burst, whose operations come faster than the device starts entries, from all other traffic.
//!
//! Completions cannot tell, since a sender need not call progress. So the clock does, and since
//! reading it costs as much as a send, it is read only once counting suggests a burst.

use std::time::Duration;

use super::alarm::Alarm;
use crate::proto::nic::Nic;
use crate::proto::shared::Shared;

/// What the device is taken to need for an entry: the slowest that it is likely to be.
const ENTRY_TIME: Duration = Duration::from_micros(1);
/// Entries that go out by themselves at the start of a burst, if the alarm has to be set for it.
/// Below that, setting it costs more than joining saves.
const COLD_LEAD: u32 = 7;
/// The same while the alarm is running.
const WARM_LEAD: u32 = 1;
/// Operations between two looks at the clock in a burst: at first, and from then on.
const STRIDES: [u32; 2] = [8, 32];
/// RDMAs in a row that could not join, and how many are then posted without a look.
const PATIENCE: (u32, u32) = (64, 2048);

/// What a look at the clock has shown.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Rate {
    /// The device keeps up.
    Slow,
    Burst,
    /// A burst, but the device has started all that it was given.
    Starving,
}

pub struct Pace {
    /// Messages that may still go out without a look.
    lead: u32,
    /// What that is after each progress call.
    fresh_lead: u32,
    /// The same for RDMA, which is looked at only as long as some of it could join.
    rdma_lead: u32,
    misses: u32,
    /// Operations that may still join before the next look, out of `stride`.
    credit: u32,
    stride: u32,
    last_look: Duration,
    /// When the device will have started all that it was given.
    starves_at: Duration,
    /// The last time between two looks that was too long for a burst.
    pause: Duration,
    alarm: Alarm,
    enabled: bool,
}

impl Pace {
    pub fn new(enabled: bool) -> Self {
        let lead = if enabled { COLD_LEAD } else { u32::MAX };
        let (last_look, starves_at, pause, alarm) = Default::default();
        Self {
            lead,
            fresh_lead: lead,
            rdma_lead: 0,
            misses: 0,
            credit: 0,
            stride: 0,
            last_look,
            starves_at,
            pause,
            alarm,
            enabled,
        }
    }

    pub fn is_enabled(&self) -> bool {
        self.enabled
    }

    #[inline(always)]
    pub fn note_progress(&mut self) {
        self.lead = self.fresh_lead;
    }

    /// Whether a message may go out by itself, with no look at the clock.
    #[inline(always)]
    pub fn has_lead(&self) -> bool {
        self.lead > 0
    }

    /// Counts such a message.
    #[inline(always)]
    pub fn spend_lead(&mut self) {
        self.lead = self.lead.wrapping_sub(1);
    }

    #[inline(always)]
    pub fn has_rdma_lead(&self) -> bool {
        self.rdma_lead > 0
    }

    #[inline(always)]
    pub fn spend_rdma_lead(&mut self) {
        self.rdma_lead = self.rdma_lead.wrapping_sub(1);
    }

    /// Whether this many entries in the device suggest a burst of RDMA.
    pub fn suggests_burst(&self, in_device: usize) -> bool {
        in_device >= self.fresh_lead as usize
    }

    /// Counts an RDMA that was looked at.
    pub fn note_rdma(&mut self, joins: bool) {
        self.misses = if joins { 0 } else { self.misses + 1 };
        if self.misses >= PATIENCE.0 || !self.enabled {
            (self.misses, self.rdma_lead) = (0, if self.enabled { PATIENCE.1 } else { u32::MAX });
        }
    }

    /// Whether an operation may join with no look at the clock.
    #[inline(always)]
    pub fn has_credit(&self) -> bool {
        self.credit > 0
    }

    #[inline(always)]
    pub fn spend_credit(&mut self) {
        self.credit -= 1;
    }

    /// For pending requests, which join until their turn ends, whatever the time.
    pub fn grant_turn(&mut self) {
        (self.credit, self.stride) = (u32::MAX, u32::MAX);
    }

    /// Judges the operations since the last look. In a burst it sees to it that the alarm runs.
    pub fn look<N: Nic>(&mut self, io: &mut Shared<N>) -> Rate {
        let now = io.nic.now();
        let operations = (self.stride - self.credit).clamp(1, STRIDES[1]);
        let elapsed = now.saturating_sub(std::mem::replace(&mut self.last_look, now));
        if elapsed >= operations * ENTRY_TIME {
            self.pause = elapsed;
            return Rate::Slow;
        }
        self.alarm.require(io, now, self.pause);
        self.fresh_lead = WARM_LEAD;
        let begins = self.stride == 0;
        self.stride = STRIDES[usize::from(!begins)];
        self.credit = self.stride;
        let starving = !begins && now >= self.starves_at;
        if begins || starving {
            self.starves_at = now + ENTRY_TIME;
        }
        if starving { Rate::Starving } else { Rate::Burst }
    }

    /// Notes that an entry of the burst was posted because it was full.
    pub fn note_full_entry(&mut self) {
        self.starves_at = self.starves_at.max(self.last_look) + ENTRY_TIME;
    }

    #[inline(always)]
    pub fn is_in_burst(&self) -> bool {
        self.stride > 0
    }

    /// Notes that the host has begun to wait after a burst, all of which is posted.
    pub fn note_wait<N: Nic>(&mut self, io: &mut Shared<N>) {
        self.alarm.note_end(&mut io.agenda, self.last_look);
    }

    /// No entry is open any more.
    #[inline(always)]
    pub fn end_burst(&mut self) {
        (self.credit, self.stride) = (0, 0);
    }

    /// Takes the alarm's own timer, while no entry is open.
    pub fn review_alarm<N: Nic>(&mut self, io: &mut Shared<N>, now: Duration) {
        if !self.alarm.renew(io, now) {
            self.cool_down(io);
        }
    }

    /// Stops the alarm, which no open entry needs any more.
    pub fn cool_down<N: Nic>(&mut self, io: &mut Shared<N>) {
        if self.alarm.stop(io) {
            self.fresh_lead = COLD_LEAD;
        }
    }
}
