//! Open MPI's ranks in lock step: rank 0 tells each in turn to make one non-blocking call and then to
//! step its device, so the host time holds no waiting and no device time.

use std::{
    env,
    ffi::{c_int, c_void},
    io::{BufRead, BufReader, Write},
    os::unix::net::{UnixListener, UnixStream},
    process, ptr,
    sync::atomic::{AtomicBool, Ordering},
    thread,
    time::Duration,
};

use anyhow::{Context, Result, ensure};
use efa_fabric::{Device, Fabric};
use libloading::os::unix::{Library, RTLD_GLOBAL, RTLD_NOW};
use serde::{Deserialize, Serialize};
use ucx_client::Buffer;

use super::{
    meter::{Meter, Timeline},
    subject::{Subject, watched},
};
use crate::{
    case::{Case, Exchange},
    reply::Sample,
};

/// Laps in a row without an entry that any exchange can have.
const QUIET_LAPS: usize = 32;

type Handle = *mut c_void;
type Transfer = unsafe extern "C" fn(*mut u8, c_int, Handle, c_int, c_int, Handle, *mut Handle) -> c_int;
type AllToAll =
    unsafe extern "C" fn(*mut u8, c_int, Handle, *mut u8, c_int, Handle, Handle, *mut Handle) -> c_int;

/// What is needed of Open MPI's ABI, in which a predefined handle is the address of a symbol.
struct Mpi {
    isend: Transfer,
    irecv: Transfer,
    ialltoall: AllToAll,
    testall: unsafe extern "C" fn(c_int, *mut Handle, *mut c_int, *mut c_void) -> c_int,
    barrier: unsafe extern "C" fn(Handle) -> c_int,
    progress: unsafe extern "C" fn() -> c_int,
    finalize: unsafe extern "C" fn() -> c_int,
    world: Handle,
    byte: Handle,
    no_request: Handle,
}

/// Runs a blocking call while a thread steps the device.
fn with_device_running(call: impl FnOnce() -> c_int) -> Result<()> {
    let (device, done) = (Device::current()?, AtomicBool::new(false));
    let error = thread::scope(|scope| {
        scope.spawn(|| {
            while !done.load(Ordering::Relaxed) {
                device.step();
                thread::sleep(Duration::from_micros(200));
            }
        });
        let error = call();
        done.store(true, Ordering::Relaxed);
        error
    });
    device.step();
    ensure!(error == 0, "an MPI call failed with error {error}");
    Ok(())
}

impl Mpi {
    fn init() -> Result<Self> {
        // SAFETY: the types are those of Open MPI's mpi.h, and the library is never unloaded.
        unsafe {
            let library: &Library =
                Box::leak(Box::new(Library::open(Some("libmpi.so.40"), RTLD_NOW | RTLD_GLOBAL)?));
            let init = library.get::<unsafe extern "C" fn(Handle, Handle) -> c_int>(b"MPI_Init")?;
            with_device_running(|| init(ptr::null_mut(), ptr::null_mut()))?;
            Ok(Self {
                isend: *library.get(b"MPI_Isend")?,
                irecv: *library.get(b"MPI_Irecv")?,
                ialltoall: *library.get(b"MPI_Ialltoall")?,
                testall: *library.get(b"MPI_Testall")?,
                barrier: *library.get(b"MPI_Barrier")?,
                progress: *library.get(b"opal_progress")?,
                finalize: *library.get(b"MPI_Finalize")?,
                world: *library.get(b"ompi_mpi_comm_world")?,
                byte: *library.get(b"ompi_mpi_byte")?,
                no_request: *library.get(b"ompi_request_null")?,
            })
        }
    }
}

#[derive(Clone, Copy, Serialize, Deserialize)]
enum Order {
    /// Fill the source from this seed.
    Renew(u64),
    Start,
    Test,
    /// Make progress, busy or not.
    Progress,
    /// Compare the sink with what the peers made from this seed.
    Verify(u64),
}

