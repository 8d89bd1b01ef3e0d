//! One endpoint: its operations, flushes and fence, and its pending requests.

use std::collections::VecDeque;

use super::call::Call;
use super::flush::Flushes;
use super::line::{Line, Ticket};
use super::operation::Need;
use crate::proto::agenda::Agenda;
use crate::proto::fault::{Cause, Error, Status};
use crate::proto::ids::{ConnectionId, EndpointId, Token};
use crate::proto::request::{Claim, Request, Track};
use crate::proto::shared::Doorbell;

/// Stands for a fence among pending requests. It is the first only while the request before it runs.
const FENCE: Token = Token::MAX;

bitflags::bitflags! {
    /// Any of these sends an endpoint's operations through full admission.
    #[derive(Clone, Copy, Debug, PartialEq, Eq)]
    struct Flags: u8 {
        /// It has pending requests.
        const PENDING = 1 << 0;
        /// One of its pending requests is running.
        const TURN = 1 << 1;
        /// That request has started an operation.
        const SPENT = 1 << 2;
        /// Nothing may start until its operations have completed.
        const FENCED = 1 << 3;
        const FAILED = 1 << 4;
    }
}

/// A failure that the host has yet to be told of. The fields are those of a [`crate::proto::Failure`].
#[derive(Clone, Copy)]
pub struct Untold {
    pub cause: Cause,
    pub repeat: bool,
    pub was_idle: bool,
}

pub struct Endpoint {
    connection: ConnectionId,
    /// Operations that have not completed.
    outstanding: u32,
    /// How many flushes it has started.
    epoch: u32,
    flags: Flags,
    /// A flush or a fence waits for its completions.
    watched: bool,
    /// What the last refused operation needed.
    wants: Need,
    /// The status of its abandoned operations.
    error: Error,
    /// Its place among its connection's endpoints.
    position: u32,
    untold: Option<Untold>,
    /// Boxed, to keep an endpoint that never waits small.
    queues: Option<Box<Queues>>,
    /// The host's own name for it.
    context: usize,
}

#[derive(Default)]
struct Queues {
    pending: VecDeque<Token>,
    /// Its place in its connection's line.
    ticket: Option<Ticket>,
    /// How many fences the interface had seen when the last pending request came.
    fences_seen: u32,
    flushes: Flushes,
    calls: VecDeque<Call>,
}

/// What it is, and how it stands.
impl Endpoint {
    pub fn new(connection: ConnectionId, position: u32, context: usize) -> Self {
        Self {
            connection,
            outstanding: 0,
            epoch: 0,
            flags: Flags::empty(),
            watched: false,
            wants: Need::ANY,
            error: Error::Canceled,
            position,
            untold: None,
            queues: None,
            context,
        }
    }

    #[inline(always)]
    pub fn connection(&self) -> ConnectionId {
        self.connection
    }

    pub fn context(&self) -> usize {
        self.context
    }

    pub fn position(&self) -> u32 {
        self.position
    }

    pub fn move_to(&mut self, position: u32) {
        self.position = position;
    }

    /// Whether nothing of its own is in the way of an operation.
    #[inline(always)]
    pub fn is_clear(&self) -> bool {
        self.flags.is_empty()
    }

    pub fn has_failed(&self) -> bool {
        self.flags.contains(Flags::FAILED)
    }

    /// What its operations are refused with. They only wait until the host knows of the failure,
    /// since a host need not expect an error before its error callback.
    pub fn status(&self) -> Status {
        if self.has_failed() && self.untold.is_none() { Err(self.error) } else { Ok(()) }
    }

    /// How its abandoned operations end.
    pub fn error(&self) -> Error {
        self.error
    }

    /// For the scheduler alone, which counts the working endpoints that have pending requests.
    pub(super) fn set_failed(&mut self, cause: Cause, repeat: bool) {
        self.flags.insert(Flags::FAILED);
        let was_idle =
            matches!(cause, Cause::Completion(_) | Cause::Timeout { .. }) && !self.has_operations();
        (self.error, self.untold) = (cause.error(), Some(Untold { cause, repeat, was_idle }));
    }

    pub fn take_untold(&mut self) -> Option<Untold> {
        self.untold.take().map(|untold| Untold { was_idle: untold.was_idle && !self.has_pending(), ..untold })
    }

    #[inline(always)]
    pub fn queue_call(&mut self, agenda: &mut Agenda, id: EndpointId, call: Call) {
        self.queues().calls.push_back(call);
        agenda.push_caller(id);
    }

    #[inline(always)]
    pub fn take_call(&mut self) -> Option<Call> {
        self.queues.as_mut()?.calls.pop_front()
    }

    #[inline(always)]
    fn queues(&mut self) -> &mut Queues {
        #[cold]
        #[inline(never)]
        fn empty() -> Box<Queues> {
            Box::default()
        }
        self.queues.get_or_insert_with(empty)
    }
}

/// Its operations, and what waits for them.
impl Endpoint {
    /// Counts a new operation, and returns its request.
    #[inline(always)]
    pub fn start(&mut self, id: EndpointId, track: Track) -> Request {
        self.outstanding += 1;
        self.spend();
        Request { endpoint: id, epoch: self.epoch, ..Request::bare(self.connection, track, Claim::Awaited) }
    }

