//! Creates an SRD queue pair with its completion queue and channel, and brings it up.

use std::io;
use std::os::fd::BorrowedFd;
use std::ptr::{self, NonNull};
use std::sync::Arc;

use rustix::fs::{OFlags, fcntl_setfl};
use rustix::rand::{GetRandomFlags, getrandom};

use super::device::{Device, PORT, checked, created};
use super::error::{Error, Problem};
use super::library::Library;
use super::plan::Plan;
use super::sys::*;
use crate::proto::address::{Capabilities, Identity};
use crate::proto::wire::QKEYS;

/// Tries by the device before it gives back a packet whose receiver is not ready.
const RNR_RETRIES: u8 = 3;

/// A queue pair that is ready to send. Its completion queue dies with it, so no completion is stale.
pub struct QueuePair {
    pub(super) qp: *mut ibv_qp,
    pub(super) cq: *mut ibv_cq,
    /// Null if the device has no events.
    channel: *mut ibv_comp_channel,
    pub(super) device: Arc<Device>,
    /// A completion has the GID of a sender without an address handle.
    pub(super) reports_senders: bool,
    identity: Identity,
}

impl QueuePair {
    /// Creates one with a random qkey.
    pub fn new(device: &Arc<Device>, plan: &Plan) -> Result<Self, Error> {
        let identity = Identity { gid: device.info.gid, qp: 0, qkey: 0 };
        let null = (ptr::null_mut(), ptr::null_mut(), ptr::null_mut());
        let mut pair = Self {
            qp: null.0,
            cq: null.1,
            channel: null.2,
            device: device.clone(),
            reports_senders: false,
            identity,
        };
        let steps = pair.create_cq(plan).and_then(|()| pair.create_qp(plan)).and_then(|()| pair.bring_up());
        steps.map_err(|problem| device.error(problem))?;
        Ok(pair)
    }

    /// What peers know it by.
    pub fn identity(&self) -> Identity {
        self.identity
    }

