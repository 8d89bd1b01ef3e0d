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
        Self::on_any_transport(worker)
    }

    /// For a test that says itself which srd it runs on.
    pub fn on_any_transport(worker: Worker) -> Self {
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
pub fn served_interfaces() -> Vec<String> {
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

/// Sets `UCX_TLS`, or unsets it as a user would have it. Processes started later inherit that.
pub fn choose_transports(list: Option<&str>) {
    // SAFETY: no other thread of this process reads the environment yet.
    unsafe {
        list.map_or_else(|| std::env::remove_var("UCX_TLS"), |list| std::env::set_var("UCX_TLS", list))
    };
}

/// Sends a message of `len` bytes each way, while the other process does the same.
pub fn swap_messages(worker: &Worker, ep: &Ep, len: usize) {
    let (source, sink) = (patterned(1, len), Buffer::new(len));
    [worker.tag_recv(sink.all(), 1, !0), ep.tag_send(source.all(), 1)].into_iter().for_each(complete);
    expect_bytes(&sink.to_vec(), &pattern(1, len));
}

impl Setup {
    /// Runs a `body` that must end its process, and returns how it ended and the last of its output.
    pub fn last_words(&self, body: fn()) -> String {
        self.try_run(process::Body::new(body), |body| body.get()()).expect_err("the process lived on")
    }

    /// As [`Setup::output`], for a body that takes an argument.
    pub fn output_with<A: Argument>(&self, argument: A, body: fn(A)) -> String {
        self.try_run(argument, body).unwrap_or_else(|failure| panic!("{failure}"))
    }
}

/// The minor version of the UCX that the tests' processes load.
pub fn ucx_release() -> u32 {
    let output = Setup::hosts(2).output(|| println!("<{}>", ucx_client::version().unwrap().1));
    output.split(['<', '>']).nth(1).unwrap().parse().unwrap()
}

/// A context for a process that may be without the plugin. The built-in srd of NIXL's wheel finds no
/// device under a recent rdma-core, unless that takes the place of the wheel's libibverbs.
pub fn context_on_either_srd(features: u32, settings: &[(&str, &str)]) -> Context {
    let paths = library_path();
    let mut files =
        std::env::split_paths(&paths).filter_map(|directory| directory.read_dir().ok()).flatten().flatten();
    let bundled = files.find(|file| file.file_name().as_encoded_bytes().starts_with(b"libibverbs-"));
    if let Some(bundled) = bundled.filter(|_| uct_abi::loader::loaded("libuct_srd").is_empty()) {
        // SAFETY: both are copies of rdma-core, and stay loaded.
        unsafe {
            let libefa = libc::dlopen(c"libefa.so.1".as_ptr(), libc::RTLD_NOW);
            uct_abi::loader::supplant(&bundled.path(), libc::dlsym(libefa, c"efadv_query_device".as_ptr()));
        }
    }
    Context::new(features, settings).unwrap()
}
