//! Creates the floor's queues through libibverbs and libefa. Nothing is ever destroyed.

use std::{io, ptr};

use anyhow::{Context, Result, ensure};
use efa_io::sq;
use ucx_client::Buffer;

use crate::case::{BARE_SENDS, Case, Verb};
use sys::*;

#[allow(warnings, clippy::all, clippy::undocumented_unsafe_blocks)]
pub mod sys {
    include!(concat!(env!("OUT_DIR"), "/verbs.rs"));
}

pub const MAX_SEND: usize = efa_fabric::Profile::V3.max_message as usize;
pub const RECEIVES: usize = 1024;
pub const QKEY: u32 = 0x1234;

/// The size of a receive buffer in the columns that have no protocol: just enough cache lines.
pub fn receive_size(verb: Verb, case: &Case) -> usize {
    if verb == Verb::Send { case.size.next_multiple_of(64) } else { 64 }
}

/// An SRD queue pair, ready to send, and its rings.
pub struct Queues {
    verbs: Verbs,
    pd: *mut ibv_pd,
    gid: ibv_gid,
    pub number: u16,
    pub sq: efadv_wq_attr,
    pub rq: efadv_wq_attr,
    pub cq: efadv_cq_attr,
}

fn created<T>(object: *mut T, what: &str) -> Result<*mut T> {
    ensure!(!object.is_null(), "cannot get {what}: {}", io::Error::last_os_error());
    Ok(object)
}

fn done(error: i32, call: &str) -> Result<()> {
    ensure!(error == 0, "{call} failed: {}", io::Error::from_raw_os_error(error));
    Ok(())
}

impl Queues {
    /// Opens the `nic`th device, with 128-byte entries if `wide`.
    pub fn open(nic: usize, wide: bool) -> Result<Self> {
        // SAFETY: the signatures come from rdma-core's headers, each object is checked before it is
        // used, and each structure is passed with its size.
        unsafe {
            let verbs = Verbs::new("libefa.so.1")?;
            let mut count = 0;
            let devices = created(verbs.ibv_get_device_list(&mut count), "the devices")?;
            let device =
                std::slice::from_raw_parts(devices, count as usize).get(nic).context("no such NIC")?;
            let context = created(verbs.ibv_open_device(*device), "the device")?;
            let pd = created(verbs.ibv_alloc_pd(context), "a protection domain")?;
            let depth = (BARE_SENDS + RECEIVES) as i32;
            let cq =
                created(verbs.ibv_create_cq(context, depth, ptr::null_mut(), ptr::null_mut(), 0), "a CQ")?;
            let mut init = ibv_qp_init_attr_ex {
                send_cq: cq,
                recv_cq: cq,
                cap: ibv_qp_cap {
                    max_send_wr: BARE_SENDS as u32,
                    max_recv_wr: RECEIVES as u32,
                    max_send_sge: 1,
                    max_recv_sge: 1,
                    max_inline_data: if wide { sq::WIDE_INLINE } else { sq::NARROW_INLINE } as u32,
                },
                qp_type: IBV_QPT_DRIVER,
                sq_sig_all: 1,
                comp_mask: IBV_QP_INIT_ATTR_PD,
                pd,
                ..Default::default()
            };
            let mut efa =
                efadv_qp_init_attr { driver_qp_type: EFADV_QP_DRIVER_TYPE_SRD, ..Default::default() };
            let size = size_of_val(&efa) as u32;
            let qp = created(verbs.efadv_create_qp_ex(context, &mut init, &mut efa, size), "a queue pair")?;
            for (qp_state, mask) in [
                (IBV_QPS_INIT, IBV_QP_PKEY_INDEX | IBV_QP_PORT | IBV_QP_QKEY),
                (IBV_QPS_RTR, 0),
                (IBV_QPS_RTS, IBV_QP_SQ_PSN),
            ] {
                let mut attr = ibv_qp_attr { qp_state, port_num: 1, qkey: QKEY, ..Default::default() };
                done(verbs.ibv_modify_qp(qp, &mut attr, (mask | IBV_QP_STATE) as i32), "ibv_modify_qp")?;
            }
            let (mut gid, mut sq, mut rq, mut ring) = Default::default();
            done(verbs.ibv_query_gid(context, 1, 0, &mut gid), "ibv_query_gid")?;
            let sizes = [size_of::<efadv_wq_attr>() as u32, size_of::<efadv_cq_attr>() as u32];
            done(verbs.efadv_query_qp_wqs(qp, &mut sq, &mut rq, sizes[0]), "efadv_query_qp_wqs")?;
            done(verbs.efadv_query_cq(cq, &mut ring, sizes[1]), "efadv_query_cq")?;
            Ok(Self { verbs, pd, gid, number: (*qp).qp_num as u16, sq, rq, cq: ring })
        }
    }

    /// Creates an address handle for the peer's device, and returns its number.
    pub fn address(&self, peer: &Self) -> Result<u16> {
        let mut attr = ibv_ah_attr { is_global: 1, port_num: 1, ..Default::default() };
        attr.grh.dgid = peer.gid;
        let mut found = efadv_ah_attr::default();
        // SAFETY: a live domain, and the output is passed with its size.
        unsafe {
            let ah = created(self.verbs.ibv_create_ah(self.pd, &mut attr), "an address handle")?;
            done(
                self.verbs.efadv_query_ah(ah, &mut found, size_of::<efadv_ah_attr>() as u32),
                "efadv_query_ah",
            )?;
        }
        Ok(found.ahn)
    }

    /// Registers a buffer for good, and returns its local and its remote key.
    pub fn register(&self, buffer: &Buffer) -> Result<(u32, u32)> {
        let access = (IBV_ACCESS_LOCAL_WRITE | IBV_ACCESS_REMOTE_READ | IBV_ACCESS_REMOTE_WRITE) as i32;
        std::mem::forget(buffer.clone());
        // SAFETY: a live domain, and the buffer is never unmapped.
        let region = unsafe {
            &*created(
                self.verbs.ibv_reg_mr(self.pd, buffer.as_ptr().cast(), buffer.size(), access),
                "a region",
            )?
        };
        Ok((region.lkey & efa_io::LKEY_MASK, region.rkey))
    }
}
