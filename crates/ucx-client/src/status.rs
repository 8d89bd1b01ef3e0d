//! UCX's status codes, and the error of a call that is not on the data path.

use crate::library::{api, text};
use std::fmt;

/// A `ucs_status_t`.
#[derive(Clone, Copy, Default, PartialEq, Eq, Hash)]
#[repr(transparent)]
pub struct Status(pub i8);

#[allow(missing_docs)]
impl Status {
    pub const OK: Self = Self(0);
    pub const IN_PROGRESS: Self = Self(1);
    pub const NO_RESOURCE: Self = Self(-2);
    pub const INVALID_PARAM: Self = Self(-5);
    pub const UNREACHABLE: Self = Self(-6);
    pub const INVALID_ADDR: Self = Self(-7);
    pub const BUSY: Self = Self(-15);
    pub const CANCELED: Self = Self(-16);
    pub const UNSUPPORTED: Self = Self(-22);
    pub const CONNECTION_RESET: Self = Self(-25);
    pub const ENDPOINT_TIMEOUT: Self = Self(-80);
}

impl Status {
    /// Whether this is neither `OK` nor `IN_PROGRESS`.
    #[inline]
    pub fn is_error(self) -> bool {
        self.0 < 0
    }

    /// Turns an error status into an [`Error`] that names the call.
    #[inline]
    pub fn check(self, call: &'static str) -> Result<()> {
        if self.is_error() { Err(Error::Call { call, status: self }) } else { Ok(()) }
    }
}

impl fmt::Display for Status {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        // SAFETY: UCX returns a static string for every value.
        f.write_str(&unsafe { text(api().ucs_status_string(*self)) })
    }
}

impl fmt::Debug for Status {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{self} ({})", self.0)
    }
}

/// Why a call failed. UCX's log has the details.
#[derive(Debug, thiserror::Error)]
#[allow(missing_docs)]
pub enum Error {
    #[error("cannot load UCX 1.18 or later: {0}")]
    Load(libloading::Error),
    #[error("{call} failed: {status}")]
    Call { call: &'static str, status: Status },
    #[error("a name or setting contains a NUL byte")]
    Nul(#[from] std::ffi::NulError),
}

impl Error {
    /// The status that UCX returned, if the call got that far.
    pub fn status(&self) -> Option<Status> {
        match self {
            Self::Call { status, .. } => Some(*status),
            _ => None,
        }
    }
}

/// The result of a call that is not on the data path.
pub type Result<T> = std::result::Result<T, Error>;
