//! Send queue completions.

use efa_io::cq::{self, status};

use super::buffers::NO_BUFFER;
use super::endpoint::Parting;
use super::fault::{self, Cause, Status};
use super::nic::Nic;
use super::request::{Flags, Lane, Posted, Request, Slot};
use super::rma::Fetched;
use super::{Core, Token};

/// What the host does for a completion.
#[derive(Clone, Copy, Debug)]
pub(super) enum Completed {
    /// Fires this, if any, with success.
    Operation(Option<Token>),
    /// Unpacks the buffer, releases it, and then fires the completion.
    Fetch(Fetched, Option<Token>),
}

impl<N: Nic> Core<N> {
    #[inline(always)]
    pub(super) fn handle_send_completion(&mut self, completion: cq::Entry) -> Completed {
        let slot = completion.req_id;
        let ordinary = |posted: &Posted<_>| Flags::ORDINARY.contains(posted.request.flags);
        if completion.status == status::OK
            && self.requests.slots.get(usize::from(slot)).is_some_and(ordinary)
            && let Some(request) = self.requests.release(slot)
        {
            self.leave_connection(&request);
            self.count_completion(request.endpoint, request.epoch);
            return Completed::Operation(request.completion);
        }
        self.handle_special_completion(slot, completion.status)
    }

    #[inline(never)]
    fn handle_special_completion(&mut self, slot: Slot, code: u8) -> Completed {
        match self.requests.release(slot) {
            None => self.counters.dropped.add(1),
            Some(request) if request.flags.contains(Flags::REPLY) => self.handle_reply_completion(slot, code),
            Some(request) if code != status::OK => {
                self.handle_error(
                    Posted { request, entry: self.requests.slots[usize::from(slot)].entry },
                    code,
                );
            }
            Some(request) if request.flags == Flags::FETCH => {
                self.leave_connection(&Request { buffer: NO_BUFFER, ..request });
                self.count_completion(request.endpoint, request.epoch);
                let fetch = self.requests.fetches[usize::from(slot)];
                return Completed::Fetch(Fetched { fetch, buffer: request.buffer }, request.completion);
            }
            Some(mut request) => self.retire(&mut request, Ok(())),
        }
        Completed::Operation(None)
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
