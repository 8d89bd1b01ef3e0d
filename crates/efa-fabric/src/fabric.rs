//! The handle through which a program owns, watches and disturbs a fabric.

use std::{env, ffi::OsString, io, path::Path};

use serde::{Deserialize, Serialize};

use crate::{
    Config, Counters, Error, FABRIC_VARIABLE, Fault, FaultId, HOST_VARIABLE, Limits, NicId, QueuePair,
    directory::{self, Directory},
    topology,
    wire::{End, Log, Peers, Route, Shared, Tables, qp_state},
};

/// A send queue entry as the device read it.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct CapturedEntry {
    /// The NIC that read it.
    pub nic: NicId,
    /// The number of its queue pair.
    pub qp: u16,
    /// Its 64 or 128 bytes.
    pub bytes: Vec<u8>,
    /// The payload of a send, inline or not, when the entry was read. Empty for RDMA.
    pub payload: Vec<u8>,
}

/// A send that no process posted.
#[derive(Clone, Copy, Debug)]
pub struct Packet<'a> {
    /// The NIC that it claims to come from.
    pub from: NicId,
    /// The queue pair that it claims to come from, which need not exist.
    pub from_qp: u16,
    /// Where it goes, with the qkey that it presents.
    pub to: QueuePair,
    /// The immediate, as it stands in an entry.
    pub immediate: Option<u32>,
    /// The payload.
    pub payload: &'a [u8],
}

/// A fabric of software devices. Its files go away when the last owning handle is dropped.
#[derive(Debug)]
pub struct Fabric {
    shared: Shared,
    _directory: Option<Directory>,
}

fn files_error(path: &Path) -> impl Fn(io::Error) -> Error {
    move |cause| Error::Files { path: path.to_owned(), cause }
}

impl Fabric {
    /// Creates a fabric of its own under `$TMPDIR`.
    pub fn create(config: &Config) -> Result<Self, Error> {
        Self::own(Self::build(config)?)
    }

    /// Joins this user's fabric called `name`, which is created if nobody uses it.
    pub fn share(name: &str, config: &Config) -> Result<Self, Error> {
        let plain = |c: char| c.is_ascii_alphanumeric() || "-_.".contains(c);
        if !(1..=64).contains(&name.len()) || !name.chars().all(plain) {
            let rule = "use 1 to 64 letters, digits, `-`, `_` or `.`";
            return Err(Error::Invalid(format!("`{name}` cannot name a software fabric; {rule}")));
        }
        config.validate()?;
        let path = Directory::named(name).map_err(files_error(&directory::parent()))?;
        loop {
            if let Some(directory) = Directory::join(&path).map_err(files_error(&path))? {
                let fabric = Self::own(directory)?;
                return if fabric.config() == config {
                    Ok(fabric)
                } else {
                    Err(Error::Mismatch(name.to_owned()))
                };
            }
            let mut directory = Self::build(config)?;
            if directory.publish(&path).map_err(files_error(&path))? {
                return Self::own(directory);
            }
        }
    }

    /// The fabric that this process was started on. The handle does not keep the files alive.
    pub fn current() -> Result<Self, Error> {
        Self::watch(env::var_os(FABRIC_VARIABLE).ok_or(Error::Absent)?.as_ref())
    }

    /// The fabric in a directory. The handle does not keep the files alive.
    pub fn watch(path: &Path) -> Result<Self, Error> {
        Ok(Self { shared: Shared::open(path).map_err(files_error(path))?, _directory: None })
    }

    fn build(config: &Config) -> Result<Directory, Error> {
        config.validate()?;
        let directory = Directory::create().map_err(files_error(&directory::parent()))?;
        let path = directory.path();
        let shared = topology::write(path, config).and_then(|()| Shared::create(path, config));
        let shared = shared.map_err(files_error(path))?;
        let tables = &mut Tables::lock(&shared, None);
        (tables.state.limits, tables.state.dice) = (config.limits, config.seed);
        Ok(directory)
    }

    fn own(directory: Directory) -> Result<Self, Error> {
        let shared = Shared::open(directory.path()).map_err(files_error(directory.path()))?;
        Ok(Self { shared, _directory: Some(directory) })
    }

