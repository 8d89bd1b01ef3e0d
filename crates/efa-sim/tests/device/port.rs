//! A queue pair whose rings the test drives itself.

use std::{
    ffi::{c_int, c_void},
    io, mem,
    os::fd::{BorrowedFd, RawFd},
    sync::{
        LazyLock,
        atomic::{Ordering::SeqCst, fence},
    },
};

use efa_fabric::{NicId, QueuePair, wire::Completion};
use efa_io::{cq, rq, sq};
use libloading::Library;
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use zerocopy::{FromZeros, IntoBytes};

pub const QKEY: u32 = 0x1234_5678;
pub const LOCAL_WRITE: c_int = 1;
pub const ALL_ACCESS: c_int = 7;

/// Calls a function of `port.c` or libibverbs.
macro_rules! call {
    ($name:literal($($argument:expr => $type:ty),*) -> $result:ty) => {
        // SAFETY: the signature is the C function's, and the pointers are live.
        unsafe { LIBRARY.get::<unsafe extern "C" fn($($type),*) -> $result>($name.as_bytes()).unwrap()($($argument),*) }
    };
}

// SAFETY: the library runs no code when it is loaded.
static LIBRARY: LazyLock<Library> =
    LazyLock::new(|| unsafe { Library::new(crate::harness::port_library()) }.unwrap());

#[derive(Clone, Copy)]
#[repr(C)]
pub struct Options {
    pub nic: u32,
    pub inline_size: u32,
    pub sq_depth: u32,
    pub rq_depth: u32,
    pub cq_depth: u32,
    pub rnr_retry: u32,
    pub qkey: u32,
    pub channel: u32,
}

pub const fn on(nic: u32) -> Options {
    Options {
        nic,
        inline_size: 32,
        sq_depth: 64,
        rq_depth: 64,
        cq_depth: 128,
        rnr_retry: 7,
        qkey: QKEY,
        channel: 0,
    }
}

#[repr(C)]
pub struct Ring {
    comp_mask: u64,
    buffer: *mut u8,
    pub entry_size: u32,
    pub entries: u32,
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

    pub fn ring(&self, value: u32) {
        fence(SeqCst);
        // SAFETY: the doorbell is mapped for as long as the port is open.
        unsafe { self.doorbell.write_volatile(value) };
    }
}

#[repr(C)]
pub struct Raw {
    objects: [usize; 5],
    number: u32,
    channel: RawFd,
    pub sq: Ring,
    pub max_batch: u32,
    pub sq_caps: u32,
    pub rq: Ring,
    rq_extras: u64,
    pub cq: Ring,
}

/// A registered range. Memory that `Port::memory` allocates is never freed.
#[derive(Clone, Copy, Debug)]
pub struct Memory {
    region: *mut c_void,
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
        assert_eq!(call!("ibv_dereg_mr"(self.region => *mut c_void) -> c_int), 0);
    }
}

/// Where requests go.
#[derive(Clone, Copy, Debug)]
pub struct Peer {
    handle: *mut c_void,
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
        assert_eq!(call!("ibv_destroy_ah"(self.handle => *mut c_void) -> c_int), 0);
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

pub struct Port {
    pub raw: Raw,
    pub identity: QueuePair,
    sent: u32,
    posted: u32,
    polled: u32,
    events: u32,
}

fn created(object: *mut c_void) -> Result<*mut c_void, c_int> {
    if object.is_null() { Err(io::Error::last_os_error().raw_os_error().unwrap()) } else { Ok(object) }
}

impl Port {
    pub fn try_open(options: Options) -> Result<Self, c_int> {
        let host = std::env::var(efa_fabric::HOST_VARIABLE).unwrap().parse().unwrap();
        let identity = QueuePair {
            nic: NicId::new(host, options.nic as usize),
            number: 0,
            qkey: options.qkey,
            pid: std::process::id(),
        };
        // SAFETY: `Raw` holds only numbers and raw pointers.
        let raw = unsafe { mem::zeroed() };
        let mut port = Self { raw, identity, sent: 0, posted: 0, polled: 0, events: 0 };
        let error = call!("port_open"(&mut port.raw => *mut Raw, &options => *const Options) -> c_int);
        port.identity.number = port.raw.number as u16;
        if error == 0 { Ok(port) } else { Err(error) }
    }

