//! Makes an interface's counters known to `ucx-srd stat` and to other threads.
//!
//! The counters lie in the protocol's core, which its owner borrows exclusively. So no reader gets
//! a reference to them: each knows their address, and has the kernel copy them as a debugger would.

use std::ffi::c_void;
use std::io;
use std::ptr;

use rustix::fs::{MemfdFlags, memfd_create};
use rustix::mm::{Advice, MapFlags, ProtFlags, madvise, mmap, munmap};
use srd_counters::{Counters, Label, Snapshot};

/// The address of an interface's counters, which stay there while this exists.
pub struct Published {
    address: usize,
    _sign: Option<Sign>,
}

impl Published {
    /// Publishes the counters of the interface that has this queue pair.
    pub fn new(device: &str, qp: u16, data_path: &str, counters: &Counters) -> Self {
        let address = ptr::from_ref(counters).expose_provenance();
        let label = Label { address, qp, data_path: data_path.into(), device: device.into() };
        let sign = Sign::new(&label)
            .inspect_err(|error| tracing::debug!("{}: hidden from ucx-srd stat: {error}", label.device));
        Self { address: label.address, _sign: sign.ok() }
    }

    /// The counters as they are now. Any thread may ask.
    pub fn read(&self) -> Option<Snapshot> {
        let mut bytes = [0; Snapshot::SIZE];
        copy_from(self.address, &mut bytes).then(|| Snapshot::from_bytes(bytes))
    }
}

/// Has the kernel fill `bytes` from an address of this process. Returns whether it did.
pub fn copy_from(address: usize, bytes: &mut [u8]) -> bool {
    let to = libc::iovec { iov_base: bytes.as_mut_ptr().cast(), iov_len: bytes.len() };
    let from = libc::iovec { iov_base: ptr::with_exposed_provenance_mut(address), ..to };
    // SAFETY: the kernel writes to `bytes` alone, and checks the source.
    unsafe { libc::process_vm_readv(libc::getpid(), &to, 1, &from, 1, 0) == bytes.len() as isize }
}

/// A mapping that is there only for its name. It takes no memory, descriptor or file, so nothing
/// is left when the process dies.
struct Sign(*mut c_void);

impl Sign {
    /// The kernel rounds this up to a page.
    const LENGTH: usize = 1;

    fn new(label: &Label) -> io::Result<Self> {
        let file = memfd_create(label.to_string(), MemfdFlags::CLOEXEC)?;
        // SAFETY: the kernel picks the address, and the advice is for that mapping alone.
        unsafe {
            let sign =
                Self(mmap(ptr::null_mut(), Self::LENGTH, ProtFlags::empty(), MapFlags::PRIVATE, file, 0)?);
            // A forked child has a copy of the counters, but does not use the device.
            madvise(sign.0, Self::LENGTH, Advice::LinuxDontFork)?;
            Ok(sign)
        }
    }
}

impl Drop for Sign {
    fn drop(&mut self) {
        // SAFETY: the mapping is ours, since a forked child never drops its parent's interfaces.
        _ = unsafe { munmap(self.0, Self::LENGTH) };
    }
}
