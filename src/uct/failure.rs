//! Tells UCX and the user that an endpoint has failed.

use uct_abi::sys::*;

use super::common::Common;
use super::{log, status};
use crate::proto::{Cause, Failure};
use crate::rate_limit::Topic;

/// Logs `failure` and calls the interface's error handler. If that leaves lost operations unhandled,
/// the process ends, as it does under UCX's own transports, since it would wait for ever.
///
/// # Safety
/// `ep` is the live endpoint of `common` that failed.
pub unsafe fn report(common: &Common, ep: uct_ep_h, Failure { peer, cause, repeat, was_idle, .. }: Failure) {
    let (name, own) = (&common.device.info.name, common.address.identity);
    let message = format!("{name}: the endpoint from {own} to {peer} failed: {cause}");
    let wanted = cause == Cause::Invalidated;
    let goes_unheard =
        !common.host.release.reports_unhandled_errors() && common.caller.is_ucp_without_error_handling();
    // The cause goes before whatever the handler logs, or does to the process.
    if !repeat {
        let quiet = wanted || cause.is_routine() && (was_idle || !goes_unheard);
        log::limited(
            &common.errors,
            Topic::Failure(cause),
            if quiet { common.failure_level } else { UCS_LOG_LEVEL_ERROR },
            &message,
        );
    }
    // SAFETY: the caller's promise.
    let handled = unsafe {
        (common.host.functions.uct_iface_handle_ep_err)(
            common.base.get().cast(),
            ep,
            status::of_error(cause.error()),
        )
    };
    if handled != UCS_OK && !wanted && !was_idle {
        log::fatal(common.host, &format!("{message}; the application does not handle this, so it ends here"));
    }
}
