//! Creates an SRD queue pair with a completion queue of its own, and brings it up.

use std::{
    os::fd::BorrowedFd,
    ptr::{self, null_mut},
    rc::Rc,
};

use crate::{
    library::{Error, call, sys::*, verbs},
    nic::{Nic, PORT},
};

/// The RNR retry count that every device has.
pub const RETRY_FOREVER: u8 = 7;

/// The shape of a queue pair.
#[derive(Clone, Copy, Debug)]
pub struct Options {
    /// Inline bytes. More than 32 asks for wide entries.
    pub inline_size: u32,
    /// Send queue entries.
    pub sq_depth: u32,
    /// Receives.
    pub rq_depth: u32,
    /// Completion queue entries.
    pub cq_depth: u32,
    /// Retries of a send that finds no receive.
    pub rnr_retry: u8,
    /// The key that senders must present.
    pub qkey: u32,
    /// 0, or 8 for low latency.
    pub service_level: u8,
    /// Gives the completion queue a channel, on this interrupt vector.
    pub vector: Option<u32>,
    /// Completions carry the GID of an unknown sender. Needs rdma-core 43.
    pub sender_gid: bool,
}

impl Default for Options {
    fn default() -> Self {
        Self {
            inline_size: 32,
            sq_depth: 64,
            rq_depth: 64,
            cq_depth: 128,
            rnr_retry: RETRY_FOREVER,
            qkey: 0x1234_5678,
            service_level: 0,
            vector: None,
            sender_gid: false,
        }
    }
}

/// The rings of a queue pair, which are mapped for as long as it lives.
#[derive(Clone, Copy, Debug)]
pub struct Rings {
    /// The send queue.
    pub sq: efadv_wq_attr,
    /// The receive queue.
    pub rq: efadv_wq_attr,
    /// The completion queue.
    pub cq: efadv_cq_attr,
}

/// An SRD queue pair. Drive it either through [`rings`](Self::rings) or through
/// [`send`](Self::send) and its kin, never both.
#[derive(Debug)]
pub struct QueuePair {
    nic: Rc<Nic>,
    options: Options,
    channel: *mut ibv_comp_channel,
    pub(crate) cq: *mut ibv_cq,
    pub(crate) qp: *mut ibv_qp,
}

impl QueuePair {
    /// Creates one that is ready to send.
    pub fn create(nic: &Rc<Nic>, options: &Options) -> Result<Self, Error> {
        let mut new =
            Self { nic: nic.clone(), options: *options, channel: null_mut(), cq: null_mut(), qp: null_mut() };
        new.create_cq()?;
        new.create_qp()?;
        new.start().map(|()| new)
    }

    fn create_cq(&mut self) -> Result<(), Error> {
        let (context, Options { cq_depth: cqe, vector, sender_gid, .. }) = (self.nic.context, self.options);
        // SAFETY: the device is open, and an extended queue starts as a plain one does.
        unsafe {
            if vector.is_some() {
                self.channel = call!(ibv_create_comp_channel(context))?;
            }
            let (channel, comp_vector) = (self.channel, vector.unwrap_or(0));
            let mut attr = ibv_cq_init_attr_ex { cqe, channel, comp_vector, ..Default::default() };
            let mut efa = efadv_cq_init_attr { wc_flags: EFADV_WC_EX_WITH_SGID.into(), ..Default::default() };
            self.cq = if sender_gid {
                call!(efadv_create_cq(context, &mut attr, &mut efa, size_of_val(&efa) as u32))?.cast()
            } else {
                call!(ibv_create_cq(context, cqe as i32, null_mut(), channel, comp_vector as i32))?
            };
        }
        Ok(())
    }

    fn create_qp(&mut self) -> Result<(), Error> {
        let Options { sq_depth, rq_depth, inline_size, service_level, .. } = self.options;
        let mut attr = ibv_qp_init_attr_ex {
            send_cq: self.cq,
            recv_cq: self.cq,
            cap: ibv_qp_cap {
                max_send_wr: sq_depth,
                max_recv_wr: rq_depth,
                max_send_sge: 2,
                max_recv_sge: 1,
                max_inline_data: inline_size,
            },
            qp_type: IBV_QPT_DRIVER,
            sq_sig_all: 1,
            comp_mask: IBV_QP_INIT_ATTR_PD,
            pd: self.nic.domain,
            ..Default::default()
        };
        let mut efa = efadv_qp_init_attr {
            driver_qp_type: EFADV_QP_DRIVER_TYPE_SRD,
            sl: service_level,
            ..Default::default()
        };
        let size = size_of_val(&efa) as u32;
        // SAFETY: all that the attributes name is live, and the call is told its struct's size.
        self.qp = unsafe { call!(efadv_create_qp_ex(self.nic.context, &mut attr, &mut efa, size)) }?;
        Ok(())
    }

