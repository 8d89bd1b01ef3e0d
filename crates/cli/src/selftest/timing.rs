//! Times the benchmark's patterns through UCP, on the real clock. Side 1 leads and measures.

use std::{
    fmt::Write,
    thread,
    time::{Duration, Instant},
};

use anyhow::{Context, Result, ensure};
use srd_launch::{Link, link::PATIENCE};
use srd_patterns::{Kind, Part, Pattern, Port, Role, Style, UcpPort};
use ucx_client::{Buffer, ucp};

const PATTERNS: [Pattern; 10] = [
    Pattern::new(Kind::PingPong, 8, 1),
    Pattern::new(Kind::Send(Style::Blocking), 8, 64),
    Pattern::new(Kind::Send(Style::Hinted), 8, 64),
    Pattern::new(Kind::Send(Style::Hinted), 8, 1024),
    Pattern::new(Kind::Send(Style::Hinted), 1024, 64),
    Pattern::new(Kind::Put, 8, 64),
    Pattern::new(Kind::Put, 8, 1024),
    Pattern::new(Kind::Put, 4096, 64),
    Pattern { scattered: true, ..Pattern::new(Kind::Put, 4096, 64) },
    Pattern::new(Kind::Get, 4096, 64),
];
/// A pattern is timed for this long, in batches of laps that double until they take the second.
const MEASURED: Duration = Duration::from_millis(60);
const BATCH: Duration = Duration::from_millis(4);
/// Idle turns between two looks at the other side, so that short waits hold no system call.
const SPINS: u32 = 4096;

/// Nanoseconds per operation, for each pattern.
pub type Timing = Vec<f64>;

struct Side {
    role: Role,
    link: Link,
    port: UcpPort,
    memory: Buffer,
}

impl Side {
    /// Gives the leader's number to both, and so waits until the other side has come as far.
    fn agree(&mut self, number: usize) -> Result<usize> {
        let theirs = self.link.exchange(&number, || _ = self.port.progress())?;
        Ok(if self.role == Role::Leader { number } else { theirs })
    }

    /// Takes turns until only so many laps are left.
    fn play(&mut self, part: &mut Part, laps_left: usize) -> Result<()> {
        let (mut idle, mut since) = (0u32, None);
        while part.laps_left() > laps_left {
            if part.turn(&mut self.port) {
                (idle, since) = (0, None);
                continue;
            }
            idle = idle.wrapping_add(1);
            if idle.is_multiple_of(SPINS) {
                self.port.health()?;
                self.link.has_value()?;
                ensure!(
                    since.get_or_insert_with(Instant::now).elapsed() < PATIENCE,
                    "no end after {PATIENCE:?}"
                );
                thread::yield_now();
            }
        }
        self.port.health()
    }

    fn check(&mut self, part: &mut Part, seed: u64) -> Result<()> {
        part.begin_check(seed);
        self.agree(0)?;
        self.play(part, 0)?;
        self.agree(0)?;
        part.verify()
    }

    /// The median over the batches. The first lap of each is not timed, as the sides fall into step.
    fn time(&mut self, pattern: Pattern, seed: u64) -> Result<f64> {
        let mut part = Part::new(pattern, self.role, &self.memory);
        self.check(&mut part, seed)?;
        let (begun, mut wanted, mut times) = (Instant::now(), 1, Vec::new());
        while let laps @ 1.. =
            self.agree(if times.is_empty() || begun.elapsed() < MEASURED { wanted } else { 0 })?
        {
            part.begin(1 + laps);
            self.play(&mut part, laps)?;
            let start = Instant::now();
            self.play(&mut part, 0)?;
            let taken = start.elapsed();
            times.push(taken.as_nanos() as f64 / (laps * pattern.messages()) as f64);
            wanted = if taken < BATCH { 2 * laps } else { laps };
        }
        times.sort_by(f64::total_cmp);
        times.get(times.len() / 2).copied().context("the other side timed nothing")
    }
}

/// Checks the data of each pattern and times it, on the one `srd` device of this name.
pub fn run(side: u8, link: Link, device: &str) -> Result<Timing> {
    let role = if side == 1 { Role::Leader } else { Role::Peer(0) };
    let context = ucp::Context::new(srd_patterns::FEATURES, &[("TLS", "srd"), ("NET_DEVICES", device)])?;
    let memory = Buffer::new(PATTERNS.iter().map(|pattern| pattern.memory(role)).fold(0, usize::max));
    let mut port = UcpPort::new(ucp::Worker::new(&context)?, &memory)?;
    let card = link.exchange(port.card(), || ())?;
    port.connect(&card)?;
    let mut own = Side { role, link, port, memory };
    let times = PATTERNS.into_iter().zip(1..).map(|(pattern, seed)| own.time(pattern, seed).context(pattern));
    let ours = times.collect::<Result<Timing>>()?;
    let theirs = own.link.exchange(&ours, || _ = own.port.progress())?;
    Ok(if role == Role::Leader { ours } else { theirs })
}

/// The timings side by side, each under its title.
pub fn table(columns: &[(&str, Timing)]) -> String {
    let mut text = format!("  {:<32}", "ns per operation");
    columns.iter().for_each(|(title, _)| _ = write!(text, " {title:>9}"));
    for (row, pattern) in PATTERNS.iter().enumerate() {
        _ = write!(text, "\n  {:<32}", pattern.to_string());
        for (title, times) in columns {
            let (time, width) = (times.get(row).unwrap_or(&f64::NAN), title.len().max(9));
            _ = write!(text, " {time:>width$.1}");
        }
    }
    text
}
