//! An interface's function tables, for one data path.

use uct_abi::sys::*;
use uct_abi::{Host, InternalOps};

use super::{am, atomic, attributes, endpoint, iface, observed, reach, rma, vfs};
use crate::efa::DataPath;

/// A function with as many arguments as its slot has, which says that the operation is unsupported.
/// UCT's inline calls jump through every slot unchecked.
macro_rules! unsupported {
    ($($argument:ident)*) => {{
        extern "C" fn stub<R: Unsupported, $($argument),*>($(_: $argument),*) -> R {
            R::STATUS
        }
        Some(stub)
    }};
}

trait Unsupported {
    const STATUS: Self;
}

impl Unsupported for ucs_status_t {
    const STATUS: Self = UCS_ERR_UNSUPPORTED;
}

impl Unsupported for isize {
    const STATUS: Self = UCS_ERR_UNSUPPORTED as Self;
}

impl Unsupported for ucs_status_ptr_t {
    const STATUS: Self = std::ptr::without_provenance_mut(UCS_ERR_UNSUPPORTED as usize);
}

/// `uct_iface_ops_t`.
pub fn public<Q: DataPath>(host: &Host) -> uct_iface_ops_t {
    let ops = uct_iface_ops_t {
        ep_am_short: Some(am::short::<Q>),
        ep_am_short_iov: Some(am::short_iov::<Q>),
        ep_am_bcopy: Some(am::bcopy::<Q>),
        ep_am_zcopy: Some(am::zcopy::<Q>),
        ep_put_short: Some(rma::put_short::<Q>),
        ep_put_bcopy: Some(rma::put_bcopy::<Q>),
        ep_put_zcopy: Some(rma::zcopy::<Q, true>),
        ep_get_bcopy: Some(rma::get_bcopy::<Q>),
        ep_get_zcopy: Some(rma::zcopy::<Q, false>),
        ep_atomic32_post: Some(atomic::post::<Q, u32>),
        ep_atomic64_post: Some(atomic::post::<Q, u64>),
        ep_atomic32_fetch: Some(atomic::fetch::<Q, u32>),
        ep_atomic64_fetch: Some(atomic::fetch::<Q, u64>),
        ep_atomic_cswap32: Some(atomic::compare_swap::<Q, u32>),
        ep_atomic_cswap64: Some(atomic::compare_swap::<Q, u64>),
        ep_pending_add: Some(endpoint::pending_add::<Q>),
        ep_pending_purge: Some(endpoint::pending_purge::<Q>),
        ep_flush: Some(endpoint::flush::<Q>),
        ep_fence: Some(endpoint::fence::<Q>),
        ep_check: Some(endpoint::check::<Q>),
        ep_create: Some(endpoint::create),
        ep_destroy: Some(endpoint::destroy::<Q>),
        iface_flush: Some(iface::flush::<Q>),
        iface_fence: Some(iface::fence::<Q>),
        iface_progress_enable: Some(iface::switch_progress::<true>),
        iface_progress_disable: Some(iface::switch_progress::<false>),
        iface_progress: Some(iface::progress::<Q>),
        iface_event_fd_get: Some(iface::event_fd_get),
        iface_event_arm: Some(iface::event_arm::<Q>),
        iface_close: Some(iface::close::<Q>),
        iface_query: Some(attributes::query),
        iface_get_device_address: Some(reach::get_device_address),
        iface_get_address: Some(reach::get_address),
        iface_is_reachable: Some(host.functions.uct_base_iface_is_reachable),

        ep_get_short: unsupported!(A B C D E),
        ep_tag_eager_short: unsupported!(A B C D),
        ep_tag_eager_bcopy: unsupported!(A B C D E F),
        ep_tag_eager_zcopy: unsupported!(A B C D E F G),
        ep_tag_rndv_zcopy: unsupported!(A B C D E F G H),
        ep_tag_rndv_cancel: unsupported!(A B),
        ep_tag_rndv_request: unsupported!(A B C D E),
        iface_tag_recv_zcopy: unsupported!(A B C D E F),
        iface_tag_recv_cancel: unsupported!(A B C),
        ep_connect: unsupported!(A B),
        ep_disconnect: unsupported!(A B),
        cm_ep_conn_notify: unsupported!(A),
        ep_get_address: unsupported!(A B),
        ep_connect_to_ep: unsupported!(A B C),
        iface_accept: unsupported!(A B),
        iface_reject: unsupported!(A B),
    };
    observed::where_wanted::<Q>(host, ops)
}

/// `uct_iface_internal_ops_t`, in no release's order yet.
pub fn internal<Q: DataPath>() -> InternalOps {
    InternalOps {
        iface_query_v2: attributes::query_v2,
        iface_estimate_perf: attributes::estimate_perf,
        iface_vfs_refresh: vfs::refresh,
        ep_invalidate: endpoint::invalidate::<Q>,
        iface_is_reachable_v2: reach::is_reachable,
        ep_is_connected: reach::is_connected,
        ep_put_sgl_zcopy: rma::scatter::<Q, true>,
        ep_get_sgl_zcopy: rma::scatter::<Q, false>,
    }
}
