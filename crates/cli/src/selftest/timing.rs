//! Latency and rate of 8-byte active messages. Side 1 leads and measures.

use std::{
    cell::Cell,
    rc::Rc,
    time::{Duration, Instant},
};

use anyhow::Result;
use serde::{Deserialize, Serialize};

use super::session::Session;

const AM_ID: u8 = 6;
const WARM_UP: Duration = Duration::from_millis(100);
const MEASURED: Duration = Duration::from_millis(500);
const BURST: u64 = 16_384;
/// What a message asks of side 0.
const NOTHING: u64 = 0;
const ANSWER: u64 = 1;
const STOP: u64 = 2;

#[derive(Clone, Copy, Default, Serialize, Deserialize)]
pub struct Timing {
    /// Half the median round trip.
    pub latency_us: f64,
    pub messages_per_second: f64,
}

pub fn run(session: &Rc<Session>) -> Result<Timing> {
    let asked = Rc::new(Cell::new(NOTHING));
    let latest = asked.clone();
    session.iface().on_am(AM_ID, move |message| {
        latest.set(message.data().try_into().map_or(STOP, u64::from_ne_bytes));
    });
    session.barrier()?;
    let send = |what| session.post(|| session.ep.am_short(AM_ID, what, &[]));
    let receive = || session.wait("a message", || asked.get() != NOTHING).map(|()| asked.replace(NOTHING));

    if session.side == 0 {
        while receive()? == ANSWER {
            send(ANSWER)?;
        }
        return session.exchange(&Timing::default());
    }

    let round_trips = |period| -> Result<Vec<Duration>> {
        let (start, mut times) = (Instant::now(), Vec::new());
        while times.is_empty() || start.elapsed() < period {
            let sent = Instant::now();
            send(ANSWER)?;
            receive()?;
            times.push(sent.elapsed());
        }
        Ok(times)
    };
    round_trips(WARM_UP)?;
    let mut times = round_trips(MEASURED)?;
    times.sort_unstable();

    let (start, mut streamed) = (Instant::now(), 0);
    while streamed == 0 || start.elapsed() < MEASURED {
        session.burst(AM_ID, BURST, |_| NOTHING)?;
        streamed += BURST;
    }
    round_trips(Duration::ZERO)?;
    let timing = Timing {
        latency_us: times[times.len() / 2].as_secs_f64() / 2.0 * 1e6,
        messages_per_second: streamed as f64 / start.elapsed().as_secs_f64(),
    };
    send(STOP)?;
    session.exchange(&timing)?;
    Ok(timing)
}
