//! Refusals by the library and the device, each with its likely cause and fix.

use std::io;

use rustix::process::{Resource, getrlimit};

use crate::proto::address::Gid;

/// A refusal, and the device that it is about.
#[derive(Debug, thiserror::Error)]
#[error("{device}: {problem}")]
pub struct Error {
    /// The device's name.
    pub device: String,
    /// What went wrong.
    pub problem: Problem,
}

/// What went wrong.
#[derive(Debug, thiserror::Error)]
pub enum Problem {
    /// rdma-core cannot be used.
    #[error("cannot load rdma-core's EFA library ({0}); install rdma-core with libefa.so.1")]
    NoLibrary(String),
    /// The device is not an EFA, or has gone.
    #[error("no such EFA device; `ucx-srd doctor` lists those that there are")]
    NotFound,
    /// A call that rarely fails did.
    #[error("{0} failed: {1}; {hint}", hint = setup_hint(.1))]
    Call(&'static str, io::Error),
    /// The device gives no queue pair, or none of the other things that an interface takes one of.
    #[error(
        "{call} failed: {error}; the device has {limit} queue pairs for all processes and each worker takes one, so \
         use fewer workers, or spread them over devices with UCX_NET_DEVICES"
    )]
    QueuePairs {
        /// The call.
        call: &'static str,
        /// Its error.
        error: io::Error,
        /// The device's limit.
        limit: u32,
    },
    /// The device gives no address handle.
    #[error("cannot create an address handle for [{gid}]: {error}; {hint}", hint = handle_hint(.error, *.limit))]
    AddressHandle {
        /// The peer's device.
        gid: Gid,
        /// The error.
        error: io::Error,
        /// The device's limit.
        limit: u32,
    },
    /// The device does not register the memory.
    #[error("cannot register {length} bytes {place}: {error}; {hint}", hint = registration_hint(.error))]
    Registration {
        /// The size.
        length: usize,
        /// Which memory.
        place: String,
        /// The error.
        error: io::Error,
    },
    /// More inline bytes were asked for than there can be.
    #[error(
        "UCX_SRD_INLINE_SIZE is {asked}, but the limit with this device and rdma-core is {limit} bytes; set it to \
         {limit} or less, or to `max`"
    )]
    InlineSize {
        /// The setting.
        asked: usize,
        /// The limit.
        limit: usize,
    },
    /// The device lacks something that every known EFA has.
    #[error("the device {0}, which the plugin needs; report the output of `ucx-srd doctor`")]
    Lacks(&'static str),
    /// A queue pair is in the error state for good.
    #[error("the queue pair has stopped and cannot be brought back, so restart the worker: {0}")]
    Stopped(Box<Problem>),
    /// A queue pair in the error state did not end its requests, which bringing it back needs.
    #[error("the device does not give back {0} of its requests; see the kernel log")]
    Unflushed(u32),
}

/// Something that a queue pair was asked for and works without.
#[derive(Debug, thiserror::Error)]
pub enum Fallback {
    /// It has no completion channel.
    #[error("there is no completion channel, so a timer wakes a sleeping worker, up to 10 ms late: {0}")]
    NoChannel(Problem),
    /// Its completions do not give the address of a sender that has no address handle.
    #[error("the device does not report the addresses of unknown senders: {0}")]
    NoSenders(Problem),
    /// It has the default service level.
    #[error(
        "service level 8 was refused ({0}), so the default one is used; it needs rdma-core 55 and a driver and device \
         that have it, or else unset UCX_SRD_SL and UCX_IB_SL"
    )]
    DefaultServiceLevel(io::Error),
    /// Its writes have no hint.
    #[error(
        "writes get no packet-rate hint, since the verbs data path needs rdma-core 64 for it; upgrade rdma-core, or unset \
         UCX_SRD_PACKET_RATE_HINT"
    )]
    NoHint,
}

impl Problem {
    /// The refusal of a queue, by a device that has `limit` queue pairs.
    pub(super) fn of_queue(call: &'static str, error: io::Error, limit: u32) -> Self {
        match error.raw_os_error() {
            Some(libc::ENOMEM | libc::ENOSPC) => Self::QueuePairs { call, error, limit },
            _ => Self::Call(call, error),
        }
    }

    /// The operating system's error number, if there is one.
    pub fn errno(&self) -> Option<i32> {
        match self {
            Self::Call(_, error)
            | Self::QueuePairs { error, .. }
            | Self::AddressHandle { error, .. }
            | Self::Registration { error, .. } => error.raw_os_error(),
            _ => None,
        }
    }

    /// Whether the device has run out of what was asked for.
    pub fn is_shortage(&self) -> bool {
        matches!(self.errno(), Some(libc::ENOMEM | libc::ENOSPC))
    }
}

fn setup_hint(error: &io::Error) -> &'static str {
    match error.raw_os_error() {
        Some(libc::EMFILE | libc::ENFILE) => "raise the limit on open files (ulimit -n)",
        Some(libc::EACCES | libc::EPERM | libc::ENOENT) => {
            "give this user and container access to /dev/infiniband"
        }
        Some(libc::ENOMEM | libc::ENOSPC) => {
            "the host is out of memory, or too many processes share the device"
        }
        _ => "see the kernel log, and run `ucx-srd doctor`",
    }
}

fn handle_hint(error: &io::Error, limit: u32) -> String {
    match error.raw_os_error() {
        Some(libc::ENOMEM | libc::ENOSPC) => format!(
            "the device has {limit} address handles for all processes and each remote device takes one, so close \
             unused endpoints, or use fewer devices per host with UCX_NET_DEVICES"
        ),
        _ => "check that the address is of an EFA in the same zone and VPC".into(),
    }
}

fn registration_hint(error: &io::Error) -> String {
    match error.raw_os_error() {
        Some(libc::ENOMEM | libc::EPERM | libc::EAGAIN | libc::ENOSPC) => {
            let locked = getrlimit(Resource::Memlock).current;
            let locked = locked.map_or("unlimited".into(), |bytes| format!("{} KiB", bytes / 1024));
            format!(
                "the locked-memory limit is {locked}: raise it (ulimit -l unlimited), or, if the device is out of pages \
                 or regions, register less or use huge pages"
            )
        }
        Some(libc::EFAULT) => "the range must be mapped and writable; GPU memory needs dmabuf or a GPUDirect driver".into(),
        Some(libc::EBADF) => "pass an open dmabuf descriptor".into(),
        Some(libc::EOPNOTSUPP | libc::ENOTTY | libc::EPROTONOSUPPORT) => {
            "the driver does not take this kind of memory; GPU memory needs Linux 5.16 for dmabuf, or a GPUDirect driver".into()
        }
        _ => "the range must lie inside the memory; a device that is out of pages refuses too, so register less or use \
              huge pages"
            .into(),
    }
}
