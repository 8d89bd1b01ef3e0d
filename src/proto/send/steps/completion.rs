//! Send queue completions.

use efa_io::cq::status;
use efa_io::wqe::Wqe;

use super::ending::Parting;
use crate::proto::fault::{self, Cause};
use crate::proto::ids::Token;
use crate::proto::nic::{Entry, Nic};
use crate::proto::pool::NO_BUFFER;
use crate::proto::request::{Claim, Request, Track};
use crate::proto::send::Sender;
use crate::proto::send::backlog::{Setback, Waiting};
use crate::proto::send::connection::Phase;
use crate::proto::send::operation::{Completed, Fetched};
use crate::proto::shared::Shared;
use crate::proto::slots::Slot;
use crate::proto::wire::{Header, Kind};

impl<N: Nic> Sender<N> {
    /// Ends an ordinary request that has succeeded, if nothing else waits for that. Gives its token.
    #[inline(always)]
    pub fn try_complete(&mut self, io: &mut Shared<N>, slot: Slot) -> Option<Option<Token>> {
        io.slots.release_if(slot, |request| {
            let request = Some(request).filter(|request| request.claim == Claim::Awaited)?;
            let endpoint = self.endpoints.get_mut(request.endpoint).filter(|it| !it.is_watched())?;
            let connection = self.connections.get_mut(request.connection).filter(|it| !it.is_watched())?;
            endpoint.end_unwatched();
            connection.window().end(request.track);
            self.buffers.release(request.buffer);
            Some(request.completion)
        })
    }

    /// Handles the completion of any request, whose slot has just been released.
    #[inline(always)]
    pub fn handle_completion(
        &mut self,
        io: &mut Shared<N>,
        slot: Slot,
        mut request: Request,
        code: u8,
    ) -> Completed {
        if code != status::OK || !matches!(request.claim, Claim::Awaited | Claim::Fetch) {
            self.handle_special_completion(io, slot, request, code);
            return Completed::default();
        }
        // The buffer of a fetch is released once the host has unpacked it.
        let fetched = (request.claim == Claim::Fetch).then(|| Fetched {
            fetch: self.fetches[usize::from(slot)],
            buffer: std::mem::replace(&mut request.buffer, NO_BUFFER),
        });
        self.leave_connection(io, &request);
        self.leave_endpoint(io, request.endpoint, request.epoch);
        Completed { fetched, token: request.completion }
    }

    #[inline(never)]
    fn handle_special_completion(&mut self, io: &mut Shared<N>, slot: Slot, request: Request, code: u8) {
        if code == status::OK {
            return self.retire(io, request, Ok(()));
        }
        let mut packet = Waiting { request, entry: *io.slots.entry(slot) };
        let (cause, numbered) = (Cause::Completion(code), request.track != Track::Rdma);
        if code == status::REMOTE_NOT_READY && numbered {
            return self.park(io, packet, Setback::NotReady);
        }
        if !(request.touches_memory() && fault::blames_request(code)) {
            self.fail_connection(io, request.connection, cause);
            return self.retire(io, request, Err(cause.error()));
        }
        // The host may release memory under an operation that it has given up.
        if matches!(request.claim, Claim::Awaited | Claim::Fetch) {
            self.fail_endpoint(io, request.endpoint, cause, false);
        }
        if !numbered {
            return self.retire(io, request, Err(cause.error()));
        }
        if request.is_claimed() {
            self.orphan(io, &mut packet.request, Parting::Cancel);
        }
        self.park(io, packet, Setback::Rebuilt);
    }

    /// Keeps a packet for another try, or drops it if the connection has failed.
    fn park(&mut self, io: &mut Shared<N>, mut packet: Waiting<Entry<N>>, why: Setback) {
        let id = packet.request.connection;
        let closes = Header(packet.entry.immediate()).kind() == Some(Kind::Close);
        if self.connections[id].phase() == Phase::Ended && !closes {
            return self.retire(io, packet.request, Ok(()));
        }
        if packet.request.claim == Claim::Abandoned {
            self.orphan(io, &mut packet.request, Parting::Cancel);
        }
        if !packet.request.is_claimed() {
            self.let_go_of_memory(&mut packet);
        }
        let connection = &mut self.connections[id];
        connection.change_backlog(|backlog| backlog.park(io, &mut self.ledger, packet, why));
        // The slot that came back may be all that its RDMA was waiting for.
        if why == Setback::Rebuilt || connection.backlog().overflow().is_some() {
            connection.queue_chore(&mut io.agenda);
        }
        self.scheduler.make_runnable(io, connection);
    }

    /// The data that the host is unpacking.
    pub fn fetched_bytes(&mut self, fetched: Fetched) -> &[u8] {
        &self.buffers.bytes(fetched.buffer, 0)[..fetched.fetch.length]
    }

    /// The host has unpacked it.
    pub fn release_fetched(&mut self, fetched: Fetched) {
        self.buffers.release(fetched.buffer);
    }
}
