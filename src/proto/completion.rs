//! Send queue completions.

use efa_io::cq::status;

use super::buffers::NO_BUFFER;
use super::endpoint::Parting;
use super::fault::{self, Cause, Status};
use super::nic::Nic;
use super::request::{Flags, Lane, Posted, Request, Slot};
use super::rma::Fetched;
use super::{Core, Token};

/// What the host does for a completion: unpacks the data, if any, and then fires the token.
#[derive(Clone, Copy, Debug, Default)]
pub(super) struct Completed {
    pub fetched: Option<Fetched>,
    pub token: Option<Token>,
}

impl<N: Nic> Core<N> {
    /// Ends an ordinary request that has succeeded, if nothing else waits for that. Gives its token.
    #[inline(always)]
    pub(super) fn try_complete(&mut self, slot: Slot) -> Option<Option<Token>> {
        let (request, _) = self.shared.slots.get(slot)?;
        let request = *Flags::ORDINARY.contains(request.flags).then_some(&*request)?;
        let endpoint = self.endpoints.get_mut(request.endpoint.index()).filter(|it| !it.watched)?;
        let connection = self.connections.get_mut(request.connection as usize).filter(|it| !it.watched)?;
        self.shared.slots.release(slot);
        endpoint.outstanding -= 1;
        connection.outstanding[request.lane as usize] -= 1;
        self.tx.release(request.buffer);
        Some(request.completion)
    }

    /// Handles any send queue completion.
    #[inline(always)]
    pub(super) fn handle_send_completion(&mut self, slot: Slot, code: u8) -> Completed {
        let mut request = match self.shared.slots.release(slot) {
            Some(super::slots::Owner::Sender(request)) => request,
            Some(super::slots::Owner::Receiver) => {
                self.receiver.handle_reply_completion(&mut self.shared, slot, code);
                return Completed::default();
            }
            None => {
                self.shared.counters.dropped.add(1);
                return Completed::default();
            }
        };
        if code != status::OK || !(Flags::ORDINARY | Flags::FETCH).contains(request.flags) {
            self.handle_special_completion(slot, request, code);
            return Completed::default();
        }
        // The buffer of a fetch is released once the host has unpacked it.
        let fetched = request.flags.contains(Flags::FETCH).then(|| Fetched {
            fetch: self.fetches[usize::from(slot)],
            buffer: std::mem::replace(&mut request.buffer, NO_BUFFER),
        });
        self.leave_connection(&request);
        self.count_completion(request.endpoint, request.epoch);
        Completed { fetched, token: request.completion }
    }

    #[inline(never)]
    fn handle_special_completion(&mut self, slot: Slot, mut request: Request, code: u8) {
        if code == status::OK {
            self.retire(&mut request, Ok(()));
        } else {
            self.handle_error(Posted { request, entry: *self.shared.slots.entry(slot) }, code);
        }
    }

    fn handle_error(&mut self, mut packet: Posted<super::Entry<N>>, code: u8) {
        let request = packet.request;
        let (cause, numbered) = (Cause::Completion(code), request.lane != Lane::Rdma);
        if code == status::REMOTE_NOT_READY && numbered {
            return self.park(packet, true);
        }
        let from_host = !numbered || request.flags.contains(Flags::ZERO_COPY);
        if !(from_host && fault::blames_request(code)) {
            self.fail_connection(request.connection, cause);
            return self.retire(&mut packet.request, Err(cause.error()));
        }
        // The host may release memory under an operation that it has given up.
        if !request.flags.intersects(Flags::ORPHAN | Flags::ABANDONED) {
            self.fail_endpoint(request.endpoint, cause, false);
        }
        if !numbered {
            return self.retire(&mut packet.request, Err(cause.error()));
        }
        if !request.flags.contains(Flags::ORPHAN) {
            self.orphan(&mut packet.request, Parting::Cancel);
        }
        self.park(packet, false);
    }

    /// Ends a request that is neither in a slot nor parked.
    pub(super) fn retire(&mut self, request: &mut Request, status: Status) {
        self.background -= usize::from(request.flags.contains(Flags::BACKGROUND));
        self.leave_connection(request);
        if !request.flags.contains(Flags::ORPHAN) {
            let abandoned = request.flags.contains(Flags::ABANDONED);
            let status = if abandoned { Err(self.endpoints[request.endpoint.index()].error) } else { status };
            self.end_operation(request, status);
        }
    }

    #[inline(always)]
    fn leave_connection(&mut self, request: &Request) {
        self.tx.release(request.buffer);
        let connection = &mut self.connections[request.connection as usize];
        connection.outstanding[request.lane as usize] -= 1;
        if connection.watched {
            self.follow_completion(request.connection, request.lane);
        }
    }
}
