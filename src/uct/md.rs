//! Memory domains: one per device, with its registrations.

use std::ffi::{CStr, CString, c_char, c_uint, c_void};
use std::os::unix::ffi::OsStrExt;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use rustc_hash::FxHashSet;
use uct_abi::MdOps;
use uct_abi::layout::*;
use uct_abi::sys::*;

use super::completion::fire;
use super::environment::Environment;
use super::lent_keys::LentKeys;
use super::plugin::Plugin;
use super::registration::Registration;
use super::status::{self, guard, run};
use super::{c_name, log, rdma_core};
use crate::efa::{Device, Error, Memory};
use crate::rate_limit::{RateLimit, Topic};

/// Bytes in a packed remote key.
pub const PACKED_KEY_LEN: usize = size_of::<u32>();

/// What a registration costs: a command to the device, and pinning each byte.
const REGISTRATION_COST: ucs_linear_func_t = ucs_linear_func_t { c: 16e-6, m: 0.06e-9 };
/// Ranks the device's name in UCX's topology as the `ib` component does.
const NAME_PRIORITY: c_uint = 20;

pub const OPS: MdOps = MdOps { close, query, mem_advise, mem_reg, mem_dereg, mkey_pack };

#[repr(C)]
pub struct Domain {
    base: Md,
    pub plugin: &'static Plugin,
    pub device: Arc<Device>,
    pub environment: Environment,
    pub lent_keys: Arc<LentKeys>,
    /// UCP has room for it.
    offered: bool,
    dmabuf: bool,
    errors: RateLimit,
    /// The handles of refused deregistrations. UCP drops such a handle, and other callers try again.
    refused: Mutex<FxHashSet<*mut Registration>>,
}

/// The name that `UCX_NET_DEVICES` takes for a device.
pub fn port_name(device: &str) -> String {
    format!("{device}:1")
}

impl Domain {
    /// # Safety
    /// `md` is an open domain of ours, and stays open during `'a`.
    pub unsafe fn of<'a>(md: *mut Md) -> &'a Self {
        // SAFETY: the caller's promise.
        unsafe { &*md.cast() }
    }

    pub fn port_name(&self) -> String {
        port_name(&self.device.info.name)
    }

    fn refused(&self) -> MutexGuard<'_, FxHashSet<*mut Registration>> {
        self.refused.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// The device's name and its PCI directory, as UCX's topology functions take them.
    pub fn pci_position(&self) -> Option<(CString, CString)> {
        let info = &self.device.info;
        Some((
            CString::new(info.name.as_str()).ok()?,
            CString::new(info.pci_path.as_ref()?.as_os_str().as_bytes()).ok()?,
        ))
    }
}

impl Drop for Domain {
    fn drop(&mut self) {
        // SAFETY: each is a box from `mem_reg`, and no handle is used once its domain has closed.
        self.refused().drain().for_each(|handle| drop(unsafe { Box::from_raw(handle) }));
    }
}

pub unsafe extern "C" fn open(
    component: *mut Component,
    name: *const c_char,
    _config: *const c_void,
    md: *mut *mut Md,
) -> ucs_status_t {
    run(|| {
        // SAFETY: UCX passes our component and a name.
        let (plugin, name) = unsafe { (Plugin::of(component), CStr::from_ptr(name).to_string_lossy()) };
        let library = rdma_core::library().map_err(|problem| Error { device: name.to_string(), problem });
        let device = library.and_then(|library| Device::open(library, &name)).map_err(status::logged)?;
        let (base, dmabuf) = (Md { ops: &plugin.md_ops, component }, device.registers_dmabuf());
        if !dmabuf && !device.info.cuda_addresses {
            tracing::debug!(
                "{name}: GPU memory goes through the host, as the driver has neither dmabuf nor GPUDirect"
            );
        }
        let environment = plugin.environment()?;
        let offered = plugin.nics.offer(&device, &environment);
        if !offered {
            tracing::info!(
                "{name}: left to UCX's own transports, as UCP has no room for a second domain on it"
            );
        }
        let domain = Domain {
            base,
            plugin,
            device,
            environment,
            lent_keys: Arc::default(),
            offered,
            dmabuf,
            errors: RateLimit::default(),
            refused: Mutex::default(),
        };
        // SAFETY: UCX passes an output.
        unsafe { *md = Box::into_raw(Box::new(domain)).cast() };
        Ok(UCS_OK)
    })
}

