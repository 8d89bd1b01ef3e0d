//! A process that uses the plugin as it is told, for `stat` to look at. It is this test binary again.

use std::{
    env,
    process::Stdio,
    rc::Rc,
    thread,
    time::{Duration, Instant},
};

use efa_fabric::{Fabric, Fault};
use efa_io::cq::status::REMOTE_NOT_READY;
use nix::{libc, sys::prctl};
use serde::{Deserialize, Serialize};
use srd_launch::{Link, Running, link::PATIENCE};
use ucx_client::{
    Buffer, Status, sys,
    uct::{self, Ep, Iface, IfaceParams, Pending, Worker},
};

use crate::Installation;

const IS_CHILD: &str = "SRD_TEST_APPLICATION";
/// The test that calls [`serve_if_child`].
const ENTRY: &str = "stat::totals_are_exact_in_each_format";

/// The first interface is on `efa_0` with the direct path, and acts on the second, on `efa_1` with verbs.
#[derive(Serialize, Deserialize)]
pub enum Order {
    Open,
    /// So many messages of 16 bytes, each flushed.
    Send(usize),
    /// So many in one burst.
    Burst(usize),
    /// So many writes of 4096 bytes, and as many reads of 1000 and atomic additions.
    Transfer(usize),
    /// Sends until the next order.
    Stream,
    /// Has the receiver refuse so many packets.
    Refuse(u64),
    /// Stops the device, fills the queue, and adds so many pending requests.
    Stall(usize),
    /// Lets the device go on, and flushes.
    Resume,
    /// Makes the endpoint fail.
    Fail,
    /// Forks a child that only waits. The answer is its id.
    Fork,
    Rename(String),
    /// Forbids others to read this process's memory.
    Protect,
    Close,
}

pub struct Application {
    launcher: Running,
    link: Link,
    pub pid: u32,
}

impl Application {
    /// It has the plugin loaded, and no interface open.
    pub fn start(here: &Installation) -> Self {
        let mut command = here.with_ucx("run --sim --nics 2 --");
        command.arg(env::current_exe().unwrap()).args(["--exact", ENTRY, "--nocapture", "--quiet"]);
        command.env(IS_CHILD, "1").stdout(Stdio::null());
        let (launcher, link) = Running::linked(command).unwrap();
        let pid = wait_for(|| link.take().unwrap());
        Self { launcher, link, pid }
    }

    /// Waits until the order has been carried out.
    pub fn order(&self, order: Order) -> u32 {
        self.link.send(&order).unwrap();
        wait_for(|| self.link.take().unwrap())
    }

    /// Kills it with SIGKILL, and waits for `ucx-srd run` to end.
    pub fn kill(self) {
        nix::sys::signal::kill(nix::unistd::Pid::from_raw(self.pid as i32), nix::sys::signal::SIGKILL)
            .unwrap();
        self.launcher.finish().unwrap();
    }
}

#[track_caller]
fn wait_for<T>(mut look: impl FnMut() -> Option<T>) -> T {
    let start = Instant::now();
    loop {
        if let Some(found) = look() {
            return found;
        }
        assert!(start.elapsed() < PATIENCE, "waited too long");
        thread::sleep(Duration::from_micros(50));
    }
}

/// Plays the application, and never returns, in a process that [`Application::start`] started.
pub fn serve_if_child() {
    if env::var_os(IS_CHILD).is_none() {
        return;
    }
    // SAFETY: it takes no pointer. Where Yama is in force, it lets a sibling read this process.
    unsafe { libc::prctl(libc::PR_SET_PTRACER, libc::PR_SET_PTRACER_ANY) };
    let (link, fabric) = (Link::from_standard_input().unwrap(), Fabric::current().unwrap());
    let (mut open, mut hold) = (None, None);
    link.send(&std::process::id()).unwrap();
    loop {
        let (order, mut answer) = (wait_for(|| link.take().unwrap()), 0);
        match (order, &open) {
            (Order::Open, _) => open = Some(Pair::open()),
            (Order::Close, _) => open = None,
            (Order::Send(count), Some(pair)) => (0..count).for_each(|_| pair.send(1)),
            (Order::Burst(count), Some(pair)) => pair.send(count),
            (Order::Transfer(count), Some(pair)) => pair.transfer(count),
            (Order::Stream, Some(pair)) => {
                link.send(&0).unwrap();
                wait_for(|| link.has_value().unwrap().then_some(()).or_else(|| (pair.send(1), None).1));
                continue;
            }
            (Order::Refuse(count), _) => {
                _ = fabric.add_fault(Fault::fail(REMOTE_NOT_READY).times(count)).unwrap()
            }
            (Order::Stall(count), Some(pair)) => {
                hold = Some(fabric.add_fault(Fault::hold()).unwrap());
                pair.overfill(count);
            }
            (Order::Resume, Some(pair)) => {
                fabric.remove_fault(hold.take().unwrap());
                pair.flush();
            }
            (Order::Fail, Some(pair)) => {
                fabric.add_fault(Fault::partition()).unwrap();
                pair.until(|| (try_send(&pair.ep), !pair.sender.errors().is_empty()).1);
            }
            (Order::Fork, _) => answer = fork_and_wait(),
            (Order::Rename(name), _) => std::fs::write("/proc/self/comm", name).unwrap(),
            (Order::Protect, _) => prctl::set_dumpable(false).unwrap(),
            (_, None) => panic!("no interface is open"),
        }
        link.send(&answer).unwrap();
    }
}

