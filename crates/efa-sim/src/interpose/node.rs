//! Calls that name this node or look up another. See `efa_fabric::node`.

use std::{
    ffi::{CStr, CString, c_char, c_int},
    sync::OnceLock,
};

use efa_fabric::{node, topology};
use libc::{addrinfo, hostent, utsname};
use rustix::{fs::Access, io::Errno};

use super::{export, finish, next};
use crate::process::{Placement, placement, read_environment};

fn is_node(placement: &Placement, host: usize) -> bool {
    let boot_id = topology::sysfs_root(&placement.directory, host).join(node::BOOT_ID);
    rustix::fs::access(boot_id, Access::EXISTS).is_ok()
}

/// The name of this process's host, if that is a node of its own.
pub(super) fn own_name() -> Option<&'static CStr> {
    static NAME: OnceLock<Option<CString>> = OnceLock::new();
    // A UCX that the program links asks for the name and the boot id before our initialiser has run.
    read_environment();
    let placement = placement()?;
    let find =
        || CString::new(node::name(placement.host)).ok().filter(|_| is_node(placement, placement.host));
    NAME.get_or_init(find).as_deref()
}

/// Calls `look_up` with the address of the host that `name` names, or else with `name`.
///
/// # Safety
/// `name` is null or a C string.
unsafe fn resolved<T>(name: *const c_char, look_up: impl FnOnce(*const c_char) -> T) -> T {
    let address = || {
        let placement = placement().filter(|_| !name.is_null())?;
        // SAFETY: the caller's duty.
        let host = node::number(unsafe { CStr::from_ptr(name) }.to_str().ok()?)?;
        CString::new(node::address(host).to_string()).ok().filter(|_| is_node(placement, host.into()))
    };
    look_up(address().as_deref().map_or(name, CStr::as_ptr))
}

/// # Safety
/// `buffer` has room for `size` bytes.
unsafe fn copy_name(name: &CStr, buffer: *mut c_char, size: usize) -> c_int {
    let length = name.count_bytes() + 1;
    // SAFETY: no more than `size` bytes are written.
    unsafe { buffer.copy_from(name.as_ptr(), length.min(size)) };
    finish(if length <= size { Ok(0) } else { Err(Errno::NAMETOOLONG) })
}

export!(uname: (system: *mut utsname) -> c_int =
    match (libc::syscall(libc::SYS_uname, system) as c_int, own_name()) {
        (0, Some(name)) => copy_name(name, (*system).nodename.as_mut_ptr(), (*system).nodename.len()),
        (outcome, _) => outcome,
    }
);
export!(gethostname: (buffer: *mut c_char, size: usize) -> c_int =
    copy_name(own_name().unwrap_or(rustix::system::uname().nodename()), buffer, size)
);
export!(__gethostname_chk: (buffer: *mut c_char, size: usize, room: usize) -> c_int =
    gethostname(buffer, size.min(room))
);
export!(getaddrinfo: (name: *const c_char, service: *const c_char, hints: *const addrinfo, found: *mut *mut addrinfo) -> c_int = {
    let real = next!(c"getaddrinfo", fn(*const c_char, *const c_char, *const addrinfo, *mut *mut addrinfo) -> c_int);
    resolved(name, |name| real(name, service, hints, found))
});
export!(gethostbyname: (name: *const c_char) -> *mut hostent = {
    let real = next!(c"gethostbyname", fn(*const c_char) -> *mut hostent);
    resolved(name, |name| real(name))
});
