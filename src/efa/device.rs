//! Finds EFA devices and opens one with a protection domain.

use std::ffi::{CStr, OsStr};
use std::os::unix::ffi::OsStrExt;
use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Once};

use rustix::rand::{GetRandomFlags, getrandom};

use super::error::{Error, Problem};
use super::exposure::Exposure;
use super::fork::Origin;
use super::handle_cache::HandleCache;
use super::info::{Attributes, DeviceInfo};
use super::library::{Library, checked};
use super::owned::Owned;
use super::sys::*;
use crate::proto::address::{Capabilities, Gid};

/// An EFA's only port.
pub(super) const PORT: u8 = 1;

/// The EFA devices of this host.
pub fn devices(library: &Library) -> Vec<DeviceInfo> {
    let list = DeviceList::new(library);
    let described = list.iter().filter_map(|listed| match listed.open() {
        Ok((_, info)) => Some(info),
        Err(Problem::NotFound) => None,
        Err(problem) => {
            tracing::debug!("{}: {problem}", listed.name);
            None
        }
    });
    let mut devices: Vec<_> = described.collect();
    devices.sort_by(|a, b| (a.name.len(), &a.name).cmp(&(b.name.len(), &b.name)));
    devices
}

struct DeviceList<'a> {
    library: &'a Library,
    raw: *mut *mut ibv_device,
    count: usize,
}

/// A device of any kind, in a list that has not been freed.
struct Listed<'a> {
    list: &'a DeviceList<'a>,
    raw: *mut ibv_device,
    name: String,
}

impl<'a> DeviceList<'a> {
    fn new(library: &'a Library) -> Self {
        let mut count = 0;
        // SAFETY: the call only writes `count`. It gives null on a kernel without RDMA.
        let raw = unsafe { (library.ibv_get_device_list)(&mut count) };
        Self { library, raw, count: if raw.is_null() { 0 } else { count as usize } }
    }

    fn iter(&self) -> impl Iterator<Item = Listed<'_>> {
        (0..self.count).map(|index| {
            // SAFETY: the list has `count` devices, each with a terminated name.
            unsafe {
                let raw = *self.raw.add(index);
                Listed {
                    list: self,
                    raw,
                    name: CStr::from_ptr((*raw).name.as_ptr()).to_string_lossy().into_owned(),
                }
            }
        })
    }
}

impl Drop for DeviceList<'_> {
    fn drop(&mut self) {
        if !self.raw.is_null() {
            // SAFETY: no `Listed` borrows the list any more, and contexts opened from it stay valid.
            unsafe { (self.library.ibv_free_device_list)(self.raw) };
        }
    }
}

impl Listed<'_> {
    /// Opens and describes it, if it is an EFA.
    fn open(&self) -> Result<(Owned<ibv_context>, DeviceInfo), Problem> {
        let library = self.list.library;
        // SAFETY: the borrow keeps the list alive, and `Device` drops a context after all that is made from it.
        let context = unsafe { Owned::new((library.ibv_open_device)(self.raw), library.ibv_close_device) }
            .map_err(|error| Problem::Call("ibv_open_device", error))?;
        let (raw, (mut efa, mut device, mut port, mut gid, mut speed)) =
            (context.as_ptr(), Default::default());
        // SAFETY: the context is open, and each call fills a zeroed value of the size that it is told or
        // expects. The path is a string that lasts as long as the library.
        let (sysfs, attributes) = unsafe {
            if (library.efadv_query_device)(raw, &mut efa, size_of::<efadv_device_attr>() as u32) != 0 {
                return Err(Problem::NotFound);
            }
            checked("ibv_query_device", (library.ibv_query_device)(raw, &mut device))?;
            checked("ibv_query_port", (library.ibv_query_port)(raw, PORT, &mut port))?;
            checked("ibv_query_gid", (library.ibv_query_gid)(raw, PORT, 0, &mut gid))?;
            let answered =
                library.ibv_query_port_speed.is_some_and(|query| query(raw, PORT.into(), &mut speed) == 0);
            let speed = (answered && speed > 0).then_some(speed);
            (
                CStr::from_ptr((library.ibv_get_sysfs_path)()),
                Attributes { device, port, efa, gid: Gid(gid.raw), speed },
            )
        };
        let sysfs = OsStr::from_bytes(sysfs.to_bytes());
        Ok((context, DeviceInfo::new(self.name.clone(), sysfs.as_ref(), &attributes, library)))
    }
}