    pub fn has_operations(&self) -> bool {
        self.outstanding > 0
    }

    /// Whether its operations have ended, and their callbacks have run.
    pub fn is_idle(&self) -> bool {
        !self.has_operations()
            && self.untold.is_none()
            && self.queues.as_ref().is_none_or(|it| it.calls.is_empty())
    }

    #[inline(always)]
    pub fn is_watched(&self) -> bool {
        self.watched
    }

    /// Counts the end of an operation while it is not watched.
    #[inline(always)]
    pub fn end_unwatched(&mut self) {
        debug_assert!(!self.has_watchers());
        self.outstanding -= 1;
    }

    /// The same if only flushes wait, and at most one callback comes of it, with none ahead. Gives that.
    #[inline(always)]
    pub fn try_end_flushed(&mut self, request: &Request) -> Option<Option<Token>> {
        let queues = self.queues.as_mut().filter(|_| self.flags.is_empty())?;
        let age = self.epoch.wrapping_sub(request.epoch);
        let token = if !queues.flushes.would_finish(age) {
            queues.flushes.count(age);
            request.completion
        } else if request.completion.is_none() && queues.calls.is_empty() {
            let flush = queues.flushes.finish_sole()?;
            self.watched = false;
            Some(flush)
        } else {
            return None;
        };
        self.outstanding -= 1;
        Some(token)
    }

    /// Counts the end of an operation that started in `epoch`. Returns whether that lifts a fence.
    #[inline(always)]
    pub fn end(&mut self, agenda: &mut Agenda, id: EndpointId, epoch: u32) -> bool {
        self.outstanding -= 1;
        if !self.watched {
            return false;
        }
        let age = self.epoch.wrapping_sub(epoch);
        let ends_flush = self.queues.as_mut().is_some_and(|queues| queues.flushes.count(age));
        (ends_flush || self.outstanding == 0) && self.end_waits(agenda, id)
    }

    #[inline(never)]
    fn end_waits(&mut self, agenda: &mut Agenda, id: EndpointId) -> bool {
        while let Some((token, status)) =
            self.queues.as_mut().and_then(|queues| queues.flushes.pop_finished())
        {
            self.queue_call(agenda, id, Call::Complete(token, status));
        }
        let lifted = self.outstanding == 0 && self.is_fenced();
        self.flags.set(Flags::FENCED, self.is_fenced() && !lifted);
        self.watched = self.has_watchers();
        lifted
    }

    fn has_watchers(&self) -> bool {
        self.is_fenced() || self.queues.as_ref().is_some_and(|queues| !queues.flushes.is_empty())
    }

    /// Fires `completion` from progress, once its operations so far have ended.
    pub fn complete_after_outstanding(
        &mut self,
        agenda: &mut Agenda,
        id: EndpointId,
        completion: Option<Token>,
        status: Status,
    ) {
        let (Some(completion), outstanding) = (completion, self.outstanding) else { return };
        if outstanding == 0 {
            return self.queue_call(agenda, id, Call::Complete(completion, status));
        }
        self.epoch = self.epoch.wrapping_add(1);
        self.watched = true;
        self.queues().flushes.push(outstanding, completion, status);
    }

    /// Makes each flush so far end as its abandoned operations do.
    pub fn fail_flushes(&mut self) {
        if let Some(queues) = &mut self.queues {
            queues.flushes.fail(self.error);
        }
    }

    pub fn is_fenced(&self) -> bool {
        self.flags.contains(Flags::FENCED)
    }

    /// Holds back later operations until those that have started have completed.
    pub fn fence_outstanding(&mut self) {
        if self.has_operations() {
            self.flags.insert(Flags::FENCED);
            self.watched = true;
        }
    }
}

/// Its pending requests. Only the scheduler adds and removes them.
impl Endpoint {
    #[inline(always)]
    pub fn has_pending(&self) -> bool {
        self.flags.contains(Flags::PENDING)
    }

    /// Whether it has pending requests that may yet run.
    #[inline(always)]
    pub fn is_backlogged(&self) -> bool {
        self.flags & (Flags::PENDING | Flags::FAILED) == Flags::PENDING
    }

    /// Whether one of its pending requests is running.
    #[inline(always)]
    pub fn has_turn(&self) -> bool {
        self.flags.contains(Flags::TURN)
    }

    /// Whether that is so, and nothing else of its own is in the way.
    #[inline(always)]
    pub fn is_clear_in_turn(&self) -> bool {
        self.flags - Flags::PENDING == Flags::TURN
    }

    /// In its turn, entries share the doorbell at the end of dispatch.
    #[inline(always)]
    pub fn doorbell(&self) -> Doorbell {
        if self.has_turn() { Doorbell::Later } else { Doorbell::Now }
    }

    /// Whether a new operation would pass pending requests.
    ///
    /// The running request may start one. A second may come from its completion callback, so that
    /// is refused; if it is the request's own, the request runs again at once.
    #[inline(always)]
    pub fn would_overtake(&self) -> bool {
        self.has_pending() && self.flags & (Flags::TURN | Flags::SPENT) != Flags::TURN
    }

