//! A queue pair whose rings the test drives itself.

use std::{
    os::fd::RawFd,
    rc::Rc,
    sync::atomic::{Ordering::SeqCst, fence},
};

use efa_fabric::{NicId, QueuePair, wire::Completion};
use efa_io::{cq, rq, sq};
use efa_verbs::{Handle, Nic, Options, Region, sys};
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use zerocopy::{FromZeros, IntoBytes};

pub const LOCAL_WRITE: u32 = 1;
pub const ALL_ACCESS: u32 = 7;

/// The error number of a call.
fn number(error: efa_verbs::Error) -> i32 {
    error.cause.raw_os_error().unwrap_or_else(|| panic!("{error}"))
}

struct Ring {
    buffer: *mut u8,
    entry_size: u32,
    entries: u32,
    doorbell: *mut u32,
}

impl Ring {
    /// The entry at a free-running position, and its lap's parity.
    fn slot(&self, position: u32) -> (*mut u8, u8) {
        (
            self.buffer.wrapping_add((position % self.entries * self.entry_size) as usize),
            (position / self.entries % 2) as u8,
        )
    }

    fn store(&self, position: u32, bytes: &[u8]) {
        // SAFETY: the slot is mapped for as long as the port is open.
        unsafe {
            self.slot(position)
                .0
                .copy_from(bytes[..self.entry_size as usize].as_ptr(), self.entry_size as usize)
        };
    }

    fn ring(&self, value: u32) {
        fence(SeqCst);
        // SAFETY: the doorbell is mapped for as long as the port is open.
        unsafe { self.doorbell.write_volatile(value) };
    }
}

/// A ring as `efadv.h` describes it.
macro_rules! ring {
    ($attr:expr) => {
        Ring {
            buffer: $attr.buffer,
            entry_size: $attr.entry_size,
            entries: $attr.num_entries,
            doorbell: $attr.doorbell,
        }
    };
}

/// A registered range. Memory that `Port::memory` allocates is never freed.
#[derive(Clone, Copy, Debug)]
pub struct Memory {
    region: Region,
    pub address: u64,
    pub length: u32,
    pub lkey: u32,
    pub rkey: u32,
}

impl Memory {
    pub fn part(self, offset: u32, length: u32) -> Self {
        Self { address: self.address + u64::from(offset), length, ..self }
    }

    pub fn local(&self) -> sq::Buffer {
        sq::Buffer { length: self.length, key: self.lkey, address: self.address }
    }

    pub fn remote(&self) -> sq::Buffer {
        sq::Buffer { key: self.rkey, ..self.local() }
    }

    pub fn get(&self) -> Vec<u8> {
        // SAFETY: tests call this only on ordinary memory, which is leaked.
        unsafe { std::slice::from_raw_parts(self.address as *const u8, self.length as usize) }.to_vec()
    }

    pub fn set(&self, bytes: &[u8]) {
        assert!(bytes.len() <= self.length as usize);
        // SAFETY: as in `get`.
        unsafe { (self.address as *mut u8).copy_from(bytes.as_ptr(), bytes.len()) };
    }

    pub fn deregister(self) {
        // SAFETY: tests do this once, while the port is open.
        unsafe { self.region.deregister() }.unwrap();
    }
}

/// Where requests go.
#[derive(Clone, Copy, Debug)]
pub struct Peer {
    handle: Handle,
    pub ah: u16,
    pub qp: u16,
    pub qkey: u32,
}

#[derive(Clone, Copy)]
pub struct Wqe {
    pub meta: sq::Meta,
    pub body: [u8; 96],
}

impl Peer {
    fn wqe(&self, ctrl1: u8, length: usize, parts: &[&[u8]]) -> Wqe {
        let (ctrl1, ctrl2, length) = (sq::CTRL1_META | ctrl1, sq::CTRL2_FIXED, length as u16);
        let meta = sq::Meta {
            ctrl1,
            ctrl2,
            length,
            dest_qp: self.qp,
            ah: self.ah,
            qkey: self.qkey,
            ..Default::default()
        };
        Wqe { meta, body: [parts.concat(), vec![0; 96]].concat()[..96].try_into().unwrap() }
    }

    pub fn inline(&self, payload: &[u8]) -> Wqe {
        self.wqe(sq::OP_SEND | sq::CTRL1_INLINE, payload.len(), &[payload])
    }

