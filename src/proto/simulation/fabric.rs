//! The device's part: it carries requests in any order, reads their memory late, and has faults.

use std::collections::VecDeque;

use efa_io::cq::{self, UNKNOWN_AH, status};
use efa_io::sq;
use efa_io::wqe::{Data, Operation, Rdma, Remote, Wide, Wqe};

use super::model::{Life, USER_KEY};
use super::nic::POOL_KEY;
use super::node::Node;
use super::world::World;
use crate::proto::Host;
use crate::proto::address::{Gid, Identity};
use crate::proto::request::Claim;

/// A request between its doorbell and its completion.
pub struct Flight {
    /// Index of the sender among the nodes.
    node: usize,
    life: Life,
    from: Identity,
    to: Identity,
    slot: u16,
    entry: Wide,
    /// Its status, once only the completion remains.
    outcome: Option<u8>,
    /// The step before which it stays where it is.
    held_until: usize,
}

/// A packet as its receiver sees it.
#[derive(Clone)]
pub struct Packet {
    pub from: (Gid, u16),
    pub immediate: u32,
    pub bytes: Vec<u8>,
}

#[derive(Default)]
pub struct Fabric {
    pub flights: Vec<Flight>,
    /// Nothing gets from the first device to the second.
    pub partition: Option<(Gid, Gid)>,
    /// The last packets delivered, and to whom.
    pub recent: VecDeque<(Identity, Packet)>,
}

impl Node {
    /// Puts a packet in the next receive, if there is one.
    pub fn accept(&self, packet: &Packet) -> bool {
        // A device can take a while to learn of an address handle.
        let recognised = !self.model().one_in(16);
        self.core(|core| {
            let Some(receive) = core.shared.nic.rings.receives.pop_front() else { return false };
            assert_eq!(receive.address, u64::from(receive.req_id) << 16);
            core.receiver.packet_bytes(Some(receive.req_id))[..packet.bytes.len()]
                .copy_from_slice(&packet.bytes);
            let completion = cq::Entry {
                req_id: receive.req_id,
                flags: cq::QUEUE_RECEIVE | cq::FLAG_IMMEDIATE,
                length: packet.bytes.len() as u16,
                ah: core
                    .shared
                    .nic
                    .handles
                    .find(packet.from.0)
                    .filter(|_| recognised)
                    .map_or(UNKNOWN_AH, |handle| handle.0),
                src_qp: packet.from.1,
                immediate: packet.immediate,
                ..Default::default()
            };
            core.shared.nic.rings.completions.push_back(completion);
            true
        })
    }

    /// Runs `action` on local memory, unless the host has released it.
    fn with_memory(&self, range: sq::Buffer, action: impl FnOnce(&mut [u8])) -> Result<(), u8> {
        let length = range.length as usize;
        if range.key == POOL_KEY {
            let (index, offset) = ((range.address >> 16) as u32, (range.address & 0xffff) as usize);
            self.core(|core| action(&mut core.sender.whole_buffer(index)[offset..][..length]));
        } else {
            action(self.model().blocks.get_mut(&range.address).ok_or(status::LOCAL_BAD_KEY)?);
        }
        Ok(())
    }

    fn gather(&self, data: Data<'_>) -> Result<Vec<u8>, u8> {
        let mut bytes = Vec::new();
        match data {
            Data::Inline(inline) => bytes.extend(inline),
            Data::Buffers(ranges) => {
                for &range in ranges {
                    assert!(range.length > 0, "an entry names an empty buffer");
                    self.with_memory(range, |memory| bytes.extend(&*memory))?;
                }
            }
        }
        Ok(bytes)
    }
}

impl World {
    /// Takes the entries that have been rung.
    pub fn collect_entries(&mut self) {
        for (index, node) in self.nodes.iter().enumerate() {
            node.assert_rung();
            for (slot, entry) in node.core(|core| std::mem::take(&mut core.shared.nic.rings.rung)) {
                let (ah, qp, qkey) = entry.decode().0.parts();
                let gid =
                    node.core(|core| core.shared.nic.handles.gid(ah)).expect("the address handle exists");
                let straggles = self.scenario.stragglers
                    && node.model().one_in(if self.scenario.churn { 200 } else { 20_000 });
                self.fabric.flights.push(Flight {
                    node: index,
                    life: node.life,
                    from: node.address.identity,
                    to: Identity { gid, qp, qkey },
                    slot,
                    entry,
                    outcome: None,
                    held_until: if straggles {
                        self.step + node.model().rng.usize(..self.scenario.steps / 10)
                    } else {
                        0
                    },
                });
            }
        }
    }

