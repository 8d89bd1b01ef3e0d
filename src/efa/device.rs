//! Finds EFA devices and opens one with a protection domain.

use std::ffi::{CStr, OsStr, c_int};
use std::io;
use std::os::unix::ffi::OsStrExt;
use std::ptr::NonNull;
use std::sync::{Arc, Once};

use super::error::{Error, Problem};
use super::fork::Origin;
use super::handle::HandleCache;
use super::info::{DeviceInfo, Queried};
use super::library::{Library, library};
use super::sys::*;
use crate::proto::address::Gid;

/// An EFA's only port.
pub(super) const PORT: u8 = 1;

/// Turns a call's null result into its error.
pub(super) fn created<T>(result: *mut T) -> io::Result<NonNull<T>> {
    NonNull::new(result).ok_or_else(io::Error::last_os_error)
}

/// Turns a call's error number into an error.
pub(super) fn checked(call: &'static str, result: c_int) -> Result<(), Problem> {
    match result {
        0 => Ok(()),
        -1 => Err(Problem::Call(call, io::Error::last_os_error())),
        errno => Err(Problem::Call(call, io::Error::from_raw_os_error(errno))),
    }
}

/// The EFA devices of this host.
pub fn devices() -> Result<Vec<DeviceInfo>, Problem> {
    let list = DeviceList::new(library()?);
    let described =
        list.iter().filter_map(|(name, device)| match Context::open(list.library, device, &name) {
            Ok((_, info)) => Some(info),
            Err(Problem::NotFound) => None,
            Err(problem) => {
                tracing::debug!("{name}: {problem}");
                None
            }
        });
    let mut devices: Vec<_> = described.collect();
    devices.sort_by(|a, b| (a.name.len(), &a.name).cmp(&(b.name.len(), &b.name)));
    Ok(devices)
}

struct DeviceList {
    library: &'static Library,
    list: *mut *mut ibv_device,
    count: usize,
}

impl DeviceList {
    fn new(library: &'static Library) -> Self {
        let mut count = 0;
        // SAFETY: the call only writes `count`. It gives null on a kernel without RDMA.
        let list = unsafe { (library.ibv_get_device_list)(&mut count) };
        Self { library, list, count: if list.is_null() { 0 } else { count as usize } }
    }

    fn iter(&self) -> impl Iterator<Item = (String, *mut ibv_device)> {
        (0..self.count).map(|index| {
            // SAFETY: the list has `count` devices, each with a terminated name.
            unsafe {
                let device = *self.list.add(index);
                (CStr::from_ptr((*device).name.as_ptr()).to_string_lossy().into_owned(), device)
            }
        })
    }
}

impl Drop for DeviceList {
    fn drop(&mut self) {
        if !self.list.is_null() {
            // SAFETY: the list is ours, and contexts opened from it stay valid.
            unsafe { (self.library.ibv_free_device_list)(self.list) };
        }
    }
}

struct Context {
    library: &'static Library,
    raw: NonNull<ibv_context>,
    origin: Origin,
}

impl Context {
    /// Opens a device of a live list, if it is an EFA.
    fn open(
        library: &'static Library,
        device: *mut ibv_device,
        name: &str,
    ) -> Result<(Self, DeviceInfo), Problem> {
        // SAFETY: `device` is from a list that has not been freed.
        let raw = created(unsafe { (library.ibv_open_device)(device) })
            .map_err(|e| Problem::Call("ibv_open_device", e))?;
        let context = Self { library, raw, origin: Origin::here() };
        let (mut efa, mut device, mut port, mut gid) = Default::default();
        // SAFETY: the context is open, and each call fills a zeroed struct of the size that it is told or expects.
        let (sysfs, gid) = unsafe {
            if (library.efadv_query_device)(raw.as_ptr(), &mut efa, size_of::<efadv_device_attr>() as u32)
                != 0
            {
                return Err(Problem::NotFound);
            }
            checked("ibv_query_device", (library.ibv_query_device)(raw.as_ptr(), &mut device))?;
            checked("ibv_query_port", (library.ibv_query_port)(raw.as_ptr(), PORT, &mut port))?;
            checked("ibv_query_gid", (library.ibv_query_gid)(raw.as_ptr(), PORT, 0, &mut gid))?;
            (OsStr::from_bytes(CStr::from_ptr((library.ibv_get_sysfs_path)()).to_bytes()), Gid(gid.raw))
        };
        Ok((
            context,
            DeviceInfo::new(
                name.into(),
                sysfs.as_ref(),
                &Queried { device, port, efa, gid },
                &library.info(),
            ),
        ))
    }
}

impl Drop for Context {
    fn drop(&mut self) {
        if self.origin.is_here() {
            // SAFETY: everything made from the context holds the device, and so has gone before.
            unsafe { (self.library.ibv_close_device)(self.raw.as_ptr()) };
        }
    }
}

/// An open device with one protection domain. Regions, address handles and queue pairs keep it open.
pub struct Device {
    /// What it can do.
    pub info: DeviceInfo,
    pub(super) handles: HandleCache,
    pd: NonNull<ibv_pd>,
    context: Context,
}

// SAFETY: the verbs calls on a context and a protection domain are thread-safe.
unsafe impl Send for Device {}
// SAFETY: as above.
unsafe impl Sync for Device {}

impl Device {
    /// Opens the EFA called `name`.
    pub fn open(name: &str) -> Result<Arc<Self>, Error> {
        Self::open_named(name).map(Arc::new).map_err(|problem| Error { device: name.into(), problem })
    }

    fn open_named(name: &str) -> Result<Self, Problem> {
        let library = library()?;
        prepare_for_fork(library);
        let list = DeviceList::new(library);
        let (_, device) = list.iter().find(|(other, _)| other == name).ok_or(Problem::NotFound)?;
        let (context, info) = Context::open(library, device, name)?;
        // SAFETY: the context is open.
        let pd = created(unsafe { (library.ibv_alloc_pd)(context.raw.as_ptr()) });
        Ok(Self {
            info,
            handles: HandleCache::default(),
            pd: pd.map_err(|e| Problem::Call("ibv_alloc_pd", e))?,
            context,
        })
    }

    /// The process that opened it. No other may use or release anything of it.
    #[inline(always)]
    pub fn origin(&self) -> Origin {
        self.context.origin
    }

    /// The verbs context.
    pub fn context(&self) -> *mut ibv_context {
        self.context.raw.as_ptr()
    }

    /// The protection domain.
    pub fn pd(&self) -> *mut ibv_pd {
        self.pd.as_ptr()
    }

    pub(super) fn library(&self) -> &'static Library {
        self.context.library
    }

    /// `problem`, as one of this device.
    pub fn error(&self, problem: Problem) -> Error {
        Error { device: self.info.name.clone(), problem }
    }
}

impl Drop for Device {
    fn drop(&mut self) {
        if self.origin().is_here() {
            // SAFETY: everything in the domain holds the device, and so has gone before.
            unsafe { (self.library().ibv_dealloc_pd)(self.pd()) };
        }
    }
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