    pub fn send(&self, buffers: &[sq::Buffer]) -> Wqe {
        self.wqe(sq::OP_SEND, buffers.len(), &[buffers.as_bytes()])
    }

    pub fn write(&self, local: Memory, remote: Memory) -> Wqe {
        self.wqe(sq::OP_WRITE, 1, &[remote.remote().as_bytes(), local.local().as_bytes()])
    }

    pub fn read(&self, local: Memory, remote: Memory) -> Wqe {
        self.write(local, remote).with(|wqe| wqe.meta.ctrl1 = sq::CTRL1_META | sq::OP_READ)
    }

    pub fn write_inline(&self, payload: &[u8], remote: Memory) -> Wqe {
        let remote = remote.part(0, payload.len() as u32).remote();
        self.wqe(sq::OP_WRITE | sq::CTRL1_INLINE, payload.len(), &[remote.as_bytes(), payload])
    }

    pub fn destroy(self) {
        // SAFETY: tests do this once, while the port is open.
        unsafe { self.handle.destroy() }.unwrap();
    }
}

impl Wqe {
    pub fn with(mut self, change: impl FnOnce(&mut Self)) -> Self {
        change(&mut self);
        self
    }

    pub fn id(self, id: u16) -> Self {
        self.with(|wqe| wqe.meta.req_id = id)
    }

    pub fn immediate(self, value: u32) -> Self {
        self.with(|wqe| (wqe.meta.ctrl1, wqe.meta.immediate) = (wqe.meta.ctrl1 | sq::CTRL1_IMMEDIATE, value))
    }
}

/// The queue pair's shape, with its NIC.
#[derive(Clone, Copy)]
pub struct Spec {
    nic: usize,
    options: Options,
}

/// A small queue pair on `efa_<nic>`.
pub fn on(nic: usize) -> Spec {
    Spec { nic, options: Options { sender_gid: true, ..Options::default() } }
}

impl Spec {
    pub fn with(mut self, change: impl FnOnce(&mut Options)) -> Self {
        change(&mut self.options);
        self
    }
}

pub struct Port {
    pub queue_pair: efa_verbs::QueuePair,
    pub identity: QueuePair,
    sq: Ring,
    rq: Ring,
    cq: Ring,
    sent: u32,
    posted: u32,
    polled: u32,
    events: u32,
}

impl Port {
    pub fn try_open(spec: Spec) -> Result<Self, i32> {
        Self::beside(&Nic::open(&format!("efa_{}", spec.nic)).map_err(number)?, spec)
    }

    /// Shares a device that is open.
    pub fn beside(nic: &Rc<Nic>, Spec { options, .. }: Spec) -> Result<Self, i32> {
        let queue_pair = efa_verbs::QueuePair::create(nic, &options).map_err(number)?;
        let identity = QueuePair {
            nic: NicId::from_gid(&nic.gid().unwrap()).unwrap(),
            number: queue_pair.number(),
            qkey: options.qkey,
            pid: std::process::id(),
            service_level: options.service_level,
            vector: options.vector,
            stopped: false,
        };
        let rings = queue_pair.rings().unwrap();
        let (sq, rq, cq) = (ring!(rings.sq), ring!(rings.rq), ring!(rings.cq));
        Ok(Self { queue_pair, identity, sq, rq, cq, sent: 0, posted: 0, polled: 0, events: 0 })
    }

    pub fn open(spec: Spec) -> Self {
        Self::try_open(spec).unwrap()
    }

    /// What libefa says of the send queue.
    pub fn send_queue(&self) -> sys::efadv_wq_attr {
        self.queue_pair.rings().unwrap().sq
    }

    /// Brings the queue pair up again. Its two rings start over, and the completion queue goes on.
    pub fn reset(&mut self) -> Result<(), i32> {
        self.queue_pair.modify(None, sys::IBV_QPS_RESET, 0).map_err(number)?;
        (self.sent, self.posted) = (0, 0);
        self.queue_pair.start().map_err(number)
    }

    pub fn try_connect(&self, to: QueuePair) -> Result<Peer, i32> {
        let handle = self.queue_pair.nic().create_handle(to.nic.gid()).map_err(number)?;
        Ok(Peer { handle, ah: handle.number, qp: to.number, qkey: to.qkey })
    }

