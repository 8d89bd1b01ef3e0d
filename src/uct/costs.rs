//! The costs from which UCP chooses its lanes and its protocols.
//!
//! UCP ranks transports by `iface_query`, and derives every threshold from `estimate_perf`. The
//! second describes a real EFA, except where UCP's formulas need a nudge to reach the right choice.

use uct_abi::layout::{PerfAttr, operation};
use uct_abi::sys::*;
use uct_abi::{Bandwidth, PerfEstimate};

use super::iface::Common;
use super::md::Domain;
use super::status::run;

/// For ranking only. UCX's own transports claim InfiniBand's latency on an EFA, from 620 ns.
const RANKING_LATENCY: f64 = 0.6e-6;
/// One way, for an inline message within a placement group.
const LATENCY: f64 = 10e-6;
/// What the device adds to fetch a payload that is not inline.
const FETCH_LATENCY: f64 = 0.5e-6;
/// Host time to build and post an entry.
const POST_TIME: f64 = 10e-9;
/// Host time to take a send buffer and call the pack function.
const PACK_TIME: f64 = 5e-9;
/// Host time for the fence and the doorbell.
const DOORBELL_TIME: f64 = 40e-9;
/// Host time to take a completion, and to call the handler or the completion's function.
const COMPLETION_TIME: f64 = 20e-9;
/// What UCP assumes that copying a byte takes.
const COPY_TIME: f64 = 1.0 / (7000.0 * 1024.0 * 1024.0);
/// The part of the link that fragments of messages are said to get. Where many ranks share a NIC,
/// UCP sees the link as the only limit, and would find no reason for rendezvous below megabytes.
const FRAGMENT_SHARE: f64 = 0.9;
/// The most NICs that UCP spreads a rendezvous over by default.
const RAILS: usize = 2;

/// The costs of one interface.
#[derive(Clone, Copy, Debug)]
pub struct Costs {
    /// Bytes per second.
    bandwidth: f64,
    /// Charged to the receiver of each fragment of a message.
    fragment_time: f64,
}

impl Costs {
    /// For messages of up to `message` bytes a packet.
    pub fn new(domain: &Domain, message: usize) -> Self {
        let pci_bandwidth = domain.plugin.host.functions.ucs_topo_get_pci_bw;
        // SAFETY: the strings outlive the call.
        let bus =
            domain.pci_position().map(|(name, path)| unsafe { pci_bandwidth(name.as_ptr(), path.as_ptr()) });
        let bandwidth = domain.device.info.bandwidth.min(bus.unwrap_or(f64::INFINITY));
        let rails = domain.plugin.nics.in_use().clamp(1, RAILS);
        Self { bandwidth, fragment_time: fragment_time(message as f64, 1.0 / (bandwidth * rails as f64)) }
    }

    /// Fills in what UCP ranks transports by.
    pub fn rank(&self, attr: &mut uct_iface_attr_t) {
        (attr.latency.c, attr.overhead, attr.bandwidth.shared) =
            (RANKING_LATENCY, COMPLETION_TIME, self.bandwidth);
    }

    fn estimate(&self, operation: Option<u32>) -> PerfEstimate {
        use operation::*;
        let (pack, completion, fetch) = match operation {
            Some(AM_BCOPY | PUT_BCOPY | GET_BCOPY) => (PACK_TIME, 0.0, FETCH_LATENCY),
            Some(AM_ZCOPY | PUT_ZCOPY | GET_ZCOPY) => (0.0, COMPLETION_TIME, FETCH_LATENCY),
            _ => (0.0, 0.0, 0.0),
        };
        let (recv_overhead, bandwidth) = match operation {
            // Were its bandwidth shared, a full node's hinted sends would go by rendezvous from 150 bytes.
            Some(AM_SHORT) => (COMPLETION_TIME, Bandwidth::Dedicated(self.bandwidth)),
            Some(AM_BCOPY | AM_ZCOPY) => {
                (self.fragment_time, Bandwidth::Shared(self.bandwidth * FRAGMENT_SHARE))
            }
            _ => (COMPLETION_TIME, Bandwidth::Shared(self.bandwidth)),
        };
        PerfEstimate {
            send_pre_overhead: POST_TIME + pack,
            send_post_overhead: DOORBELL_TIME + completion,
            recv_overhead,
            bandwidth,
            latency: LATENCY + fetch,
        }
    }
}

/// The charge for each fragment that makes a send without a hint go by rendezvous from the same size
/// as under the built-in srd, when RDMA takes `byte_time` a byte.
///
/// UCP weighs one message alone, for which eager saves two trips up to hundreds of kilobytes. But a
/// stream of such messages pays for the trips once, and for entries and copies every time. Between the
/// built-in's threshold and any other, one of the two patterns would be slower than under the built-in.
fn fragment_time(fragment: f64, byte_time: f64) -> f64 {
    // What the built-in's figures come to: for rendezvous over eager, and for an eager byte.
    const EXTRA_TIME: f64 = 3.15e-6;
    const EAGER_BYTE_TIME: f64 = 0.174e-9;
    // Further up, the charge would be too small to bring rendezvous under 512 KiB on a shared NIC.
    const HIGHEST: f64 = 48.0 * 1024.0;
    let threshold = (EXTRA_TIME / (EAGER_BYTE_TIME - byte_time).max(0.0)).min(HIGHEST).max(2.0 * fragment);
    // Rendezvous pays the charge twice for its control messages, and eager once more than it has fragments.
    (2.0 * (LATENCY + FETCH_LATENCY) - threshold * (COPY_TIME - byte_time)) / (threshold / fragment - 1.0)
}

pub unsafe extern "C" fn estimate_perf(iface: uct_iface_h, attr: *mut PerfAttr) -> ucs_status_t {
    // SAFETY: UCX passes our interface, and its own attributes, of which the mask says which are set.
    run(|| unsafe {
        let (common, asked) = (Common::of(iface), (*attr).field_mask);
        if asked == PerfAttr::max_inflight_eps(common.host.release) {
            common.caller.note_keepalive();
        }
        let operation = (asked & PerfAttr::OPERATION != 0).then(|| (*attr).operation);
        common.host.fill_perf_attr(attr, &common.limits.costs.estimate(operation));
        Ok(UCS_OK)
    })
}
