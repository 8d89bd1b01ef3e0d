//! Calls that take a descriptor, which may be a device's command descriptor.

use std::{
    ffi::{c_int, c_ulong, c_void},
    io, slice,
    sync::{
        Once,
        atomic::{AtomicU64, Ordering::Relaxed},
    },
};

use efa_fabric::{FABRIC_VARIABLE, HOST_VARIABLE, NicId};
use rustix::io::Errno;

use super::{describe_device, export, finish, interfaces};
use crate::{
    complain,
    kernel::Driver,
    process::{Process, placement},
};

unsafe extern "C-unwind" {
    fn __write(fd: c_int, buffer: *const c_void, length: usize) -> isize;
    fn __close(fd: c_int) -> c_int;
}

/// A bit for each command descriptor, so that other calls pass without a lock.
static COMMAND_FDS: [AtomicU64; 1 << 14] = [const { AtomicU64::new(0) }; 1 << 14];

fn flag(fd: c_int) -> Option<(&'static AtomicU64, u64)> {
    let fd = usize::try_from(fd).ok()?;
    Some((COMMAND_FDS.get(fd / 64)?, 1 << (fd % 64)))
}

fn is_command(fd: c_int) -> bool {
    flag(fd).is_some_and(|(word, bit)| word.load(Relaxed) & bit != 0) && is_marked(fd)
}

/// `dup2` and `close_range` close a descriptor unseen, after which its number may be any file's.
fn is_marked(fd: c_int) -> bool {
    // SAFETY: this changes nothing, and fails on a descriptor that is closed or has no position.
    unsafe { libc::lseek(fd, 0, libc::SEEK_CUR) == crate::nic::MARK as libc::off_t }
}

/// A child that inherited the descriptor may not use it.
fn with_driver<T>(call: impl FnOnce(&mut Driver) -> Result<T, Errno>) -> Result<T, Errno> {
    let process = Process::current().filter(|process| process.is_caller()).ok_or(Errno::ACCESS)?;
    call(&mut process.driver())
}

pub(super) fn open_device(index: usize) -> Result<c_int, Errno> {
    let placement = placement().ok_or(Errno::NOENT)?;
    let process = Process::join(placement).map_err(|error: io::Error| {
        complain(format_args!("cannot join the fabric in {}: {error}", placement.directory.display()));
        Errno::from_io_error(&error).unwrap_or(Errno::NODEV)
    })?;
    let fd = process.driver().open(NicId::new(placement.host, index))?;
    let (word, bit) = flag(fd).ok_or(Errno::MFILE)?;
    word.fetch_or(bit, Relaxed);
    Ok(fd)
}

fn close_device(fd: c_int) {
    if Process::current().is_none_or(Process::is_caller) {
        flag(fd).map(|(word, bit)| word.fetch_and(!bit, Relaxed));
        let _ = with_driver(|driver| driver.close(fd));
    }
}

/// Refusing netlink makes libibverbs list the devices under `SYSFS_PATH`.
fn refuses_socket(domain: c_int, protocol: c_int) -> bool {
    static CHECK: Once = Once::new();
    let Some(placement) =
        placement().filter(|_| (domain, protocol) == (libc::AF_NETLINK, libc::NETLINK_RDMA))
    else {
        return false;
    };
    CHECK.call_once(|| {
        if !placement.sysfs.is_dir() {
            let (host, directory) = (placement.host, placement.directory.display());
            complain(format_args!(
                "{directory} holds no fabric with a host {host}; check {FABRIC_VARIABLE} and {HOST_VARIABLE}"
            ));
        }
    });
    true
}

export!(write: (fd: c_int, buffer: *const c_void, length: usize) -> isize =
    if is_command(fd) && !buffer.is_null() {
        let message = slice::from_raw_parts(buffer.cast(), length);
        finish(with_driver(|driver| driver.write(fd, message)).map(std::thread::sleep).map(|()| length as isize))
    } else {
        __write(fd, buffer, length)
    }
);
export!(ioctl: (fd: c_int, request: c_ulong, argument: *mut c_void) -> c_int =
    if is_command(fd) {
        finish(with_driver(|driver| driver.ioctl(fd, request as u32, argument.cast())).map(|()| 0))
    } else {
        interfaces::ioctl(fd, request, argument)
    }
);
export!(close: (fd: c_int) -> c_int = {
    if is_command(fd) {
        close_device(fd);
    }
    __close(fd)
});
export!(fstat, fstat64: (fd: c_int, status: *mut libc::stat) -> c_int = {
    let nic = is_command(fd).then(|| with_driver(|driver| driver.nic_of(fd)).ok()).flatten();
    describe_device(libc::syscall(libc::SYS_fstat, fd, status) as c_int, status, nic.map(|nic| nic.index))
});
export!(__fxstat, __fxstat64: (_version: c_int, fd: c_int, status: *mut libc::stat) -> c_int = fstat(fd, status));
export!(socket: (domain: c_int, kind: c_int, protocol: c_int) -> c_int =
    if refuses_socket(domain, protocol) {
        finish(Err(Errno::PROTONOSUPPORT))
    } else {
        libc::syscall(libc::SYS_socket, domain, kind, protocol) as c_int
    }
);