    pub fn connect(&self, to: &Self) -> Peer {
        self.try_connect(to.identity).unwrap()
    }

    pub fn register(
        &self,
        address: u64,
        length: u32,
        access: u32,
        dmabuf: Option<(RawFd, u64)>,
    ) -> Result<Memory, i32> {
        // SAFETY: tests register only memory that they leak, or that the device must refuse.
        let region = unsafe { self.queue_pair.nic().register(address, length as usize, access, dmabuf) };
        region
            .map(|region| Memory { region, address, length, lkey: region.lkey, rkey: region.rkey })
            .map_err(number)
    }

    pub fn try_memory(&self, length: u32, access: u32) -> Result<Memory, i32> {
        let start = vec![0u8; length as usize + 4096].leak().as_mut_ptr() as u64;
        self.register(start.next_multiple_of(4096), length, access, None)
    }

    pub fn memory(&self, length: u32) -> Memory {
        self.try_memory(length, ALL_ACCESS).unwrap()
    }

    /// Writes an entry without ringing. A phase bit set in it spoils the phase.
    pub fn stage(&mut self, mut wqe: Wqe) {
        wqe.meta.ctrl2 ^= self.sq.slot(self.sent).1;
        self.sq.store(self.sent, &[wqe.meta.as_bytes(), &wqe.body].concat());
        self.sent += 1;
    }

    pub fn post(&mut self, wqe: Wqe) {
        self.stage(wqe);
        self.sq.ring(self.sent & 0xffff);
    }

    pub fn post_descriptor(&mut self, req_id: u16, memory: Memory, flags: u32) {
        let descriptor = rq::Descriptor {
            address: memory.address,
            req_id,
            length: memory.length as u16,
            lkey_ctrl: memory.lkey | flags,
        };
        self.rq.store(self.posted, descriptor.as_bytes());
        self.posted += 1;
        self.rq.ring(self.posted & 0xffff);
    }

    pub fn receive(&mut self, id: u16, memory: Memory) {
        self.post_descriptor(id, memory, rq::FIRST | rq::LAST);
    }

    pub fn poll(&mut self) -> Option<Completion> {
        let (slot, lap) = self.cq.slot(self.polled);
        let mut completion = Completion::new_zeroed();
        // SAFETY: the slot is mapped and 32 bytes long.
        unsafe {
            if slot.add(3).read_volatile() & cq::FLAG_PHASE == lap {
                return None;
            }
            fence(SeqCst);
            slot.copy_to(completion.as_mut_bytes().as_mut_ptr(), 32);
        }
        self.polled += 1;
        self.ring_cq(0);
        Some(completion)
    }

    pub fn drain(&mut self) -> Vec<cq::Entry> {
        std::iter::from_fn(|| self.poll()).map(|completion| completion.entry).collect()
    }

    pub fn statuses(&mut self) -> Vec<u8> {
        self.drain().iter().map(|entry| entry.status).collect()
    }

    pub fn wait(&mut self) -> cq::Entry {
        crate::harness::wait_for("a completion", || self.poll()).entry
    }

    fn ring_cq(&self, flags: u32) {
        self.cq.ring(flags | (self.events % 4) << cq::DOORBELL_CMD_SN_SHIFT | self.polled & 0xffff);
    }

    pub fn arm(&self) {
        self.ring_cq(cq::DOORBELL_ARM);
    }

    /// Reads an event if one comes within `seconds`.
    pub fn take_event(&mut self, seconds: i64) -> bool {
        let mut channel = [PollFd::from_borrowed_fd(self.queue_pair.channel().unwrap(), PollFlags::IN)];
        let ready = poll(&mut channel, Some(&Timespec { tv_sec: seconds, tv_nsec: 0 })).unwrap() == 1;
        if ready {
            self.queue_pair.take_event().unwrap();
            self.events += 1;
        }
        ready
    }
}

/// Two ports with a handle for each other, and the way from the first to the second.
pub fn pair(first: Spec, second: Spec) -> (Port, Port, Peer) {
    let (a, b) = (Port::open(first), Port::open(second));
    b.connect(&a);
    let peer = a.connect(&b);
    (a, b, peer)
}

pub fn pattern(length: u32, seed: u64) -> Vec<u8> {
    let mut bytes = vec![0; length as usize];
    fastrand::Rng::with_seed(seed).fill(&mut bytes);
    bytes
}
