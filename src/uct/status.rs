//! Turns results into UCX statuses, and keeps panics out of C.

use std::any::Any;
use std::panic::{AssertUnwindSafe, catch_unwind};

use uct_abi::sys::*;

use crate::efa::Problem;
use crate::proto::{Error, Status};

/// What an entry point gives: its value, or an error status that has been logged if it needs to be.
pub type Outcome<T = ucs_status_t> = Result<T, ucs_status_t>;

/// Runs the body of an entry point. A panic is logged, and gives `fallback`.
#[inline(always)]
pub fn guard<T>(fallback: T, body: impl FnOnce() -> T) -> T {
    catch_unwind(AssertUnwindSafe(body)).unwrap_or_else(|panic| {
        report(panic);
        fallback
    })
}

/// Runs the body of an entry point that returns a status or a length.
#[inline(always)]
pub fn run<T: From<ucs_status_t>>(body: impl FnOnce() -> Outcome<T>) -> T {
    guard(Err(UCS_ERR_IO_ERROR), body).unwrap_or_else(T::from)
}

#[cold]
#[inline(never)]
fn report(panic: Box<dyn Any + Send>) {
    let text = panic.downcast_ref::<String>().map(String::as_str).or_else(|| panic.downcast_ref().copied());
    tracing::error!(
        "internal error ({}); restart the worker, and report this as a plugin bug",
        text.unwrap_or("unknown")
    );
}

pub fn of_error(error: Error) -> ucs_status_t {
    match error {
        Error::Canceled => UCS_ERR_CANCELED,
        Error::PeerLost => UCS_ERR_ENDPOINT_TIMEOUT,
        Error::Rejected => UCS_ERR_CONNECTION_RESET,
        Error::Local => UCS_ERR_IO_ERROR,
    }
}

#[inline(always)]
pub fn of_status(status: Status) -> ucs_status_t {
    status.map_or_else(of_error, |()| UCS_OK)
}

pub fn of_problem(problem: &Problem) -> ucs_status_t {
    match (problem, problem.errno()) {
        (Problem::NoLibrary(_) | Problem::NotFound, _) => UCS_ERR_NO_DEVICE,
        (Problem::InlineSize { .. }, _) => UCS_ERR_INVALID_PARAM,
        (Problem::Lacks(_), _) => UCS_ERR_UNSUPPORTED,
        (Problem::QueuePairs { .. } | Problem::AddressHandle { .. }, _) if problem.is_shortage() => {
            UCS_ERR_EXCEEDS_LIMIT
        }
        (Problem::AddressHandle { .. }, _) => UCS_ERR_INVALID_ADDR,
        (_, Some(libc::ENOMEM)) => UCS_ERR_NO_MEMORY,
        _ => UCS_ERR_IO_ERROR,
    }
}

/// Logs a refusal by the device as an error, and gives its status.
pub fn logged(error: crate::efa::Error) -> ucs_status_t {
    tracing::error!("{error}");
    of_problem(&error.problem)
}
