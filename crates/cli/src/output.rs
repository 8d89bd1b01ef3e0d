//! Printing that survives a closed or full output, on which `println!` would panic.

use std::{
    fmt::Arguments,
    io::{self, Write},
};

/// Prints a line to standard output. The caller passes the error up, and so stops.
macro_rules! say {
    ($($format:tt)*) => { $crate::output::print(format_args!("{}\n", format_args!($($format)*))) };
}

/// Prints a line of this program's own to standard error. If that fails there is nobody to tell.
macro_rules! complain {
    ($($format:tt)*) => { $crate::output::print_complaint(format_args!($($format)*)) };
}

/// Standard output has failed.
#[derive(Debug, thiserror::Error)]
#[error("cannot write to standard output")]
pub struct Unwritable(#[from] io::Error);

impl Unwritable {
    /// Whether the reader has merely left, as `head` does.
    pub fn is_closed_pipe(&self) -> bool {
        self.0.kind() == io::ErrorKind::BrokenPipe
    }
}

/// Prints `text` as it is, in one write.
pub fn print(text: Arguments) -> Result<(), Unwritable> {
    let mut output = io::stdout().lock();
    output.write_all(text.to_string().as_bytes())?;
    Ok(output.flush()?)
}

pub fn print_complaint(text: Arguments) {
    _ = io::stderr().write_all(format!("ucx-srd: {text}\n").as_bytes());
}