    /// Takes it from the reset state to ready to send.
    pub fn start(&self) -> Result<(), Error> {
        let retry = if self.options.rnr_retry == RETRY_FOREVER { 0 } else { IBV_QP_RNR_RETRY };
        self.modify(None, IBV_QPS_INIT, IBV_QP_PKEY_INDEX | IBV_QP_PORT | IBV_QP_QKEY)?;
        self.modify(None, IBV_QPS_RTR, 0)?;
        self.modify(None, IBV_QPS_RTS, IBV_QP_SQ_PSN | retry)
    }

    /// Changes its state, and sets the attributes in `mask` from its options. `from` overrides the
    /// state that the driver remembers.
    pub fn modify(&self, from: Option<ibv_qp_state>, to: ibv_qp_state, mask: u32) -> Result<(), Error> {
        let Options { qkey, rnr_retry, .. } = self.options;
        let cur_qp_state = from.unwrap_or_default();
        let mut attr =
            ibv_qp_attr { qp_state: to, cur_qp_state, port_num: PORT, qkey, rnr_retry, ..Default::default() };
        let mask = mask | IBV_QP_STATE | from.map_or(0, |_| IBV_QP_CUR_STATE);
        // SAFETY: the queue pair is live.
        unsafe { call!(ibv_modify_qp(self.qp, &mut attr, mask as i32)) }.map(drop)
    }

    /// Asks the device for its state.
    pub fn state(&self) -> Result<ibv_qp_state, Error> {
        let (mut attr, mut init) = (ibv_qp_attr::default(), ibv_qp_init_attr::default());
        // SAFETY: the queue pair is live.
        unsafe { call!(ibv_query_qp(self.qp, &mut attr, IBV_QP_STATE as i32, &mut init)) }?;
        Ok(attr.qp_state)
    }

    /// Its device.
    pub fn nic(&self) -> &Rc<Nic> {
        &self.nic
    }

    /// Its number.
    pub fn number(&self) -> u16 {
        // SAFETY: the queue pair is live.
        unsafe { (*self.qp).qp_num as u16 }
    }

    /// Its rings. Needs rdma-core 59.
    pub fn rings(&self) -> Result<Rings, Error> {
        let (mut sq, mut rq, mut cq) = Default::default();
        // SAFETY: both queues are live, and each output is passed with its size.
        unsafe {
            call!(efadv_query_qp_wqs(self.qp, &mut sq, &mut rq, size_of::<efadv_wq_attr>() as u32))?;
            call!(efadv_query_cq(self.cq, &mut cq, size_of::<efadv_cq_attr>() as u32))?;
        }
        Ok(Rings { sq, rq, cq })
    }

    /// The descriptor of its completion channel, if it has one.
    pub fn channel(&self) -> Option<BorrowedFd<'_>> {
        // SAFETY: the channel and its descriptor live as long as this value.
        unsafe { self.channel.as_ref().map(|channel| BorrowedFd::borrow_raw(channel.fd)) }
    }

    /// Waits for an event on the channel, and acknowledges it.
    ///
    /// # Panics
    /// If it has no channel.
    pub fn take_event(&self) -> Result<(), Error> {
        assert!(!self.channel.is_null(), "the queue pair has no channel");
        let (mut cq, mut context) = (ptr::null_mut(), ptr::null_mut());
        // SAFETY: the channel is live, and its events name live queues.
        unsafe {
            call!(ibv_get_cq_event(self.channel, &mut cq, &mut context))?;
            verbs()?.ibv_ack_cq_events(cq, 1);
        }
        Ok(())
    }
}

impl Drop for QueuePair {
    fn drop(&mut self) {
        // SAFETY: each object is ours, and goes after what uses it.
        unsafe {
            let _ = (!self.qp.is_null()).then(|| call!(ibv_destroy_qp(self.qp)));
            let _ = (!self.cq.is_null()).then(|| call!(ibv_destroy_cq(self.cq)));
            let _ = (!self.channel.is_null()).then(|| call!(ibv_destroy_comp_channel(self.channel)));
        }
    }
}
