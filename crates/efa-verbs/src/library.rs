//! rdma-core, and its two ways to report a failure.

use std::io;

use once_cell::sync::OnceCell;

/// The types and constants of `efadv.h`.
#[allow(warnings, clippy::all, clippy::undocumented_unsafe_blocks)]
pub mod sys {
    include!(concat!(env!("OUT_DIR"), "/verbs.rs"));
}

/// A call that failed.
#[derive(Debug, thiserror::Error)]
#[error("{call} failed: {cause}")]
pub struct Error {
    /// Its name.
    pub call: &'static str,
    /// What it said; `ENOSYS` if this rdma-core lacks it.
    pub cause: io::Error,
}

pub fn verbs() -> Result<&'static sys::Verbs, Error> {
    static VERBS: OnceCell<sys::Verbs> = OnceCell::new();
    // SAFETY: libefa's initialiser only registers it with libibverbs.
    let loaded = VERBS.get_or_try_init(|| unsafe { sys::Verbs::new("libefa.so.1") });
    loaded.map_err(|error| Error { call: "dlopen", cause: io::Error::other(error) })
}

/// What a function returns: an object or null, or else 0 or an error number.
pub trait Outcome: Sized {
    fn failure(&self) -> Option<io::Error>;

    fn checked(self, call: &'static str) -> Result<Self, Error> {
        self.failure().map_or(Ok(self), |cause| Err(Error { call, cause }))
    }
}

impl<T> Outcome for *mut T {
    fn failure(&self) -> Option<io::Error> {
        self.is_null().then(io::Error::last_os_error)
    }
}

impl Outcome for i32 {
    fn failure(&self) -> Option<io::Error> {
        match *self {
            0 => None,
            ..0 => Some(io::Error::last_os_error()),
            number => Some(io::Error::from_raw_os_error(number)),
        }
    }
}

/// Calls a function of rdma-core and checks its outcome.
macro_rules! call {
    ($name:ident($($argument:expr),*)) => {
        $crate::library::verbs().and_then(|verbs| match verbs.$name {
            Ok(function) => $crate::library::Outcome::checked(function($($argument),*), stringify!($name)),
            Err(_) => Err($crate::library::Error {
                call: stringify!($name),
                cause: std::io::Error::from_raw_os_error(libc::ENOSYS),
            }),
        })
    };
}
pub(crate) use call;
