//! A mock GPU: memory that the CPU cannot touch, and a UCT component that tells UCP about it.
//!
//! The memory is a memfd, which stands for a dmabuf, mapped without access. The component is UCX's
//! loopback one under another name, with a memory domain that recognises such memory.

use super::{Buffer, Status, fabric, sys, uct};
use std::ffi::{CStr, CString, c_char, c_uint, c_void};
use std::fs::File;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, RawFd};
use std::os::unix::fs::FileExt;
use std::sync::{Mutex, OnceLock};
use std::{mem, ops::Range, ptr};
use uct_abi::layout::{Component, DeviceResource, IfaceConfig, IfaceOpen, Md, MdAttr, Transport};
use uct_abi::sys as abi;

const NO_FILE: RawFd = -1;
const ALIGNMENT: usize = 64 << 10;
const MEMORY_TYPE: sys::ucs_memory_type_t = sys::UCS_MEMORY_TYPE_CUDA;

/// Each allocation's addresses, file and GPU.
static ALLOCATIONS: Mutex<Vec<(Range<usize>, RawFd, sys::ucs_sys_device_t)>> = Mutex::new(Vec::new());

pub struct GpuMemory {
    pub buffer: Buffer,
    file: File,
}

impl GpuMemory {
    /// A copy of `bytes` on the GPU with this number.
    pub fn new(gpu: usize, bytes: &[u8]) -> Self {
        let file = File::from(rustix::fs::memfd_create("mock-gpu", rustix::fs::MemfdFlags::CLOEXEC).unwrap());
        file.set_len((bytes.len() + ALIGNMENT) as u64).unwrap();
        file.write_all_at(bytes, 0).unwrap();
        let mapping = Buffer::inaccessible(file.as_fd(), bytes.len() + ALIGNMENT);
        // A dmabuf's addresses are only names, so they can be aligned like a GPU's.
        let skip =
            if fabric().config().gpu_by_address { 0 } else { mapping.as_ptr().align_offset(ALIGNMENT) };
        let buffer = mapping.part(skip..skip + bytes.len());
        let (pci_address, mut device) = (CString::new(efa_fabric::topology::gpu_address(gpu)).unwrap(), 0);
        // SAFETY: a C string and an output.
        let found = unsafe {
            ucx_client::load().unwrap().ucs_topo_find_device_by_bdf_name(pci_address.as_ptr(), &mut device)
        };
        assert_eq!(found, Status::OK);
        let start = buffer.address() as usize;
        ALLOCATIONS.lock().unwrap().push((start..start + bytes.len(), file.as_raw_fd(), device));
        Self { buffer, file }
    }

    pub fn dmabuf(&self) -> BorrowedFd<'_> {
        self.file.as_fd()
    }

    /// Copies the memory to the host.
    pub fn to_vec(&self) -> Vec<u8> {
        let mut bytes = vec![0; self.buffer.size()];
        self.file.read_exact_at(&mut bytes, 0).unwrap();
        bytes
    }
}

impl Drop for GpuMemory {
    fn drop(&mut self) {
        ALLOCATIONS.lock().unwrap().retain(|allocation| allocation.1 != self.file.as_raw_fd());
    }
}

/// GPU memory that no NIC may register, which UCP therefore has to copy. Unlike the other kind, the
/// component's transport can reach it, so this comes before any context.
pub fn unregistrable(bytes: &[u8]) -> Buffer {
    let buffer = Buffer::from_bytes(bytes);
    let start = buffer.address() as usize;
    ALLOCATIONS.lock().unwrap().push((start..start + bytes.len(), NO_FILE, u8::MAX));
    buffer
}

/// The settings under which UCP uses the component.
pub fn enable(setup: super::Setup) -> super::Setup {
    setup.set("UCX_TLS", "srd,mock_gpu").set("UCX_MEMTYPE_CACHE", "n")
}

fn c_name<const N: usize>(name: &str) -> [c_char; N] {
    std::array::from_fn(|index| name.as_bytes().get(index).map_or(0, |&byte| byte as c_char))
}

/// # Safety
/// `F` is the type of UCX's function `name`.
unsafe fn function<F: Copy>(name: &CStr) -> F {
    // SAFETY: the caller's promise.
    unsafe { ucx_client::symbol(name) }.unwrap()
}

/// Adds the component to this process's UCX.
pub fn load() {
    let loopback = uct::components().unwrap().into_iter().find(|component| component.name == "self").unwrap();
    // SAFETY: the copies are leaked, and registration links their list entries afresh.
    unsafe {
        let original = loopback.raw.cast::<Component>();
        let first_transport = (*original).tl_list.next.byte_sub(mem::offset_of!(Transport, list));
        LOOPBACK_OPEN.get_or_init(|| (*first_transport.cast::<Transport>()).iface_open);
        let transport = Transport {
            name: c_name("mock_gpu"),
            query_devices,
            iface_open,
            ..first_transport.cast::<Transport>().read()
        };
        let component =
            Box::into_raw(Box::new(Component { name: c_name("mock_gpu"), md_open, ..original.read() }));
        let head = &raw mut (*component).tl_list;
        ((*head).prev, (*head).next) = (head, head);
        function::<unsafe extern "C" fn(*mut Component)>(c"uct_component_register")(component);
        function::<unsafe extern "C" fn(*mut Component, *mut Transport)>(c"uct_tl_register")(
            component,
            Box::into_raw(Box::new(transport)),
        );
    }
}

static LOOPBACK_OPEN: OnceLock<IfaceOpen> = OnceLock::new();

