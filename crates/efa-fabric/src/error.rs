//! The errors of this crate.

use std::{io, path::PathBuf};

/// Why a fabric could not be created, joined or changed.
#[derive(Debug, thiserror::Error)]
pub enum Error {
    /// A setting is out of range.
    #[error("{0}")]
    Invalid(String),
    /// The fabric's files could not be created or opened.
    #[error("cannot use the software fabric in {}: {cause}", .path.display())]
    Files {
        /// The fabric's directory.
        path: PathBuf,
        /// What the system said.
        cause: io::Error,
    },
    /// A shared fabric is in use with other settings.
    #[error("the software fabric `{0}` is in use with other settings; use the same ones, or another name")]
    Mismatch(String),
    /// The process was not started on a fabric.
    #[error("this process is not on a software fabric; start it with `ucx-srd run --sim`")]
    Absent,
}
