//! Atomic operations. Each is a numbered packet, and ends when the peer has answered.

use efa_io::wqe::Wqe;
use srd_counters::Cargo;

use crate::proto::atomic::{Addressee, Answer, Atomic};
use crate::proto::fault::Cause;
use crate::proto::ids::{EndpointId, Token};
use crate::proto::nic::Nic;
use crate::proto::request::Track;
use crate::proto::send::Sender;
use crate::proto::send::call::{Call, Prior};
use crate::proto::send::operation::{Need, Refusal};
use crate::proto::send::unanswered::Awaited;
use crate::proto::shared::{Shared, Tally};
use crate::proto::wire::Kind;

impl<N: Nic> Sender<N> {
    #[inline(always)]
    pub fn atomic(
        &mut self,
        io: &mut Shared<N>,
        id: EndpointId,
        atomic: &Atomic,
        result: Option<Token>,
        completion: Option<Token>,
    ) -> Result<(), Refusal> {
        self.admit(io, id, Need::ATOMIC)?;
        let endpoint = &mut self.endpoints[id];
        let (epoch, connection) =
            (endpoint.start(id, Track::Even).epoch, &mut self.connections[endpoint.connection()]);
        let (header, track) = connection.window().number();
        let (slot, entry) = io.slots.take(self.ledger.control_request(connection.id(), track));
        let payload = atomic.emit(result.is_some());
        let built =
            entry.set_inline_send(connection.destination(), header.with(Kind::Atomic, 0).0, &payload[..]);
        built.expect("an atomic operation fits any entry");
        io.post_kept(slot, Tally::inline(Cargo::Atomic, atomic.width as usize), endpoint.doorbell());

        let result = result.map(|place| (place, atomic.width));
        connection.await_answer(io, Awaited { endpoint: id, epoch, completion, result });
        self.ledger.count_unanswered(1);
        Ok(())
    }

    /// Ends the operations that an answer from queue pair `qp` is for.
    pub fn take_answer(&mut self, io: &mut Shared<N>, qp: u16, answer: Answer, to: Addressee) {
        let Some(connection) = self.connections.find_by_number(to.conn_sn) else { return };
        let peer = self.connections[connection].peer();
        if (peer.qp, peer.qkey) != (qp, to.peer_qkey) {
            return;
        }
        for index in 0..answer.count {
            let number = answer.first.wrapping_add(index.into());
            let Some(awaited) = self.connections[connection].take_answered(number) else { continue };
            let outcome = if index + 1 == answer.count { answer.outcome } else { Ok(0) };
            match (outcome, awaited.result) {
                (Ok(value), Some((place, width))) => {
                    let call = Call::Store(Prior { place, width, value });
                    self.endpoints[awaited.endpoint].queue_call(&mut io.agenda, awaited.endpoint, call);
                }
                (Ok(_), None) => {}
                (Err(denial), _) => {
                    _ = self.fail_endpoint(io, awaited.endpoint, Cause::Atomic(denial), false)
                }
            }
            self.end_atomic(io, awaited, outcome.map(drop).map_err(|denial| Cause::Atomic(denial).error()));
        }
        if self.connections[connection].line().has_sleepers() {
            self.scheduler.wake_sleepers(io, &mut self.connections[connection]);
        }
    }
}
