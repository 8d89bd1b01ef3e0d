//! The NIC that a simulated core drives. It only queues; the fabric moves the data.

use std::cell::{Cell, RefCell};
use std::collections::{BTreeMap, VecDeque};
use std::rc::{Rc, Weak};
use std::time::Duration;

use efa_io::cq::{self, status};
use efa_io::wqe::Wide;
use efa_io::{rq, sq};

use super::memory::USER_KEY;
use crate::proto::address::Gid;
use crate::proto::atomic::{Atomic, Denial, Operator};
use crate::proto::wire::SEND_HEADROOM;
use crate::proto::{AddressHandle, Nic, Pool, Queue, Registered};

pub const SEGMENT: u16 = 256;
/// The key of a pool's buffer, whose address is its index and then 16 bits of offset.
pub const POOL_KEY: u32 = 1;

#[derive(Default)]
pub struct Rings {
    /// Entries that have been rung, and that the fabric has yet to take.
    pub rung: Vec<(u16, Wide)>,
    pub unrung: Vec<(u16, Wide)>,
    pub receives: VecDeque<rq::Descriptor>,
    unrung_receives: Vec<rq::Descriptor>,
    /// Each with the device that it names in place of an address handle.
    completions: VecDeque<(cq::Entry, Option<Gid>)>,
    last_sender: Option<Gid>,
}

impl Rings {
    pub fn complete_send(&mut self, req_id: u16, status: u8) {
        self.complete(cq::Entry { req_id, status, flags: cq::QUEUE_SEND, ..Default::default() }, None);
    }

    pub fn complete(&mut self, completion: cq::Entry, sender: Option<Gid>) {
        self.completions.push_back((completion, sender));
    }

    /// Ends all that has been rung, as a stopped queue pair does.
    pub fn flush(&mut self) {
        std::mem::take(&mut self.rung)
            .into_iter()
            .for_each(|(id, _)| self.complete_send(id, status::FLUSHED));
        while let Some(rq::Descriptor { req_id, .. }) = self.receives.pop_front() {
            let flags = cq::QUEUE_RECEIVE;
            self.complete(cq::Entry { req_id, status: status::FLUSHED, flags, ..Default::default() }, None);
        }
    }
}

impl Queue for Rings {
    type Entry = Wide;

    fn post(&mut self, entry: &Wide, id: u16) {
        self.post_batched(entry, id);
        self.ring();
    }

    fn post_batched(&mut self, entry: &Wide, id: u16) -> bool {
        self.unrung.push((id, *entry));
        false
    }

    fn ring(&mut self) -> bool {
        let waiting = !self.unrung.is_empty();
        self.rung.append(&mut self.unrung);
        waiting
    }

    fn post_receive(&mut self, descriptor: rq::Descriptor) {
        self.unrung_receives.push(descriptor);
    }

    fn ring_receives(&mut self) {
        self.receives.extend(self.unrung_receives.drain(..));
    }

    fn has_completion(&mut self) -> bool {
        !self.completions.is_empty()
    }

    fn poll(&mut self) -> Option<cq::Entry> {
        let completion;
        (completion, self.last_sender) = self.completions.pop_front()?;
        Some(completion)
    }

    fn unknown_sender(&self) -> Option<Gid> {
        self.last_sender
    }
}

pub struct Buffer {
    index: u64,
    bytes: Vec<u8>,
    /// Counts the buffers of its pool.
    _member: Rc<()>,
}

impl Registered for Buffer {
    fn range(&self) -> sq::Buffer {
        sq::Buffer { length: self.bytes.len() as u32, key: POOL_KEY, address: self.index << 16 }
    }

    fn bytes(&mut self) -> &mut [u8] {
        &mut self.bytes
    }
}

/// An address handle's number and device.
pub type Handle = Rc<(u16, Gid)>;

impl AddressHandle for Handle {
    fn number(&self) -> u16 {
        self.0
    }
}

/// The address handles of a NIC. A freed number is the next to be given out.
pub struct Handles(RefCell<Vec<Weak<(u16, Gid)>>>);

impl Handles {
    pub fn new(limit: usize) -> Self {
        Self(RefCell::new((0..limit).map(|_| Weak::new()).collect()))
    }

