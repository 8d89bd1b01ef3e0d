//! The libfabric column: the Rust side of `libfabric/tagged.c`.

use std::ffi::{CStr, c_char, c_uint, c_void};

use anyhow::{Context, Result, ensure};
use libloading::Library;
use srd_patterns::{Port, Style, Transfer};
use ucx_client::Buffer;

/// The C halves of both libfabric columns, loaded for good.
pub fn library() -> Result<&'static Library> {
    let path = srd_launch::library("libfabric_columns.so").context("`make bench` builds this column")?;
    // SAFETY: it is this project's library, and its constructors are libfabric's.
    Ok(Box::leak(Box::new(unsafe { Library::new(path) }?)))
}

/// A buffer as the C side takes it. The buffer is never freed.
pub fn range(buffer: &Buffer) -> libc::iovec {
    std::mem::forget(buffer.clone());
    libc::iovec { iov_base: buffer.as_ptr().cast(), iov_len: buffer.size() }
}

/// A port of the C side, which is never freed.
#[derive(Clone, Copy)]
#[repr(transparent)]
struct Handle(*mut c_void);

type Start = extern "C" fn(Handle, &Transfer) -> bool;

pub struct FabricPort {
    handle: Handle,
    /// The provider and fabric that libfabric chose.
    pub identity: String,
    outstanding: *const usize,
    connect: extern "C" fn(Handle, Handle),
    send: Start,
    receive: Start,
    put: Start,
    get: Start,
    progress: extern "C" fn(Handle) -> usize,
}

impl FabricPort {
    pub fn open(nic: usize, memory: &Buffer) -> Result<Self> {
        let library = library()?;
        // SAFETY: the types are those of tagged.c, whose strings are terminated.
        unsafe {
            let open = library.get::<extern "C" fn(c_uint, &libc::iovec) -> Handle>(b"efa_port_open")?;
            let identity = library.get::<extern "C" fn(Handle) -> *const c_char>(b"efa_port_identity")?;
            let outstanding =
                library.get::<extern "C" fn(Handle) -> *const usize>(b"efa_port_outstanding")?;
            let handle = open(nic as c_uint, &range(memory));
            let identity = CStr::from_ptr(identity(handle)).to_str()?.to_owned();
            ensure!(identity.ends_with("provider efa, fabric efa"), "found {identity}");
            Ok(Self {
                handle,
                identity,
                outstanding: outstanding(handle),
                connect: *library.get(b"efa_port_connect")?,
                send: *library.get(b"efa_port_send")?,
                receive: *library.get(b"efa_port_receive")?,
                put: *library.get(b"efa_port_put")?,
                get: *library.get(b"efa_port_get")?,
                progress: *library.get(b"efa_port_progress")?,
            })
        }
    }

    pub fn connect(&mut self, other: &Self) -> Result<()> {
        (self.connect)(self.handle, other.handle);
        Ok(())
    }
}

impl Port for FabricPort {
    /// A send is the same call in every style.
    #[inline]
    fn send(&mut self, transfer: &Transfer, _: Style) -> bool {
        (self.send)(self.handle, transfer)
    }

    #[inline]
    fn receive(&mut self, transfer: &Transfer) -> bool {
        (self.receive)(self.handle, transfer)
    }

    #[inline]
    fn put(&mut self, transfer: &Transfer) -> bool {
        (self.put)(self.handle, transfer)
    }

    #[inline]
    fn get(&mut self, transfer: &Transfer) -> bool {
        (self.get)(self.handle, transfer)
    }

    /// Each put and get is outstanding until it has taken effect.
    fn flush(&mut self, _: usize) {}

    #[inline]
    fn progress(&mut self) -> usize {
        (self.progress)(self.handle)
    }

    #[inline]
    fn is_idle(&self) -> bool {
        // SAFETY: the count is in the port, which only this thread uses.
        unsafe { *self.outstanding == 0 }
    }

    /// A failure ends the process.
    fn health(&self) -> Result<()> {
        Ok(())
    }
}
