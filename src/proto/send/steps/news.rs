//! What peers' receivers tell the sender.

use crate::proto::address::Identity;
use crate::proto::fault::Cause;
use crate::proto::ids::ConnectionId;
use crate::proto::nic::Nic;
use crate::proto::send::Sender;
use crate::proto::send::connection::Connection;
use crate::proto::shared::Shared;
use crate::proto::wire::News;

impl<N: Nic> Sender<N> {
    pub fn hear(&mut self, io: &mut Shared<N>, news: News) {
        match news {
            News::Accepted { peer, conn_sn, generation } => self.take_accept(io, peer, conn_sn, generation),
            News::Answered { qp, answer, to } => self.take_answer(io, qp, answer, to),
            News::UnknownConnection { owner, conn_sn } => {
                self.fail_first(io, &owner, |it| it.conn_sn() == conn_sn)
            }
            News::UnknownGeneration { owner, generation } => {
                self.fail_first(io, &owner, |it| it.generation() == generation)
            }
        }
    }

    fn take_accept(&mut self, io: &mut Shared<N>, peer: Identity, conn_sn: u32, generation: u16) {
        let Some(id) = self.find(&peer, |it| (it.peer(), it.conn_sn()) == (peer, conn_sn)) else { return };
        if !self.connections[id].accept(&mut io.agenda, generation) {
            return;
        }
        self.scheduler.wake_sleepers(io, &mut self.connections[id]);
        // The peers of older connections to that number had it before, and so are gone. A device that
        // ignores a wrong qkey would never say so.
        while let Some(&oldest) = self.connections.siblings(&peer).first().filter(|&&oldest| oldest != id) {
            self.fail_connection(io, oldest, Cause::Forgotten);
        }
    }

    fn find(&self, owner: &Identity, test: impl Fn(&Connection<N>) -> bool) -> Option<ConnectionId> {
        self.connections.siblings(owner).iter().copied().find(|&id| test(&self.connections[id]))
    }

    fn fail_first(&mut self, io: &mut Shared<N>, owner: &Identity, test: impl Fn(&Connection<N>) -> bool) {
        if let Some(id) = self.find(owner, test) {
            self.fail_connection(io, id, Cause::Forgotten);
        }
    }
}
