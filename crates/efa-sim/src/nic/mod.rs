//! The NICs, as far as this process uses them.

mod detained;
mod entry;
mod memory;
mod queue;
mod request;
mod setup;
mod step;
mod trap;

use std::{
    fs::File,
    io,
    sync::{Arc, atomic::Ordering::Acquire},
    time::{Duration, Instant},
};

use efa_fabric::{
    Deregistration, NicId, Stepping,
    wire::{Alarm, Cq, Owner, Peers, Rings, Shared, Tables, qp_state},
};
pub use memory::{MARK, Memory};
pub use queue::SendQueue;
use request::Request;
pub use setup::QueueSetup;
use slab::Slab;
pub use step::Activity;
use step::Step;
pub use trap::Trap;

/// Bytes of RDMA in one automatic step, after which other processes get the fabric's lock.
const STEP_BYTES: usize = 512 << 10;
/// Steps that `settle` takes at most.
const SETTLE_STEPS: usize = 256;
/// Time between two looks at requests that wait for something.
const RETRY_INTERVAL: Duration = Duration::from_micros(50);

/// A completion queue of this process.
pub struct CompletionQueue {
    pub nic: NicId,
    pub slot: usize,
    /// Its row, as it was created.
    pub record: Cq,
    pub rings: Arc<Rings>,
    pub channel: Option<File>,
    pub trap: Option<Trap>,
}

/// All that an idle step reads of a send queue.
#[derive(Clone, Copy, Default)]
struct Watch {
    doorbell: u32,
    moving: bool,
    waiting: bool,
}

pub struct Nic {
    pub shared: &'static Shared,
    me: Owner,
    pub memory: Memory,
    pub peers: Peers,
    /// The key of a send queue is the index of its doorbell.
    pub queues: Slab<SendQueue>,
    watches: Vec<Watch>,
    pub completion_queues: Slab<CompletionQueue>,
    /// Requests that the program moves on one by one, each with the key of its queue.
    detained: Slab<(usize, Request)>,
    started: Instant,
    /// Device time: the sum of what `step` was given, or the wall clock if stepping is automatic.
    clock: Duration,
    next_retry: Duration,
    /// The fabric's count of stopped queue pairs at the last step.
    stops: u32,
    staging: Vec<u8>,
}

impl Nic {
    pub fn new(shared: &'static Shared, me: Owner) -> io::Result<Self> {
        Ok(Self {
            shared,
            me,
            memory: Memory::new()?,
            peers: Peers::default(),
            queues: Slab::new(),
            watches: Vec::new(),
            completion_queues: Slab::new(),
            detained: Slab::new(),
            started: Instant::now(),
            clock: Duration::ZERO,
            next_retry: Duration::ZERO,
            stops: 0,
            staging: vec![0; 1 << 16],
        })
    }

