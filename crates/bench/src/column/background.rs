//! What the plugin's background thread costs, and how soon it answers. These rows run in real time.

use std::{thread, time::Duration};

use anyhow::{Context, Result, ensure};
use ucx_client::{
    Status, sys,
    uct::{self as client, Iface, IfaceParams, Worker},
};

use super::{
    clock,
    harness::{self, Link, Traffic},
    meter::Meter,
    payload::Payload,
    subject::Subject,
    threads, ucp,
    uct::{self, Sides},
};
use crate::{
    case::{Answer, Case, Conduct, Protocol, Verb},
    reply::Sample,
};

/// Time for the thread to notice what the process now does.
const ADAPTING: Duration = Duration::from_millis(50);
const WATCHING: Duration = Duration::from_millis(400);
/// Answers in a sample of the later ones.
const LATER: usize = 20;
/// The time between two of those, or two bursts.
const PAUSE: Duration = Duration::from_micros(500);

fn repeat_for(time: Duration, mut work: impl FnMut()) {
    let end = clock::real() + time;
    while clock::real() < end {
        work();
    }
}

/// Bursts of 64 small messages.
fn bursts(case: &Case, sides: &Sides) -> Result<Traffic<uct::Link>> {
    let case = Case { burst: 64, drain: true, ..case.clone() };
    let payload = Payload::new(&case);
    let link = uct::Link::open(Verb::Send, &case, &payload, sides)?.context("there are no messages")?;
    Ok(Traffic { case, payload, link })
}

/// Steps the device until `done`, and returns how long that took.
fn wait(meter: &mut Meter, mut done: impl FnMut() -> bool) -> Result<Duration> {
    let start = clock::real();
    loop {
        meter.step();
        if done() {
            return Ok(clock::real() - start);
        }
        ensure!(clock::real() - start < Duration::from_secs(5), "the background thread does nothing");
        // On a busy machine it may be waiting for this core.
        thread::yield_now();
    }
}

/// A process with an interface on each NIC. The first sends to the last.
pub struct Share {
    conduct: Conduct,
    ifaces: Vec<Iface>,
    traffic: Traffic<uct::Link>,
}

impl Share {
    pub fn open(conduct: Conduct, case: &Case) -> Result<Self> {
        let worker = Worker::new()?;
        let open = |device| Iface::open(&worker, device, &IfaceParams::default());
        let devices = client::devices("srd")?;
        let ifaces = devices.iter().map(open).collect::<Result<Vec<_>, _>>()?;
        ensure!(ifaces.len() == case.open_nics, "UCX lists {} srd devices", ifaces.len());
        let sides = Sides { sender: ifaces[0].clone(), receiver: ifaces[ifaces.len() - 1].clone() };
        Ok(Self { conduct, traffic: bursts(case, &sides)?, ifaces })
    }

    fn behave(&mut self, meter: &mut Meter, time: Duration) {
        let Traffic { payload, link, .. } = &mut self.traffic;
        match self.conduct {
            Conduct::Polling => repeat_for(time, || _ = link.poll_sender()),
            Conduct::Sending => {
                repeat_for(time, || harness::run_bursts(link, meter, payload.timed, 16, true))
            }
            Conduct::Sleeping => thread::sleep(time),
        }
    }
}

impl Subject for Share {
    fn run(&mut self, meter: &mut Meter) -> Result<()> {
        harness::settle(&mut self.traffic.link, meter);
        if self.conduct == Conduct::Sleeping {
            for iface in &self.ifaces {
                while iface.arm(sys::UCT_EVENT_RECV) == Status::BUSY {
                    iface.progress();
                }
            }
        }
        self.behave(meter, ADAPTING);
        let (start, before) = (clock::real(), threads::cpu_time()?);
        self.behave(meter, WATCHING);
        let share = (threads::cpu_time()? - before).div_duration_f64(clock::real() - start);
        meter.sample = Sample { messages: 1, cost: 100.0 * share, ..Sample::default() };
        Ok(())
    }

    fn check(&mut self, meter: &mut Meter) -> Result<()> {
        self.traffic.check(meter)
    }
}

/// Atomic operations on a target that polled until just now, and then makes no call.
pub struct Passive {
    answer: Answer,
    traffic: Traffic<ucp::Link>,
    random: fastrand::Rng,
}

impl Passive {
    pub fn open(answer: Answer, case: &Case) -> Result<Self> {
        let (case, payload) = (Case { drain: true, ..case.clone() }, Payload::new(case));
        let link = ucp::Link::open(Protocol::Atomic, &case, &payload)?;
        Ok(Self { answer, traffic: Traffic { case, payload, link }, random: fastrand::Rng::with_seed(1) })
    }

    fn ask(&mut self, meter: &mut Meter) -> Result<Duration> {
        let Traffic { payload, link, .. } = &mut self.traffic;
        link.post(payload.timed);
        wait(meter, || {
            link.poll_sender();
            link.sending() == 0
        })
    }
}

impl Subject for Passive {
    fn run(&mut self, meter: &mut Meter) -> Result<()> {
        // The target stops at any moment between two looks of the thread.
        let polling = ADAPTING.mul_f64(0.5 + self.random.f64());
        repeat_for(polling, || harness::settle(&mut self.traffic.link, meter));
        let (mut time, mut messages) = (self.ask(meter)?, 1);
        if self.answer == Answer::Later {
            (time, messages) = (Duration::ZERO, LATER);
            for _ in 0..messages {
                repeat_for(PAUSE, || _ = meter.step() + self.traffic.link.poll_sender());
                time += self.ask(meter)?;
            }
        }
        harness::settle(&mut self.traffic.link, meter);
        meter.sample = Sample { messages, cost: time.as_nanos() as f64, ..Sample::default() };
        Ok(())
    }

    fn check(&mut self, meter: &mut Meter) -> Result<()> {
        self.traffic.check(meter)
    }
}

/// A sender that makes no call after a burst.
pub struct Tail(Traffic<uct::Link>);

impl Tail {
    pub fn open(case: &Case) -> Result<Self> {
        bursts(case, &Sides::open()?).map(Self)
    }
}

impl Subject for Tail {
    fn run(&mut self, meter: &mut Meter) -> Result<()> {
        let Traffic { payload, link, .. } = &mut self.0;
        repeat_for(PAUSE, || harness::settle(link, meter));
        link.post(payload.timed);
        let time = wait(meter, || {
            link.poll_receiver();
            !link.receiving()
        })?;
        harness::settle(link, meter);
        meter.sample = Sample { messages: 1, cost: time.as_nanos() as f64, ..Sample::default() };
        Ok(())
    }

    fn check(&mut self, meter: &mut Meter) -> Result<()> {
        self.0.check(meter)
    }
}
