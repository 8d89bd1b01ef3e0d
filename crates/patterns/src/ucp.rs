//! The patterns' calls on UCP, with the flags that Open MPI gives them.

use std::mem::{ManuallyDrop, forget};

use anyhow::{Result, ensure};
use serde::{Deserialize, Serialize};
use ucx_client::{
    Buffer, sys,
    ucp::{ErrorMode, Worker},
};

use crate::{
    port::{Port, Style, Transfer},
    requests::Requests,
};

/// The features that the context of a [`UcpPort`] needs.
pub const FEATURES: u32 = sys::UCP_FEATURE_TAG | sys::UCP_FEATURE_RMA;

/// What a partner needs to reach a port.
#[derive(Clone, Serialize, Deserialize)]
pub struct Card {
    address: Vec<u8>,
    key: Vec<u8>,
    memory: u64,
}

struct Partner {
    ep: sys::ucp_ep_h,
    rkey: sys::ucp_rkey_h,
    memory: u64,
}

/// A worker, its memory and its endpoints, which all last as long as the process.
pub struct UcpPort {
    worker: ManuallyDrop<Worker>,
    card: Card,
    partners: Vec<Partner>,
    requests: &'static Requests,
    blocking: sys::ucp_request_param_t,
    plain: sys::ucp_request_param_t,
    hinted: sys::ucp_request_param_t,
    receive: sys::ucp_request_param_t,
    rma: sys::ucp_request_param_t,
}

impl UcpPort {
    /// Registers the memory of the parts that will use the port.
    pub fn new(worker: Worker, memory: &Buffer) -> Result<Self> {
        let (mapped, requests) = (ManuallyDrop::new(worker.context().map(memory)?), Requests::leak()?);
        let plain = requests.for_send();
        let with = |flag| sys::ucp_request_param_t { op_attr_mask: plain.op_attr_mask | flag, ..plain };
        Ok(Self {
            card: Card { address: worker.address()?, key: mapped.pack()?, memory: memory.address() },
            worker: ManuallyDrop::new(worker),
            partners: Vec::new(),
            requests,
            blocking: with(sys::UCP_OP_ATTR_FLAG_FAST_CMPL),
            plain,
            hinted: with(sys::UCP_OP_ATTR_FLAG_MULTI_SEND),
            receive: requests.for_tag_receive(),
            rma: sys::ucp_request_param_t { memh: mapped.raw(), ..with(sys::UCP_OP_ATTR_FIELD_MEMH) },
        })
    }

    /// Its card.
    pub fn card(&self) -> &Card {
        &self.card
    }

    /// Adds the next partner. Fails unless `srd` alone carries the traffic.
    pub fn connect(&mut self, card: &Card) -> Result<()> {
        let ep = self.worker.connect(&card.address, ErrorMode::None)?;
        let lanes = ep.lanes()?;
        ensure!(lanes.iter().all(|(transport, _)| transport == "srd"), "UCP chose the lanes {lanes:?}");
        let rkey = ep.unpack(&card.key)?;
        self.partners.push(Partner { ep: ep.raw(), rkey: rkey.raw(), memory: card.memory });
        forget(rkey);
        Ok(())
    }
}

/// Makes a call on a transfer, which UCP always accepts.
macro_rules! start {
    ($port:ident, $function:ident($($argument:expr),*)) => {{
        // SAFETY: the handles and the registered memory, in which transfers lie, are never released.
        $port.requests.started(unsafe { $port.requests.api.$function($($argument),*) });
        true
    }};
}

impl Port for UcpPort {
    #[inline]
    fn send(&mut self, &Transfer { partner, tag, local, len, .. }: &Transfer, style: Style) -> bool {
        let params = match style {
            Style::Blocking => &self.blocking,
            Style::NonBlocking => &self.plain,
            Style::Hinted => &self.hinted,
        };
        start!(self, ucp_tag_send_nbx(self.partners[partner].ep, local.cast(), len, tag, params))
    }

    #[inline]
    fn receive(&mut self, &Transfer { tag, local, len, .. }: &Transfer) -> bool {
        start!(self, ucp_tag_recv_nbx(self.worker.raw(), local.cast(), len, tag, !0, &self.receive))
    }

    #[inline]
    fn put(&mut self, &Transfer { partner, local, remote, len, .. }: &Transfer) -> bool {
        let Partner { ep, rkey, memory } = self.partners[partner];
        start!(self, ucp_put_nbx(ep, local.cast(), len, memory + remote as u64, rkey, &self.rma))
    }

    #[inline]
    fn get(&mut self, &Transfer { partner, local, remote, len, .. }: &Transfer) -> bool {
        let Partner { ep, rkey, memory } = self.partners[partner];
        start!(self, ucp_get_nbx(ep, local.cast(), len, memory + remote as u64, rkey, &self.rma))
    }

    #[inline]
    fn flush(&mut self, partner: usize) {
        start!(self, ucp_ep_flush_nbx(self.partners[partner].ep, &self.plain));
    }

    #[inline]
    fn progress(&mut self) -> usize {
        self.worker.progress() as usize
    }

    #[inline]
    fn is_idle(&self) -> bool {
        self.requests.in_flight() == 0
    }

    fn health(&self) -> Result<()> {
        self.requests.health()
    }
}
