//! What a device does to its host's memory.

use efa_io::cq::{self, UNKNOWN_AH, status};
use efa_io::sq;
use efa_io::wqe::Data;

use super::fabric::Packet;
use super::nic::{Health, POOL_KEY};
use super::node::Node;
use crate::proto::Host;

impl Node {
    /// Puts a packet in the next receive, if there is one.
    pub fn accept(&self, Packet { from: (gid, src_qp), immediate, bytes }: &Packet) -> bool {
        // A device can take a while to learn of an address handle.
        let recognised = !self.model().one_in(16);
        self.core(|core| {
            let nic = Some(core.nic()).filter(|nic| nic.health == Health::Running);
            let Some(receive) = nic.and_then(|nic| nic.rings.receives.pop_front()) else { return false };
            assert_eq!(receive.address, u64::from(receive.req_id) << 16);
            core.receiver.packet_bytes(Some(receive.req_id))[..bytes.len()].copy_from_slice(bytes);
            let handle = core.nic().handles.find(*gid).filter(|_| recognised);
            let completion = cq::Entry {
                req_id: receive.req_id,
                flags: cq::QUEUE_RECEIVE | cq::FLAG_IMMEDIATE,
                length: bytes.len() as u16,
                ah: handle.as_ref().map_or(UNKNOWN_AH, |handle| handle.0),
                src_qp: *src_qp,
                immediate: *immediate,
                ..Default::default()
            };
            core.nic().rings.complete(completion, Some(*gid).filter(|_| self.scenario.names_senders));
            true
        })
    }

    fn with_buffer<T>(&self, range: sq::Buffer, action: impl FnOnce(&mut [u8]) -> T) -> T {
        let (index, offset) = ((range.address >> 16) as u32, (range.address & 0xffff) as usize);
        self.core(|core| action(&mut core.sender.whole_buffer(index)[offset..][..range.length as usize]))
    }

    /// Writes local memory, unless the host has released it.
    pub fn fill(&self, range: sq::Buffer, bytes: &[u8]) -> Result<(), u8> {
        if range.key == POOL_KEY {
            self.with_buffer(range, |buffer| buffer.copy_from_slice(bytes));
            return Ok(());
        }
        self.model().memory.write(range.address, bytes).ok_or(status::LOCAL_BAD_KEY)
    }

    /// Reads it likewise.
    pub fn gather(&self, data: Data<'_>) -> Result<Vec<u8>, u8> {
        let ranges = match data {
            Data::Inline(inline) => return Ok(inline.to_vec()),
            Data::Buffers(ranges) => ranges,
        };
        let read = |&range: &sq::Buffer| {
            assert!(range.length > 0, "an entry names an empty buffer");
            if range.key == POOL_KEY {
                return Ok(self.with_buffer(range, |buffer| buffer.to_vec()));
            }
            self.model().memory.read(range.address, range.length as usize).ok_or(status::LOCAL_BAD_KEY)
        };
        Ok(ranges.iter().map(read).collect::<Result<Vec<_>, _>>()?.concat())
    }
}
