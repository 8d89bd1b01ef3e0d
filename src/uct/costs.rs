//! The costs from which UCP chooses its lanes and its protocols.
//!
//! UCP ranks transports by `iface_query`, and derives every threshold from `estimate_perf`. The
//! second describes a real EFA, except where UCP's formulas need a nudge to reach the right choice.

use uct_abi::layout::operation;
use uct_abi::sys::*;
use uct_abi::{Bandwidth, PerfEstimate};

use super::md::Domain;

/// For ranking only. UCX's own transports claim InfiniBand's latency on an EFA, from 620 ns.
const RANKING_LATENCY: f64 = 0.6e-6;
/// One way, for an inline message within a placement group.
const LATENCY: f64 = 10e-6;
/// What the device adds to fetch a payload that is not inline.
const FETCH_LATENCY: f64 = 0.5e-6;
/// How often a queue pair starts an entry.
const ENTRY_TIME: f64 = 0.5e-6;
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
/// The most NICs that UCP spreads a rendezvous over by default.
const RAILS: usize = 2;

/// The costs of one interface.
#[derive(Clone, Copy, Debug)]
pub struct Costs {
    /// Bytes per second.
    bandwidth: f64,
    charges: Charges,
}

impl Costs {
    /// For messages of up to `message` bytes a packet.
    pub fn new(domain: &Domain, message: usize) -> Self {
        let pci_bandwidth = domain.plugin.host.functions.ucs_topo_get_pci_bw;
        // SAFETY: the strings outlive the call.
        let bus =
            domain.pci_position().map(|(name, path)| unsafe { pci_bandwidth(name.as_ptr(), path.as_ptr()) });
        let bandwidth = domain.device.info.bandwidth.min(bus.unwrap_or(f64::INFINITY));
        let rails = domain.plugin.nics.in_context_of(&domain.device).clamp(1, RAILS);
        let (fragment, byte_time) = (message as f64, 1.0 / (bandwidth * rails as f64));
        Self { bandwidth, charges: Charges::new(fragment, byte_time, Thresholds::new(fragment, byte_time)) }
    }

    /// Fills in what UCP ranks transports by.
    pub fn rank(&self, attr: &mut uct_iface_attr_t) {
        (attr.latency.c, attr.overhead, attr.bandwidth.shared) =
            (RANKING_LATENCY, COMPLETION_TIME, self.bandwidth);
    }

    pub fn estimate(&self, operation: Option<u32>, is_control: bool) -> PerfEstimate {
        use operation::*;
        let (pack, completion, fetch) = match operation {
            Some(AM_BCOPY | PUT_BCOPY | GET_BCOPY) => (PACK_TIME, 0.0, FETCH_LATENCY),
            Some(AM_ZCOPY | PUT_ZCOPY | GET_ZCOPY) => (0.0, COMPLETION_TIME, FETCH_LATENCY),
            _ => (0.0, 0.0, 0.0),
        };
        let plain = PerfEstimate {
            send_pre_overhead: POST_TIME + pack,
            send_post_overhead: DOORBELL_TIME + completion,
            recv_overhead: COMPLETION_TIME,
            bandwidth: Bandwidth::Shared(self.bandwidth),
            latency: LATENCY + fetch,
        };
        let Charges { fragment, control, control_latency } = self.charges;
        match operation {
            // Were its bandwidth shared, a full node's hinted sends would go by rendezvous from 150 bytes.
            Some(AM_SHORT) => PerfEstimate { bandwidth: Bandwidth::Dedicated(self.bandwidth), ..plain },
            Some(AM_BCOPY) if is_control => {
                PerfEstimate { recv_overhead: control, latency: control_latency, ..plain }
            }
            Some(AM_BCOPY | AM_ZCOPY) => PerfEstimate {
                // A hinted send is rated by its receiver alone, and zero-copy is to win that tie.
                recv_overhead: fragment * if operation == Some(AM_BCOPY) { 1.01 } else { 1.0 },
                bandwidth: Bandwidth::Shared(self.bandwidth * Charges::FRAGMENT_SHARE),
                ..plain
            },
            _ => plain,
        }
    }
}

/// The sizes from which sends should go by rendezvous. Eager saves two trips, which a stream of messages
/// pays for once, and costs entries and copies, which it pays for every time.
struct Thresholds {
    hinted: f64,
    unhinted: f64,
}

impl Thresholds {
    /// For packets of `fragment` bytes, and RDMA that takes `byte_time` a byte.
    fn new(fragment: f64, byte_time: f64) -> Self {
        // Past this, two trips no longer show in a window of 64.
        const LONGEST_EAGER: f64 = 66.0 * 1024.0;
        // What the built-in srd's figures come to: for rendezvous over eager, and for an eager byte.
        const EXTRA_TIME: f64 = 3.15e-6;
        const EAGER_BYTE_TIME: f64 = 0.174e-9;
        if fragment * byte_time > ENTRY_TIME {
            // The link is the limit, so eager loses nothing.
            return Self { hinted: LONGEST_EAGER, unhinted: LONGEST_EAGER };
        }
        // Rendezvous takes two entries at the receiver, so two packets, less their headers, are no slower.
        let hinted = 1.95 * fragment;
        // Either side of the built-in's threshold, single messages or streams would be slower than under it.
        let built_in = EXTRA_TIME / (EAGER_BYTE_TIME - byte_time).max(0.0);
        Self { hinted, unhinted: built_in.min(LONGEST_EAGER).max(hinted) }
    }
}

/// Times that are not real. UCP takes no threshold from a transport, and these make it derive ours.
#[derive(Clone, Copy, Debug)]
struct Charges {
    /// The receiver's, for each fragment of a message.
    fragment: f64,
    /// The receiver's, for each of the two control messages of a rendezvous.
    control: f64,
    /// Their latency, which is negative where it has to take back some of that.
    control_latency: f64,
}

impl Charges {
    /// What an eager byte is made to cost. It is more than the link takes for one, even shared among
    /// eight ranks, so that the thresholds depend little on their number.
    const BYTE_TIME: f64 = 1e-9;
    /// The part of the link that fragments are said to get. On a link that is shared further still,
    /// UCP would otherwise find no reason for rendezvous below megabytes.
    const FRAGMENT_SHARE: f64 = 0.875;

    /// UCP rates a hinted send by the busiest of the two hosts and the link, without latency, and any
    /// other by the sum of all. Eager pays the charge once more than it has fragments.
    fn new(fragment: f64, byte_time: f64, thresholds: Thresholds) -> Self {
        let fragment = fragment * (Self::BYTE_TIME - COPY_TIME);
        let control = fragment + thresholds.hinted * Self::BYTE_TIME;
        let eager_less_rdma = fragment + thresholds.unhinted * (Self::BYTE_TIME - byte_time);
        Self { fragment, control, control_latency: eager_less_rdma / 2.0 - control }
    }
}