    pub fn open(options: Options) -> Self {
        Self::try_open(options).unwrap()
    }

    pub fn try_connect(&self, to: QueuePair) -> Result<Peer, c_int> {
        let (gid, mut ah) = (to.nic.gid(), 0);
        let handle = call!("port_handle"(&self.raw => *const Raw, &gid => *const [u8; 16], &mut ah => *mut u16) -> *mut c_void);
        created(handle).map(|handle| Peer { handle, ah, qp: to.number, qkey: to.qkey })
    }

    pub fn connect(&self, to: &Self) -> Peer {
        self.try_connect(to.identity).unwrap()
    }

    pub fn register(
        &self,
        address: u64,
        length: u32,
        access: c_int,
        dmabuf: Option<(RawFd, u64)>,
    ) -> Result<Memory, c_int> {
        let ((fd, offset), mut keys) = (dmabuf.unwrap_or((-1, 0)), [0; 2]);
        let region = call!("port_register"(&self.raw => *const Raw, address => u64, length as usize => usize,
            access => c_int, fd => c_int, offset => u64, &mut keys => *mut [u32; 2]) -> *mut c_void);
        created(region).map(|region| Memory { region, address, length, lkey: keys[0], rkey: keys[1] })
    }

    pub fn try_memory(&self, length: u32, access: c_int) -> Result<Memory, c_int> {
        let start = vec![0u8; length as usize + 4096].leak().as_mut_ptr() as u64;
        self.register(start.next_multiple_of(4096), length, access, None)
    }

    pub fn memory(&self, length: u32) -> Memory {
        self.try_memory(length, ALL_ACCESS).unwrap()
    }

    /// Writes an entry without ringing. A phase bit set in it spoils the phase.
    pub fn stage(&mut self, mut wqe: Wqe) {
        wqe.meta.ctrl2 ^= self.raw.sq.slot(self.sent).1;
        self.raw.sq.store(self.sent, &[wqe.meta.as_bytes(), &wqe.body].concat());
        self.sent += 1;
    }

    pub fn post(&mut self, wqe: Wqe) {
        self.stage(wqe);
        self.raw.sq.ring(self.sent & 0xffff);
    }

    pub fn post_descriptor(&mut self, req_id: u16, memory: Memory, flags: u32) {
        let descriptor = rq::Descriptor {
            address: memory.address,
            req_id,
            length: memory.length as u16,
            lkey_ctrl: memory.lkey | flags,
        };
        self.raw.rq.store(self.posted, descriptor.as_bytes());
        self.posted += 1;
        self.raw.rq.ring(self.posted & 0xffff);
    }

    pub fn receive(&mut self, id: u16, memory: Memory) {
        self.post_descriptor(id, memory, rq::FIRST | rq::LAST);
    }

    pub fn poll(&mut self) -> Option<Completion> {
        let (slot, lap) = self.raw.cq.slot(self.polled);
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
        self.raw.cq.ring(flags | (self.events % 4) << cq::DOORBELL_CMD_SN_SHIFT | self.polled & 0xffff);
    }

    pub fn arm(&self) {
        self.ring_cq(cq::DOORBELL_ARM);
    }

    /// Reads an event if one comes within `seconds`.
    pub fn take_event(&mut self, seconds: i64) -> bool {
        // SAFETY: the channel is open for as long as the port.
        let mut channel =
            [PollFd::from_borrowed_fd(unsafe { BorrowedFd::borrow_raw(self.raw.channel) }, PollFlags::IN)];
        let ready = poll(&mut channel, Some(&Timespec { tv_sec: seconds, tv_nsec: 0 })).unwrap() == 1;
        if ready {
            assert_eq!(call!("port_take_event"(&self.raw => *const Raw) -> c_int), 0);
            self.events += 1;
        }
        ready
    }
}

impl Drop for Port {
    fn drop(&mut self) {
        call!("port_close"(&mut self.raw => *mut Raw) -> ());
    }
}

/// Two ports with a handle for each other, and the way from the first to the second.
pub fn pair(first: Options, second: Options) -> (Port, Port, Peer) {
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
