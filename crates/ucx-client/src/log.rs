//! Captures UCX's log. `UCX_LOG_LEVEL` decides which messages exist.

use crate::{Result, library, load, sys};
use std::ffi::{c_char, c_int, c_uint, c_void};
use std::sync::Mutex;
use std::sync::atomic::{AtomicBool, Ordering};

/// A message's level, the most severe first.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
#[allow(missing_docs)]
pub enum Level {
    Fatal,
    Error,
    Warn,
    Diag,
    Info,
    Debug,
    Trace,
}

/// One message.
#[derive(Clone, Debug)]
#[allow(missing_docs)]
pub struct Line {
    pub level: Level,
    pub text: String,
}

static LINES: Mutex<Vec<Line>> = Mutex::new(Vec::new());
static ECHO: AtomicBool = AtomicBool::new(false);

/// Collects the messages of all threads until it is dropped.
pub struct Capture(());

impl Capture {
    /// Starts collecting. With `echo`, UCX also prints each message as usual.
    pub fn start(echo: bool) -> Result<Self> {
        ECHO.store(echo, Ordering::Relaxed);
        // SAFETY: a `va_list` argument is passed as a pointer on both x86-64 and aarch64.
        unsafe {
            let handler = std::mem::transmute::<*const (), sys::ucs_log_func_t>(collect as *const ());
            load()?.ucs_log_push_handler(handler);
        }
        Ok(Self(()))
    }
}

impl Drop for Capture {
    fn drop(&mut self) {
        // SAFETY: pops the handler that `start` pushed.
        unsafe { library::api().ucs_log_pop_handler() };
    }
}

/// Removes and returns the messages captured so far.
pub fn take() -> Vec<Line> {
    std::mem::take(&mut LINES.lock().unwrap())
}

unsafe extern "C" {
    fn vsnprintf(buffer: *mut c_char, size: usize, format: *const c_char, arguments: *mut c_void) -> c_int;
}

unsafe extern "C" fn collect(
    _file: *const c_char,
    _line: c_uint,
    _function: *const c_char,
    level: sys::ucs_log_level_t,
    _config: *const c_void,
    format: *const c_char,
    arguments: *mut c_void,
) -> sys::ucs_log_func_rc_t {
    use Level::*;
    let mut buffer = [0; 4096];
    // SAFETY: UCX starts the argument list afresh for each handler.
    unsafe { vsnprintf(buffer.as_mut_ptr(), buffer.len(), format, arguments) };
    let level = *[Fatal, Error, Warn, Diag, Info, Debug].get(level as usize).unwrap_or(&Trace);
    LINES.lock().unwrap().push(Line { level, text: library::array_text(&buffer) });
    if level == Fatal || ECHO.load(Ordering::Relaxed) {
        sys::UCS_LOG_FUNC_RC_CONTINUE
    } else {
        sys::UCS_LOG_FUNC_RC_STOP
    }
}
