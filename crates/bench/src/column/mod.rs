//! The process that runs one column of one row, a sample at a time.
//!
//! It writes a [`Reply`] when it is ready, and one for each line on its standard input. At the end
//! of the input it checks the data once more and exits.

mod background;
mod clock;
mod crowd;
mod efa_direct;
mod floor;
mod harness;
mod heap;
mod libfabric;
mod life;
mod meter;
mod mpi;
mod payload;
mod subject;
mod threads;
mod ucp;
mod uct;
mod verbs;
mod world;

use std::{io, mem::ManuallyDrop, time::Duration};

use anyhow::{Context, Result, ensure};
use rustix::thread::{CpuSet, sched_getaffinity, sched_setaffinity};

use crate::{
    case::{Case, Column, Verb, Work},
    reply::{Reply, Sample},
};
use harness::Traffic;
use libfabric::FabricPort;
use meter::{Meter, Timeline};
use payload::Payload;
use subject::{Subject, watched};
use world::World;

/// A sample shorter than this is taken again if the kernel preempted it.
const RETAKE_BELOW: Duration = Duration::from_millis(10);
/// The built-in needs several laps of its large receive pool before it runs as it would alone.
const WARM_RUNS: usize = 6;
/// Longer runs are bound by memory in any case, and are not repeated that often.
const WARM_LIMIT: Duration = Duration::from_millis(12);

/// A subject and its identity, unless it is unsupported.
type Opened = Option<(Box<dyn Subject>, String)>;

/// Proves that the only `srd` in this process is the column's, and describes it.
fn identify_ucx(column: Column) -> Result<String> {
    let expected = if column.is_plugin() { "srd" } else { "ib" };
    let devices = ucx_client::uct::devices("srd")?;
    ensure!(!devices.is_empty(), "UCX lists no srd device");
    for device in &devices {
        let found = &device.md.component().name;
        ensure!(found == expected, "srd on {} belongs to component {found}, not {expected}", device.name);
    }
    let (major, minor, patch) = ucx_client::version()?;
    let mut identity = format!("UCX {major}.{minor}.{patch}, transport srd of component {expected}");
    if column.is_plugin() {
        let iface = ucx_client::vfs::interfaces()?.pop().context("no interface is open")?;
        // UCX creates an interface's files when its directory is first listed.
        ucx_client::vfs::list(&iface)?;
        identity += &format!(", {} data path", ucx_client::vfs::read(&format!("{iface}/srd/data_path"))?);
    }
    Ok(identity)
}

fn open(case: &Case, column: Column, meter: &mut Meter) -> Result<Opened> {
    fn traffic<L>(case: &Case, payload: Payload, link: L) -> Box<Traffic<L>> {
        Box::new(Traffic { case: case.clone(), payload, link })
    }
    let payload = || Payload::new(case);
    let subject: Box<dyn Subject> = match (case.work, column) {
        (Work::Osu(_), Column::Libfabric) => {
            let world = World::new(case, FabricPort::open, FabricPort::connect)?;
            let identity = world.leader().identity.clone();
            return Ok(Some((Box::new(world), identity)));
        }
        (Work::Uct(Verb::Send), Column::EfaDirect | Column::Floor) if case.size > verbs::MAX_SEND => {
            return Ok(None);
        }
        (Work::Uct(verb), Column::EfaDirect) => {
            let payload = payload();
            let (link, identity) = efa_direct::Link::open(verb, case, &payload)?;
            return Ok(Some((traffic(case, payload, link), identity)));
        }
        (Work::Uct(verb), Column::Floor) => {
            let (payload, identity) = (payload(), "ring writes and polls, on queues that libefa created");
            let link = floor::Link::open(verb, case, &payload)?;
            return Ok(Some((traffic(case, payload, link), identity.into())));
        }
        (Work::Mpi(exchange), _) => {
            let job = mpi::Job::join(exchange, case)?;
            return Ok(Some((Box::new(job), format!("Open MPI on {}", identify_ucx(column)?))));
        }
        (Work::Osu(_), _) => Box::new(World::on_ucp(case)?),
        (Work::Uct(verb), _) => {
            let payload = payload();
            let Some(link) = uct::Link::open(verb, case, &payload, &uct::Sides::open()?)? else {
                return Ok(None);
            };
            traffic(case, payload, link)
        }
        (Work::Ucp(protocol), _) => {
            // UCP cannot send a list over the built-in, which therefore gets one call per piece.
            let (case, payload) = (&Case { sgl: case.sgl && column.is_plugin(), ..case.clone() }, payload());
            let link = ucp::Link::open(protocol, case, &payload)?;
            traffic(case, payload, link)
        }
        (Work::Crowd(direction), _) => Box::new(crowd::Crowd::open(direction, case, column, meter)?),
        (Work::Life(life), _) => Box::new(life::Probe::open(life, payload())?),
        (Work::ThreadShare(conduct), _) => Box::new(background::Share::open(conduct, case)?),
        (Work::ThreadAnswer(answer), _) => Box::new(background::Passive::open(answer, case)?),
        (Work::ThreadTail, _) => Box::new(background::Tail::open(case)?),
    };
    Ok(Some((subject, identify_ucx(column)?)))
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
fn sample(subject: &mut dyn Subject, meter: &mut Meter, timeline: Timeline) -> Result<Sample> {
    let (warm_runs, tries) = match timeline {
        Timeline::Real => (0, 1),
        Timeline::Simulated => (WARM_RUNS, 4),
        Timeline::Counted => (1, 1),
    };
    let start = clock::real();
    for _ in (0..warm_runs).take_while(|&run| run == 0 || clock::real() - start < WARM_LIMIT) {
        subject.run(meter)?;
    }
    meter.collecting = true;
    for _ in 0..tries {
        let (start, before) = (clock::real(), preemptions());
        meter.take();
        subject.run(meter)?;
        if preemptions() == before || clock::real() - start > RETAKE_BELOW {
            break;
        }
    }
    meter.collecting = false;
    Ok(meter.take())
}

fn reply(reply: &Reply) -> Result<()> {
    println!("{}", serde_json::to_string(reply)?);
    Ok(())
}

/// The process's main function. With `counting` it is under callgrind.
pub fn serve(case: &Case, column: Column, counting: bool) -> Result<()> {
    let timeline = match (counting, case.is_in_real_time()) {
        (true, _) => Timeline::Counted,
        (_, true) => Timeline::Real,
        _ => Timeline::Simulated,
    };
    if timeline != Timeline::Real {
        threads::hold();
    }
    let mut meter = Meter::new(timeline)?;
    let Some((subject, identity)) = watched(|| open(case, column, &mut meter))? else {
        return reply(&Reply::Unsupported);
    };
    let mut subject = ManuallyDrop::new(subject);
    watched(|| subject.check(&mut meter))?;
    ensure!(meter.take().entries > 0, "the data did not pass through the device");
    let allowed = sched_getaffinity(None)?;
    if timeline == Timeline::Simulated {
        pin()?;
    }
    reply(&Reply::Ready(identity))?;
    for line in io::stdin().lines() {
        line?;
        reply(&Reply::Sample(watched(|| sample(&mut **subject, &mut meter, timeline))?))?;
    }
    sched_setaffinity(None, &allowed)?;
    watched(|| subject.check(&mut meter).and_then(|()| subject.finish()))
}
