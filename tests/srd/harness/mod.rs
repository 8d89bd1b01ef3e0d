//! Runs test bodies in processes that have the software device and the plugin loaded.

mod app;
pub mod bare;
mod data;
mod link;
mod logs;
mod memory;
pub mod mock_gpu;
mod node;
mod packets;
mod process;
mod progress;
mod setup;
mod window;

pub use app::*;
pub use data::*;
pub use efa_fabric::{Config, Counters, Fault, Limits, NicId, Operation, Profile};
pub use efa_io::cq::status as device_status;
pub use link::Link;
pub use logs::*;
pub use memory::*;
pub use node::*;
pub use packets::*;
pub use process::*;
pub use progress::*;
pub use setup::*;
pub use std::cell::{Cell, RefCell};
pub use std::rc::Rc;
pub use std::time::{Duration, Instant};
pub use ucx_client::log::Level;
pub use ucx_client::ucp::ErrorMode;
pub use ucx_client::uct::{Address, Completion, IfaceParams, Pending};
pub use ucx_client::{Buffer, Status, sys, ucp, uct};
pub use window::*;