    pub fn live(&self) -> Vec<Handle> {
        self.0.borrow().iter().filter_map(Weak::upgrade).collect()
    }

    pub fn find(&self, gid: Gid) -> Option<Handle> {
        self.0.borrow().iter().filter_map(Weak::upgrade).find(|handle| handle.1 == gid)
    }

    pub fn gid(&self, number: u16) -> Option<Gid> {
        Some(self.0.borrow().get(usize::from(number))?.upgrade()?.1)
    }
}

/// The state of a queue pair.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Health {
    Running,
    Stopped,
    /// Stopped, and it cannot be restarted.
    Broken,
}

pub struct SimNic {
    pub rings: Rings,
    pub handles: Handles,
    pub health: Health,
    /// The words that peers' atomic operations have added to.
    pub words: BTreeMap<u64, u64>,
    /// When the background thread is next woken.
    pub alarm: Option<Duration>,
    clock: Rc<Cell<Duration>>,
    pools: [Rc<()>; 2],
    /// Buffers that can be pinned.
    budget: usize,
}

impl SimNic {
    pub fn new(handles: usize, budget: usize, clock: Rc<Cell<Duration>>) -> Self {
        let (rings, words, pools) = Default::default();
        Self {
            rings,
            handles: Handles::new(handles),
            health: Health::Running,
            words,
            alarm: None,
            clock,
            pools,
            budget,
        }
    }

    pub fn pinned(&self, pool: Pool) -> usize {
        Rc::strong_count(&self.pools[pool as usize]) - 1
    }
}

impl Nic for SimNic {
    type Queue = Rings;
    type Buffer = Buffer;
    type Handle = Handle;
    type Error = &'static str;

    fn queue(&mut self) -> &mut Rings {
        &mut self.rings
    }

    fn allocate(&mut self, pool: Pool, count: usize) -> Result<Vec<Buffer>, &'static str> {
        if self.pinned(Pool::Send) + self.pinned(Pool::Receive) + count > self.budget {
            return Err("out of pinned memory");
        }
        let length = usize::from(SEGMENT) + if pool == Pool::Send { SEND_HEADROOM } else { 0 };
        let buffer =
            |index| Buffer { index, bytes: vec![0; length], _member: self.pools[pool as usize].clone() };
        Ok((self.pinned(pool) as u64..).take(count).map(buffer).collect())
    }

    fn resolve(&mut self, gid: Gid) -> Result<Handle, &'static str> {
        if let Some(handle) = self.handles.find(gid) {
            return Ok(handle);
        }
        let mut slots = self.handles.0.borrow_mut();
        let number =
            slots.iter().position(|slot| slot.strong_count() == 0).ok_or("out of address handles")?;
        let handle = Rc::new((number as u16, gid));
        slots[number] = Rc::downgrade(&handle);
        Ok(handle)
    }

    fn device_of(&self, number: u16) -> Option<Gid> {
        self.handles.gid(number)
    }

    fn apply(&mut self, atomic: &Atomic) -> Result<u64, Denial> {
        if (atomic.remote.key, atomic.operator) != (USER_KEY, Operator::Add) {
            return Err(Denial::Key);
        }
        let word = self.words.entry(atomic.remote.address).or_default();
        Ok(std::mem::replace(word, *word + atomic.operand))
    }

    fn set_alarm(&mut self, delay: Option<Duration>) {
        self.alarm = delay.map(|delay| self.now() + delay);
    }

    fn recover(&mut self, mut ended: impl FnMut(cq::Entry, Option<Gid>)) -> Result<bool, &'static str> {
        match self.health {
            Health::Running => Ok(false),
            Health::Broken => {
                self.rings = Rings::default();
                Err("the queue pair cannot be restarted")
            }
            Health::Stopped => {
                self.rings.ring_receives();
                self.rings.flush();
                self.rings.completions.drain(..).for_each(|(completion, gid)| ended(completion, gid));
                self.health = Health::Running;
                Ok(true)
            }
        }
    }

    fn warn(&mut self, _: &'static str) {}

    fn now(&self) -> Duration {
        self.clock.get()
    }
}