/// What a rank spent on an order, and whether its exchange is unfinished.
type Answer = (Sample, bool);

/// One rank's part of the exchange. A failed MPI call aborts the job.
struct Rank {
    mpi: Mpi,
    exchange: Exchange,
    rank: usize,
    size: usize,
    source: Buffer,
    sink: Buffer,
    /// Those of the ping or the window, and then that of the answer.
    requests: Vec<Handle>,
    busy: bool,
    owes_pong: bool,
}

impl Rank {
    fn block(&self, seed: u64, from: usize, to: usize) -> Vec<u8> {
        let mut bytes = vec![0; self.size];
        fastrand::Rng::with_seed(seed << 16 | (from << 8 | to) as u64).fill(&mut bytes);
        bytes
    }

    fn peers(&self) -> impl Iterator<Item = usize> {
        (0..self.exchange.ranks()).filter(|&peer| peer != self.rank)
    }

    /// Sends to or receives from the other rank of two.
    fn transfer(&mut self, send: bool, request: usize) {
        let (function, buffer) =
            if send { (self.mpi.isend, &self.source) } else { (self.mpi.irecv, &self.sink) };
        let (peer, request) = (1 - self.rank, &mut self.requests[request]);
        // SAFETY: the buffer has a block for each rank, and outlives the request.
        unsafe {
            let block = buffer.as_ptr().add(peer * self.size);
            function(block, self.size as c_int, self.mpi.byte, peer as c_int, 0, self.mpi.world, request);
        }
    }

    fn start(&mut self) {
        self.busy = true;
        if self.exchange == Exchange::AllToAll {
            let (Mpi { ialltoall, byte, world, .. }, count) = (&self.mpi, self.size as c_int);
            let (source, sink, request) = (self.source.as_ptr(), self.sink.as_ptr(), &mut self.requests[0]);
            // SAFETY: both buffers have a block for each rank, and outlive the request.
            unsafe { ialltoall(source, count, *byte, sink, count, *byte, *world, request) };
            return;
        }
        let last = self.requests.len() - 1;
        (0..last).for_each(|request| self.transfer(self.rank == 0, request));
        if self.rank == 0 { self.transfer(false, last) } else { self.owes_pong = true }
    }

    fn test(&mut self) {
        let (count, mut done) = (self.requests.len() as c_int, 0);
        // SAFETY: that many requests, live or null, and no statuses.
        unsafe { (self.mpi.testall)(count, self.requests.as_mut_ptr(), &mut done, ptr::null_mut()) };
        self.busy = done == 0 || self.owes_pong;
        if done != 0 && std::mem::take(&mut self.owes_pong) {
            self.transfer(true, self.requests.len() - 1);
        }
    }

    fn obey(&mut self, order: Order, meter: &mut Meter) -> Result<Answer> {
        match order {
            Order::Start => meter.window(|| self.start()),
            Order::Test if self.busy => meter.window(|| self.test()),
            Order::Test => {}
            // SAFETY: MPI is initialised.
            Order::Progress => meter.window(|| _ = unsafe { (self.mpi.progress)() }),
            Order::Renew(seed) => {
                self.peers()
                    .for_each(|to| self.source.write(to * self.size, &self.block(seed, self.rank, to)));
            }
            Order::Verify(seed) => {
                for from in self.peers() {
                    let found = self.sink.read(from * self.size..(from + 1) * self.size);
                    ensure!(found == self.block(seed, from, self.rank), "wrong data from rank {from}");
                }
            }
        }
        meter.step();
        Ok((meter.take(), self.busy))
    }

    fn finalize(&self) -> Result<()> {
        // SAFETY: MPI is initialised, and no request is in flight.
        with_device_running(|| unsafe { (self.mpi.finalize)() })
    }
}

fn write_line(mut stream: &UnixStream, message: &impl Serialize) -> Result<()> {
    Ok(stream.write_all((serde_json::to_string(message)? + "\n").as_bytes())?)
}