unsafe extern "C" fn close(md: *mut Md) {
    // SAFETY: `open` boxed it, and UCX is done with it.
    guard((), || drop(unsafe { Box::from_raw(md.cast::<Domain>()) }));
}

pub unsafe extern "C" fn query_devices(
    md: *mut Md,
    devices: *mut *mut DeviceResource,
    count: *mut c_uint,
) -> ucs_status_t {
    // SAFETY: UCX passes our domain and two outputs, and the topology copies the strings.
    run(|| unsafe {
        let domain = Domain::of(md);
        let locate = domain.plugin.host.functions.ucs_topo_get_sysfs_dev;
        let position =
            domain.pci_position().map(|(name, path)| locate(name.as_ptr(), path.as_ptr(), NAME_PRIORITY));
        let sys_device = position.unwrap_or(ucs_sys_device_t::MAX);
        let device =
            DeviceResource { name: c_name(&domain.port_name()), kind: UCT_DEVICE_TYPE_NET, sys_device };
        domain.plugin.hand_over(Vec::from_iter(domain.offered.then_some(device)), devices, count)
    })
}

unsafe extern "C" fn query(md: *mut Md, attr: *mut MdAttr) -> ucs_status_t {
    run(|| {
        // SAFETY: UCX passes our domain, and its whole attributes, which start as `MdAttr` does.
        let (domain, attr) = unsafe {
            (Domain::of(md).plugin.host.functions.uct_md_base_md_query)(attr);
            Domain::of(md).plugin.host.require_registrable_memory(attr);
            (Domain::of(md), &mut *attr)
        };
        let info = &domain.device.info;
        let flags = UCT_MD_FLAG_REG
            | UCT_MD_FLAG_NEED_MEMH
            | UCT_MD_FLAG_NEED_RKEY
            | UCT_MD_FLAG_INVALIDATE
            | UCT_MD_FLAG_ADVISE;
        attr.flags = u64::from(flags | if domain.dmabuf { UCT_MD_FLAG_REG_DMABUF } else { 0 })
            | MD_FLAG_INVALIDATE_RMA;
        // It allocates nothing, but callers take this for the largest buffer that they may use.
        attr.max_alloc = u64::MAX;
        attr.access_mem_types = 1 << UCS_MEMORY_TYPE_HOST;
        attr.reg_mem_types =
            1 << UCS_MEMORY_TYPE_HOST | u64::from(info.cuda_addresses) << UCS_MEMORY_TYPE_CUDA;
        attr.cache_mem_types = domain.plugin.host.release.memory_types();
        attr.reg_cost = REGISTRATION_COST;
        attr.rkey_packed_size = PACKED_KEY_LEN;
        if let Some(cpus) = info.local_cpus() {
            attr.local_cpus = std::array::from_fn(|index| cpus.get(index).copied().unwrap_or(0));
        }
        Ok(UCS_OK)
    })
}

/// Registered pages are pinned, so there is nothing to prefetch.
extern "C" fn mem_advise(
    _md: *mut Md,
    _memh: uct_mem_h,
    _address: *mut c_void,
    _length: usize,
    _advice: c_uint,
) -> ucs_status_t {
    UCS_OK
}