    /// Notes that an operation starts.
    #[inline(always)]
    pub fn spend(&mut self) {
        if self.has_turn() {
            self.flags.insert(Flags::SPENT);
        }
    }

    #[inline(always)]
    pub fn has_spent(&self) -> bool {
        self.flags.contains(Flags::SPENT)
    }

    pub fn wants(&self) -> Need {
        self.wants
    }

    pub fn note_refusal(&mut self, need: Need) {
        self.wants = need;
    }

    /// Puts a fence behind the pending requests, if there are some.
    pub fn queue_fence(&mut self) {
        if self.would_overtake() && self.queues().pending.back() != Some(&FENCE) {
            self.queues().pending.push_back(FENCE);
        }
    }

    /// `fences` is how many the interface has seen, here and below. One that came since the last
    /// request goes behind that one now, which spares each fence a visit to every endpoint.
    #[inline(always)]
    pub(super) fn push_pending(&mut self, request: Token, fences: u32) {
        let follows_another = self.flags.intersects(Flags::PENDING | Flags::TURN);
        let queues = self.queues();
        if std::mem::replace(&mut queues.fences_seen, fences) != fences
            && follows_another
            && queues.pending.back() != Some(&FENCE)
        {
            queues.pending.push_back(FENCE);
        }
        queues.pending.push_back(request);
        self.flags.insert(Flags::PENDING);
    }

    pub(super) fn put_back(&mut self, request: Token) {
        self.queues().pending.push_front(request);
        self.flags.insert(Flags::PENDING);
    }

    /// Unlinks the next request, since running it may free it or queue it elsewhere.
    #[inline(always)]
    pub(super) fn next_request(&mut self) -> Option<Token> {
        self.wants = Need::ANY;
        self.flags.remove(Flags::SPENT);
        self.pop_pending()
    }

    /// Whether a fence follows the request that has just run.
    #[inline(always)]
    pub(super) fn is_fence_next(&self, fences: u32) -> bool {
        self.queues
            .as_ref()
            .is_some_and(|it| it.pending.front().map_or(it.fences_seen != fences, |&next| next == FENCE))
    }

    /// Raises that fence.
    pub(super) fn raise_fence(&mut self) {
        self.pop_pending();
        self.fence_outstanding();
    }

    #[inline(always)]
    fn pop_pending(&mut self) -> Option<Token> {
        let pending = &mut self.queues.as_mut()?.pending;
        let request = pending.pop_front()?;
        if pending.is_empty() {
            self.flags.remove(Flags::PENDING);
        }
        Some(request)
    }

    /// Takes all, oldest first. A fence among or behind them is raised.
    pub(super) fn take_pending(&mut self, fences: u32) -> VecDeque<Token> {
        let Some(queues) = self.queues.as_mut().filter(|it| !it.pending.is_empty()) else {
            return VecDeque::new();
        };
        let mut pending = std::mem::take(&mut queues.pending);
        if queues.fences_seen != fences || pending.contains(&FENCE) {
            pending.retain(|&request| request != FENCE);
            self.fence_outstanding();
        }
        self.flags.remove(Flags::PENDING);
        pending
    }

    /// Joins its connection's line, if it has requests that wait for a turn. Returns whether it does.
    pub(super) fn join_line(&mut self, id: EndpointId, line: &mut Line) -> bool {
        let joins = self.has_pending() && !self.has_turn() && self.queues().ticket.is_none();
        if joins {
            self.queues().ticket = Some(line.push(id));
        }
        joins
    }

    pub(super) fn leave_line(&mut self, line: &mut Line) {
        if let Some(ticket) = self.queues.as_mut().and_then(|queues| queues.ticket.take()) {
            line.remove(ticket);
        }
    }

    pub(super) fn set_turn(&mut self, has_turn: bool) {
        self.flags.set(Flags::TURN, has_turn);
        self.flags.remove(Flags::SPENT);
    }

    /// Takes what the rest of the sender knows of it. Returns how many requests are pending.
    #[cfg(test)]
    pub fn assert_consistent(
        &self,
        id: EndpointId,
        operations: usize,
        agenda: &Agenda,
        line: &Line,
    ) -> usize {
        assert_eq!((self.outstanding as usize, self.watched), (operations, self.has_watchers()));
        let calls = self.queues.as_ref().map_or(0, |queues| queues.calls.len());
        assert!(calls <= agenda.callers().iter().filter(|&&caller| caller == id).count());
        let ticket = self.queues.as_ref().and_then(|queues| queues.ticket);
        let listed = ticket.inspect(|&ticket| assert_eq!(line.holder(ticket), Some(id))).is_some();
        assert!(!self.is_backlogged() || listed || self.is_fenced(), "pending requests are forgotten");
        let pending =
            self.queues.iter().inspect(|it| it.flushes.assert_consistent()).flat_map(|it| &it.pending);
        let pending = pending.filter(|&&request| request != FENCE).count();
        assert_eq!(self.has_pending(), pending > 0);
        pending
    }
}
