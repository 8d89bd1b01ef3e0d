//! Bare SRD queue pairs for the tests and tools, through stock rdma-core.
//!
//! It shares no code with the plugin, which those tools judge. `libefa.so.1` is opened on first use:
//! the copy that is already loaded, or else the one that the dynamic loader finds.
//!
//! ```no_run
//! use efa_verbs::{Nic, Options, QueuePair};
//!
//! let nic = Nic::open("efa_0")?;
//! let queue_pair = QueuePair::create(&nic, &Options::default())?;
//! let (own, rings) = (nic.create_handle(nic.gid()?)?, queue_pair.rings()?);
//! println!("handle {}, {} send entries", own.number, rings.sq.num_entries);
//! # Ok::<(), efa_verbs::Error>(())
//! ```

mod library;
mod nic;
mod queue_pair;
mod work;

pub use library::{Error, sys};
pub use nic::{Handle, Nic, Region};
pub use queue_pair::{Options, QueuePair, RETRY_FOREVER, Rings};
pub use work::{Completion, Destination};
