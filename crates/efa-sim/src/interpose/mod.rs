//! The calls that are taken over. Each one behaves as libc's unless it concerns the device.
//!
//! They are declared `C-unwind` because cancelling a thread unwinds through them. `mmap` is not
//! among them: UCX and Open MPI patch over it, so the command descriptor is a real memfd.

mod descriptors;
mod interfaces;
mod node;
mod paths;
mod threads;
mod ucx;

use std::ffi::c_int;

use rustix::io::Errno;

/// Turns an outcome into libc's convention.
fn finish<T: From<i8>>(outcome: Result<T, Errno>) -> T {
    outcome.unwrap_or_else(|error| {
        // SAFETY: libc returns the address of this thread's `errno`.
        unsafe { *libc::__errno_location() = error.raw_os_error() };
        T::from(-1)
    })
}

/// Makes a successful `stat` describe the character device of NIC `index`.
///
/// # Safety
/// If `outcome` is 0, `status` points to a `stat`.
unsafe fn describe_device(outcome: c_int, status: *mut libc::stat, index: Option<usize>) -> c_int {
    use efa_fabric::topology::{VERBS_MAJOR, VERBS_MINOR};
    if let (0, Some(index)) = (outcome, index) {
        // SAFETY: the caller's duty.
        let status = unsafe { &mut *status };
        status.st_mode = libc::S_IFCHR | 0o666;
        status.st_rdev = libc::makedev(VERBS_MAJOR, VERBS_MINOR + index as u32);
    }
    outcome
}

/// Exports `$target` under each of libc's names for it.
macro_rules! export {
    ($($name:ident),+ : $parameters:tt -> $result:ty = $target:expr) => {$(
        #[unsafe(no_mangle)]
        unsafe extern "C-unwind" fn $name $parameters -> $result {
            // SAFETY: the caller keeps the contract of libc's function, which is the target's.
            unsafe { $target }
        }
    )+};
}
use export;

/// The function of this name and type that ours hides. For use where `unsafe` is allowed.
macro_rules! next {
    ($name:literal, fn $parameters:tt -> $result:ty) => {{
        type Function = unsafe extern "C-unwind" fn $parameters -> $result;
        static NEXT: std::sync::OnceLock<Function> = std::sync::OnceLock::new();
        *NEXT.get_or_init(|| {
            std::mem::transmute::<*mut libc::c_void, Function>(libc::dlsym(libc::RTLD_NEXT, $name.as_ptr()))
        })
    }};
}
use next;