fn fork_and_wait() -> u32 {
    // SAFETY: the child makes only system calls, and never returns.
    unsafe {
        let child = libc::fork();
        if child == 0 {
            libc::prctl(libc::PR_SET_PDEATHSIG, libc::SIGKILL);
            libc::sleep(PATIENCE.as_secs() as u32);
            libc::_exit(0);
        }
        child as u32
    }
}

fn try_send(ep: &Ep) -> Status {
    ep.am_short(1, 0, &[0; 8])
}

struct Pair {
    ep: Rc<Ep>,
    sender: Iface,
    receiver: Iface,
    worker: Worker,
}

impl Pair {
    fn open() -> Self {
        let (worker, devices) = (Worker::new().unwrap(), uct::devices("srd").unwrap());
        let [sender, receiver] = [(0, "y"), (1, "n")].map(|(nic, direct)| {
            Iface::open(&worker, &devices[nic], &IfaceParams::with(&[("SRD_DIRECT", direct)])).unwrap()
        });
        receiver.on_am(1, |_| {});
        Self { ep: Rc::new(sender.connect(&receiver.address()).unwrap()), sender, receiver, worker }
    }

    #[track_caller]
    fn until(&self, mut is_done: impl FnMut() -> bool) {
        wait_for(|| is_done().then_some(()).or_else(|| (self.worker.progress(), None).1));
    }

    fn flush(&self) {
        self.until(|| self.sender.flush() == Status::OK);
        while self.worker.progress() > 0 {}
    }

    fn send(&self, count: usize) {
        (0..count).for_each(|_| self.until(|| try_send(&self.ep) == Status::OK));
        self.flush();
    }

    fn transfer(&self, count: usize) {
        let [local, remote] = [&self.sender, &self.receiver]
            .map(|iface| iface.md().register(&Buffer::new(4096 * count)).unwrap());
        let key = self.sender.md().unpack(&remote.pack().unwrap()).unwrap();
        let page = |index: usize, length| {
            (
                [local.iov(4096 * index..4096 * index + length)],
                remote.buffer().as_ptr() as u64 + 4096 * index as u64,
            )
        };
        for (pieces, address) in (0..count).map(|index| page(index, 4096)) {
            self.until(|| !self.ep.put_zcopy(&pieces, address, &key, None).is_error());
        }
        for (pieces, address) in (0..count).map(|index| page(index, 1000)) {
            self.until(|| !self.ep.get_zcopy(&pieces, address, &key, None).is_error());
        }
        // SAFETY: a live interface, which has a function in every slot.
        let atomic = unsafe { (*self.sender.raw()).ops.ep_atomic64_post }.unwrap();
        // SAFETY: a live endpoint, and a word of the registered buffer.
        let add = || unsafe {
            atomic(self.ep.raw(), sys::UCT_ATOMIC_OP_ADD, 1, remote.buffer().address(), key.raw())
        };
        (0..count).for_each(|_| self.until(|| add() == Status::OK));
        self.flush();
    }

    fn overfill(&self, requests: usize) {
        while try_send(&self.ep) == Status::OK {}
        for _ in 0..requests {
            let ep = self.ep.clone();
            assert_eq!(self.ep.pending_add(&Pending::new(move || try_send(&ep))), Status::OK);
        }
    }
}
