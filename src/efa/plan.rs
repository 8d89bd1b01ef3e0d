//! Fits what the user asks for to what device and library offer.

use efa_io::sq::{NARROW_INLINE, NARROW_SIZE, WIDE_SIZE};

use super::device::Device;
use super::error::Problem;
use super::sys::*;
use crate::proto::address::Capabilities;

/// Completions that the direct data path takes between two writes of the doorbell that frees their places.
pub(super) const CQ_DOORBELL_BATCH: u32 = 32;
/// The deepest queue whose ring position and phase fit the 16-bit doorbell with room to spare.
const MAX_DEPTH: u32 = 1 << 14;
/// The least that a device rounds a queue up to, at a generous guess.
const MIN_RING: u32 = 128;

/// How many bytes go inline.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum InlineSize {
    /// All that a standard entry holds.
    #[default]
    Standard,
    /// This many, in wide entries if need be.
    Bytes(usize),
    /// All that device and library offer.
    Max,
}

/// The class of a queue pair's traffic, with the device's number for it.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum ServiceLevel {
    /// No special treatment.
    #[default]
    Default = 0,
    /// Ahead of other traffic.
    LowLatency = 8,
}

/// What the user asks of a queue pair.
#[derive(Clone, Copy, Debug)]
pub struct QueueOptions {
    /// The inline size. More than there can be is an error.
    pub inline_size: InlineSize,
    /// The send queue's depth, or as near as the device allows.
    pub send_depth: u32,
    /// The receive queue's depth, likewise.
    pub receive_depth: u32,
    /// Drive the rings directly where that is possible.
    pub direct: bool,
    /// Have a completion channel if the device gives one.
    pub channel: bool,
    /// The service level, if the device takes it.
    pub service_level: ServiceLevel,
    /// Give small RDMA writes the packet-rate hint, if the data path can.
    pub hint_writes: bool,
    /// Keep address handles that fall out of use. The owner then calls [`Device::expire_handles`] now and then.
    pub keep_handles: bool,
    /// Have the device give a packet back if its receiver is not ready. The owner then has to send it again.
    pub finite_retry: bool,
}

/// How a queue pair is set up.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Plan {
    /// Most payload bytes in an entry.
    pub inline_size: usize,
    /// Most requests in the send queue.
    pub send_depth: u16,
    /// Most receives in the receive queue.
    pub receive_depth: u16,
    /// The rings are to be driven directly.
    pub direct: bool,
    /// RDMA writes can be inline.
    pub inline_write: bool,
    /// The service level in use.
    pub service_level: ServiceLevel,
    /// The device gives a packet back if its receiver is not ready.
    pub finite_retry: bool,
    /// Small RDMA writes get the packet-rate hint.
    pub hint_writes: bool,
}

impl Plan {
    pub(super) fn new(device: &Device, options: &QueueOptions) -> Result<Self, Problem> {
        let info = &device.info;
        if info.standard_inline < NARROW_INLINE {
            return Err(Problem::Lacks("has no room for 32 inline bytes"));
        }
        let inline_size = match options.inline_size {
            InlineSize::Standard => info.standard_inline,
            InlineSize::Max => info.max_inline,
            InlineSize::Bytes(asked) if asked <= info.max_inline => asked,
            InlineSize::Bytes(asked) => {
                return Err(Problem::InlineSize { asked, limit: info.max_inline });
            }
        };
        // The library takes the inline-write flag on any device with RDMA write, so that proves nothing.
        let inline_write = inline_size > NARROW_INLINE && info.capabilities.contains(Capabilities::WRITE);
        let direct = options.direct && info.direct_rings;
        let mut plan = Self {
            inline_size,
            send_depth: 0,
            receive_depth: 0,
            direct,
            inline_write,
            service_level: options.service_level,
            finite_retry: options.finite_retry && info.finite_retry,
            hint_writes: options.hint_writes && (direct || device.library().has_hints()),
        };

        let floor_power = |depth: u32| 1 << depth.max(1).ilog2();
        let half_of_completions = floor_power(info.max_completions) / 2;
        let send_limit = floor_power(plan.max_send_depth(device)).min(MAX_DEPTH).min(half_of_completions / 2);
        let receive_limit = floor_power(info.max_receive_depth).min(MAX_DEPTH).min(half_of_completions);
        plan.send_depth = options.send_depth.min(send_limit) as u16;
        plan.receive_depth = options.receive_depth.min(receive_limit) as u16;
        Ok(plan)
    }

    /// Bytes in a send queue entry.
    pub fn entry_size(&self) -> usize {
        if self.inline_size > NARROW_INLINE { WIDE_SIZE } else { NARROW_SIZE }
    }

    /// The inline size to create the queue pair with. Control packets use a whole standard entry.
    pub(super) fn inline_capacity(&self) -> u32 {
        self.inline_size.max(NARROW_INLINE) as u32
    }

    /// Entries in a completion queue that cannot overflow, even with its doorbell behind.
    pub(super) fn completions(&self) -> u32 {
        let ring = |depth: u16| u32::from(depth).next_power_of_two().max(MIN_RING);
        ring(self.send_depth) + ring(self.receive_depth) + CQ_DOORBELL_BATCH
    }

    fn max_send_depth(&self, device: &Device) -> u32 {
        let Some(query) = device.library().efadv_get_max_sq_depth else { return device.info.max_send_depth };
        let mut attr = efadv_sq_depth_attr {
            flags: if self.inline_write { EFADV_SQ_DEPTH_ATTR_INLINE_WRITE } else { 0 },
            max_inline_data: self.inline_capacity(),
            ..Default::default()
        };
        // SAFETY: the context is open, and the call is told its struct's size.
        let depth = unsafe { query(device.context(), &mut attr, size_of_val(&attr) as u32) };
        u32::try_from(depth).unwrap_or(u32::MAX).min(device.info.max_send_depth)
    }
}
