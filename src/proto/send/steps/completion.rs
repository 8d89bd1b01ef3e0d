//! Send queue completions.

use efa_io::cq::status;
use efa_io::wqe::Wqe;

use super::ending::Parting;
use crate::proto::fault::{self, Cause, Status};
use crate::proto::ids::Token;
use crate::proto::nic::{Entry, Nic};
use crate::proto::pool::NO_BUFFER;
use crate::proto::request::{Claim, Request, Track};
use crate::proto::send::Sender;
use crate::proto::send::backlog::{Setback, Waiting};
use crate::proto::send::call::Call;
use crate::proto::send::connection::Phase;
use crate::proto::send::operation::{Completed, Fetched};
use crate::proto::shared::Shared;
use crate::proto::slots::Slot;
use crate::proto::wire::{Header, Kind};

impl<N: Nic> Sender<N> {
    /// Ends an ordinary request that has succeeded, if nothing else waits for that, or with `FLUSHED` only
    /// flushes do. Gives its token, or that of a flush.
    #[inline(always)]
    pub fn try_complete<const FLUSHED: bool>(
        &mut self,
        io: &mut Shared<N>,
        slot: Slot,
    ) -> Option<Option<Token>> {
        io.slots.release_if(slot, |request| {
            let request = Some(request).filter(|request| request.claim == Claim::Awaited)?;
            let endpoint =
                self.endpoints.get_mut(request.endpoint).filter(|it| it.is_watched() == FLUSHED)?;
            let connection = self.connections.get_mut(request.connection).filter(|it| !it.is_watched())?;
            let token = if FLUSHED {
                endpoint.try_end_flushed(request)?
            } else {
                endpoint.end_unwatched();
                request.completion
            };
            connection.window().end(request.track);
            self.buffers.release(request.buffer);
            Some(token)
        })
    }

    /// Handles the success of any request, whose slot has just been released.
    #[inline(always)]
    pub fn handle_completion(&mut self, io: &mut Shared<N>, slot: Slot, mut request: Request) -> Completed {
        if !matches!(request.claim, Claim::Awaited | Claim::Fetch) {
            self.queue_completion(io, slot, request, status::OK);
            return Completed::default();
        }
        let fetched = self.take_fetched(slot, &mut request);
        self.leave_connection(io, &request);
        self.leave_endpoint(io, request.endpoint, request.epoch);
        Completed { fetched, token: request.completion }
    }

    /// The buffer of a fetch is released once the host has unpacked it.
    #[inline(always)]
    fn take_fetched(&self, slot: Slot, request: &mut Request) -> Option<Fetched> {
        (request.claim == Claim::Fetch).then(|| Fetched {
            fetch: self.fetches[usize::from(slot)],
            buffer: std::mem::replace(&mut request.buffer, NO_BUFFER),
        })
    }

    /// Handles any completion, and leaves all calls into the host on the agenda.
    #[inline(never)]
    pub fn queue_completion(&mut self, io: &mut Shared<N>, slot: Slot, mut request: Request, code: u8) {
        if code == status::OK {
            if let Some(fetched) = self.take_fetched(slot, &mut request) {
                self.endpoints[request.endpoint].queue_call(
                    &mut io.agenda,
                    request.endpoint,
                    Call::Unpack(fetched),
                );
            }
            return self.retire_posted(io, slot, request, Ok(()));
        }
        let (mut packet, numbered) =
            (Waiting { request, entry: *io.slots.entry(slot) }, request.track != Track::Rdma);
        if code == status::REMOTE_NOT_READY && numbered {
            return self.park(io, packet, Setback::NotReady);
        }
        let cause = Cause::of_completion(code, self.connections[request.connection].has_had_answer());
        if !(request.touches_memory() && fault::blames_request(code)) {
            self.fail_connection(io, request.connection, cause);
            return self.retire_posted(io, slot, request, Err(cause.error()));
        }
        if !numbered {
            return self.fail_rdma(io, slot, request, cause);
        }
        if request.is_claimed() {
            self.blame(io, &request, cause);
            self.orphan(io, &mut packet.request, Parting::Cancel);
        }
        self.park(io, packet, Setback::Passing);
    }

    /// Handles a request that the device flushed as it stopped the queue pair. It may or may not have
    /// arrived. A packet goes again, since its receiver drops a duplicate.
    pub fn handle_interruption(&mut self, io: &mut Shared<N>, slot: Slot, request: Request) {
        if io.is_stopped {
            self.retire_posted(io, slot, request, Err(Cause::Stopped.error()));
        } else if request.track == Track::Rdma {
            self.fail_rdma(io, slot, request, Cause::Interrupted);
        } else {
            self.park(io, Waiting { request, entry: *io.slots.entry(slot) }, Setback::Passing);
        }
    }

    fn fail_rdma(&mut self, io: &mut Shared<N>, slot: Slot, request: Request, cause: Cause) {
        self.blame(io, &request, cause);
        self.retire_posted(io, slot, request, Err(cause.error()));
    }

    /// Fails the request's endpoint, unless that has given it up and so may have released its memory.
    fn blame(&mut self, io: &mut Shared<N>, request: &Request, cause: Cause) {
        if request.is_claimed() && request.claim != Claim::Abandoned {
            self.fail_endpoint(io, request.endpoint, cause, false);
        }
    }

    /// Ends the request that was in `slot`, with all the transfers that shared it.
    fn retire_posted(&mut self, io: &mut Shared<N>, slot: Slot, request: Request, status: Status) {
        if request.track == Track::Rdma && request.zero_copy {
            let (id, status) = (request.endpoint, self.outcome(&request, status));
            self.spans.take(slot, |token| {
                self.endpoints[id].queue_call(&mut io.agenda, id, Call::Complete(token, status))
            });
        }
        self.retire(io, request, status);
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
        let mut parked = self.copy_out(packet);
        if parked.packet.request.zero_copy && !parked.packet.request.is_claimed() {
            parked = self.without_memory(parked.packet);
        }
        let connection = &mut self.connections[id];
        connection.change_backlog(|backlog| backlog.park(io, &mut self.ledger, parked, why));
        // The slot that came back may be all that its RDMA was waiting for.
        if why == Setback::Passing || connection.backlog().overflow().is_some() {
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
