//! This process's share of the fabric, and what steps it.

use std::{
    env,
    fs::File,
    io,
    mem::MaybeUninit,
    os::fd::AsRawFd,
    path::PathBuf,
    ptr,
    sync::{
        Mutex, MutexGuard, Once, OnceLock, PoisonError,
        atomic::{AtomicBool, AtomicPtr, AtomicU32, AtomicUsize, Ordering::*},
    },
    thread,
    time::Duration,
};

use efa_fabric::{
    FABRIC_VARIABLE, HOST_VARIABLE, Stepping, THREAD_NAME, topology,
    wire::{Alarm, Shared, Tables},
};

use crate::{kernel::Driver, nic::Activity};

/// The thread's naps grow from the shortest, to the second while traffic is recent, to the last.
const NAPS: [Duration; 3] = [Duration::from_micros(20), Duration::from_millis(1), Duration::from_millis(10)];
/// Naps without traffic after which it is no longer recent.
const QUIET_NAPS: u32 = 200;
/// Steps by the application during one nap that show it needs no help.
const SPINNING: u32 = 16;
/// Idle steps after which a spinning process gives its core to the others.
const YIELD_AFTER: u32 = 32;
/// Yields with no step by hand between them, which show that the process waits for the device.
const WAITING: u32 = 16;

/// Where the environment puts this process.
pub struct Placement {
    pub directory: PathBuf,
    pub host: usize,
    /// What stands for `/sys`.
    pub sysfs: PathBuf,
}

static PLACEMENT: OnceLock<Placement> = OnceLock::new();
static CURRENT: AtomicPtr<Process> = AtomicPtr::new(ptr::null_mut());

#[used]
#[unsafe(link_section = ".init_array")]
static READ_ENVIRONMENT: extern "C" fn() = read_environment;

/// Runs once, when this library is initialised or when one that is initialised earlier needs it.
pub extern "C" fn read_environment() {
    static BEGUN: AtomicBool = AtomicBool::new(false);
    if BEGUN.swap(true, Relaxed) {
        return;
    }
    let Some(directory) = env::var_os(FABRIC_VARIABLE).map(PathBuf::from) else { return };
    let host = env::var_os(HOST_VARIABLE).unwrap_or("0".into());
    let Some(host) = host.to_str().and_then(|text| text.trim().parse().ok()) else {
        return crate::complain(format_args!("{HOST_VARIABLE} is {host:?}; set it to the number of a host"));
    };
    let sysfs = topology::sysfs_root(&directory, host);
    // SAFETY: preloaded libraries are initialised before the program can start a thread.
    unsafe { env::set_var("SYSFS_PATH", &sysfs) };
    let _ = PLACEMENT.set(Placement { directory, host, sysfs });
}

pub fn placement() -> Option<&'static Placement> {
    PLACEMENT.get()
}

pub struct Process {
    pub shared: &'static Shared,
    pid: u32,
    alive: File,
    driver: Mutex<Driver>,
    alarm: &'static Alarm,
    /// Steps that the application took, and how many of the last ones were idle.
    steps: AtomicU32,
    idle_steps: AtomicU32,
    traffic: AtomicBool,
    /// Yields since the last step by hand, and the requests that they have completed.
    yields: AtomicU32,
    unreported: AtomicUsize,
}

