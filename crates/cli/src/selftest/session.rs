//! One side's interface, connected to the other side's.

use std::{cell::Cell, rc::Rc, thread, time::Instant};

use anyhow::{Context, Result, anyhow, bail, ensure};
use serde::{Deserialize, Serialize};
use srd_launch::link::{Link, PATIENCE};
use ucx_client::{
    Status,
    uct::{self, Address, Completion, Device, Ep, Iface, IfaceParams, Pending, Worker},
    vfs,
};

/// How the plugin drives an interface.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct DataPath {
    #[serde(rename = "data_path")]
    pub name: String,
    pub inline_size: u32,
    pub entry_size: u32,
}

impl DataPath {
    pub fn of(iface: &Iface) -> Result<Self> {
        let read = |file| vfs::read(&format!("{}/srd/{file}", iface.vfs_path()));
        Ok(Self {
            name: read("data_path")?,
            inline_size: read("inline_size")?.parse()?,
            entry_size: read("entry_size")?.parse()?,
        })
    }
}

/// The device of that name, or the first, among those that a component offers as `srd`.
pub fn find_device(component: &str, wanted: Option<&str>) -> Result<Device> {
    let mut devices = uct::devices("srd")?;
    devices.retain(|device| device.md.component().name == component);
    ensure!(!devices.is_empty(), "UCX lists no srd device in its component `{component}`");
    let names = devices.iter().map(|device| &*device.name).collect::<Vec<_>>().join(", ");
    let is_wanted =
        |device: &Device| wanted.is_none_or(|name| name == device.name || name == device.md.name());
    let missing = || format!("there is no device {}; choose one of {names}", wanted.unwrap_or_default());
    devices.into_iter().find(is_wanted).with_context(missing)
}

pub fn open(device: &Device) -> Result<Iface> {
    Iface::open(&Worker::new()?, device, &IfaceParams::default())
        .with_context(|| format!("cannot open {}", device.name))
}

pub struct Session {
    /// 0 for the side that listens, 1 for the one that connects.
    pub side: u8,
    pub ep: Ep,
    link: Link,
}

impl Session {
    pub fn connect(side: u8, iface: &Iface, link: Link) -> Result<Self> {
        let ours = iface.address();
        let (device, theirs) = link.exchange(&(ours.device, ours.iface), || ())?;
        let address = Address { device, iface: theirs };
        iface
            .reaches(&address, false)
            .map_err(|reason| anyhow!("the other side is unreachable: {reason}"))?;
        Ok(Self { side, ep: iface.connect(&address)?, link })
    }

    pub fn iface(&self) -> &Iface {
        self.ep.iface()
    }

    /// Swaps values with the other side, and so waits until it has come as far.
    pub fn exchange<T: Serialize + for<'a> Deserialize<'a>>(&self, value: &T) -> Result<T> {
        // After the last exchange the other side may be gone, so the endpoint's state says nothing here.
        Ok(self.link.exchange(value, || _ = self.iface().worker().progress())?)
    }

    pub fn barrier(&self) -> Result<()> {
        self.exchange(&())
    }

    /// Progresses until `done`. Short waits make no system call, so that timings hold none.
    pub fn wait(&self, what: &str, mut done: impl FnMut() -> bool) -> Result<()> {
        let mut start = None;
        for spins in 1u64.. {
            if done() {
                break;
            }
            if self.iface().worker().progress() == 0 && spins % 256 == 0 || spins % 65536 == 0 {
                if let Some((_, status)) = self.iface().errors().first() {
                    bail!("the endpoint failed: {status}");
                }
                self.link.has_value()?;
                let waited = start.get_or_insert_with(Instant::now).elapsed();
                ensure!(waited < PATIENCE, "still waiting for {what} after {PATIENCE:?}");
                thread::yield_now();
            }
        }
        Ok(())
    }

    /// Repeats an operation while it lacks resources.
    pub fn post(&self, mut operation: impl FnMut() -> Status) -> Result<()> {
        let mut status = Status::OK;
        self.wait("room to send", || {
            status = operation();
            status != Status::NO_RESOURCE
        })?;
        Ok(status.check("the call")?)
    }

    /// Sends 8-byte messages back to back. As in UCP, what does not fit goes out from the pending queue.
    pub fn burst(self: &Rc<Self>, id: u8, count: u64, header: fn(u64) -> u64) -> Result<()> {
        let sent = Rc::new(Cell::new(0));
        let (session, next) = (self.clone(), sent.clone());
        let send_the_rest = move || {
            while next.get() < count {
                match session.ep.am_short(id, header(next.get()), &[]) {
                    Status::OK => next.set(next.get() + 1),
                    status => return status,
                }
            }
            Status::OK
        };
        let request = Pending::new(send_the_rest.clone());
        loop {
            match send_the_rest() {
                Status::NO_RESOURCE if self.ep.pending_add(&request) == Status::BUSY => {}
                Status::NO_RESOURCE => break,
                status => return Ok(status.check("am_short")?),
            }
        }
        self.wait("the pending request", || sent.get() == count)
            .inspect_err(|_| drop(self.ep.pending_purge()))
    }

    pub fn complete(&self, done: &Completion) -> Result<()> {
        self.wait("a completion", || done.outstanding() == 0)?;
        Ok(done.status().check("a request")?)
    }

    pub fn flush(&self) -> Result<()> {
        let done = Completion::default();
        self.post(|| self.ep.flush(0, Some(&done)))?;
        self.complete(&done)
    }
}
