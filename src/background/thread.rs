//! The thread's life: it starts with the first interface and ends with the last, takes no signal,
//! and is never in the middle of a visit when the process forks or exits.

use std::cell::Cell;
use std::io::{self, Write};
use std::mem::{ManuallyDrop, MaybeUninit};
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::{Arc, Mutex, MutexGuard, Once, PoisonError};
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use rustix::event::epoll::{self, EventData, EventFlags};
use rustix::event::{EventfdFlags, eventfd};
use rustix::thread::{MembarrierCommand, membarrier, membarrier_query};

use super::roster::{Call, LOOK_PERIOD, Roster, Ward};
use crate::efa::Alarm;

/// What the thread's own bell and alarm give as their event. No ward has this key.
const BELL: u64 = u64::MAX;
/// The time slice that the thread asks for. A short one lets it in ahead of a rank that computes.
const SLICE: Duration = Duration::from_micros(100);

/// While owners take its looks, it still wakes this often to see what they have left to tidy.
const LONGEST_SLEEP: Duration = Duration::from_secs(1);

/// The thread holds this while it works.
static PROCESS: Mutex<Process> = Mutex::new(Process { roster: Roster::new(), thread: None });

thread_local! {
    static IS_BACKGROUND: Cell<bool> = const { Cell::new(false) };
    /// It has no destructor, so that an exit handler can still fork.
    static HELD_FOR_FORK: Cell<Option<ManuallyDrop<MutexGuard<'static, Process>>>> = const { Cell::new(None) };
}

struct Process {
    roster: Roster,
    thread: Option<(Arc<Signals>, JoinHandle<()>)>,
}

/// How others reach the thread.
struct Signals {
    poller: OwnedFd,
    bell: OwnedFd,
    /// Calls it for the next look.
    alarm: Alarm,
    /// It will not look at any ward unless the bell rings.
    asleep: AtomicBool,
    stopped: AtomicBool,
}

/// An interface's place on the roster. Once this is dropped, the thread keeps off it.
pub struct Enrolment {
    key: usize,
    signals: Option<Arc<Signals>>,
}

/// Whether the kernel has the barrier that the lock rests on.
pub fn is_available() -> bool {
    membarrier_query().contains_command(MembarrierCommand::PrivateExpedited)
}

/// Whether the caller is the background thread.
pub fn is_this_thread() -> bool {
    IS_BACKGROUND.get()
}

/// For an owner that polls: spares the thread its next look, if nothing would come of that. Returns when
/// to call again.
pub fn look_instead(now: Instant) -> Instant {
    match PROCESS.try_lock().as_deref_mut() {
        Ok(Process { roster, thread: Some((signals, _)) }) => roster.look_instead(now, &signals.alarm),
        Ok(_) => now + LOOK_PERIOD,
        Err(_) => now,
    }
}

fn process() -> MutexGuard<'static, Process> {
    PROCESS.lock().unwrap_or_else(PoisonError::into_inner)
}

impl Enrolment {
    /// A ward that wants no care is enrolled too, so that a fork locks it.
    ///
    /// # Safety
    /// `ward` stays where it is until the enrolment is dropped, which a forked child never does.
    pub unsafe fn new(ward: *const dyn Ward) -> io::Result<Self> {
        static HOOKS: Once = Once::new();
        // SAFETY: the library is never unloaded, so the hooks stay valid.
        HOOKS.call_once(|| unsafe {
            libc::pthread_atfork(Some(before_fork), Some(after_fork::<false>), Some(after_fork::<true>));
            libc::atexit(at_exit);
        });
        // SAFETY: the roster drops the reference with the enrolment.
        let (ward, process) = (unsafe { &*ward }, &mut *process());
        if ward.care().is_some() && process.thread.is_none() {
            process.thread = Some(start()?);
        }
        let signals = process.thread.as_ref().map(|(signals, _)| signals.clone());
        let enrolment =
            Self { key: process.roster.add(ward, process.thread.as_ref().map(|it| it.0.poller()))?, signals };
        enrolment.announce_return();
        Ok(enrolment)
    }

    /// Tells the thread that the owner has the lock again, and so has to be looked at.
    pub fn announce_return(&self) {
        if let Some(signals) = self.signals.as_ref().filter(|signals| signals.asleep.swap(false, SeqCst)) {
            signals.ring();
        }
    }
}

impl Drop for Enrolment {
    fn drop(&mut self) {
        let mut guard = process();
        let process = &mut *guard;
        process.roster.remove(self.key, self.signals.as_deref().map(Signals::poller));
        let Some((signals, thread)) = process.thread.take_if(|_| !process.roster.needs_thread()) else {
            return;
        };
        signals.stop();
        drop(guard);
        _ = thread.join();
    }
}

impl Signals {
    fn poller(&self) -> BorrowedFd<'_> {
        self.poller.as_fd()
    }

    fn ring(&self) {
        _ = rustix::io::write(&self.bell, &1u64.to_ne_bytes());
    }

    fn stop(&self) {
        self.stopped.store(true, SeqCst);
        self.ring();
    }
}

