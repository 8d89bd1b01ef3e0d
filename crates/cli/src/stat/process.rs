//! Reads the interfaces of another process through `/proc`. The process takes no part in it.

use std::{
    collections::BTreeMap,
    fs::{self, File},
    io::{self, ErrorKind},
    os::unix::fs::FileExt,
    time::Instant,
};

use nix::libc::ESRCH;
use srd_counters::{Foreign, Label, Snapshot};

/// An open interface, as it was at one moment.
pub struct Interface {
    pub command: String,
    pub label: Label,
    pub counters: Snapshot,
    pub read_at: Instant,
}

/// The inode of an interface's label, which tells it from a later one at the same address.
pub type Serial = u64;

/// Why a process cannot be shown.
#[derive(Debug, thiserror::Error)]
pub enum Unreadable {
    #[error("it is not running")]
    Gone,
    #[error("it has no interface of the plugin open; start it with `ucx-srd run`, and see `ucx-srd doctor`")]
    NoInterface,
    #[error("you may not look into it; run this as its user or as root")]
    Hidden,
    #[error(
        "you may not read its memory; run this as root, or allow it with kernel.yama.ptrace_scope=0 or, in a \
         container, the capability SYS_PTRACE"
    )]
    Protected,
    #[error(transparent)]
    Foreign(#[from] Foreign),
    #[error("cannot read it: {0}")]
    Failed(io::Error),
}

impl Unreadable {
    /// Whether the process is known to use the plugin.
    pub fn uses_plugin(&self) -> bool {
        matches!(self, Self::Protected | Self::Foreign(_))
    }

    /// `denied` is the meaning of a lack of permission.
    fn from_error(error: io::Error, denied: Self) -> Self {
        match error.kind() {
            ErrorKind::PermissionDenied => denied,
            kind if kind == ErrorKind::NotFound || error.raw_os_error() == Some(ESRCH) => Self::Gone,
            _ => Self::Failed(error),
        }
    }
}

/// The ids of all processes.
pub fn all() -> io::Result<Vec<u32>> {
    Ok(fs::read_dir("/proc")?.filter_map(|entry| entry.ok()?.file_name().to_str()?.parse().ok()).collect())
}

/// The open interfaces of a process, of which there is at least one.
pub fn interfaces(pid: u32) -> Result<BTreeMap<Serial, Interface>, Unreadable> {
    let before = labels(pid)?;
    // The kernel allows this only to those who may attach a debugger.
    let memory = File::open(format!("/proc/{pid}/mem"))
        .map_err(|error| Unreadable::from_error(error, Unreadable::Protected))?;
    let command = read_text(pid, "comm")?.trim_end_matches('\n').to_owned();

    let mut copies = Vec::new();
    for (serial, label) in before {
        let mut bytes = [0; Snapshot::SIZE];
        let copied = memory.read_exact_at(&mut bytes, label.address as u64);
        let counters = Snapshot::from_bytes(bytes);
        let interface = Interface { command: command.clone(), label, counters, read_at: Instant::now() };
        copies.push((serial, copied.map(|()| interface)));
    }
    // A label goes before its counters do, so a copy is good if the label is still there.
    let after = labels(pid)?;
    copies.retain(|(serial, _)| after.contains_key(serial));
    if copies.is_empty() {
        return Err(Unreadable::NoInterface);
    }
    copies.into_iter().map(|(serial, copy)| Ok((serial, copy.map_err(Unreadable::Failed)?))).collect()
}

fn labels(pid: u32) -> Result<BTreeMap<Serial, Label>, Unreadable> {
    let maps = read_text(pid, "maps")?;
    let labelled = |line: &str| {
        // The fields are the range, rights, offset, device, inode and name.
        let mut fields = line.splitn(6, ' ').skip(4);
        let (inode, name) = (fields.next()?, fields.next()?.trim_start());
        let label = Label::parse(name.strip_prefix("/memfd:")?.strip_suffix(" (deleted)")?)?;
        let serial = inode.parse().ok()?;
        Some(label.map(|label| (serial, label)))
    };
    let labels: BTreeMap<_, _> = maps.lines().filter_map(labelled).collect::<Result<_, _>>()?;
    match labels.is_empty() {
        // A process that waits to be reaped has no mappings.
        true if maps.is_empty() => Err(Unreadable::Gone),
        true => Err(Unreadable::NoInterface),
        false => Ok(labels),
    }
}

fn read_text(pid: u32, file: &str) -> Result<String, Unreadable> {
    let bytes = fs::read(format!("/proc/{pid}/{file}"));
    let bytes = bytes.map_err(|error| Unreadable::from_error(error, Unreadable::Hidden))?;
    Ok(String::from_utf8_lossy(&bytes).into_owned())
}
