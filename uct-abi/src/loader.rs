//! Finds libraries that are already in the process, however they were named and loaded.

use std::ffi::{CStr, OsStr, c_int, c_void};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::ptr::NonNull;

use libloading::os::unix::{Library, RTLD_LAZY};

/// The loaded files named `<stem>.…` or, as wheels and bundles rename them, `<stem>-…`.
pub fn loaded(stem: &str) -> Vec<PathBuf> {
    unsafe extern "C" fn collect(info: *mut libc::dl_phdr_info, _size: usize, paths: *mut c_void) -> c_int {
        // SAFETY: the loader passes a valid record, and `paths` is the vector below.
        unsafe { (*paths.cast::<Vec<PathBuf>>()).extend(path_from((*info).dlpi_name)) };
        0
    }
    let mut paths = Vec::<PathBuf>::new();
    // SAFETY: the callback only appends to `paths`, which outlives the call.
    unsafe { libc::dl_iterate_phdr(Some(collect), (&raw mut paths).cast()) };
    paths.retain(|path| {
        let rest = path.file_name().and_then(|name| name.as_bytes().strip_prefix(stem.as_bytes()));
        matches!(rest, Some([b'.' | b'-', ..]))
    });
    paths
}

/// Opens a library that is already loaded. Lookups on it also reach the libraries that it needs.
pub fn reopen(path: &OsStr) -> Option<Library> {
    // SAFETY: with RTLD_NOLOAD nothing is loaded, so no initialiser runs.
    unsafe { Library::open(Some(path), RTLD_LAZY | libc::RTLD_NOLOAD) }.ok()
}

/// Has what is loaded later bind to the library at `address`, and to those that it needs, in place of
/// `bundled`. That one is first bound to its own dependencies, which would otherwise crash at exit.
///
/// # Safety
/// The initialisers of `bundled` are safe to run.
pub unsafe fn supplant(bundled: &Path, address: *const c_void) {
    // SAFETY: the caller's promise, and with RTLD_NOLOAD nothing else is loaded.
    unsafe {
        std::mem::forget(Library::open(Some(bundled), libc::RTLD_NOW));
        let flags = RTLD_LAZY | libc::RTLD_NOLOAD | libc::RTLD_GLOBAL;
        drop(path_at(address).map(|path| Library::open(Some(path), flags)));
    }
}

/// The address of a symbol.
pub fn symbol(library: &Library, name: &str) -> Option<NonNull<c_void>> {
    // SAFETY: the address is not used here.
    NonNull::new(*unsafe { library.get::<*mut c_void>(name.as_bytes()) }.ok()?)
}

/// The address of a variable. An executable that uses one holds the live copy of it.
pub fn variable(library: &Library, name: &str) -> Option<NonNull<c_void>> {
    // SAFETY: getauxval has no preconditions.
    let executable = object_at(unsafe { libc::getauxval(libc::AT_PHDR) } as *const c_void)?.dli_fbase;
    let in_executable =
        |address: &NonNull<c_void>| object_at(address.as_ptr()).is_some_and(|it| it.dli_fbase == executable);
    symbol(&Library::this(), name).filter(in_executable).or_else(|| symbol(library, name))
}

/// The file that `address` was loaded from.
pub fn path_at(address: *const c_void) -> Option<PathBuf> {
    // SAFETY: dladdr gives a string that lasts while the file is loaded.
    unsafe { path_from(object_at(address)?.dli_fname) }
}

fn object_at(address: *const c_void) -> Option<libc::Dl_info> {
    let mut info = std::mem::MaybeUninit::uninit();
    // SAFETY: dladdr takes any address, and fills `info` when it succeeds.
    unsafe { (libc::dladdr(address, info.as_mut_ptr()) != 0).then(|| info.assume_init()) }
}

/// # Safety
/// `name` is null or a C string.
unsafe fn path_from(name: *const libc::c_char) -> Option<PathBuf> {
    // SAFETY: the caller's promise.
    (!name.is_null()).then(|| OsStr::from_bytes(unsafe { CStr::from_ptr(name) }.to_bytes()).into())
}
