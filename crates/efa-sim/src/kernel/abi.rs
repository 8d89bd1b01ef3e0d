//! The commands of `ib_user_verbs.h` and `efa-abi.h`, without the response address.

use rustix::io::Errno;
use zerocopy::{FromBytes, Immutable, IntoBytes};

macro_rules! layouts {
    ($($name:ident { $($field:ident: $type:ty),* $(,)? })*) => {$(
        #[derive(Clone, Copy, FromBytes, IntoBytes, Immutable)]
        #[repr(C)]
        pub struct $name { $(pub $field: $type),* }
    )*};
}

layouts! {
    Header { command: u32, in_words: u16, out_words: u16 }
    ExtendedHeader { response: u64, driver_in_words: u16, driver_out_words: u16, reserved: u32 }
    IoctlHeader { length: u16, object: u16, method: u16, attributes: u16, reserved: [u64; 2] }
    IoctlAttribute { id: u16, length: u16, flags: u32, data: u64 }

    EfaContext {
        comp_mask: u32, commands_with_data: u32, sub_cqs: u16, inline_size: u16, max_ring_bytes: u32,
        max_batch: u16, min_sq_depth: u16, wide_inline_size: u16, reserved: u16,
    }
    Device {
        firmware: u64, node_guid: [u8; 8], system_guid: [u8; 8], max_mr_size: u64, page_sizes: u64,
        vendor: u32, part: u32, hardware: u32, max_qp: u32, max_qp_wr: u32, flags: u32, max_sge: u32,
        max_sge_rd: u32, max_cq: u32, max_cqe: u32, max_mr: u32, max_pd: u32, unsupported: [u32; 14],
        max_ah: u32, unsupported2: [u32; 5], max_pkeys: u16, ack_delay: u8, ports: u8, reserved: u32,
        comp_mask: u32, response_length: u32,
    }
    EfaDevice {
        comp_mask: u32, max_sq_wr: u32, max_rq_wr: u32, max_sq_sge: u16, max_rq_sge: u16, max_rdma: u32, caps: u32,
    }
    Port {
        flags: u32, max_message: u32, errors: [u32; 2], gids: u32, pkeys: u16, lids: [u16; 2], state: u8,
        max_mtu: u8, active_mtu: u8, lmc: u8, max_vl: u8, unused: [u8; 3], width: u8, speed: u8,
        physical_state: u8, link_layer: u8, reserved: u16,
    }

    CreateAh { user_handle: u64, domain: u32, reserved: u32, gid: [u8; 16] }
    RegMr { start: u64, length: u64, iova: u64, domain: u32, access: u32 }

    CreateCq { user_handle: u64, entries: u32, vector: u32, channel: i32, reserved: u32 }
    EfaCreateCq { comp_mask: u32, entry_size: u32, sub_cqs: u16, flags: u8, reserved: u8 }
    EfaCq { comp_mask: u64, ring_key: u64, ring_size: u64, index: u32, doorbell_offset: u32, doorbell_key: u64 }

    Capacities { send_wr: u32, recv_wr: u32, send_sge: u32, recv_sge: u32, inline: u32 }
    CreateQp {
        user_handle: u64, domain: u32, send_cq: u32, recv_cq: u32, srq: u32, capacities: Capacities,
        signal_all: u8, kind: u8, has_srq: u8, reserved: u8,
    }
    EfaCreateQp { comp_mask: u32, rq_bytes: u32, sq_bytes: u32, kind: u32, flags: u16, service_level: u8, reserved: u8 }
    CreatedQp { handle: u32, number: u32, capacities: Capacities }
    EfaQp {
        comp_mask: u32, rq_doorbell_offset: u32, sq_doorbell_offset: u32, sq_offset: u32, rq_key: u64,
        rq_size: u64, rq_doorbell_key: u64, sq_doorbell_key: u64, sq_key: u64, send_ring: u16, recv_ring: u16,
        reserved: u32,
    }
    QpAttributes {
        qkey: u32, rq_psn: u32, sq_psn: u32, unused: [u32; 2], pkey_index: u16, unused2: u16, state: u8,
        current_state: u8, unused3: [u8; 6], port: u8, unused4: [u8; 2], rnr_retry: u8, unused5: [u8; 4],
    }
    ModifyQp { paths: [u8; 64], handle: u32, mask: u32, attributes: QpAttributes }
    QueriedQp { paths: [u8; 64], capacities: Capacities, attributes: QpAttributes }
}

const _: () = assert!(size_of::<Device>() == 184 && size_of::<Port>() == 40 && size_of::<ModifyQp>() == 112);

/// Older libraries pass shorter structs, whose missing fields read as zero.
pub fn parse<T: FromBytes + IntoBytes>(bytes: &[u8]) -> T {
    let mut value = T::new_zeroed();
    let length = bytes.len().min(size_of::<T>());
    value.as_mut_bytes()[..length].copy_from_slice(&bytes[..length]);
    value
}

/// The data of an ioctl's attributes, whose ids are 0 to `N` - 1.
pub fn attribute_values<const N: usize>(attributes: &[IoctlAttribute]) -> Result<[u64; N], Errno> {
    let mut values = [0; N];
    for (id, value) in values.iter_mut().enumerate() {
        *value =
            attributes.iter().find(|attribute| usize::from(attribute.id) == id).ok_or(Errno::INVAL)?.data;
    }
    Ok(values)
}
