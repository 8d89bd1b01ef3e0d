//! A UCT interface of the plugin, and streams of messages that its handler checks.

use super::*;
use std::{env, ops::Deref, sync::LazyLock};
use ucx_client::uct::{Ep, Iface, Iov, Region};
use ucx_client::vfs;

/// The id of messages that go to `Node::inbox`.
pub const PLAIN: u8 = 1;
/// The id of a `Sender`'s messages.
pub const NUMBERED: u8 = 2;

/// A numbered message is a header (length, sender, index) and a slice of this that the header selects.
static POOL: LazyLock<Vec<u8>> = LazyLock::new(|| pattern(0, 16 << 10));

fn pool_range(header: u64) -> std::ops::Range<usize> {
    let start = (header.wrapping_mul(0x9e37_79b9_7f4a_7c15) >> 52) as usize;
    start..start + (header >> 48) as usize - 8
}

/// The device `efa_<nic>:1`, which must be the plugin's.
pub fn device(nic: usize) -> uct::Device {
    let component = uct::components().unwrap().into_iter().find(|component| component.name == "srd");
    component.expect("the plugin is loaded").open(&format!("efa_{nic}")).unwrap().devices().unwrap().remove(0)
}

/// Checks that an interface is the plugin's, on the data path that the device and the settings call for.
pub(super) fn expect_plugin(directory: &str) {
    let forced = env::var("UCX_SRD_DIRECT").is_ok_and(|value| value.to_lowercase().starts_with('n'));
    let usual = if forced || this_profile().sub_cqs > 1 { "verbs" } else { "direct" };
    let expected = env::var("SRD_TEST_DATA_PATH").unwrap_or(usual.into());
    assert_eq!(vfs::read(&format!("{directory}/srd/data_path")).expect("the plugin serves it"), expected);
}

/// An interface with a worker of its own.
pub struct Node {
    pub driver: Rc<Driver>,
    iface: Iface,
    inbox: Rc<RefCell<Vec<Vec<u8>>>>,
    next_index: Rc<[Cell<u32>]>,
    pool: std::cell::OnceCell<Rc<Region>>,
}

impl Deref for Node {
    type Target = Iface;

    fn deref(&self) -> &Iface {
        &self.iface
    }
}

impl Node {
    pub fn new(nic: usize) -> Self {
        Self::with(nic, &[])
    }

    pub fn with(nic: usize, settings: &[(&str, &str)]) -> Self {
        Self::open(&device(nic), &IfaceParams::with(settings)).unwrap()
    }

    /// An interface with short queues, which opens quickly and fills soon.
    pub fn small(nic: usize) -> Self {
        Self::with(nic, &[("SRD_TX_QUEUE_LEN", "64"), ("SRD_RX_QUEUE_LEN", "64")])
    }

    pub fn open(device: &uct::Device, params: &IfaceParams) -> ucx_client::Result<Self> {
        let worker = uct::Worker::new()?;
        let iface = Iface::open(&worker, device, params)?;
        expect_plugin(&iface.vfs_path());
        let inbox = Rc::<RefCell<Vec<Vec<u8>>>>::default();
        let next_index: Rc<[Cell<u32>]> = vec![Cell::new(0); 1024].into();
        let (sink, indices) = (inbox.clone(), next_index.clone());
        iface.on_am(PLAIN, move |message| sink.borrow_mut().push(message.data().to_vec()));
        iface.on_am(NUMBERED, move |message| check_numbered(message.data(), &indices));
        Ok(Self {
            driver: Driver::new(move || worker.progress()),
            iface,
            inbox,
            next_index,
            pool: Default::default(),
        })
    }

    /// One of the plugin's VFS counters.
    pub fn counter(&self, name: &str) -> u64 {
        vfs::read(&format!("{}/srd/{name}", self.vfs_path())).unwrap().parse().unwrap()
    }

    /// Takes the plain messages that have arrived.
    pub fn inbox(&self) -> Vec<Vec<u8>> {
        self.inbox.take()
    }

    /// Waits for `count` plain messages, and takes them.
    #[track_caller]
    pub fn receive(&self, count: usize) -> Vec<Vec<u8>> {
        until("the messages arrive", || self.inbox.borrow().len() >= count);
        assert_eq!(self.inbox.borrow().len(), count, "too many messages");
        self.inbox()
    }

    /// How many messages of the sender with this id have arrived, each in order and intact.
    pub fn received(&self, id: u16) -> u32 {
        self.next_index[usize::from(id)].get()
    }

    /// Waits for everything that `sender` has sent.
    #[track_caller]
    pub fn catch_up(&self, sender: &Sender) {
        until("the stream arrives", || self.received(sender.id) == sender.sent());
    }

    /// A new endpoint, whose messages are numbered within `id`.
    pub fn sender(&self, to: &Address, id: u16) -> Sender {
        let pool = self.pool.get_or_init(|| Rc::new(self.md().register(&Buffer::from_bytes(&POOL)).unwrap()));
        let am = self.attr().cap.am;
        let limits = [am.max_short, am.max_short, am.max_bcopy, am.max_zcopy];
        let (ep, rng) = (self.connect(to).unwrap(), RefCell::new(rng()));
        Sender { ep, id, sent: Cell::new(0), pool: pool.clone(), limits, rng }
    }

