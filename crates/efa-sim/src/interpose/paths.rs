//! Calls that take a path: `/dev/infiniband`, the parts of `/sys` that UCX reads without regard to
//! `SYSFS_PATH`, and what tells one node from another.

use std::{
    ffi::{CStr, CString, OsStr, c_char, c_int, c_void},
    os::unix::ffi::OsStrExt,
};

use efa_fabric::{node, topology::PCI_DOMAIN};
use libc::{AT_FDCWD, mode_t};

use super::{describe_device, descriptors, export, finish, next, node::own_name};
use crate::process::placement;

unsafe extern "C-unwind" {
    fn openat(directory: c_int, path: *const c_char, flags: c_int, ...) -> c_int;
}

/// A path that belongs to the fabric.
struct Redirect {
    /// A real file that stands for it.
    path: CString,
    /// The NIC, if it is a device node.
    device: Option<usize>,
}

fn is_mock_sysfs(below_sys: &[u8]) -> bool {
    let in_domain = |prefix: &[u8]| {
        below_sys.strip_prefix(prefix).is_some_and(|rest| rest.starts_with(PCI_DOMAIN.as_bytes()))
    };
    below_sys.starts_with(b"class/infiniband") || in_domain(b"bus/pci/devices/") || in_domain(b"devices/pci")
}

fn node_file(path: &[u8]) -> Option<&'static str> {
    let file = match path {
        b"/proc/sys/kernel/random/boot_id" => node::BOOT_ID,
        b"/sys/class/net" | b"/sys/class/net/" => node::INTERFACES,
        _ => return None,
    };
    own_name().map(|_| file)
}

/// # Safety
/// `path` is null or a C string.
unsafe fn redirect(path: *const c_char) -> Option<Redirect> {
    // SAFETY: the caller's duty.
    let path = (!path.is_null()).then(|| unsafe { CStr::from_ptr(path) })?.to_bytes();
    let of_node = node_file(path);
    let sysfs = &placement()?.sysfs;
    let (real, device) = if let Some(node) = path.strip_prefix(b"/dev/infiniband/") {
        // UCX doubles the slash.
        let index: usize =
            str::from_utf8(node).ok()?.trim_start_matches('/').strip_prefix("uverbs")?.parse().ok()?;
        (sysfs.join(format!("class/infiniband_verbs/uverbs{index}/dev")), Some(index))
    } else if let Some(file) = of_node {
        (sysfs.join(file), None)
    } else {
        (sysfs.join(OsStr::from_bytes(path.strip_prefix(b"/sys/").filter(|rest| is_mock_sysfs(rest))?)), None)
    };
    Some(Redirect { path: CString::new(real.as_os_str().as_bytes()).ok()?, device })
}

/// Calls `call` with the real path and, for a device node, the NIC.
///
/// # Safety
/// `path` is null or a C string.
unsafe fn redirected<T>(path: *const c_char, call: impl FnOnce(*const c_char, Option<usize>) -> T) -> T {
    // SAFETY: the caller's duty.
    match unsafe { redirect(path) } {
        Some(redirect) => call(redirect.path.as_ptr(), redirect.device),
        None => call(path, None),
    }
}

export!(open, open64: (path: *const c_char, flags: c_int, mode: mode_t) -> c_int =
    redirected(path, |path, device| match device {
        Some(index) if libc::faccessat(AT_FDCWD, path, libc::F_OK, 0) == 0 => finish(descriptors::open_device(index)),
        _ => openat(AT_FDCWD, path, flags, mode),
    })
);
export!(__open_2, __open64_2: (path: *const c_char, flags: c_int) -> c_int = open(path, flags, 0));
export!(access: (path: *const c_char, mode: c_int) -> c_int =
    redirected(path, |path, _| libc::faccessat(AT_FDCWD, path, mode, 0))
);
export!(stat, stat64: (path: *const c_char, status: *mut libc::stat) -> c_int =
    redirected(path, |path, device| describe_device(libc::fstatat(AT_FDCWD, path, status, 0), status, device))
);
export!(__xstat, __xstat64: (_version: c_int, path: *const c_char, status: *mut libc::stat) -> c_int = stat(path, status));
export!(scandir, scandir64: (path: *const c_char, entries: *mut c_void, filter: *const c_void, order: *const c_void) -> c_int = {
    let real = next!(c"scandir64", fn(*const c_char, *mut c_void, *const c_void, *const c_void) -> c_int);
    redirected(path, |path, _| real(path, entries, filter, order))
});
export!(realpath: (path: *const c_char, resolved: *mut c_char) -> *mut c_char =
    resolve(path, resolved, libc::PATH_MAX as usize)
);
export!(__realpath_chk: (path: *const c_char, resolved: *mut c_char, size: usize) -> *mut c_char =
    resolve(path, resolved, size)
);

/// UCX measures PCI distance on resolved paths, which have to start with `/sys/devices`.
///
/// # Safety
/// As for `__realpath_chk`.
unsafe fn resolve(path: *const c_char, resolved: *mut c_char, size: usize) -> *mut c_char {
    // SAFETY: the caller's duty, and glibc's signature. The result is a writable C string, and only gets shorter.
    unsafe {
        let next = next!(c"__realpath_chk", fn(*const c_char, *mut c_char, usize) -> *mut c_char);
        redirected(path, |real, _| {
            let result = next(real, resolved, size);
            if let Some(placement) = placement().filter(|_| real != path && !result.is_null()) {
                let found = CStr::from_ptr(result).to_bytes_with_nul();
                if let Some(rest) = found.strip_prefix(placement.sysfs.as_os_str().as_bytes()) {
                    let shown = [b"/sys", rest].concat();
                    result.copy_from(shown.as_ptr().cast(), shown.len());
                }
            }
            result
        })
    }
}
