//! A UCP worker on the plugin.

use super::*;
use std::ops::Deref;
use ucx_client::ucp::{Context, Ep, Memory, Request, Rkey, Worker};
use ucx_client::vfs;

pub const FEATURES: u32 =
    sys::UCP_FEATURE_TAG | sys::UCP_FEATURE_AM | sys::UCP_FEATURE_STREAM | sys::UCP_FEATURE_RMA;

pub struct App {
    pub driver: Rc<Driver>,
    worker: Worker,
}

impl Deref for App {
    type Target = Worker;

    fn deref(&self) -> &Worker {
        &self.worker
    }
}

impl App {
    pub fn new() -> Self {
        Self::with(FEATURES)
    }

    pub fn with(features: u32) -> Self {
        Self::of(Worker::new(&Context::new(features, &[]).unwrap()).unwrap())
    }

    pub fn of(worker: Worker) -> Self {
        let interfaces = served_interfaces();
        assert!(!interfaces.is_empty(), "the plugin serves no interface");
        interfaces.iter().for_each(|directory| node::expect_plugin(directory));
        let driven = worker.clone();
        Self { driver: Driver::new(move || driven.progress()), worker }
    }

    /// An endpoint whose lanes are all on srd.
    pub fn connect_to(&self, address: &[u8], mode: ErrorMode) -> Ep {
        let ep = self.connect(address, mode).unwrap();
        let lanes = ep.lanes().unwrap();
        assert!(!lanes.is_empty() && lanes.iter().all(|lane| lane.0 == "srd"), "{lanes:?}");
        ep
    }

    /// Connects to the other process, which does the same.
    pub fn pair(&self, link: &Link, mode: ErrorMode) -> Ep {
        self.connect_to(&link.swap(self.address().unwrap()), mode)
    }

    pub fn map(&self, buffer: &Buffer) -> Memory {
        self.context().map(buffer).unwrap()
    }
}

/// The VFS directories of the plugin's interfaces.
fn served_interfaces() -> Vec<String> {
    let served = |directory: &String| vfs::list(&format!("{directory}/srd")).is_ok();
    vfs::interfaces().unwrap().into_iter().filter(served).collect()
}

/// The sum of one of the plugin's VFS counters over the process.
pub fn total_counter(name: &str) -> u64 {
    let read = |directory| vfs::read(&format!("{directory}/srd/{name}")).unwrap().parse::<u64>().unwrap();
    served_interfaces().into_iter().map(read).sum()
}

/// Gives the other process the key of `memory`, and returns the address and key of its own.
pub fn swap_keys(link: &Link, ep: &Ep, memory: &Memory) -> (u64, Rkey) {
    let key = link.swap(Key { address: memory.buffer().address(), packed: memory.pack().unwrap() });
    (key.address, ep.unpack(&key.packed).unwrap())
}

#[track_caller]
pub fn outcome(request: &Request) -> Status {
    until("a request completes", || request.is_done());
    request.status()
}

#[track_caller]
pub fn complete(request: Request) {
    assert_eq!(outcome(&request), Status::OK);
}

/// Closes an endpoint while the other process closes its own.
#[track_caller]
pub fn part(link: &Link, ep: Ep) {
    link.meet();
    complete(ep.close(false));
    link.meet();
}

/// Runs `body` here and in a process like `other`.
pub fn both_sides(other: Process, body: fn(&Link)) {
    let peer = other.spawn_with(process::Body::new(body), |body| body.get()(&Link::parent()));
    body(&peer);
    peer.join();
}
