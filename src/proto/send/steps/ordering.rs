//! Flush, cancel and fence.

use super::ending::Parting;
use crate::proto::ids::{EndpointId, Token};
use crate::proto::nic::Nic;
use crate::proto::send::Sender;
use crate::proto::send::operation::{Flushed, Refusal};
use crate::proto::shared::Shared;

impl<N: Nic> Sender<N> {
    pub fn flush(
        &mut self,
        io: &mut Shared<N>,
        id: EndpointId,
        completion: Option<Token>,
    ) -> Result<Flushed, Refusal> {
        self.seal(io, self.endpoints[id].connection());
        let endpoint = &mut self.endpoints[id];
        if endpoint.would_overtake() {
            return Err(Refusal::NoResource);
        }
        endpoint.spend();
        let status = if endpoint.has_failed() { Err(endpoint.error()) } else { Ok(()) };
        if endpoint.is_idle() {
            return status.map(|()| Flushed::Done).map_err(Refusal::Failed);
        }
        endpoint.complete_after_outstanding(&mut io.agenda, id, completion, status);
        Ok(Flushed::InProgress)
    }

    pub fn cancel(&mut self, io: &mut Shared<N>, id: EndpointId, completion: Option<Token>) -> Flushed {
        self.abandon(io, id, Parting::Cancel);
        if self.endpoints[id].is_idle() {
            return Flushed::Done;
        }
        self.endpoints[id].complete_after_outstanding(&mut io.agenda, id, completion, Ok(()));
        Flushed::InProgress
    }

    pub fn fence(&mut self, io: &mut Shared<N>, id: EndpointId) {
        self.seal(io, self.endpoints[id].connection());
        self.endpoints[id].fence_outstanding();
        self.endpoints[id].queue_fence();
    }

    pub fn fence_all(&mut self, io: &mut Shared<N>) {
        self.seal_all(io);
        self.scheduler.fence_all();
        if self.has_unflushed(io) {
            self.shares.set_fenced(true);
        }
    }

    pub fn flush_all(&mut self, io: &mut Shared<N>) -> Flushed {
        self.seal_all(io);
        let is_busy = self.has_unflushed(io) || self.scheduler.backlogged() > 0 || io.agenda.has_callbacks();
        if is_busy { Flushed::InProgress } else { Flushed::Done }
    }
}
