//! Recording and forging what travels on the fabric.

use super::{NicId, fabric, turn, until};
use efa_fabric::{Packet, QueuePair};
use efa_io::sq;
use zerocopy::FromBytes;

/// A send's immediate and payload.
pub type Sent = (Option<u32>, Vec<u8>);

/// Each send that a NIC has read since capture began.
pub fn captured_sends(nic: NicId) -> Vec<Sent> {
    let entries = fabric().take_captured().into_iter().filter(|entry| entry.nic == nic);
    let send = |entry: efa_fabric::CapturedEntry| {
        let (meta, _) = sq::Meta::read_from_prefix(&entry.bytes).unwrap();
        let immediate = (meta.ctrl1 & sq::CTRL1_IMMEDIATE != 0).then_some(meta.immediate);
        (meta.ctrl1 & sq::CTRL1_OP_MASK == sq::OP_SEND).then_some((immediate, entry.payload))
    };
    entries.filter_map(send).collect()
}

/// Delivers a packet that no process posted, as soon as the receiver has room.
pub fn inject(from: NicId, from_qp: u16, to: QueuePair, immediate: Option<u32>, payload: &[u8]) {
    let packet = Packet { from, from_qp, to, immediate, payload };
    until("the packet is delivered", || fabric().inject(&packet) == super::device_status::OK);
    turn();
}