    /// The descriptor that an armed completion queue makes readable, if the device has events.
    pub(super) fn channel(&self) -> Option<BorrowedFd<'_>> {
        // SAFETY: the channel and its descriptor live as long as we do.
        NonNull::new(self.channel).map(|channel| unsafe { BorrowedFd::borrow_raw(channel.as_ref().fd) })
    }

    /// Reads and acknowledges the events in the channel. Returns how many.
    pub(super) fn take_events(&self) -> u32 {
        let library = self.device.library();
        let (mut cq, mut context, mut count) = (ptr::null_mut(), ptr::null_mut(), 0);
        // SAFETY: the channel does not block, and its events are all for our completion queue.
        unsafe {
            while !self.channel.is_null()
                && (library.ibv_get_cq_event)(self.channel, &mut cq, &mut context) == 0
            {
                (library.ibv_ack_cq_events)(self.cq, 1);
                count += 1;
            }
        }
        count
    }

    fn exhausted(&self, call: &'static str, error: io::Error) -> Problem {
        match error.raw_os_error() {
            Some(libc::ENOMEM | libc::ENOSPC) => {
                Problem::QueuePairs { call, error, limit: self.device.info.max_queue_pairs }
            }
            _ => Problem::Call(call, error),
        }
    }

    /// Creates the completion queue, with a channel if device and data path can use one.
    fn create_cq(&mut self, plan: &Plan) -> Result<(), Problem> {
        let (library, context) = (self.device.library(), self.device.context());
        let entries = plan.completions().min(self.device.info.max_completions);
        let create_with_senders =
            library.efadv_create_cq.filter(|_| plan.direct && self.device.info.reports_senders);
        self.reports_senders = create_with_senders.is_some();
        // SAFETY: the context is open, and the queue and its channel are destroyed only while unused.
        let cq = unsafe {
            let channel = created((library.ibv_create_comp_channel)(context));
            self.channel = channel.map_err(|error| Problem::Call("ibv_create_comp_channel", error))?.as_ptr();
            let create = |channel| {
                let Some(create) = create_with_senders else {
                    return created((library.ibv_create_cq)(
                        context,
                        entries as i32,
                        ptr::null_mut(),
                        channel,
                        0,
                    ));
                };
                let mut attr = ibv_cq_init_attr_ex { cqe: entries, channel, ..Default::default() };
                let mut efa =
                    efadv_cq_init_attr { wc_flags: EFADV_WC_EX_WITH_SGID.into(), ..Default::default() };
                created(create(context, &mut attr, &mut efa, size_of_val(&efa) as u32))
            };
            let cq = create(self.channel);
            // With a channel the queue has a doorbell, which rdma-core 59 keeps from the direct engine.
            let unusable = match &cq {
                Ok(cq) => {
                    plan.direct && query_cq(library, cq.as_ptr()).is_some_and(|attr| attr.doorbell.is_null())
                }
                Err(error) => error.raw_os_error() == Some(libc::EOPNOTSUPP),
            };
            if unusable {
                _ = cq.map(|cq| (library.ibv_destroy_cq)(cq.as_ptr()));
                (library.ibv_destroy_comp_channel)(std::mem::take(&mut self.channel));
                create(ptr::null_mut())
            } else {
                cq
            }
        };
        self.cq = cq.map_err(|error| self.exhausted("ibv_create_cq", error))?.as_ptr();
        let unblocked = self.channel().map_or(Ok(()), |fd| fcntl_setfl(fd, OFlags::NONBLOCK));
        unblocked.map_err(|error| Problem::Call("fcntl", error.into()))
    }

    fn create_qp(&mut self, plan: &Plan) -> Result<(), Problem> {
        let has =
            |capability, flag| if self.device.info.capabilities.contains(capability) { flag } else { 0 };
        let operations = IBV_QP_EX_WITH_SEND_WITH_IMM
            | has(Capabilities::READ, IBV_QP_EX_WITH_RDMA_READ)
            | has(Capabilities::WRITE, IBV_QP_EX_WITH_RDMA_WRITE);
        let mut attr = ibv_qp_init_attr_ex {
            send_cq: self.cq,
            recv_cq: self.cq,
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
            pd: self.device.pd(),
            send_ops_flags: operations.into(),
            ..Default::default()
        };
        let mut efa = efadv_qp_init_attr {
            driver_qp_type: EFADV_QP_DRIVER_TYPE_SRD,
            flags: if plan.inline_write { EFADV_QP_FLAGS_INLINE_WRITE as u16 } else { 0 },
            ..Default::default()
        };
        // SAFETY: all that the attributes name is open, and the call is told its struct's size.
        unsafe {
            let create = self.device.library().efadv_create_qp_ex;
            let qp = created(create(self.device.context(), &mut attr, &mut efa, size_of_val(&efa) as u32));
            self.qp = qp.map_err(|error| self.exhausted("efadv_create_qp_ex", error))?.as_ptr();
            self.identity.qp = (*self.qp).qp_num as u16;
        }
        Ok(())
    }

    fn bring_up(&mut self) -> Result<(), Problem> {
        let mut random = [0; 4];
        getrandom(&mut random, GetRandomFlags::empty())
            .map_err(|error| Problem::Call("getrandom", error.into()))?;
        self.identity.qkey = QKEYS.start + u32::from_ne_bytes(random) % QKEYS.len() as u32;

        let retry = if self.device.info.finite_retry { IBV_QP_RNR_RETRY } else { 0 };
        let steps = [
            (IBV_QPS_INIT, IBV_QP_PKEY_INDEX | IBV_QP_PORT | IBV_QP_QKEY),
            (IBV_QPS_RTR, 0),
            (IBV_QPS_RTS, IBV_QP_SQ_PSN | retry),
        ];
        steps.into_iter().try_for_each(|(qp_state, mask)| {
            let qkey = self.identity.qkey;
            let mut attr =
                ibv_qp_attr { qp_state, qkey, port_num: PORT, rnr_retry: RNR_RETRIES, ..Default::default() };
            // SAFETY: the queue pair is ours.
            checked("ibv_modify_qp", unsafe {
                (self.device.library().ibv_modify_qp)(self.qp, &mut attr, IBV_QP_STATE | mask)
            })
        })
    }
}

/// Describes the ring of a completion queue, if the library can.
///
/// # Safety
/// `cq` is a live queue of this library.
pub(super) unsafe fn query_cq(library: &Library, cq: *mut ibv_cq) -> Option<efadv_cq_attr> {
    let mut attr = efadv_cq_attr::default();
    // SAFETY: the caller's promise, and the query is told its zeroed struct's size.
    (unsafe { library.efadv_query_cq?(cq, &mut attr, size_of_val(&attr) as u32) } == 0).then_some(attr)
}

impl Drop for QueuePair {
    fn drop(&mut self) {
        if !self.device.origin().is_here() {
            return;
        }
        let library = self.device.library();
        // SAFETY: each is ours, goes after what uses it, and has had all its events acknowledged.
        unsafe {
            if !self.qp.is_null() {
                (library.ibv_destroy_qp)(self.qp);
            }
            if !self.cq.is_null() {
                (library.ibv_destroy_cq)(self.cq);
            }
            if !self.channel.is_null() {
                (library.ibv_destroy_comp_channel)(self.channel);
            }
        }
    }
}