    /// Moves one random request a step on. Returns whether it did.
    pub fn advance_flight(&mut self, index: usize) -> bool {
        if self.fabric.flights[index].held_until > self.step {
            return false;
        }
        let mut flight = self.fabric.flights.swap_remove(index);
        let sender = &self.nodes[flight.node];
        let alive = sender.life == flight.life;
        if alive {
            let gid = sender.core(|core| core.shared.nic.handles.gid(flight.entry.decode().0.parts().0));
            assert_eq!(gid, Some(flight.to.gid), "an address handle went before its request");
        }
        match flight.outcome {
            Some(status) if alive => {
                let completion =
                    cq::Entry { req_id: flight.slot, status, flags: cq::QUEUE_SEND, ..Default::default() };
                sender.core(|core| core.shared.nic.rings.completions.push_back(completion));
            }
            // A dead sender's inline packet may still be on the wire.
            None if alive || matches!(flight.entry.decode(), (_, Operation::Send(_), Data::Inline(_))) => {
                let status = self.carry(&flight).err().unwrap_or(status::OK);
                let retried = status == status::REMOTE_NOT_READY && !self.scenario.finite_retry;
                flight.outcome = Some(status).filter(|_| !retried);
                self.fabric.flights.push(flight);
                return !retried;
            }
            _ => {}
        }
        true
    }

    fn carry(&mut self, flight: &Flight) -> Result<(), u8> {
        let Some(target) = self.nodes.iter().position(|node| node.address.identity == flight.to) else {
            return Err(status::REMOTE_BAD_QP);
        };
        let mut model = self.model.borrow_mut();
        let (outbound, inbound) =
            (Some((flight.from.gid, flight.to.gid)), Some((flight.to.gid, flight.from.gid)));
        let injected = (self.faulty && model.one_in(3000))
            .then(|| model.rng.choice([2, 3, 4, 11, 12, 13, 18, 99]).unwrap());
        let failure = if self.fabric.partition == outbound { Some(status::UNREACHABLE) } else { injected };
        let unacknowledged = self.fabric.partition == inbound;
        if failure.is_some() || unacknowledged {
            model.disturb(flight.life, self.nodes[target].life);
            model.totals.count("requests failed by the device");
        }
        drop(model);
        failure.map_or(Ok(()), Err)?;

        let result = self.execute(flight, target);
        if result == Err(status::LOCAL_BAD_KEY) {
            let claim =
                self.nodes[flight.node].core(|core| core.shared.slots.get(flight.slot).unwrap().0.claim);
            assert_eq!(claim, Claim::Orphan, "the device touched memory after its completion");
        }
        if unacknowledged { Err(status::UNRESPONSIVE) } else { result }
    }

    fn execute(&mut self, flight: &Flight, target: usize) -> Result<(), u8> {
        let (sender, target) = (&self.nodes[flight.node], &self.nodes[target]);
        let (direction, Remote { address, key }, data) = match flight.entry.decode() {
            (_, Operation::Rdma(direction, remote), data) => (direction, remote, data),
            (_, Operation::Send(immediate), data) => {
                let packet = Packet {
                    from: (flight.from.gid, flight.from.qp),
                    immediate,
                    bytes: sender.gather(data)?,
                };
                if !target.accept(&packet) {
                    return Err(status::REMOTE_NOT_READY);
                }
                self.fabric.recent.truncate(7);
                self.fabric.recent.push_front((flight.to, packet));
                return Ok(());
            }
        };
        if target.core(|core| core.shared.nic.handles.find(flight.from.gid)).is_none() {
            return Err(status::REMOTE_UNKNOWN_PEER);
        }
        if key != USER_KEY {
            return Err(status::REMOTE_BAD_KEY);
        }
        match (direction, data) {
            (Rdma::Read, Data::Buffers(&[range])) => {
                let bytes = sender.model().blocks.remove(&address).expect("a read was posted once");
                sender.with_memory(range, |memory| memory.copy_from_slice(&bytes))
            }
            _ => {
                let bytes = sender.gather(data)?;
                *sender.model().blocks.get_mut(&address).expect("a write landed after its completion") =
                    bytes;
                Ok(())
            }
        }
    }
}