unsafe extern "C" fn mem_reg(
    md: *mut Md,
    address: *mut c_void,
    length: usize,
    params: *const RegParams,
    memh: *mut uct_mem_h,
) -> ucs_status_t {
    run(|| {
        // SAFETY: UCX passes our domain, and parameters of which the mask says which are set.
        let (domain, flags, dmabuf) = unsafe {
            let has = |field| (*params).field_mask & field != 0;
            let offset = if has(RegParams::DMABUF_OFFSET) { (*params).dmabuf_offset as u64 } else { 0 };
            let fd = has(RegParams::DMABUF_FD)
                .then(|| (*params).dmabuf_fd)
                .filter(|&fd| fd != UCT_DMABUF_FD_INVALID);
            (
                Domain::of(md),
                if has(RegParams::FLAGS) { (*params).flags as u32 } else { 0 },
                fd.map(|fd| (fd, offset)),
            )
        };
        let (memory, hidden) =
            (Memory { address: address as u64, length, dmabuf }, flags & UCT_MD_MEM_FLAG_HIDE_ERRORS != 0);
        // SAFETY: an application that registers memory with UCX lets the holders of its key reach it.
        let registration = unsafe { Registration::new(domain, memory, flags) }.map_err(|error| {
            log::limited(
                &domain.errors,
                Topic::Registration,
                if hidden { UCS_LOG_LEVEL_DIAG } else { UCS_LOG_LEVEL_ERROR },
                &error,
            );
            status::of_problem(&error.problem)
        })?;
        // SAFETY: UCX passes an output.
        unsafe { *memh = Box::into_raw(Box::new(registration)).cast() };
        Ok(UCS_OK)
    })
}

/// Each registration is a region of its own, so deregistering it is all that invalidation takes.
/// That happens even where UCT has the call refused, since a key must not outlive its buffer.
unsafe extern "C" fn mem_dereg(md: *mut Md, params: *const DeregParams) -> ucs_status_t {
    // SAFETY: UCX passes our domain, the mask says which parameters are set, and a handle is a box
    // from `mem_reg` that nothing else uses during this call.
    run(|| unsafe {
        let has = |field| (*params).field_mask & field != 0;
        let handle = has(DeregParams::MEMH).then(|| (*params).memh.cast::<Registration>());
        let handle = handle.filter(|pointer| !pointer.is_null()).ok_or(UCS_ERR_INVALID_PARAM)?;
        (*handle).revoke(Domain::of(md));
        let mut completion = None;
        if has(DeregParams::FLAGS) && (*params).flags & DeregParams::FLAG_INVALIDATE != 0 {
            completion = has(DeregParams::COMPLETION).then(|| (*params).comp).filter(|comp| !comp.is_null());
            if completion.is_none() || !(*handle).is_revocable() {
                Domain::of(md).refused().insert(handle);
                return Err(if (*handle).is_remote() { UCS_ERR_INVALID_PARAM } else { UCS_ERR_UNSUPPORTED });
            }
        }
        Domain::of(md).refused().remove(&handle);
        drop(Box::from_raw(handle));
        // It is on the caller's stack, so it fires before we return.
        if let Some(completion) = completion {
            fire(completion, UCS_OK);
        }
        Ok(UCS_OK)
    })
}

unsafe extern "C" fn mkey_pack(
    _md: *mut Md,
    memh: uct_mem_h,
    _address: *mut c_void,
    _length: usize,
    params: *const PackParams,
    packed: *mut c_void,
) -> ucs_status_t {
    // SAFETY: a handle is a box from `mem_reg`, and the buffer has the size that `query` gave.
    run(|| unsafe {
        let registration = memh.cast::<Registration>().as_ref().ok_or(UCS_ERR_INVALID_PARAM)?;
        let flags = if (*params).field_mask & PackParams::FLAGS != 0 { (*params).flags } else { 0 };
        if flags & PackParams::FLAG_EXPORT != 0 {
            return Err(UCS_ERR_UNSUPPORTED);
        }
        let key = registration.pack(flags & PackParams::FLAG_INVALIDATE_RMA != 0);
        packed.cast::<[u8; PACKED_KEY_LEN]>().write(key.to_le_bytes());
        Ok(UCS_OK)
    })
}
