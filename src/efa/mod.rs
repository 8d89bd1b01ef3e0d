//! The EFA device: discovery, registration, address handles, and the two data paths.
//!
//! rdma-core is opened at run time and sets everything up. After that [`Direct`] drives the rings
//! with no library call; [`Verbs`] stands in where the library or the device has no direct rings.

mod barrier;
mod device;
mod direct;
mod error;
mod fork;
mod handle;
mod info;
mod library;
mod plan;
mod port;
mod queue_pair;
mod region;
mod verbs;
mod wakeup;

pub use self::device::{Device, devices};
pub use self::direct::Direct;
pub use self::error::{Error, Problem};
pub use self::fork::Origin;
pub use self::handle::AddressHandle;
pub use self::info::DeviceInfo;
pub use self::library::{LibraryInfo, library_info, open_ahead_of_a_bundled_copy};
pub use self::plan::{InlineSize, Plan, Wishes};
pub use self::port::{BufferLayout, DataPath, Port};
pub use self::queue_pair::QueuePair;
pub use self::region::{Memory, Region};
pub use self::verbs::Verbs;
pub use self::wakeup::Wakeup;

/// The types and constants of libibverbs and libefa.
#[allow(warnings, missing_docs, clippy::all, clippy::undocumented_unsafe_blocks)]
pub mod sys {
    include!(concat!(env!("OUT_DIR"), "/verbs.rs"));
}
