//! The NIC that a simulated core drives. It only queues; the fabric moves the data.

use std::cell::{Cell, RefCell};
use std::collections::VecDeque;
use std::rc::{Rc, Weak};
use std::time::Duration;

use efa_io::wqe::Wide;
use efa_io::{cq, rq, sq};

use crate::proto::address::Gid;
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
    pub completions: VecDeque<cq::Entry>,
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
        self.completions.pop_front()
    }
}

pub struct Buffer {
    index: u64,
    bytes: Vec<u8>,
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
        self.live().into_iter().find(|handle| handle.1 == gid)
    }

    pub fn gid(&self, number: u16) -> Option<Gid> {
        Some(self.0.borrow()[usize::from(number)].upgrade()?.1)
    }
}

pub struct SimNic {
    pub rings: Rings,
    pub handles: Handles,
    pub clock: Rc<Cell<Duration>>,
    /// Buffers given out, by pool.
    pub allocated: [usize; 2],
    /// Buffers that can still be pinned.
    pub budget: usize,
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
        self.budget = self.budget.checked_sub(count).ok_or("out of pinned memory")?;
        let length = usize::from(SEGMENT) + if pool == Pool::Send { SEND_HEADROOM } else { 0 };
        let allocated = &mut self.allocated[pool as usize];
        *allocated += count;
        Ok((*allocated - count..*allocated)
            .map(|index| Buffer { index: index as u64, bytes: vec![0; length] })
            .collect())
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

    fn warn(&mut self, _: &'static str) {}

    fn now(&self) -> Duration {
        self.clock.get()
    }
}
