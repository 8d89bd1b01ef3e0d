//! Finds the plugin's background thread, and holds it, by standing in for `pthread_create`.
//!
//! In simulated time a host never leaves its interface alone, but in real time it does, while the
//! device and the other hosts run. A thread that stepped in then would work off the books.

use std::{
    ffi::{CStr, c_int, c_void},
    mem::{MaybeUninit, transmute},
    sync::{
        Mutex,
        atomic::{AtomicBool, Ordering::Relaxed},
        mpsc,
    },
    time::Duration,
};

use anyhow::{Result, ensure};

type Start = unsafe extern "C" fn(*mut c_void) -> *mut c_void;
type Create =
    unsafe extern "C" fn(*mut libc::pthread_t, *const libc::pthread_attr_t, Start, *mut c_void) -> c_int;
type Join = unsafe extern "C" fn(libc::pthread_t, *mut *mut c_void) -> c_int;

static HOLD: AtomicBool = AtomicBool::new(false);
/// The plugin's threads. One that is held starts when its sender is dropped.
static THREADS: Mutex<Vec<(libc::pthread_t, Option<mpsc::Sender<()>>)>> = Mutex::new(Vec::new());

/// Keeps each thread that the plugin creates from now on from starting, until it is joined.
pub fn hold() {
    HOLD.store(true, Relaxed);
}

/// The CPU time that the plugin's threads have taken.
pub fn cpu_time() -> Result<Duration> {
    let threads = THREADS.lock().expect("nothing panics with the lock");
    ensure!(!threads.is_empty(), "the plugin has no background thread");
    let time = |&(thread, _): &(libc::pthread_t, _)| {
        let (mut clock, mut time) = (0, libc::timespec { tv_sec: 0, tv_nsec: 0 });
        // SAFETY: the thread has not been joined, and both outputs are valid.
        let read = unsafe {
            libc::pthread_getcpuclockid(thread, &mut clock) == 0 && libc::clock_gettime(clock, &mut time) == 0
        };
        ensure!(read, "the plugin's background thread has ended");
        Ok(Duration::new(time.tv_sec as u64, time.tv_nsec as u32))
    };
    threads.iter().map(time).sum()
}

fn is_in_plugin(start: Start) -> bool {
    let mut info = MaybeUninit::uninit();
    // SAFETY: on success the loader has filled `info`, with a terminated name.
    unsafe {
        libc::dladdr(start as *const c_void, info.as_mut_ptr()) != 0
            && CStr::from_ptr(info.assume_init().dli_fname).to_string_lossy().contains(srd_launch::PLUGIN)
    }
}

struct Held {
    gate: mpsc::Receiver<()>,
    start: Start,
    argument: *mut c_void,
}

unsafe extern "C" fn wait_then_start(held: *mut c_void) -> *mut c_void {
    // SAFETY: `pthread_create` boxed the plugin's routine with its argument, for this thread alone.
    unsafe {
        let Held { gate, start, argument } = *Box::from_raw(held.cast());
        _ = gate.recv();
        start(argument)
    }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn pthread_create(
    thread: *mut libc::pthread_t,
    attributes: *const libc::pthread_attr_t,
    start: Start,
    argument: *mut c_void,
) -> c_int {
    // SAFETY: the C library defines the function with this type, and the caller keeps its contract.
    unsafe {
        let create =
            transmute::<*mut c_void, Create>(libc::dlsym(libc::RTLD_NEXT, c"pthread_create".as_ptr()));
        if !is_in_plugin(start) {
            return create(thread, attributes, start, argument);
        }
        let (key, gate) = mpsc::channel();
        let held = Box::into_raw(Box::new(Held { gate, start, argument }));
        let error = create(thread, attributes, wait_then_start, held.cast());
        if let (0, Ok(mut threads)) = (error, THREADS.lock()) {
            threads.push((*thread, HOLD.load(Relaxed).then_some(key)));
        }
        error
    }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn pthread_join(thread: libc::pthread_t, result: *mut *mut c_void) -> c_int {
    if let Ok(mut threads) = THREADS.lock() {
        threads.retain(|(known, _)| *known != thread);
    }
    // SAFETY: the C library defines the function with this type, and the caller keeps its contract.
    unsafe {
        transmute::<*mut c_void, Join>(libc::dlsym(libc::RTLD_NEXT, c"pthread_join".as_ptr()))(thread, result)
    }
}
