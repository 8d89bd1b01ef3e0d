//! Creates and destroys endpoints, and hands out their calls into the host.

use super::ending::Parting;
use crate::proto::address::Address;
use crate::proto::fault::{Cause, Failure};
use crate::proto::ids::EndpointId;
use crate::proto::nic::Nic;
use crate::proto::request::Track;
use crate::proto::send::Sender;
use crate::proto::send::call::Call;
use crate::proto::send::endpoint::Untold;
use crate::proto::shared::Shared;

impl<N: Nic> Sender<N> {
    pub fn create_endpoint(
        &mut self,
        io: &mut Shared<N>,
        peer: &Address,
        handle: N::Handle,
        context: usize,
    ) -> EndpointId {
        let id = self.endpoints.insert(self.connections.connect(io, &self.settings, peer, handle), context);
        if io.is_stopped {
            self.fail_connection(io, self.endpoints[id].connection(), Cause::Stopped);
        }
        id
    }

    pub fn context(&self, id: EndpointId) -> usize {
        self.endpoints[id].context()
    }

    /// Starts to destroy an endpoint. What is left of its operations names the host's memory.
    pub fn give_up(&mut self, io: &mut Shared<N>, id: EndpointId) {
        self.take_pending(io, id);
        self.abandon(io, id, Parting::Destroy);
    }

    pub fn has_operations(&self, id: EndpointId) -> bool {
        self.endpoints[id].has_operations()
    }

    /// Stops waiting for its packets if the device would retry them for ever. It only reads those.
    pub fn give_up_packets(&mut self, io: &mut Shared<N>, id: EndpointId) {
        if !self.settings.finite_retry {
            self.abandon_posted(io, id, Parting::Destroy, |request| request.track == Track::Rdma);
        }
    }

    /// Frees an endpoint that has no operations. Returns the calls that it still owes the host.
    pub fn remove_endpoint(
        &mut self,
        io: &mut Shared<N>,
        id: EndpointId,
    ) -> impl Iterator<Item = Call> + use<N> {
        self.scheduler.forget_endpoint(id);
        let connection = self.endpoints[id].connection();
        self.connections[connection].unguard(id);
        let mut endpoint = self.endpoints.remove(id, &mut self.connections[connection]);
        if self.connections[connection].endpoints().is_empty() {
            self.send_owed(io, connection);
        }
        std::iter::from_fn(move || endpoint.take_call())
    }

    pub fn invalidate(&mut self, io: &mut Shared<N>, id: EndpointId) {
        self.endpoints[id].queue_call(&mut io.agenda, id, Call::Invalidate);
    }

    /// The next failure that the host has not been told of.
    #[inline(always)]
    pub fn pop_failure(&mut self, io: &mut Shared<N>) -> Option<Failure> {
        loop {
            let id = io.agenda.pop_failure()?;
            if let Some(endpoint) = self.endpoints.get_mut(id)
                && let Some(Untold { cause, repeat, was_idle }) = endpoint.take_untold()
            {
                return Some(Failure {
                    endpoint: id,
                    peer: self.connections[endpoint.connection()].peer(),
                    cause,
                    repeat,
                    was_idle,
                });
            }
        }
    }

    /// The call of the agenda's next endpoint, unless that has gone.
    #[inline(always)]
    pub fn pop_call(&mut self, io: &mut Shared<N>) -> Option<Call> {
        let id = io.agenda.pop_caller()?;
        let call = self.endpoints.get_mut(id)?.take_call()?;
        if matches!(call, Call::Invalidate) {
            self.fail_endpoint(io, id, Cause::Invalidated, false);
        }
        Some(call)
    }
}
