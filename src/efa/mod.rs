//! The EFA device: discovery, registration, address handles, and the two data paths.
//!
//! rdma-core is opened at run time and sets everything up. After that [`Direct`] drives the rings
//! with no library call; [`Verbs`] stands in where the library or the device has no direct rings.
//!
//! The protocol's traits are safe to call, yet a request lets the device write memory behind the
//! compiler's back. So the promise is made once, by whoever creates the means to post one or to be
//! the target of one: [`Port::new`], [`DataPath::attach`] and [`Device::register`] are `unsafe`.

mod arena;
mod barrier;
mod clock;
mod completion_queue;
mod data_path;
mod device;
mod direct;
mod error;
mod exposure;
mod fork;
mod handle;
mod handle_cache;
mod info;
mod library;
mod owned;
mod plan;
mod port;
mod queue_pair;
mod recovery;
mod region;
mod timer;
mod verbs;
mod wakeup;

pub use self::arena::Buffer;
pub use self::data_path::DataPath;
pub use self::device::{Device, devices};
pub use self::direct::Direct;
pub use self::error::{Error, Fallback, Problem};
pub use self::handle::AddressHandle;
pub use self::info::DeviceInfo;
pub use self::library::Library;
pub use self::plan::{InlineSize, Plan, QueueOptions, ServiceLevel};
pub use self::port::{BufferLayout, Port};
pub use self::queue_pair::QueuePair;
pub use self::region::{Memory, Region};
pub use self::timer::Alarm;
pub use self::verbs::Verbs;
pub use self::wakeup::Wakeup;

/// The types and constants of libibverbs and libefa.
#[allow(warnings, missing_docs, clippy::all, clippy::undocumented_unsafe_blocks)]
mod sys {
    include!(concat!(env!("OUT_DIR"), "/verbs.rs"));
}
