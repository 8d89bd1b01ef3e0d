//! Reaches the rings and the memory of other processes, through `/proc`.

use std::{
    fs::{self, File},
    io::{self, Write},
    os::{
        fd::{AsFd, BorrowedFd},
        unix::fs::OpenOptionsExt,
    },
    ptr,
    sync::Arc,
};

use efa_io::cq::status;
use rustc_hash::FxHashMap;
use rustix::io::{Errno, pread, pwrite};

use super::{Owner, Place, RingFile, Rings, Tables};
use crate::NicId;

/// The table row of an object that has rings.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(super) enum Row {
    Qp(NicId, usize),
    Cq(NicId, usize),
}

/// What one process has opened of the others. An `Err` is the status for a peer that has died.
#[derive(Default)]
pub struct Peers {
    own: FxHashMap<u64, Arc<Rings>>,
    /// By row, so that a successor displaces the rings of an object that has gone.
    foreign: FxHashMap<Row, (u64, Arc<Rings>)>,
    /// For each slot, the process's serial and its `mem` file.
    memories: FxHashMap<Owner, (u64, File)>,
}

fn gone(tables: &mut Tables<'_>, owner: Owner) -> u8 {
    tables.remove_process(owner);
    status::REMOTE_BAD_QP
}

/// Opens `/proc/PID/<name>` of a process.
pub(super) fn open(tables: &mut Tables<'_>, owner: Owner, name: &str) -> Result<File, u8> {
    let pid = tables.process(owner).pid;
    let path = format!("/proc/{pid}/{name}");
    let opened = File::options().read(true).write(true).custom_flags(libc::O_NONBLOCK).open(&path);
    // Asked afterwards, this also shows that the number had not passed to another process.
    if !tables.check_alive(owner) {
        return Err(status::REMOTE_BAD_QP);
    }
    opened.map_err(|error| {
        // A process loses its memory some time before it closes its files.
        let size = fs::read_to_string(format!("/proc/{pid}/statm"));
        if size.is_ok_and(|size| size.starts_with("0 ")) {
            return gone(tables, owner);
        }
        if !tables.check_alive(owner) {
            return status::REMOTE_BAD_QP;
        }
        unreachable_peer(&path, &error)
    })
}

fn unreachable_peer(what: &str, error: &io::Error) -> u8 {
    let _ = writeln!(
        io::stderr(),
        "efa-sim: cannot open {what}: {error}. The processes of a fabric need one user, one PID namespace, \
         free descriptors and kernel.yama.ptrace_scope below 2"
    );
    status::UNREACHABLE
}

impl Peers {
    /// Makes known the rings of an object of this process.
    pub fn adopt(&mut self, serial: u64, rings: Arc<Rings>) {
        self.own.insert(serial, rings);
    }

    pub fn forget(&mut self, serial: u64) {
        self.own.remove(&serial);
    }

    /// Closes what is open of other processes, some of which may have gone.
    pub fn close_foreign(&mut self) {
        self.foreign.clear();
        self.memories.clear();
    }

    pub(super) fn rings(
        &mut self,
        tables: &mut Tables<'_>,
        row: Row,
        owner: Owner,
        file: &RingFile,
    ) -> Result<Arc<Rings>, u8> {
        let foreign =
            || self.foreign.get(&row).filter(|(serial, _)| *serial == file.serial).map(|(_, rings)| rings);
        if let Some(rings) = if owner == tables.me { self.own.get(&file.serial) } else { foreign() } {
            return Ok(rings.clone());
        }
        let mapped =
            Rings::map(open(tables, owner, &format!("fd/{}", file.fd))?, file.offset, file.length as usize);
        let rings = Arc::new(mapped.map_err(|error| unreachable_peer("a peer's rings", &error))?);
        self.foreign.insert(row, (file.serial, rings.clone()));
        Ok(rings)
    }

    /// Runs a `pread` or `pwrite` of `length` bytes on the file behind a place.
    fn transfer(
        &mut self,
        tables: &mut Tables<'_>,
        place: Place,
        length: usize,
        call: impl FnOnce(BorrowedFd<'_>) -> Result<usize, Errno>,
    ) -> Result<(), u8> {
        if length == 0 {
            return if tables.check_alive(place.owner) { Ok(()) } else { Err(status::REMOTE_BAD_QP) };
        }
        if place.backing >= 0 {
            let dmabuf = open(tables, place.owner, &format!("fd/{}", place.backing))?;
            return call(dmabuf.as_fd()).map(drop).map_err(|_| status::REMOTE_BAD_KEY);
        }
        let serial = tables.process(place.owner).serial;
        if self.memories.get(&place.owner).is_none_or(|(known, _)| *known != serial) {
            self.memories.insert(place.owner, (serial, open(tables, place.owner, "mem")?));
        }
        match call(self.memories[&place.owner].1.as_fd()) {
            Ok(0) => Err(gone(tables, place.owner)),
            // An error means that the range was unmapped while registered. A NIC would not notice.
            _ => Ok(()),
        }
    }

    pub fn write(&mut self, tables: &mut Tables<'_>, place: Place, bytes: &[u8]) -> Result<(), u8> {
        let Some(address) = place.local(tables) else {
            return self.transfer(tables, place, bytes.len(), |file| pwrite(file, bytes, place.position));
        };
        // SAFETY: the range is registered for writing, so its owner has lent it to the device.
        unsafe { ptr::copy(bytes.as_ptr(), address, bytes.len()) };
        Ok(())
    }

    pub fn read(&mut self, tables: &mut Tables<'_>, place: Place, bytes: &mut [u8]) -> Result<(), u8> {
        let Some(address) = place.local(tables) else {
            return self.transfer(tables, place, bytes.len(), |file| pread(file, bytes, place.position));
        };
        // SAFETY: the range is registered, so its owner has lent it to the device.
        unsafe { ptr::copy(address, bytes.as_mut_ptr(), bytes.len()) };
        Ok(())
    }
}