fn start() -> io::Result<(Arc<Signals>, JoinHandle<()>)> {
    let poller = epoll::create(epoll::CreateFlags::CLOEXEC)?;
    let bell = eventfd(0, EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK)?;
    let alarm = Alarm::new()?;
    for source in alarm.descriptors().into_iter().chain([bell.as_fd()]) {
        epoll::add(&poller, source, EventData::new_u64(BELL), EventFlags::IN | EventFlags::ET)?;
    }
    let signals = Arc::new(Signals {
        poller,
        bell,
        alarm,
        asleep: AtomicBool::new(false),
        stopped: AtomicBool::new(false),
    });
    let theirs = signals.clone();
    let (mut all, mut before) = (MaybeUninit::uninit(), MaybeUninit::uninit());
    // SAFETY: each set is filled before it is read. The thread inherits the mask, so no signal can slip in.
    let thread = unsafe {
        libc::sigfillset(all.as_mut_ptr());
        // A fault is the thread's own, and while blocked it would end the process past any handler.
        for fault in [libc::SIGSEGV, libc::SIGBUS] {
            libc::sigdelset(all.as_mut_ptr(), fault);
        }
        libc::pthread_sigmask(libc::SIG_SETMASK, all.as_ptr(), before.as_mut_ptr());
        let thread = thread::Builder::new().name("srd-background".into()).spawn(move || run(&theirs));
        libc::pthread_sigmask(libc::SIG_SETMASK, before.as_ptr(), std::ptr::null_mut());
        thread
    };
    Ok((signals, thread?))
}

fn run(signals: &Signals) {
    IS_BACKGROUND.set(true);
    // This can take milliseconds, so the owner does not wait for it.
    if let Err(error) = membarrier(MembarrierCommand::RegisterPrivateExpedited) {
        // Its log lines wait for a visit, and now there will be none.
        _ = writeln!(
            io::stderr(),
            "srd: membarrier failed: {error}; allow that system call, or set UCX_SRD_BACKGROUND=n"
        );
    }
    ask_for_short_slices();
    let mut events = Vec::with_capacity(64);
    loop {
        let mut process = process();
        if signals.stopped.load(SeqCst) {
            return;
        }
        let work = AssertUnwindSafe(|| work(&mut process.roster, signals, &events));
        let Ok(pause) = catch_unwind(work) else {
            return tracing::error!(
                "the background thread has ended on an internal error; report this as a plugin bug"
            );
        };
        drop(process);
        events.clear();
        let timeout = pause.and_then(|pause| pause.try_into().ok());
        _ = epoll::wait(&signals.poller, rustix::buffer::spare_capacity(&mut events), timeout.as_ref());
    }
}

/// Returns how long the thread may sleep.
fn work(roster: &mut Roster, signals: &Signals, events: &[epoll::Event]) -> Option<Duration> {
    for (call, key) in events.iter().map(|event| Call::decode(event.data)) {
        roster.answer(call, key, signals.poller());
    }
    let look = |roster: &mut Roster| roster.look(signals.poller(), &signals.alarm);
    let is_attended = look(roster) || {
        // Both sides swap this flag, which orders them. An owner that returns from here on rings, and one that has returned shows in the second look.
        signals.asleep.swap(true, SeqCst);
        look(roster)
    };
    roster.tidy().into_iter().chain(is_attended.then_some(LONGEST_SLEEP)).min()
}

/// Linux 6.12 and later grant this, and earlier ones ignore it.
fn ask_for_short_slices() {
    let size = size_of::<libc::sched_attr>();
    // SAFETY: both calls are about this thread, and are told the size of their struct.
    unsafe {
        let mut attr: libc::sched_attr = std::mem::zeroed();
        if libc::syscall(libc::SYS_sched_getattr, 0, &raw mut attr, size, 0) == 0
            && attr.sched_policy == libc::SCHED_OTHER as u32
        {
            attr.sched_runtime = SLICE.as_nanos() as u64;
            libc::syscall(libc::SYS_sched_setattr, 0, &raw const attr, 0);
        }
    }
}

extern "C" fn before_fork() {
    HELD_FOR_FORK.set(Some(ManuallyDrop::new(process())));
}

extern "C" fn after_fork<const CHILD: bool>() {
    if let Some(mut process) = HELD_FOR_FORK.take().map(ManuallyDrop::into_inner).filter(|_| CHILD) {
        process.roster.abandon_after_fork();
        // The thread is the parent's, and so is what its descriptors watch.
        std::mem::forget(process.thread.take());
    }
}

/// Libraries are about to be torn down under the thread. The wait is bounded, because a signal
/// handler may have called `exit` while its thread held the roster.
extern "C" fn at_exit() {
    for _ in 0..1000 {
        let Ok(mut process) = PROCESS.try_lock() else {
            thread::sleep(Duration::from_millis(1));
            continue;
        };
        let Process { roster, thread: Some((signals, _)) } = &mut *process else { return };
        signals.stop();
        _ = catch_unwind(AssertUnwindSafe(|| roster.answer_all(signals.poller())));
        return;
    }
}
