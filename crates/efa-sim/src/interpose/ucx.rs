//! Steps the device from UCX's progress, since its thread starves beside spinning processes.

use std::{
    ffi::{CStr, c_int, c_uint, c_void},
    ptr,
    sync::{Mutex, OnceLock, PoisonError},
};

use super::export;
use crate::process::{Process, placement};

type Worker = *mut c_void;
type Status = i8;
type Callback = extern "C" fn(*mut c_void) -> c_uint;

const UNSUPPORTED: Status = -22;
const NO_CALLBACK: c_int = -1;
/// `UCS_CALLBACKQ_FLAG_FAST` where UCX has it.
const FAST: c_uint = 1;

struct Uct {
    create: unsafe extern "C" fn(*mut c_void, c_int, *mut Worker) -> Status,
    destroy: unsafe extern "C" fn(Worker),
    register: unsafe extern "C" fn(Worker, Callback, *mut c_void, c_uint, *mut c_int),
    unregister: unsafe extern "C" fn(Worker, *mut c_int),
}

/// The callback id of each worker, by its address.
static CALLBACKS: Mutex<Vec<(usize, c_int)>> = Mutex::new(Vec::new());

/// Stores the path of libuct, which wheels rename to `libuct-<hash>`, in `*found`.
unsafe extern "C" fn find_libuct(object: *mut libc::dl_phdr_info, _: usize, found: *mut c_void) -> c_int {
    // SAFETY: the loader passes a valid object, and `uct` passes a place for a pointer.
    unsafe {
        let path = CStr::from_ptr((*object).dlpi_name);
        let name = path.to_bytes().rsplit(|&byte| byte == b'/').next().unwrap_or_default();
        let matches = name.starts_with(b"libuct.") || name.starts_with(b"libuct-");
        if matches {
            *found.cast() = path.as_ptr();
        }
        matches.into()
    }
}

/// `RTLD_NEXT` would miss a UCX that was loaded locally, as Python does.
fn uct() -> Option<&'static Uct> {
    static UCT: OnceLock<Option<Uct>> = OnceLock::new();
    // SAFETY: the path is the loader's, the handle is never closed, and the types are those of `uct.h`.
    let load = || unsafe {
        unsafe fn symbol<T>(library: *mut c_void, name: &CStr) -> Option<T> {
            // SAFETY: the caller passes a live handle, and a function pointer type for `T`.
            unsafe {
                ptr::NonNull::new(libc::dlsym(library, name.as_ptr()))
                    .map(|address| std::mem::transmute_copy(&address))
            }
        }
        let mut path = ptr::null::<libc::c_char>();
        if libc::dl_iterate_phdr(Some(find_libuct), (&raw mut path).cast()) == 0 {
            return None;
        }
        let library = ptr::NonNull::new(libc::dlopen(path, libc::RTLD_LAZY | libc::RTLD_NOLOAD))?.as_ptr();
        Some(Uct {
            create: symbol(library, c"uct_worker_create")?,
            destroy: symbol(library, c"uct_worker_destroy")?,
            register: symbol(library, c"uct_worker_progress_register_safe")?,
            unregister: symbol(library, c"uct_worker_progress_unregister_safe")?,
        })
    };
    UCT.get_or_init(load).as_ref()
}

/// Reports progress while requests are on their way, so that a worker does not go to sleep on them.
extern "C" fn progress(_: *mut c_void) -> c_uint {
    Process::current().is_some_and(Process::assist).into()
}

/// The device may not be open yet, so this asks the fabric.
fn is_automatic() -> bool {
    static AUTOMATIC: OnceLock<bool> = OnceLock::new();
    let ask = || {
        efa_fabric::Fabric::current()
            .is_ok_and(|fabric| fabric.config().stepping == efa_fabric::Stepping::Automatic)
    };
    Process::current()
        .map_or_else(|| placement().is_some() && *AUTOMATIC.get_or_init(ask), Process::is_automatic)
}

export!(uct_worker_create: (context: *mut c_void, mode: c_int, worker: *mut Worker) -> Status = {
    let Some(uct) = uct() else { return UNSUPPORTED };
    let status = (uct.create)(context, mode, worker);
    if status == 0 && is_automatic() {
        let mut id = NO_CALLBACK;
        (uct.register)(*worker, progress, ptr::null_mut(), FAST, &raw mut id);
        CALLBACKS.lock().unwrap_or_else(PoisonError::into_inner).push((*worker as usize, id));
    }
    status
});
export!(uct_worker_destroy: (worker: Worker) -> () = {
    let Some(uct) = uct() else { return };
    let mut callbacks = CALLBACKS.lock().unwrap_or_else(PoisonError::into_inner);
    let callback = callbacks.extract_if(.., |(known, _)| *known == worker as usize).next();
    drop(callbacks);
    if let Some((_, mut id)) = callback {
        (uct.unregister)(worker, &raw mut id);
    }
    (uct.destroy)(worker);
});