    /// The settings that it was created with.
    pub fn config(&self) -> &Config {
        &self.shared.config
    }

    /// Its directory.
    pub fn path(&self) -> &Path {
        &self.shared.directory
    }

    /// The variables that put a process on `host`, given that it preloads `libefa_sim.so`. A
    /// launcher can move a process to another host by changing [`HOST_VARIABLE`] alone.
    ///
    /// # Panics
    /// If there is no such host.
    pub fn env(&self, host: usize) -> Vec<(&'static str, OsString)> {
        assert!(host < self.config().hosts.len(), "the fabric has no host {host}");
        vec![(FABRIC_VARIABLE, self.path().into()), (HOST_VARIABLE, host.to_string().into())]
    }

    /// The tables, less what dead processes held.
    fn tables(&self) -> Tables<'_> {
        let mut tables = Tables::lock(&self.shared, None);
        tables.reap();
        tables
    }

    /// The sum over all NICs.
    pub fn counters(&self) -> Counters {
        self.sum(|_| true)
    }

    /// The sum over a host's NICs.
    pub fn host_counters(&self, host: usize) -> Counters {
        self.sum(|nic| nic.host == host)
    }

    /// The counters of one NIC.
    pub fn nic_counters(&self, wanted: NicId) -> Counters {
        self.sum(|nic| nic == wanted)
    }

    fn sum(&self, include: impl Fn(NicId) -> bool) -> Counters {
        let mut tables = self.tables();
        self.config().nics().filter(|&nic| include(nic)).map(|nic| *tables.counters(nic)).sum()
    }

    /// The live queue pairs, oldest first.
    pub fn queue_pairs(&self) -> Vec<QueuePair> {
        self.tables().queue_pairs()
    }

    /// Every rule of the rings that a process has broken, one message each.
    pub fn violations(&self) -> Vec<String> {
        self.shared.read_log(Log::Violations)
    }

    /// Changes the limits for later calls. Counts cannot rise above those of [`Config::limits`],
    /// which are what the devices go on reporting.
    pub fn set_limits(&self, limits: Limits) {
        self.tables().state.limits = limits;
    }

    /// Applies a fault to requests from now on, also to those that are posted but undelivered.
    pub fn add_fault(&self, fault: Fault) -> Result<FaultId, Error> {
        self.tables().add_fault(fault)
    }

    /// How many requests a fault has struck; 0 once it is removed.
    pub fn fault_hits(&self, id: FaultId) -> u64 {
        self.tables().faults().iter().find(|fault| fault.id == id).map_or(0, |fault| fault.hits)
    }

    /// Ends a fault, and releases the requests that it holds.
    pub fn remove_fault(&self, id: FaultId) {
        self.tables().remove_fault(id);
    }

    /// Puts a queue pair in the error state, with no event. Its requests and receives, also later
    /// ones, complete with status 1, and peers take it for dead, until its owner resets it.
    pub fn stop(&self, queue_pair: QueuePair) {
        self.tables().stop(End { nic: queue_pair.nic, qp: queue_pair.number }, qp_state::ERROR);
    }

    /// Starts or stops recording the entries that the NICs read.
    pub fn capture(&self, on: bool) {
        self.tables().state.capture = on.into();
    }

    /// The entries recorded since the last call, in the order in which they were read.
    pub fn take_captured(&self) -> Vec<CapturedEntry> {
        let _writers_wait = self.tables();
        let entries = self.shared.read_log(Log::Entries);
        self.shared.clear_log(Log::Entries);
        entries
    }

    /// Delivers a packet at once, past any fault. Returns the status that a sender would get.
    pub fn inject(&self, packet: &Packet<'_>) -> u8 {
        let route = Route {
            from: End { nic: packet.from, qp: packet.from_qp },
            to: End { nic: packet.to.nic, qp: packet.to.number },
            qkey: packet.to.qkey,
            immediate: packet.immediate,
            datagram: false,
        };
        let sent = Peers::default().send(&mut self.tables(), &route, packet.payload);
        sent.err().unwrap_or(efa_io::cq::status::OK)
    }
}
