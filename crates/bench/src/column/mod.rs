//! The process that runs one column of one row, a sample at a time.
//!
//! It writes a [`Reply`] when it is ready, and one for each line on its standard input. At the end
//! of the input it checks the data once more and exits.

mod fabric;
mod floor;
mod harness;
mod life;
mod meter;
mod mpi;
mod payload;
mod ucp;
mod uct;
mod verbs;

use std::{
    io,
    time::{Duration, Instant},
};

use anyhow::{Context, Result, ensure};
use rustix::thread::{CpuSet, sched_getaffinity, sched_setaffinity};
use serde::{Deserialize, Serialize};

use crate::case::{Case, Column, Verb, Work};
use harness::{Link, Traffic};
use meter::Meter;
pub use meter::{COUNTED_FUNCTION, Sample};
use payload::Payload;

/// Seconds after which a sample counts as stalled, and the process gets `SIGALRM`.
const STALL_SECONDS: u32 = 120;
/// A sample shorter than this is taken again if the kernel preempted it.
const RETAKE_BELOW: Duration = Duration::from_millis(10);
/// The built-in needs several laps of its large receive pool before it runs as it would alone.
const WARM_RUNS: usize = 6;
/// Longer runs are bound by memory in any case, and are not repeated that often.
const WARM_LIMIT: Duration = Duration::from_millis(25);

#[derive(Debug, Serialize, Deserialize)]
pub enum Reply {
    /// What the process found itself to be running.
    Ready(String),
    /// The implementation has no such operation at this size.
    Unsupported,
    Sample(Sample),
}

/// Something to measure.
trait Subject {
    /// Does one sample's work.
    fn run(&mut self, meter: &mut Meter) -> Result<()>;
    /// Moves fresh data over the same path, and compares every byte.
    fn check(&mut self, meter: &mut Meter) -> Result<()>;
}

/// A subject and its identity, unless it is unsupported.
type Opened = Option<(Box<dyn Subject>, String)>;

/// Proves that the only `srd` in this process is the column's, and describes it.
fn identify_ucx(column: Column) -> Result<String> {
    let expected = if column == Column::Plugin { "srd" } else { "ib" };
    let devices = ucx_client::uct::devices("srd")?;
    ensure!(!devices.is_empty(), "UCX lists no srd device");
    for device in &devices {
        let found = &device.md.component().name;
        ensure!(found == expected, "srd on {} belongs to component {found}, not {expected}", device.name);
    }
    let (major, minor, patch) = ucx_client::version()?;
    let mut identity = format!("UCX {major}.{minor}.{patch}, transport srd of component {expected}");
    if column == Column::Plugin {
        let iface = ucx_client::vfs::interfaces()?.pop().context("no interface is open")?;
        // UCX creates an interface's files when its directory is first listed.
        ucx_client::vfs::list(&iface)?;
        identity += &format!(", {} data path", ucx_client::vfs::read(&format!("{iface}/srd/data_path"))?);
    }
    Ok(identity)
}

fn open(case: &Case, column: Column) -> Result<Opened> {
    fn traffic(case: &Case, payload: Payload, link: impl Link + 'static, identity: String) -> Result<Opened> {
        Ok(Some((Box::new(Traffic { case: case.clone(), payload, link }), identity)))
    }
    let payload = Payload::new(case);
    match (case.work, column) {
        (Work::Uct(Verb::Send), Column::EfaDirect | Column::Floor) if case.size > verbs::MAX_SEND => Ok(None),
        (Work::Uct(verb), Column::EfaDirect) => {
            let (link, identity) = fabric::Link::open(verb, case, &payload)?;
            traffic(case, payload, link, identity)
        }
        (Work::Uct(verb), Column::Floor) => {
            let link = floor::Link::open(verb, case, &payload)?;
            traffic(case, payload, link, "ring writes and polls, on queues that libefa created".into())
        }
        (Work::Uct(verb), _) => match uct::Link::open(verb, case, &payload, &uct::Sides::open()?)? {
            Some(link) => traffic(case, payload, link, identify_ucx(column)?),
            None => Ok(None),
        },
        (Work::Ucp(protocol), _) => {
            // UCP cannot send a list over the built-in, which therefore gets one call per piece.
            let case = &Case { sgl: case.sgl && column == Column::Plugin, ..case.clone() };
            let link = ucp::Link::open(protocol, case, &payload)?;
            traffic(case, payload, link, identify_ucx(column)?)
        }
        (Work::Mpi(exchange), _) => {
            let job = mpi::Job::join(exchange, case.size)?;
            Ok(Some((Box::new(job), format!("Open MPI on {}", identify_ucx(column)?))))
        }
        (Work::Life(life), _) => {
            Ok(Some((Box::new(life::Probe::open(life, payload)?), identify_ucx(column)?)))
        }
    }
}

/// Every column takes its turns on the same CPU.
fn pin() -> Result<()> {
    let allowed = sched_getaffinity(None)?;
    let mut one = CpuSet::new();
    one.set((0..CpuSet::MAX_CPU).rfind(|&cpu| allowed.is_set(cpu)).context("no CPU is allowed")?);
    Ok(sched_setaffinity(None, &one)?)
}

fn preemptions() -> libc::c_long {
    // SAFETY: all zeros is a valid `rusage`, which the call fills.
    unsafe {
        let mut usage = std::mem::zeroed();
        libc::getrusage(libc::RUSAGE_THREAD, &mut usage);
        usage.ru_nivcsw
    }
}

/// Runs the work until the caches have forgotten the other columns, and then measures it.
fn sample(subject: &mut dyn Subject, meter: &mut Meter, counting: bool) -> Result<Sample> {
    let start = Instant::now();
    for _ in 0..if counting { 1 } else { WARM_RUNS } {
        subject.run(meter)?;
        if start.elapsed() > WARM_LIMIT {
            break;
        }
    }
    meter.counting = counting;
    for _ in 0..4 {
        let (start, before) = (Instant::now(), preemptions());
        meter.take();
        subject.run(meter)?;
        if counting || preemptions() == before || start.elapsed() > RETAKE_BELOW {
            break;
        }
    }
    meter.counting = false;
    Ok(meter.take())
}

fn watched<T>(work: impl FnOnce() -> T) -> T {
    // SAFETY: the call only sets a timer.
    let alarm = |seconds| unsafe { libc::alarm(seconds) };
    alarm(STALL_SECONDS);
    let result = work();
    alarm(0);
    result
}

fn reply(reply: &Reply) -> Result<()> {
    println!("{}", serde_json::to_string(reply)?);
    Ok(())
}

/// The process's main function. With `counting` it is under callgrind.
pub fn serve(case: &Case, column: Column, counting: bool) -> Result<()> {
    if !counting {
        pin()?;
    }
    let mut meter = Meter::new()?;
    let Some((mut subject, identity)) = watched(|| open(case, column))? else {
        return reply(&Reply::Unsupported);
    };
    watched(|| subject.check(&mut meter))?;
    ensure!(meter.take().wqes > 0, "the data did not pass through the device");
    reply(&Reply::Ready(identity))?;
    for line in io::stdin().lines() {
        line?;
        reply(&Reply::Sample(watched(|| sample(&mut *subject, &mut meter, counting))?))?;
    }
    watched(move || subject.check(&mut meter))
}
