//! UCT and UCP for the project's tools, tests and benchmarks.
//!
//! UCX is opened at run time, so one binary works with every release from 1.18. Each handle keeps
//! its parents alive and releases itself on drop, with two exceptions: a [`uct::Descriptor`] must go
//! before its interface, and a [`ucp::Request`] before its worker. Data-path calls return a
//! [`Status`] and compile to the call that C would make; the rest return a [`Result`].
//!
//! ```no_run
//! use ucx_client::uct;
//!
//! let device = uct::devices("srd")?.remove(0);
//! println!("{} is served by {}", device.name, device.md.component().name);
//! let worker = uct::Worker::new()?;
//! let iface = uct::Iface::open(&worker, &device, &uct::IfaceParams::default())?;
//! iface.on_am(3, |message| println!("{:?}", message.data()));
//! let ep = iface.connect(&iface.address())?;
//! ep.am_short(3, 0, b"hello").check("am_short")?;
//! while worker.progress() == 0 {}
//! # Ok::<(), ucx_client::Error>(())
//! ```

mod atomic;
mod buffer;
mod library;
pub mod log;
pub mod settings;
mod status;
pub mod ucp;
pub mod uct;
pub mod vfs;

pub use atomic::{Atomic, Operator};
pub use buffer::{Buffer, Span};
pub use library::{BUILD_LIBRARY_PATH, load, load_from, symbol, version};
pub use status::{Error, Result, Status};

/// UCX's own types, constants and functions. [`load`] returns the functions.
#[allow(warnings, missing_docs, clippy::all, clippy::undocumented_unsafe_blocks)]
pub mod sys {
    pub type ucs_status_t = crate::Status;
    include!(concat!(env!("OUT_DIR"), "/ucx.rs"));
}
