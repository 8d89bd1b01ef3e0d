//! What an interface tells UCX about itself: capabilities, limits and costs.

use std::ffi::c_void;

use uct_abi::layout::PerfAttr;
use uct_abi::sys::*;

use super::common::Common;
use super::status::run;
use super::{am, atomic};
use crate::proto::MAX_SCATTER;
use crate::proto::address::{Capabilities, DEVICE_LEN, Features, INTERFACE_LEN};

/// Joins capability flags, whose generated constants differ in width.
macro_rules! flags {
    ($($flag:expr),*) => { 0 $(| Into::<u64>::into($flag))* };
}

pub unsafe extern "C" fn query(iface: uct_iface_h, attr: *mut uct_iface_attr_t) -> ucs_status_t {
    run(|| {
        // SAFETY: UCX passes our interface, and attributes that the base function zeroes.
        let (common, attr) = unsafe {
            (Common::of(iface).host.functions.uct_base_iface_query)(iface, attr);
            (Common::of(iface), &mut *attr)
        };
        let (limits, cap) = (&common.limits, &mut attr.cap);
        cap.flags = flags!(
            UCT_IFACE_FLAG_AM_SHORT,
            UCT_IFACE_FLAG_AM_BCOPY,
            UCT_IFACE_FLAG_AM_ZCOPY,
            UCT_IFACE_FLAG_PENDING,
            UCT_IFACE_FLAG_CONNECT_TO_IFACE,
            UCT_IFACE_FLAG_CB_SYNC,
            UCT_IFACE_FLAG_EP_CHECK,
            UCT_IFACE_FLAG_ERRHANDLE_PEER_FAILURE,
            UCT_IFACE_FLAG_ERRHANDLE_ZCOPY_BUF,
            UCT_IFACE_FLAG_ERRHANDLE_REMOTE_MEM,
            UCT_IFACE_FLAG_INTER_NODE
        );
        cap.event_flags =
            flags!(UCT_IFACE_FLAG_EVENT_SEND_COMP, UCT_IFACE_FLAG_EVENT_RECV, UCT_IFACE_FLAG_EVENT_FD);
        (cap.am.max_short, cap.am.max_bcopy, cap.am.max_zcopy) =
            (limits.message, common.caller.longest_packed_message(limits.message), limits.zero_copy);
        (cap.am.max_hdr, cap.am.max_iov) = (limits.header, am::MAX_PIECES);
        (cap.am.opt_zcopy_align, cap.put.opt_zcopy_align, cap.get.opt_zcopy_align) = (1, 1, 1);
        (cap.am.align_mtu, cap.put.align_mtu, cap.get.align_mtu) = (1, 1, 1);
        if common.address.capabilities.contains(Capabilities::WRITE) {
            cap.flags |= flags!(UCT_IFACE_FLAG_PUT_BCOPY, UCT_IFACE_FLAG_PUT_ZCOPY);
            (cap.put.max_bcopy, cap.put.max_zcopy, cap.put.max_iov) = (limits.segment.into(), limits.rdma, 1);
            if common.caller.gets_short_puts() {
                cap.flags |= flags!(UCT_IFACE_FLAG_PUT_SHORT);
                cap.put.max_short = limits.short_put;
            }
        }
        if common.address.capabilities.contains(Capabilities::READ) {
            cap.flags |= flags!(UCT_IFACE_FLAG_GET_BCOPY, UCT_IFACE_FLAG_GET_ZCOPY);
            (cap.get.max_bcopy, cap.get.max_zcopy, cap.get.max_iov) = (limits.segment.into(), limits.rdma, 1);
        }
        if common.address.features.contains(Features::ATOMICS) && common.caller.gets_atomics() {
            cap.flags |= flags!(UCT_IFACE_FLAG_ATOMIC_CPU);
            (cap.atomic32.op_flags, cap.atomic32.fop_flags) = (atomic::POSTED, atomic::FETCHING);
            (cap.atomic64.op_flags, cap.atomic64.fop_flags) = (atomic::POSTED, atomic::FETCHING);
        }
        (attr.device_addr_len, attr.iface_addr_len) = (DEVICE_LEN, INTERFACE_LEN);
        attr.dev_num_paths = limits.paths;
        limits.costs.rank(attr);
        Ok(UCS_OK)
    })
}

pub unsafe extern "C" fn query_v2(iface: uct_iface_h, attr: *mut c_void) -> ucs_status_t {
    // SAFETY: UCX passes our interface and its own attributes.
    run(|| unsafe {
        let common = Common::of(iface);
        let limit = |needed| if common.address.capabilities.contains(needed) { MAX_SCATTER } else { 0 };
        Ok(common.host.fill_iface_attr_v2(iface, attr, limit(Capabilities::WRITE), limit(Capabilities::READ)))
    })
}

pub unsafe extern "C" fn estimate_perf(iface: uct_iface_h, attr: *mut PerfAttr) -> ucs_status_t {
    // SAFETY: UCX passes our interface, and its own attributes, of which the mask says which are set.
    run(|| unsafe {
        let (common, asked) = (Common::of(iface), (*attr).field_mask);
        if asked == PerfAttr::max_inflight_eps(common.host.release) {
            common.caller.note_keepalive();
        }
        let operation = (asked & PerfAttr::OPERATION != 0).then(|| (*attr).operation);
        // UCP counts no bytes for a control message.
        let is_control = asked & PerfAttr::BANDWIDTH == 0;
        common.host.fill_perf_attr(attr, &common.limits.costs.estimate(operation, is_control));
        Ok(UCS_OK)
    })
}
