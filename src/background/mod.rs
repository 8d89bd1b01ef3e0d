//! Progress without the application: one thread for the process, which looks after every interface
//! whose owner has stopped calling progress.
//!
//! It knows nothing of UCX or of the protocol. An interface is a [`Ward`] to it.

mod lock;
mod roster;
mod thread;

pub use self::lock::{BiasedLock, Entry};
pub use self::roster::{Care, Ward};
pub use self::thread::{Enrolment, is_available, is_this_thread, look_instead};
