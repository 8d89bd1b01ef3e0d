//! Creates and destroys endpoints, and hands out their events.

use super::ending::Parting;
use crate::proto::address::Address;
use crate::proto::agenda::Event;
use crate::proto::fault::{Cause, Status};
use crate::proto::ids::{EndpointId, Token};
use crate::proto::nic::Nic;
use crate::proto::send::Sender;
use crate::proto::shared::Shared;

impl<N: Nic> Sender<N> {
    pub fn create_endpoint(
        &mut self,
        io: &mut Shared<N>,
        peer: &Address,
        handle: N::Handle,
        context: usize,
    ) -> EndpointId {
        self.endpoints.insert(self.connections.connect(io, &self.settings, peer, handle), context)
    }

    pub fn context(&self, id: EndpointId) -> usize {
        self.endpoints[id].context()
    }

    pub fn destroy_endpoint(&mut self, io: &mut Shared<N>, id: EndpointId) -> Vec<(Token, Status)> {
        self.take_pending(io, id);
        self.leave_bundle(io, id);
        self.scheduler.forget_endpoint(id);
        self.abandon(io, id, Parting::Destroy);

        let connection = self.endpoints[id].connection();
        let endpoint = self.endpoints.remove(id, &mut self.connections[connection]);
        let owed = if endpoint.has_events() { io.agenda.withdraw_events(id) } else { Vec::new() };
        if self.connections[connection].endpoints().is_empty() {
            self.send_owed(io, connection);
        }
        owed
    }

    pub fn invalidate(&mut self, io: &mut Shared<N>, id: EndpointId) {
        self.endpoints[id].queue_event(&mut io.agenda, Event::Invalidate(id));
    }

    /// The agenda's next call into the host.
    #[inline(always)]
    pub fn pop_event(&mut self, io: &mut Shared<N>) -> Option<Event> {
        loop {
            let event = io.agenda.pop_event()?;
            if let Some(id) = event.endpoint() {
                self.endpoints[id].note_event_taken();
            }
            let Event::Invalidate(id) = event else { return Some(event) };
            self.fail_endpoint(io, id, Cause::Invalidated, false);
        }
    }
}