    pub fn tables(&self) -> Tables<'static> {
        Tables::lock(self.shared, Some(self.me))
    }

    pub fn alarm(&self) -> &'static Alarm {
        self.shared.alarm(self.me)
    }

    fn is_automatic(&self) -> bool {
        self.shared.config.stepping == Stepping::Automatic
    }

    pub fn has_queues(&self) -> bool {
        !self.queues.is_empty()
    }

    /// Starts watching the doorbell of a send queue that is new, reset or gone.
    pub fn rewind(&mut self, key: usize) {
        self.watches.resize(self.watches.len().max(key + 1), Watch::default());
        self.watches[key] = Watch::default();
        self.memory.doorbell(key).store(0, std::sync::atomic::Ordering::Relaxed);
    }

    /// Flushes what has been posted on a queue pair that has entered the error state.
    pub fn flush(&mut self, stopped: usize) {
        self.watches[stopped].moving = true;
        self.work(self.clock, |key| key == stopped);
    }

    #[inline]
    pub fn step(&mut self, time: Duration) -> Activity {
        let began = self.clock;
        self.clock = self.clock.saturating_add(time);
        let stops = self.shared.stops().load(Acquire);
        if std::mem::replace(&mut self.stops, stops) != stops {
            self.queues.iter().for_each(|(key, _)| self.watches[key].moving = true);
        }
        let (mut urgent, mut waiting) = (false, false);
        for (key, watch) in self.watches.iter().enumerate() {
            urgent |= watch.moving || watch.doorbell != self.memory.doorbell(key).load(Acquire);
            waiting |= watch.waiting;
        }
        if urgent || waiting && (!self.is_automatic() || self.started.elapsed() >= self.next_retry) {
            return self.work(began, |_| true);
        }
        Activity { waiting, ..Activity::default() }
    }

    /// Reads new entries and moves on the requests of the queues that `executes` picks.
    fn work(&mut self, mut began: Duration, executes: impl Fn(usize) -> bool) -> Activity {
        let (now, automatic) = (self.started.elapsed(), self.is_automatic());
        if automatic {
            (self.clock, began) = (now, now);
        }
        let retry = now >= self.next_retry || !automatic;
        if retry {
            self.next_retry = now + RETRY_INTERVAL;
        }
        let mut step = Step {
            tables: self.tables(),
            peers: &mut self.peers,
            staging: &mut self.staging,
            now,
            retry,
            bytes_left: 0,
            activity: Activity::default(),
        };
        for (key, watch) in self.watches.iter_mut().enumerate() {
            let doorbell = self.memory.doorbell(key).load(Acquire);
            let due = doorbell != watch.doorbell || watch.moving || watch.waiting && retry;
            if let Some(queue) = self.queues.get_mut(key).filter(|_| due) {
                let backlog = queue.fetch(&mut step, doorbell, began..self.clock);
                step.bytes_left = if automatic { STEP_BYTES } else { usize::MAX };
                let moving = !executes(key) || queue.advance(&mut step);
                *watch = Watch { doorbell, moving, waiting: backlog || queue.is_waiting() };
            }
            step.activity.moving |= watch.moving;
            step.activity.waiting |= watch.waiting;
        }
        step.activity
    }

    /// Comes before anything is destroyed. A NIC would by then have dealt with what was rung, since
    /// it is much faster than a command. Stepped by hand, this one only reads the entries.
    pub fn settle(&mut self) {
        if !self.is_automatic() {
            return self.read_entries();
        }
        for _ in 0..SETTLE_STEPS {
            if !self.step(Duration::ZERO).moving {
                break;
            }
        }
    }

    fn read_entries(&mut self) {
        self.work(self.clock, |_| false);
    }

    /// Comes before the region with this local key goes, and deals with the requests that name it.
    pub fn release_key(&mut self, nic: NicId, key: u32) {
        let choice = self.shared.profile(nic).choices.deregistration;
        if choice == Deregistration::Fails {
            return self.settle();
        }
        self.read_entries();
        let mut tables = self.tables();
        let busy = self.queues.iter_mut().filter(|(index, _)| self.watches[*index].waiting);
        for (_, queue) in busy.filter(|(_, queue)| queue.uses_key(key)) {
            match tables.draw(|dice| choice.draw(dice)) {
                Deregistration::Flushes => queue.flush_key(key),
                Deregistration::StopsSending => tables.stop(queue.sender.setup.end, qp_state::SQE),
                Deregistration::Stops => tables.stop(queue.sender.setup.end, qp_state::ERROR),
                Deregistration::Fails | Deregistration::Any => {}
            }
        }
    }

    /// Raises the events of queues that were armed with completions unread.
    pub fn answer_late_arming(&mut self) {
        for (_, cq) in &self.completion_queues {
            if cq.record.overdue_arming(&cq.rings).is_some() {
                self.peers.raise_overdue(&mut self.tables(), cq.nic, cq.slot, &cq.rings);
            }
        }
    }
}