/// Rank 0, and its lines to the others.
pub struct Job {
    own: Rank,
    meter: Meter,
    others: Vec<BufReader<UnixStream>>,
    seed: u64,
}

impl Job {
    /// Returns on rank 0 only. The other ranks take orders until it has finished, then exit.
    pub fn join(exchange: Exchange, &Case { size, burst, .. }: &Case) -> Result<Self> {
        let rank: usize = env::var("OMPI_COMM_WORLD_RANK").context("not started by mpirun")?.parse()?;
        // SAFETY: the process has no other thread yet.
        unsafe { env::set_var("UCX_NET_DEVICES", format!("efa_{rank}:1")) };
        let path = |rank| anyhow::Ok(Fabric::current()?.path().join(format!("rank{rank}")));
        let listener = UnixListener::bind(path(rank)?)?;
        let (mpi, mut meter) = (Mpi::init()?, Meter::new(Timeline::Simulated)?);
        // SAFETY: MPI is initialised. After the barrier every rank listens.
        with_device_running(|| unsafe { (mpi.barrier)(mpi.world) })?;
        let (source, sink) = (Buffer::new(size * exchange.ranks()), Buffer::new(size * exchange.ranks()));
        let requests = vec![mpi.no_request; burst + 1];
        let mut own =
            Rank { mpi, exchange, rank, size, source, sink, requests, busy: false, owes_pong: false };
        if rank == 0 {
            let connect = |rank| Ok(BufReader::new(UnixStream::connect(path(rank)?)?));
            let others = own.peers().map(connect).collect::<Result<_>>()?;
            return Ok(Self { own, meter, others, seed: 0 });
        }
        let (stream, _) = listener.accept()?;
        for line in BufReader::new(&stream).lines() {
            let order = serde_json::from_str(&line?)?;
            write_line(&stream, &watched(|| own.obey(order, &mut meter))?)?;
        }
        own.finalize()?;
        process::exit(0)
    }

    /// Gives every rank the order in turn. Returns whether any is still busy.
    fn lap(&mut self, order: Order, total: &mut Sample) -> Result<bool> {
        let (mut spent, mut busy) = self.own.obey(order, &mut self.meter)?;
        for other in &mut self.others {
            let mut line = String::new();
            write_line(other.get_ref(), &order)?;
            other.read_line(&mut line)?;
            let answer: Answer = serde_json::from_str(&line).context("a rank has died")?;
            spent += answer.0;
            busy |= answer.1;
        }
        *total += Sample { trips: 0, ..spent };
        Ok(busy)
    }

    fn exchange(&mut self, total: &mut Sample) -> Result<()> {
        self.lap(Order::Start, total)?;
        let (mut entries, mut quiet_laps) = (total.entries, 0);
        while self.lap(Order::Test, total)? {
            quiet_laps =
                if std::mem::replace(&mut entries, total.entries) == entries { quiet_laps + 1 } else { 0 };
            // A rank that has finished may hold the end of a burst, which its thread would post.
            if quiet_laps > QUIET_LAPS {
                self.lap(Order::Progress, total)?;
            }
        }
        total.messages += match self.own.exchange {
            Exchange::Window => self.own.requests.len() - 1,
            Exchange::PingPong | Exchange::AllToAll => self.others.len() * (self.others.len() + 1),
        };
        Ok(())
    }
}

impl Subject for Job {
    fn run(&mut self, meter: &mut Meter) -> Result<()> {
        let count = ((1 << 20) / self.own.size).clamp(1, 64);
        (0..count).try_for_each(|_| self.exchange(&mut meter.sample))
    }

    fn check(&mut self, meter: &mut Meter) -> Result<()> {
        self.seed += 1;
        self.lap(Order::Renew(self.seed), &mut meter.sample)?;
        self.exchange(&mut meter.sample)?;
        self.lap(Order::Verify(self.seed), &mut meter.sample).map(drop)
    }

    fn finish(&mut self) -> Result<()> {
        self.others.clear();
        self.own.finalize()
    }
}
