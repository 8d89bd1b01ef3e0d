//! Sends the plugin's diagnostics to UCX's log, so that `UCX_LOG_LEVEL` and `UCX_LOG_FILE` apply.

use std::ffi::CString;
use std::fmt::{self, Display, Write};
use std::panic::Location;
use std::sync::{Mutex, OnceLock, PoisonError};

use tracing::field::Field;
use tracing::subscriber::Interest;
use tracing::{Event, Level, Metadata, Subscriber, span};
use uct_abi::Host;
use uct_abi::sys::*;

use crate::rate_limit::{RateLimit, Topic};

static HOST: OnceLock<&'static Host> = OnceLock::new();
/// Lines of the background thread, with their level, file and line, until an owner calls.
static HELD: Mutex<Vec<(ucs_log_level_t, String, u32, String)>> = Mutex::new(Vec::new());
const MOST_HELD: usize = 64;

/// Starts logging through `host`, unless another copy of UCX has the job.
pub fn start(host: &'static Host) {
    if HOST.set(host).is_ok() {
        // The plugin has its own copy of `tracing`, so this is no subscriber of the application's.
        _ = tracing::subscriber::set_global_default(Forwarder);
    }
}

/// Logs at one of UCX's levels, unless `limit` has been reached for `topic`.
#[track_caller]
pub fn limited(limit: &RateLimit, topic: Topic, level: ucs_log_level_t, message: impl Display) {
    let caller = Location::caller();
    if let Some(host) = host_if_enabled(level)
        && let Some(text) = limit.admit(topic, message)
    {
        // A fatal message would end the process.
        dispatch(host, level.max(UCS_LOG_LEVEL_ERROR), caller.file(), caller.line(), &text);
    }
}

/// Logs a message upon which UCX ends the process.
#[track_caller]
pub fn fatal(host: &Host, text: &str) {
    dispatch(host, UCS_LOG_LEVEL_FATAL, Location::caller().file(), Location::caller().line(), text);
}

/// Whether `UCX_LOG_LEVEL` asks for a line for each operation.
pub fn traces_data() -> bool {
    host_if_enabled(UCS_LOG_LEVEL_TRACE_DATA).is_some()
}

/// Logs one operation.
pub fn data(text: &str) {
    if let Some(host) = host_if_enabled(UCS_LOG_LEVEL_TRACE_DATA) {
        dispatch(host, UCS_LOG_LEVEL_TRACE_DATA, file!(), line!(), text);
    }
}

fn host_if_enabled(level: ucs_log_level_t) -> Option<&'static Host> {
    // SAFETY: the options are a static, and start with the log's settings in every release.
    HOST.get()
        .copied()
        .filter(|host| level <= unsafe { (*host.variables.ucs_global_opts).log_component.log_level })
}

/// Logs what the background thread has had to say.
pub fn release_held() {
    let held = std::mem::take(&mut *HELD.lock().unwrap_or_else(PoisonError::into_inner));
    for (level, file, line, text) in held {
        HOST.get().inspect(|host| dispatch(host, level, &file, line, &text));
    }
}

fn dispatch(host: &Host, level: ucs_log_level_t, file: &str, line: u32, text: &str) {
    // A log handler is the application's code, none of which runs on that thread.
    if crate::background::is_this_thread() {
        let mut held = HELD.lock().unwrap_or_else(PoisonError::into_inner);
        if held.len() < MOST_HELD {
            held.push((level, file.into(), line, text.into()));
        }
        return;
    }
    let c_string = |text: &str| CString::new(text.replace('\0', " ")).unwrap_or_default();
    let (file, text) = (c_string(file), c_string(text));
    // SAFETY: the strings outlive the call, and the format takes exactly one.
    unsafe {
        let component = &raw mut (*host.variables.ucs_global_opts).log_component;
        (host.functions.ucs_log_dispatch)(
            file.as_ptr(),
            line,
            c"srd".as_ptr(),
            level,
            component,
            c"srd: %s".as_ptr(),
            text.as_ptr(),
        );
    }
}

fn ucx_level(metadata: &Metadata<'_>) -> ucs_log_level_t {
    match *metadata.level() {
        Level::ERROR => UCS_LOG_LEVEL_ERROR,
        Level::WARN => UCS_LOG_LEVEL_WARN,
        Level::INFO => UCS_LOG_LEVEL_INFO,
        Level::DEBUG => UCS_LOG_LEVEL_DEBUG,
        Level::TRACE => UCS_LOG_LEVEL_TRACE,
    }
}

/// Forwards events. The plugin has no spans.
struct Forwarder;

impl Subscriber for Forwarder {
    /// The level can change while the process runs.
    fn register_callsite(&self, _: &'static Metadata<'static>) -> Interest {
        Interest::sometimes()
    }

    fn enabled(&self, metadata: &Metadata<'_>) -> bool {
        host_if_enabled(ucx_level(metadata)).is_some()
    }

    fn event(&self, event: &Event<'_>) {
        let (metadata, mut text) = (event.metadata(), String::new());
        event.record(&mut |_: &Field, value: &dyn fmt::Debug| _ = write!(text, "{value:?}"));
        if let Some(host) = HOST.get() {
            dispatch(
                host,
                ucx_level(metadata),
                metadata.file().unwrap_or_default(),
                metadata.line().unwrap_or(0),
                &text,
            );
        }
    }

    fn new_span(&self, _: &span::Attributes<'_>) -> span::Id {
        span::Id::from_u64(1)
    }

    fn record(&self, _: &span::Id, _: &span::Record<'_>) {}

    fn record_follows_from(&self, _: &span::Id, _: &span::Id) {}

    fn enter(&self, _: &span::Id) {}

    fn exit(&self, _: &span::Id) {}
}
