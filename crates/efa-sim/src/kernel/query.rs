//! What a device says about itself.

use std::os::fd::IntoRawFd;

use efa_io::sq;
use rustix::{
    event::{EventfdFlags, eventfd},
    io::Errno,
};
use zerocopy::FromZeros;

use super::{
    abi,
    call::{Call, Message},
};

pub const MAX_SQ_DEPTH: u32 = 4096;
pub const MAX_SQ_BYTES: u32 = MAX_SQ_DEPTH * sq::NARROW_SIZE as u32;
pub const MAX_RQ_DEPTH: u32 = 32768;
pub const MAX_CQ_DEPTH: u32 = 32768;
pub const MAX_REGION_BYTES: u64 = 96 << 30;

pub fn context(call: &mut Call<'_>, message: &mut Message<'_>) -> Result<(), Errno> {
    const QUERY_DEVICE_AND_CREATE_AH: u32 = 3;
    let profile = call.profile();
    let efa = abi::EfaContext {
        commands_with_data: QUERY_DEVICE_AND_CREATE_AH,
        sub_cqs: profile.sub_cqs,
        inline_size: sq::NARROW_INLINE as u16,
        max_ring_bytes: MAX_SQ_BYTES,
        max_batch: profile.max_batch,
        min_sq_depth: profile.min_sq_depth,
        wide_inline_size: if profile.wide { sq::WIDE_INLINE as u16 } else { 0 },
        ..FromZeros::new_zeroed()
    };
    // EFA has no asynchronous events, so this never becomes readable.
    let events = eventfd(0, EventfdFlags::CLOEXEC)?.into_raw_fd();
    let completion_vectors = profile.vectors.max(1) as i32;
    message.reply([events, completion_vectors], efa)
}

pub fn device(call: &mut Call<'_>, message: &mut Message<'_>) -> Result<(), Errno> {
    let (profile, shared) = (call.profile(), call.nic.shared);
    let (limits, (cqs, domains)) = (shared.config.limits, shared.max_cqs_and_domains());
    let guid = abi::parse(&call.context.nic.gid()[8..]);
    let core = abi::Device {
        node_guid: guid,
        system_guid: guid,
        max_mr_size: MAX_REGION_BYTES,
        page_sizes: 0xffff_f000,
        vendor: 0x1d0f,
        part: profile.pci_id.into(),
        hardware: profile.pci_id.into(),
        max_qp: limits.queue_pairs as u32,
        max_qp_wr: MAX_SQ_DEPTH,
        max_sge: 2,
        max_sge_rd: 1,
        max_cq: cqs as u32,
        max_cqe: MAX_CQ_DEPTH,
        max_mr: limits.regions as u32,
        max_pd: domains as u32,
        max_ah: limits.address_handles as u32,
        max_pkeys: 1,
        ports: 1,
        response_length: message.core_reply.len() as u32,
        ..FromZeros::new_zeroed()
    };
    let (notifications, unsolicited_receive) = (profile.vectors > 0, profile.write);
    let caps = [
        (0, profile.read),
        (1, profile.rnr_retry),
        (2, notifications),
        (3, profile.sgid),
        (5, profile.write),
        (6, unsolicited_receive),
        (9, profile.long_ids),
    ];
    let efa = abi::EfaDevice {
        comp_mask: 0,
        max_sq_wr: MAX_SQ_DEPTH,
        max_rq_wr: MAX_RQ_DEPTH,
        max_sq_sge: 2,
        max_rq_sge: 3,
        max_rdma: if profile.read || profile.write { profile.max_rdma } else { 0 },
        caps: caps.into_iter().map(|(bit, has)| u32::from(has) << bit).sum(),
    };
    message.reply(core, efa)
}

/// The codes for the number of lanes and the speed of each, to which the driver rounds down.
fn width_and_speed(gbps: u32) -> (u8, u8) {
    let [x1, x4, x8, x12] = [1, 2, 4, 8];
    let [sdr, ddr, fdr10, edr, hdr] = [1, 2, 8, 32, 64];
    match gbps {
        400.. => (x8, hdr),
        200.. => (x4, hdr),
        120.. => (x12, fdr10),
        100.. => (x4, edr),
        60.. => (x12, ddr),
        50.. => (x1, hdr),
        40.. => (x4, fdr10),
        30.. => (x12, sdr),
        _ => (x1, edr),
    }
}

/// The true speed, in units of 100 Mb/s.
///
/// # Safety
/// The attribute for the answer points to eight writable bytes.
pub unsafe fn speed(call: &Call<'_>, attributes: &[abi::IoctlAttribute]) -> Result<(), Errno> {
    let ([port, answer], profile) = (abi::attribute_values(attributes)?, call.profile());
    if !profile.speed_query {
        return Err(Errno::OPNOTSUPP);
    }
    if port != 1 {
        return Err(Errno::INVAL);
    }
    // SAFETY: the caller's duty.
    unsafe { (answer as *mut u64).write(10 * u64::from(profile.gbps)) };
    Ok(())
}

pub fn port(call: &mut Call<'_>, message: &mut Message<'_>) -> Result<(), Errno> {
    const ACTIVE: u8 = 4;
    const LINK_UP: u8 = 5;
    if message.core::<u8>() != 1 {
        return Err(Errno::INVAL);
    }
    let profile = call.profile();
    let (width, speed) = width_and_speed(profile.gbps);
    // The codes 1 to 5 stand for 256 to 4096 bytes.
    let mtu = (profile.max_message.ilog2() - 7).min(5) as u8;
    let port = abi::Port {
        max_message: profile.max_message,
        gids: 1,
        pkeys: 1,
        state: ACTIVE,
        max_mtu: mtu,
        active_mtu: mtu,
        lmc: 1,
        max_vl: 1,
        width,
        speed,
        physical_state: LINK_UP,
        ..FromZeros::new_zeroed()
    };
    message.reply(port, ())
}