impl Process {
    /// This process, if it has opened a device.
    #[inline]
    pub fn current() -> Option<&'static Self> {
        // SAFETY: the pointer is null or comes from a leaked box.
        unsafe { CURRENT.load(Acquire).as_ref() }
    }

    /// Joins the fabric on first use.
    pub fn join(placement: &Placement) -> io::Result<&'static Self> {
        static JOINING: Mutex<()> = Mutex::new(());
        static HANDLERS: Once = Once::new();
        let _one_at_a_time = JOINING.lock();
        if let Some(process) = Self::current() {
            return Ok(process);
        }
        let shared: &Shared = Box::leak(Box::new(Shared::open(&placement.directory)?));
        let (me, alive) = Tables::lock(shared, None).join()?;
        let process: &Self = Box::leak(Box::new(Self {
            shared,
            pid: std::process::id(),
            alive,
            driver: Mutex::new(Driver::new(shared, me)?),
            alarm: shared.alarm(me),
            steps: AtomicU32::new(0),
            idle_steps: AtomicU32::new(0),
            traffic: AtomicBool::new(false),
            yields: AtomicU32::new(0),
            unreported: AtomicUsize::new(0),
        }));
        // Peers write into this process through /proc, which Yama allows only on request.
        let _ = rustix::process::set_ptracer(rustix::process::PTracer::Any);
        // SAFETY: the handlers are functions of a library that is never unloaded.
        HANDLERS.call_once(|| unsafe {
            libc::pthread_atfork(None, None, Some(leave_in_child));
            libc::atexit(settle_at_exit);
        });
        if process.is_automatic() {
            spawn_without_signals(|| process.run())?;
        }
        CURRENT.store(ptr::from_ref(process).cast_mut(), Release);
        Ok(process)
    }

    /// False in the child of a `vfork`, which shares the parent's memory.
    pub fn is_caller(&self) -> bool {
        self.pid == std::process::id()
    }

    pub fn is_automatic(&self) -> bool {
        self.shared.config.stepping == Stepping::Automatic
    }

    pub fn driver(&self) -> MutexGuard<'_, Driver> {
        self.driver.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// A step from the application's polling loop. Returns whether another step would do more.
    pub fn assist(&self) -> bool {
        self.steps.store(self.steps.load(Relaxed).wrapping_add(1), Relaxed);
        let Ok(activity) = self.driver.try_lock().map(|mut driver| driver.nic.step(Duration::ZERO)) else {
            thread::yield_now();
            return false;
        };
        let idle_steps = if activity.worked() { 0 } else { self.idle_steps.load(Relaxed).wrapping_add(1) };
        self.idle_steps.store(idle_steps, Relaxed);
        if idle_steps == 0 {
            self.traffic.store(true, Relaxed);
        } else if idle_steps.is_multiple_of(YIELD_AFTER) && self.shared.is_crowded() {
            thread::yield_now();
        }
        activity.moving
    }

    /// Under manual stepping, moves the device for a loop that only polls and yields. A loop that
    /// steps by hand never gets that far. Returns whether to give up the core, which such a wait
    /// keeps while there is work, so that one with a time limit ends the same way in every run.
    pub fn notice_yield(&self) -> bool {
        if self.is_automatic() {
            return true;
        }
        if self.yields.fetch_add(1, Relaxed) < WAITING {
            return false;
        }
        let Ok(mut driver) = self.driver.try_lock() else { return true };
        let one_entry = self.shared.config.wqe_rate.map_or(0, |rate| 1_000_000_000u64.div_ceil(rate));
        let activity = driver.nic.step(Duration::from_nanos(one_entry));
        self.unreported.fetch_add(activity.completed, Relaxed);
        !activity.worked()
    }

    /// Nothing tells the device of a doorbell write, so the thread looks, ever less often.
    fn run(&self) {
        let _ = rustix::thread::set_current_timer_slack(std::num::NonZero::new(5_000));
        let (mut nap, mut quiet_naps, mut steps) = (NAPS[0], 0, 0);
        loop {
            let (activity, has_queues) = self.look(quiet_naps == QUIET_NAPS);
            let earlier_steps = std::mem::replace(&mut steps, self.steps.load(Relaxed));
            let needed = steps.wrapping_sub(earlier_steps) < SPINNING;
            if activity.moving && needed {
                continue;
            }
            let traffic = self.traffic.swap(false, Relaxed) || activity.worked() || activity.waiting;
            quiet_naps = if traffic { 0 } else { quiet_naps.saturating_add(1) };
            let longest = NAPS[if quiet_naps < QUIET_NAPS { 1 } else { 2 }];
            nap = if activity.worked() && needed { NAPS[0] } else { longest.min(nap * 3 / 2) };
            if self.alarm.nap(has_queues.then_some(nap)) {
                (nap, quiet_naps) = (NAPS[0], 0);
            }
        }
    }

    fn look(&self, tidy: bool) -> (Activity, bool) {
        let nic = &mut self.driver().nic;
        let activity = nic.step(Duration::ZERO);
        nic.answer_late_arming();
        if tidy {
            nic.peers.close_foreign();
        }
        (activity, nic.has_queues())
    }
}

fn spawn_without_signals(body: impl FnOnce() + Send + 'static) -> io::Result<()> {
    let (mut all, mut before) = (MaybeUninit::uninit(), MaybeUninit::uninit());
    // SAFETY: each set is filled before it is read.
    unsafe {
        libc::sigfillset(all.as_mut_ptr());
        libc::pthread_sigmask(libc::SIG_SETMASK, all.as_ptr(), before.as_mut_ptr());
        let spawned = thread::Builder::new().name(THREAD_NAME.into()).spawn(body);
        libc::pthread_sigmask(libc::SIG_SETMASK, before.as_ptr(), ptr::null_mut());
        spawned.map(drop)
    }
}

/// A child has none of its parent's objects, and must not keep the parent alive in others' eyes.
extern "C" fn leave_in_child() {
    if let Some(parent) = Process::current() {
        CURRENT.store(ptr::null_mut(), Release);
        // SAFETY: the parent's state is leaked, so nothing uses or closes this descriptor again.
        unsafe { rustix::io::close(parent.alive.as_raw_fd()) };
    }
}

extern "C" fn settle_at_exit() {
    if let Some(process) = Process::current() {
        // The thread lets go soon, but the caller may itself be holding the lock.
        let attempt = || process.driver.try_lock().ok().or_else(|| (thread::sleep(NAPS[1]), None).1);
        if let Some(mut driver) = (0..100).find_map(|_| attempt()) {
            driver.nic.settle();
        }
    }
}

/// Lets device time pass and steps once. See `efa_fabric::Device`.
#[unsafe(no_mangle)]
extern "C" fn efa_sim_advance(nanoseconds: u64) -> usize {
    Process::current().map_or(0, |process| {
        let nic = &mut process.driver().nic;
        let completed = nic.step(Duration::from_nanos(nanoseconds)).completed;
        nic.answer_late_arming();
        process.yields.store(0, Relaxed);
        completed + process.unreported.swap(0, Relaxed)
    })
}

/// This and the next two are the calls of `efa_fabric::Detention`.
///
/// # Safety
/// `collect` takes `argument` and a `Detained`.
#[unsafe(no_mangle)]
unsafe extern "C" fn efa_sim_detain(collect: efa_fabric::Collect, argument: *mut std::ffi::c_void) {
    if let Some(process) = Process::current() {
        // SAFETY: the caller's promise.
        process.driver().nic.detain(|request| unsafe { collect(argument, (&raw const request).cast()) });
    }
}

#[unsafe(no_mangle)]
extern "C" fn efa_sim_deliver(ticket: usize) -> bool {
    Process::current().is_none_or(|process| process.driver().nic.deliver(ticket))
}

#[unsafe(no_mangle)]
extern "C" fn efa_sim_complete(ticket: usize) {
    if let Some(process) = Process::current() {
        process.driver().nic.complete(ticket);
    }
}