/// An open device with one protection domain. Regions, address handles and queue pairs keep it open.
pub struct Device {
    /// What it can do.
    pub info: DeviceInfo,
    library: &'static Library,
    /// It starts at random, since most processes on a device create one completion queue each.
    next_vector: AtomicU32,
    // These three are dropped in this order.
    pub(super) exposure: Exposure,
    pub(super) handles: HandleCache<Owned<ibv_ah>>,
    pd: Owned<ibv_pd>,
    context: Owned<ibv_context>,
}

impl Device {
    /// Opens the EFA called `name`.
    pub fn open(library: &'static Library, name: &str) -> Result<Arc<Self>, Error> {
        Self::open_named(library, name)
            .map(Arc::new)
            .map_err(|problem| Error { device: name.into(), problem })
    }

    fn open_named(library: &'static Library, name: &str) -> Result<Self, Problem> {
        prepare_for_fork(library);
        let list = DeviceList::new(library);
        let (context, mut info) =
            list.iter().find(|listed| listed.name == name).ok_or(Problem::NotFound)?.open()?;
        // SAFETY: the context is open and is dropped later, and all else in the domain holds the device.
        let pd = unsafe { Owned::new((library.ibv_alloc_pd)(context.as_ptr()), library.ibv_dealloc_pd) }
            .map_err(|error| Problem::Call("ibv_alloc_pd", error))?;
        if info.capabilities == Capabilities::READ && serves_writes(library, &pd) {
            info.served |= Capabilities::WRITE;
        }
        let handles = HandleCache::new(info.max_address_handles);
        Ok(Self {
            info,
            library,
            next_vector: random()?.into(),
            exposure: Exposure::default(),
            handles,
            pd,
            context,
        })
    }

    /// The process that opened it. No other may use or release anything of it.
    pub fn origin(&self) -> Origin {
        self.context.origin()
    }

    pub(super) fn context(&self) -> *mut ibv_context {
        self.context.as_ptr()
    }

    pub(super) fn pd(&self) -> *mut ibv_pd {
        self.pd.as_ptr()
    }

    pub(super) fn library(&self) -> &'static Library {
        self.library
    }

    /// The interrupt vector for one more completion channel. They are taken in turn.
    pub(super) fn next_vector(&self) -> u32 {
        // SAFETY: the context is open, and the library sets this field only while it opens one.
        let vectors = unsafe { (*self.context()).num_comp_vectors };
        self.next_vector.fetch_add(1, Relaxed) % vectors.max(1) as u32
    }

    /// `problem`, as one of this device.
    pub fn error(&self, problem: Problem) -> Error {
        Error { device: self.info.name.clone(), problem }
    }
}

/// rdma-core before 46 does not report RDMA write, but the driver grants that right only where there is such a thing.
fn serves_writes(library: &Library, pd: &Owned<ibv_pd>) -> bool {
    let (mut probe, access) = (Box::new(0u8), IBV_ACCESS_LOCAL_WRITE | IBV_ACCESS_REMOTE_WRITE);
    // SAFETY: the domain is open, nobody learns the key, and the region goes before the byte does.
    unsafe {
        let region = (library.ibv_reg_mr)(pd.as_ptr(), (&raw mut *probe).cast(), 1, access);
        Owned::new(region, library.ibv_dereg_mr).is_ok()
    }
}

pub(super) fn random() -> Result<u32, Problem> {
    let mut bytes = [0; 4];
    getrandom(&mut bytes, GetRandomFlags::empty())
        .map_err(|error| Problem::Call("getrandom", error.into()))?;
    Ok(u32::from_ne_bytes(bytes))
}

/// Before Linux 5.13 a fork takes registered pages away from the parent, unless the library hides
/// them from the child.
fn prepare_for_fork(library: &Library) {
    static PREPARED: Once = Once::new();
    // SAFETY: the calls are not thread-safe, so they are made once.
    PREPARED.call_once(|| unsafe {
        let needed = library.ibv_is_fork_initialized.is_none_or(|status| status() == IBV_FORK_DISABLED);
        if needed && (library.ibv_fork_init)() != 0 {
            tracing::debug!(
                "memory was registered before ibv_fork_init, so fork is unsafe; set RDMAV_FORK_SAFE=1"
            );
        }
    });
}
