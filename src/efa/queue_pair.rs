//! Creates an SRD queue pair with its completion queue, and moves it between states.

use std::io;
use std::sync::Arc;

use super::completion_queue::CompletionQueue;
use super::device::{Device, PORT, random};
use super::error::{Error, Fallback, Problem};
use super::handle::HandleKeeper;
use super::library::checked;
use super::owned::Owned;
use super::plan::{Plan, QueueOptions, ServiceLevel};
use super::sys::*;
use crate::proto::address::{Capabilities, Identity};
use crate::proto::wire::QKEYS;

/// Tries by the device before it gives back a packet whose receiver is not ready.
const RNR_RETRIES: u8 = 3;

/// A queue pair that is ready to send. Its completion queue dies with it, so no completion is stale.
pub struct QueuePair {
    /// First, so that it is destroyed before all that it uses.
    raw: Owned<ibv_qp>,
    completions: CompletionQueue,
    _keeper: Option<HandleKeeper>,
    device: Arc<Device>,
    identity: Identity,
    plan: Plan,
    /// Entries in the send queue's ring, a power of two.
    send_ring: u32,
    fallbacks: Vec<Fallback>,
}

impl QueuePair {
    /// Creates one with a random qkey.
    pub fn new(device: &Arc<Device>, options: &QueueOptions) -> Result<Box<Self>, Error> {
        Self::create(device, options).map(Box::new).map_err(|problem| device.error(problem))
    }

    fn create(device: &Arc<Device>, options: &QueueOptions) -> Result<Self, Problem> {
        let (mut plan, mut fallbacks) = (Plan::new(device, options)?, Vec::new());
        fallbacks.extend((plan.hint_writes != options.hint_writes).then_some(Fallback::NoHint));
        let completions = CompletionQueue::new(device, &plan, options.channel, &mut fallbacks)?;
        let created = create_qp(device, &completions, &plan).or_else(|error| {
            if std::mem::take(&mut plan.service_level) == ServiceLevel::Default {
                return Err(error);
            }
            fallbacks.push(Fallback::DefaultServiceLevel(error));
            create_qp(device, &completions, &plan)
        });
        let (raw, send_ring) = created
            .map_err(|error| Problem::of_queue("efadv_create_qp_ex", error, device.info.max_queue_pairs))?;
        // SAFETY: the library has just returned this struct, filled in.
        let qp = unsafe { (*raw.as_ptr()).qp_num } as u16;
        let pair = Self {
            identity: Identity {
                gid: device.info.gid,
                qp,
                qkey: QKEYS.start + random()? % QKEYS.len() as u32,
            },
            raw,
            completions,
            _keeper: options.keep_handles.then(|| HandleKeeper::new(device)),
            device: device.clone(),
            plan,
            send_ring,
            fallbacks,
        };
        pair.bring_up().map(|()| pair)
    }

    /// What peers know it by.
    pub fn identity(&self) -> Identity {
        self.identity
    }

    /// How it has been set up.
    pub fn plan(&self) -> Plan {
        self.plan
    }

    /// What it was asked for and did not get.
    pub fn fallbacks(&self) -> &[Fallback] {
        &self.fallbacks
    }

    pub(super) fn as_ptr(&self) -> *mut ibv_qp {
        self.raw.as_ptr()
    }

    pub(super) fn completions(&self) -> &CompletionQueue {
        &self.completions
    }

    pub(super) fn device(&self) -> &Arc<Device> {
        &self.device
    }

    pub(super) fn send_ring(&self) -> u32 {
        self.send_ring
    }

    /// Asks the device whether it still sends and receives.
    pub(super) fn is_running(&self) -> Result<bool, Problem> {
        let (query, (mut attr, mut initial)) = (self.device.library().ibv_query_qp, Default::default());
        // SAFETY: the queue pair is live, and the call writes only the two structs.
        checked("ibv_query_qp", unsafe { query(self.as_ptr(), &mut attr, IBV_QP_STATE, &mut initial) })?;
        Ok(attr.qp_state == IBV_QPS_RTS)
    }