    /// A sender whose connection is established and idle.
    pub fn connected(&self, to: &Node, id: u16) -> Sender {
        let sender = self.sender(&to.address(), id);
        post(|| sender.try_short());
        to.catch_up(&sender);
        settle();
        sender
    }

    /// Waits for the error handler to name this endpoint, checks that it does so once, and returns the status.
    #[track_caller]
    pub fn failure_of(&self, ep: &Ep) -> Status {
        let statuses = || self.errors().into_iter().filter(|error| error.0 == ep.id()).collect::<Vec<_>>();
        until("the endpoint fails", || !statuses().is_empty());
        settle();
        assert_eq!(statuses().len(), 1, "the error handler ran more than once");
        statuses()[0].1
    }

    /// Its queue pair: the newest on the fabric, so ask before opening another.
    pub fn queue_pair(&self) -> efa_fabric::QueuePair {
        *fabric().queue_pairs().last().unwrap()
    }
}

fn check_numbered(message: &[u8], next_index: &[Cell<u32>]) {
    let (header, payload) = message.split_first_chunk().expect("a header");
    let header = u64::from_le_bytes(*header);
    let next = &next_index[usize::from((header >> 32) as u16)];
    assert_eq!(header as u32, next.get(), "a message of sender {} is out of order", (header >> 32) as u16);
    expect_bytes(payload, &POOL[pool_range(header)]);
    next.set(next.get() + 1);
}

#[derive(Clone, Copy, Debug)]
pub enum Am {
    Short,
    ShortIov,
    Bcopy,
    Zcopy,
}

impl Am {
    pub const ALL: [Self; 4] = [Self::Short, Self::ShortIov, Self::Bcopy, Self::Zcopy];
}

/// An endpoint that sends numbered messages.
pub struct Sender {
    ep: Ep,
    id: u16,
    sent: Cell<u32>,
    pool: Rc<Region>,
    limits: [usize; 4],
    rng: RefCell<fastrand::Rng>,
}

impl Deref for Sender {
    type Target = Ep;

    fn deref(&self) -> &Ep {
        &self.ep
    }
}

impl Sender {
    pub fn sent(&self) -> u32 {
        self.sent.get()
    }

    /// The longest message of this kind.
    pub fn limit(&self, kind: Am) -> usize {
        self.limits[kind as usize]
    }

    /// Tries to send the next message, of 8 bytes or more.
    pub fn try_send(&self, kind: Am, len: usize, done: Option<&Completion>) -> Status {
        let header = (len as u64) << 48 | u64::from(self.id) << 32 | u64::from(self.sent());
        let (bytes, range) = (header.to_le_bytes(), pool_range(header));
        let payload = &POOL[range.clone()];
        let status = match kind {
            Am::Short => self.am_short(NUMBERED, header, payload),
            Am::ShortIov => {
                self.am_short_iov(NUMBERED, &[Iov::unregistered(&bytes), Iov::unregistered(payload)])
            }
            Am::Zcopy => self.am_zcopy(NUMBERED, &bytes, &[self.pool.iov(range)], done),
            Am::Bcopy => {
                let mut packed = [0; 9 << 10];
                packed[..8].copy_from_slice(&bytes);
                packed[8..len].copy_from_slice(payload);
                self.am_bcopy(NUMBERED, &packed[..len], 0)
            }
        };
        self.sent.set(self.sent() + u32::from(!status.is_error()));
        status
    }

    /// Tries to send an 8-byte message.
    pub fn try_short(&self) -> Status {
        self.try_send(Am::Short, 8, None)
    }

    /// Tries to send a message of any kind, usually a small one.
    pub fn try_any(&self) -> Status {
        let mut rng = self.rng.borrow_mut();
        let kind = Am::ALL[rng.usize(..4)];
        let limit = if rng.u8(..4) == 0 { self.limit(kind) } else { self.limit(kind).min(100) };
        self.try_send(kind, rng.usize(8..=limit), None)
    }

    #[track_caller]
    pub fn send(&self, count: usize) {
        for _ in 0..count {
            post(|| self.try_any());
        }
    }

    /// A pending request that sends one 8-byte message.
    pub fn short_request(self: &Rc<Self>) -> Pending {
        let sender = self.clone();
        Pending::new(move || sender.try_short())
    }
}

/// Waits for a completion, and returns its status.
#[track_caller]
pub fn finish(done: &Completion) -> Status {
    until("the operations complete", || done.outstanding() == 0);
    done.status()
}

/// Flushes an endpoint with `UCT_FLUSH_FLAG_*` flags, and returns the outcome.
#[track_caller]
pub fn flush_with(ep: &Ep, flags: u32) -> Status {
    let done = Completion::default();
    match retry(|| ep.flush(flags, Some(&done))) {
        Status::IN_PROGRESS => finish(&done),
        status => status,
    }
}

#[track_caller]
pub fn flush(ep: &Ep) {
    assert_eq!(flush_with(ep, sys::UCT_FLUSH_FLAG_LOCAL), Status::OK);
}

#[track_caller]
pub fn expect_lost_peer(status: Status) {
    assert!([Status::ENDPOINT_TIMEOUT, Status::CONNECTION_RESET].contains(&status), "{status:?}");
}

/// The body of a peer that publishes its address and a window of 64 KiB, and then only progresses.
pub fn serve() {
    let (link, node) = (Link::parent(), Node::new(0));
    let window = Window::new(&node, &patterned(1, 64 << 10));
    link.send_address(node.address());
    link.send(window.key());
    link.linger();
}
