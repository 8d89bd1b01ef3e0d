//! The fabric's files: its settings, its tables with their lock, and its logs.

use std::{
    fmt::Display,
    fs::{self, File},
    io::{self, Write},
    mem::MaybeUninit,
    os::fd::AsRawFd,
    path::{Path, PathBuf},
    slice,
    sync::atomic::{AtomicU32, Ordering::Relaxed},
};

use serde::{Serialize, de::DeserializeOwned};

use super::{
    Alarm, Cq, Domain, Handle, Owner, Qp, Region, Rings,
    records::{Nic, PROCESSES, Process, State},
};
use crate::{Config, NicId, OnViolation, Profile, config::REGIONS};

const CONFIG_FILE: &str = "config.json";
const TABLES_FILE: &str = "tables";

#[derive(Clone, Copy)]
pub enum Log {
    Violations,
    Entries,
}

/// The part of the tables' file that is used without the lock.
#[repr(C)]
struct Header {
    mutex: libc::pthread_mutex_t,
    processes: AtomicU32,
    stops: AtomicU32,
    alarms: [Alarm; PROCESSES],
}

/// Rows of each table that one NIC has.
#[derive(Debug)]
pub(super) struct Capacity {
    pub qps: usize,
    pub cqs: usize,
    pub domains: usize,
    pub handles: usize,
}

#[derive(Debug)]
pub struct Shared {
    pub config: Config,
    pub directory: PathBuf,
    pub(super) capacity: Capacity,
    /// The position of each host's first NIC.
    first_nics: Vec<usize>,
    /// Offset and number of rows of each table.
    layout: [(usize, usize); 8],
    file: File,
    mapping: Rings,
}

fn open_tables(directory: &Path) -> io::Result<File> {
    File::options().read(true).write(true).open(directory.join(TABLES_FILE))
}

fn lock_byte(file: &File, command: i32, byte: u64) -> io::Result<libc::flock> {
    let (l_type, l_whence) = (libc::F_WRLCK as i16, libc::SEEK_SET as i16);
    let mut lock = libc::flock { l_type, l_whence, l_start: byte as i64, l_len: 1, l_pid: 0 };
    // SAFETY: both commands in use take a pointer to one `flock`.
    match unsafe { libc::fcntl(file.as_raw_fd(), command, &raw mut lock) } {
        0 => Ok(lock),
        _ => Err(io::Error::last_os_error()),
    }
}

impl Shared {
    pub(crate) fn create(directory: &Path, config: &Config) -> io::Result<Self> {
        fs::write(directory.join(CONFIG_FILE), serde_json::to_vec_pretty(config)?)?;
        File::create(directory.join(TABLES_FILE))?;
        let shared = Self::open(directory)?;
        let mut attributes = MaybeUninit::uninit();
        // SAFETY: the attributes are initialised first, and no other process knows the mutex yet.
        unsafe {
            libc::pthread_mutexattr_init(attributes.as_mut_ptr());
            libc::pthread_mutexattr_setpshared(attributes.as_mut_ptr(), libc::PTHREAD_PROCESS_SHARED);
            libc::pthread_mutexattr_setrobust(attributes.as_mut_ptr(), libc::PTHREAD_MUTEX_ROBUST);
            libc::pthread_mutex_init(shared.mutex(), attributes.as_ptr());
        }
        Ok(shared)
    }

    pub fn open(directory: &Path) -> io::Result<Self> {
        let config: Config = serde_json::from_slice(&fs::read(directory.join(CONFIG_FILE))?)?;
        let mut nics = 0;
        let first_nics = config.hosts.iter().map(|host| (nics, nics += host.nics).0).collect();
        let qps = config.limits.queue_pairs as usize;
        let capacity = Capacity {
            // libefa finds a queue pair by its number modulo this.
            qps: qps.next_power_of_two(),
            cqs: (2 * qps).max(512),
            domains: qps.max(256),
            handles: config.limits.address_handles as usize,
        };
        let mut end = size_of::<Header>();
        let layout = [
            (size_of::<State>(), 1),
            (size_of::<Nic>(), nics),
            (size_of::<Process>(), PROCESSES),
            (size_of::<Qp>(), nics * capacity.qps),
            (size_of::<Cq>(), nics * capacity.cqs),
            (size_of::<Domain>(), nics * capacity.domains),
            (size_of::<Handle>(), nics * capacity.handles),
            (size_of::<Region>(), REGIONS),
        ]
        .map(|(size, rows)| {
            let offset = end.next_multiple_of(64);
            end = offset + size * rows;
            (offset, rows)
        });
        let file = open_tables(directory)?;
        match file.metadata()?.len() {
            0 => file.set_len(end as u64)?,
            length if length == end as u64 => {}
            _ => return Err(io::Error::other("it was created by another version of the software device")),
        }
        let mapping = Rings::map(&file, 0, end)?;
        Ok(Self { config, directory: directory.to_owned(), capacity, first_nics, layout, file, mapping })
    }