    /// Puts it in the error state, where the device ends every request without carrying it out.
    pub(super) fn flush(&self) -> Result<(), Problem> {
        self.enter(IBV_QPS_ERR, 0)?;
        // SAFETY: the queue pair is live. The field is libefa's note of the state, which it checks only to
        // refuse requests; the direct data path can post in this state, and now the other one can too.
        unsafe { (*self.as_ptr()).state = IBV_QPS_RTS };
        Ok(())
    }

    /// Makes the device forget all requests, and start both rings again at their first places.
    pub(super) fn reset(&self) -> Result<(), Problem> {
        self.enter(IBV_QPS_RESET, 0)
    }

    /// Takes it from new, or from reset, to running.
    pub(super) fn bring_up(&self) -> Result<(), Problem> {
        let retry = if self.plan.finite_retry { IBV_QP_RNR_RETRY } else { 0 };
        self.enter(IBV_QPS_INIT, IBV_QP_PKEY_INDEX | IBV_QP_PORT | IBV_QP_QKEY)?;
        self.enter(IBV_QPS_RTR, 0)?;
        self.enter(IBV_QPS_RTS, IBV_QP_SQ_PSN | retry)
    }

    fn enter(&self, qp_state: ibv_qp_state, mask: u32) -> Result<(), Problem> {
        let (modify, qkey) = (self.device.library().ibv_modify_qp, self.identity.qkey);
        let mut attr =
            ibv_qp_attr { qp_state, qkey, port_num: PORT, rnr_retry: RNR_RETRIES, ..Default::default() };
        // SAFETY: the queue pair is live, and the driver refuses a step that its state table lacks.
        checked("ibv_modify_qp", unsafe { modify(self.as_ptr(), &mut attr, IBV_QP_STATE | mask) })
    }
}

/// Gives the queue pair, and the number of entries that its send queue was rounded up to.
fn create_qp(
    device: &Device,
    completions: &CompletionQueue,
    plan: &Plan,
) -> io::Result<(Owned<ibv_qp>, u32)> {
    let library = device.library();
    let flag = |wanted, flag| if wanted { flag } else { 0 };
    let operations = IBV_QP_EX_WITH_SEND_WITH_IMM
        | flag(device.info.capabilities.contains(Capabilities::READ), IBV_QP_EX_WITH_RDMA_READ)
        | flag(device.info.capabilities.contains(Capabilities::WRITE), IBV_QP_EX_WITH_RDMA_WRITE);
    let mut attr = ibv_qp_init_attr_ex {
        send_cq: completions.as_ptr(),
        recv_cq: completions.as_ptr(),
        cap: ibv_qp_cap {
            max_send_wr: plan.send_depth.into(),
            max_recv_wr: plan.receive_depth.into(),
            max_send_sge: 2,
            max_recv_sge: 1,
            max_inline_data: plan.inline_capacity(),
        },
        qp_type: IBV_QPT_DRIVER,
        sq_sig_all: 1,
        comp_mask: IBV_QP_INIT_ATTR_PD | IBV_QP_INIT_ATTR_SEND_OPS_FLAGS,
        pd: device.pd(),
        send_ops_flags: operations.into(),
        ..Default::default()
    };
    let mut efa = efadv_qp_init_attr {
        driver_qp_type: EFADV_QP_DRIVER_TYPE_SRD,
        flags: flag(plan.inline_write, EFADV_QP_FLAGS_INLINE_WRITE) as u16,
        sl: plan.service_level as u8,
        wr_flags: flag(plan.hint_writes && library.has_hints(), EFADV_WR_EX_WITH_PROCESSING_HINTS).into(),
        ..Default::default()
    };
    // SAFETY: the call is told its struct's size. Domain and completion queue are live, and `QueuePair`
    // drops them after the result.
    let raw = unsafe {
        let raw =
            (library.efadv_create_qp_ex)(device.context(), &mut attr, &mut efa, size_of_val(&efa) as u32);
        Owned::new(raw, library.ibv_destroy_qp)?
    };
    Ok((raw, attr.cap.max_send_wr))
}