/// The loopback interface, with the short get by which UCP copies from a GPU.
unsafe extern "C" fn iface_open(
    md: *mut Md,
    worker: abi::uct_worker_h,
    params: *const abi::uct_iface_params_t,
    config: *const IfaceConfig,
    iface: *mut abi::uct_iface_h,
) -> i8 {
    unsafe extern "C" fn get_short(
        _: abi::uct_ep_h,
        into: *mut c_void,
        length: c_uint,
        from: u64,
        _: usize,
    ) -> i8 {
        // SAFETY: UCP passes a buffer, and memory of the kind that the CPU can read.
        unsafe { into.copy_from(from as *const c_void, length as usize) };
        Status::OK.0
    }
    // SAFETY: UCX's own arguments, and an interface starts with its operations.
    unsafe {
        assert_eq!(LOOPBACK_OPEN.get().unwrap()(md, worker, params, config, iface), Status::OK.0);
        (**iface).ops.ep_get_short = Some(get_short);
    }
    Status::OK.0
}

/// UCP keeps a domain only if it has a device.
unsafe extern "C" fn query_devices(_: *mut Md, devices: *mut *mut DeviceResource, count: *mut c_uint) -> i8 {
    let device = DeviceResource { name: c_name("gpu"), kind: sys::UCT_DEVICE_TYPE_ACC, sys_device: u8::MAX };
    // SAFETY: two outputs. UCX frees the array, and the box comes from `malloc`.
    unsafe { (*devices, *count) = (Box::into_raw(Box::new(device)), 1) };
    Status::OK.0
}

#[repr(C)]
struct Domain {
    md: Md,
    ops: [*const (); 16],
}

unsafe extern "C" fn md_open(
    component: *mut Component,
    _: *const c_char,
    _: *const c_void,
    md: *mut *mut Md,
) -> i8 {
    extern "C" fn unsupported() -> Status {
        Status::UNSUPPORTED
    }
    extern "C" fn close(_: Box<Domain>) {}
    extern "C" fn done() -> Status {
        Status::OK
    }
    extern "C" fn register(
        md: usize,
        _: usize,
        _: usize,
        _: usize,
        handle: &mut mem::MaybeUninit<usize>,
    ) -> Status {
        handle.write(md);
        Status::OK
    }
    let mut ops = [unsupported as *const (); 16];
    (ops[0], ops[1], ops[7]) = (close as *const (), query as *const (), query_memory as *const ());
    (ops[5], ops[6], ops[8]) = (register as *const (), done as *const (), done as *const ());
    let domain = Box::leak(Box::new(Domain { md: Md { ops: ptr::null(), component }, ops }));
    domain.md.ops = domain.ops.as_ptr().cast();
    // SAFETY: an output.
    unsafe { *md = ptr::from_mut(domain).cast() };
    Status::OK.0
}

unsafe extern "C" fn query(_: *mut Md, attr: *mut MdAttr) -> Status {
    // SAFETY: UCX's own attributes, filled by its own function.
    unsafe {
        function::<unsafe extern "C" fn(*mut MdAttr)>(c"uct_md_base_md_query")(attr);
        (*attr).access_mem_types = 0;
        if ALLOCATIONS.lock().unwrap().iter().any(|allocation| allocation.1 == NO_FILE) {
            // As `cuda_copy` does. The loopback transport adds its key of 0 to each address.
            (*attr).flags = (sys::UCT_MD_FLAG_REG | sys::UCT_MD_FLAG_NEED_RKEY).into();
            (*attr).reg_mem_types = 1 << MEMORY_TYPE | 1 << sys::UCS_MEMORY_TYPE_HOST;
            (*attr).access_mem_types = 1 << MEMORY_TYPE;
            (*attr).cache_mem_types = (*attr).reg_mem_types;
        }
        (*attr).detect_mem_types = 1 << MEMORY_TYPE;
        (*attr).dmabuf_mem_types = if fabric().config().gpu_by_address { 0 } else { 1 << MEMORY_TYPE };
    }
    Status::OK
}

/// `uct_md_mem_attr_v2_t`.
#[repr(C)]
struct MemoryAttr {
    first: sys::uct_md_mem_attr,
    flags: u8,
}

unsafe extern "C" fn query_memory(_: *mut Md, address: usize, _: usize, attr: *mut MemoryAttr) -> Status {
    const FLAGS_FIELD: u64 = 1 << 6;
    let allocations = ALLOCATIONS.lock().unwrap();
    let Some((range, fd, device)) = allocations.iter().find(|allocation| allocation.0.contains(&address))
    else {
        return Status::INVALID_ADDR;
    };
    // SAFETY: the flags exist if the mask asks for them, and UCP closes the descriptor.
    unsafe {
        let field_mask = (*attr).first.field_mask;
        let wants_fd = field_mask & u64::from(sys::UCT_MD_MEM_ATTR_FIELD_DMABUF_FD) != 0;
        (*attr).first = sys::uct_md_mem_attr {
            field_mask,
            mem_type: MEMORY_TYPE,
            sys_dev: *device,
            base_address: range.start as *mut c_void,
            alloc_length: range.len(),
            dmabuf_fd: if wants_fd { libc::dup(*fd) } else { -1 },
            dmabuf_offset: address - range.start,
        };
        if field_mask & FLAGS_FIELD != 0 {
            (*attr).flags = if *fd == NO_FILE { 0 } else { sys::UCS_MEM_FLAG_REGISTRABLE as u8 };
        }
    }
    Status::OK
}