    fn mutex(&self) -> *mut libc::pthread_mutex_t {
        self.mapping.base().wrapping_add(std::mem::offset_of!(Header, mutex)).cast()
    }

    pub(super) fn process_count(&self) -> &AtomicU32 {
        self.mapping.word(std::mem::offset_of!(Header, processes))
    }

    /// Changes whenever a NIC stops a queue pair.
    #[inline]
    pub fn stops(&self) -> &AtomicU32 {
        self.mapping.word(std::mem::offset_of!(Header, stops))
    }

    pub fn alarm(&self, owner: Owner) -> &Alarm {
        // SAFETY: the mapping starts with a `Header`, and an alarm is an atomic word.
        let alarms = unsafe { &(*self.mapping.base().cast::<Header>()).alarms };
        &alarms[owner as usize - 1]
    }

    /// Whether more than one process has joined.
    pub fn is_crowded(&self) -> bool {
        self.process_count().load(Relaxed) > 1
    }

    /// # Safety
    /// The caller holds the lock, takes each table once, and names the row type of `layout`.
    #[expect(clippy::mut_from_ref, reason = "the lock makes the reference exclusive")]
    pub(super) unsafe fn table<T: zerocopy::FromBytes>(&self, index: usize) -> &mut [T] {
        let (offset, rows) = self.layout[index];
        // SAFETY: the range is mapped and aligned, any bytes are a `T`, and the rest is the caller's duty.
        unsafe { slice::from_raw_parts_mut(self.mapping.base().add(offset).cast(), rows) }
    }

    /// Takes the lock. Returns whether its last holder died with it.
    pub(super) fn lock(&self) -> bool {
        // SAFETY: `create` initialised the mutex.
        let outcome = unsafe { libc::pthread_mutex_lock(self.mutex()) };
        assert!(matches!(outcome, 0 | libc::EOWNERDEAD), "cannot lock the software fabric: error {outcome}");
        if outcome == libc::EOWNERDEAD {
            // SAFETY: this thread holds the mutex.
            unsafe { libc::pthread_mutex_consistent(self.mutex()) };
        }
        outcome == libc::EOWNERDEAD
    }

    /// # Safety
    /// This thread holds the lock, and no longer uses the tables.
    pub(super) unsafe fn unlock(&self) {
        // SAFETY: the caller's duty.
        unsafe { libc::pthread_mutex_unlock(self.mutex()) };
    }

    /// Marks the process `serial` as alive for as long as the returned file is open.
    pub(super) fn hold_alive(&self, serial: u64) -> io::Result<File> {
        let file = open_tables(&self.directory)?;
        lock_byte(&file, libc::F_OFD_SETLK, serial).map(|_| file)
    }

    pub(super) fn is_alive(&self, serial: u64) -> bool {
        !lock_byte(&self.file, libc::F_OFD_GETLK, serial)
            .is_ok_and(|lock| lock.l_type == libc::F_UNLCK as i16)
    }

    pub fn exists(&self, nic: NicId) -> bool {
        self.config.hosts.get(nic.host).is_some_and(|host| nic.index < host.nics)
    }

    /// The NIC's position in the fabric.
    pub fn position(&self, nic: NicId) -> usize {
        self.first_nics[nic.host] + nic.index
    }

    pub fn profile(&self, nic: NicId) -> &Profile {
        &self.config.hosts[nic.host].profile
    }

    /// Most completion queues and protection domains of a NIC.
    pub fn max_cqs_and_domains(&self) -> (usize, usize) {
        (self.capacity.cqs, self.capacity.domains)
    }

    /// Reports that a process broke a rule of the rings.
    #[cold]
    pub fn violation(&self, nic: NicId, qp: u16, rule: impl Display) {
        let message = format!("{nic}, queue pair {qp}: {rule}");
        let _ = writeln!(io::stderr(), "efa-sim: violation: {message}");
        self.append_log(Log::Violations, &message);
        if self.config.on_violation == OnViolation::Abort {
            std::process::abort();
        }
    }

    fn log_path(&self, log: Log) -> PathBuf {
        self.directory.join(match log {
            Log::Violations => "violations.jsonl",
            Log::Entries => "entries.jsonl",
        })
    }

    pub fn append_log(&self, log: Log, record: &impl Serialize) {
        let line = serde_json::to_string(record).unwrap_or_default() + "\n";
        let file = File::options().append(true).create(true).open(self.log_path(log));
        // The fabric's owner may have gone, and its directory with it.
        let _ = file.and_then(|mut file| file.write_all(line.as_bytes()));
    }

    pub(crate) fn read_log<T: DeserializeOwned>(&self, log: Log) -> Vec<T> {
        let text = fs::read_to_string(self.log_path(log)).unwrap_or_default();
        text.lines().filter_map(|line| serde_json::from_str(line).ok()).collect()
    }

    pub(crate) fn clear_log(&self, log: Log) {
        let _ = fs::remove_file(self.log_path(log));
    }
}
