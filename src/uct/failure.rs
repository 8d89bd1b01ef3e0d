//! Tells UCX and the user that an endpoint has failed.

use uct_abi::sys::*;

use super::iface::Common;
use super::{log, status};
use crate::proto::Failure;
use crate::rate_limit::Topic;

/// Logs `failure` and calls the interface's error handler.
///
/// # Safety
/// `ep` is the live endpoint of `common` that failed.
pub unsafe fn report(common: &Common, ep: uct_ep_h, Failure { peer, cause, repeat, .. }: Failure) {
    let describe = |level| {
        let (name, own) = (&common.device.info.name, common.address.identity);
        log::limited(
            &common.errors,
            Topic::Failure(cause),
            level,
            format_args!("{name}: the endpoint from {own} to {peer} failed: {cause}"),
        );
    };
    // The cause goes before whatever the handler logs, or does to the process.
    if !repeat {
        describe(if cause.is_routine() { common.failure_level } else { UCS_LOG_LEVEL_ERROR });
    }
    // SAFETY: the caller's promise.
    let handled = unsafe {
        (common.host.functions.uct_iface_handle_ep_err)(
            common.base.get().cast(),
            ep,
            status::of_error(cause.error()),
        )
    };
    if handled != UCS_OK && !repeat && cause.is_routine() && common.failure_level > UCS_LOG_LEVEL_ERROR {
        describe(UCS_LOG_LEVEL_ERROR);
    }
}
