//! Flush and fence.

use std::collections::VecDeque;

use super::admission::{self, Refusal};
use super::agenda::Event;
use super::endpoint::{EndpointId, Flags, Parting};
use super::fault::{Error, Status};
use super::nic::Nic;
use super::{Core, Token};

/// The answer to a flush.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Flushed {
    /// Nothing is outstanding.
    Done,
    /// The completion fires when all that is now outstanding has ended.
    InProgress,
}

/// Waits for the operations that an endpoint started since its previous flush.
struct Marker {
    remaining: u32,
    completion: Token,
    status: Status,
}

/// An endpoint's flushes, oldest first. Completions come in any order, so each operation carries
/// the number of flushes before it.
#[derive(Default)]
pub(super) struct Flushes {
    markers: VecDeque<Marker>,
    /// Operations that the markers wait for.
    covered: u32,
}

impl Flushes {
    /// Makes each flush so far end with `error`.
    pub fn fail(&mut self, error: Error) {
        for marker in &mut self.markers {
            marker.status = marker.status.and(Err(error));
        }
    }

    /// Counts the end of an operation after which `age` flushes have started. Returns whether it was
    /// the last of its marker.
    #[inline(always)]
    fn count(&mut self, age: u32) -> bool {
        let Some(marker) = self.markers.get_mut(self.markers.len() - age as usize) else { return false };
        marker.remaining -= 1;
        self.covered -= 1;
        marker.remaining == 0
    }

    fn pop_finished(&mut self) -> Option<Marker> {
        if self.markers.front()?.remaining == 0 { self.markers.pop_front() } else { None }
    }
}

impl<N: Nic> Core<N> {
    /// Flushes an endpoint.
    pub fn flush(&mut self, id: EndpointId, completion: Option<Token>) -> Result<Flushed, Refusal> {
        let endpoint = &mut self.endpoints[id.index()];
        if endpoint.flags.would_overtake() {
            return Err(Refusal::NoResource);
        }
        endpoint.flags.spend();
        let status = endpoint.status();
        if endpoint.is_idle() {
            return status.map(|()| Flushed::Done).map_err(Refusal::Failed);
        }
        self.complete_after_outstanding(id, completion, status);
        Ok(Flushed::InProgress)
    }

    /// Cancels an endpoint's operations. It is done once the device has let go of their memory.
    pub fn cancel(&mut self, id: EndpointId, completion: Option<Token>) -> Flushed {
        self.leave_bundle(id);
        self.abandon(id, Parting::Cancel);
        if self.endpoints[id.index()].is_idle() {
            return Flushed::Done;
        }
        self.complete_after_outstanding(id, completion, Ok(()));
        Flushed::InProgress
    }

    /// Fires `completion` from progress, once the endpoint's operations so far have ended.
    pub(super) fn complete_after_outstanding(
        &mut self,
        id: EndpointId,
        completion: Option<Token>,
        status: Status,
    ) {
        let Some(completion) = completion else { return };
        let endpoint = &mut self.endpoints[id.index()];
        let outstanding = endpoint.outstanding;
        if outstanding == 0 {
            return self.push_event(Event::Complete(id, completion, status));
        }
        endpoint.epoch = endpoint.epoch.wrapping_add(1);
        endpoint.watched = true;
        let flushes = &mut endpoint.queues().flushes;
        flushes.markers.push_back(Marker { remaining: outstanding - flushes.covered, completion, status });
        flushes.covered = outstanding;
    }

    /// Counts the end of an operation that started in `epoch`.
    #[inline(always)]
    pub(super) fn count_completion(&mut self, id: EndpointId, epoch: u32) {
        let endpoint = &mut self.endpoints[id.index()];
        endpoint.outstanding -= 1;
        if endpoint.watched {
            let age = endpoint.epoch.wrapping_sub(epoch);
            let finished = endpoint.queues.as_mut().is_some_and(|queues| queues.flushes.count(age));
            if finished || endpoint.outstanding == 0 {
                self.advance_watchers(id);
            }
        }
    }

    #[inline(never)]
    fn advance_watchers(&mut self, id: EndpointId) {
        while let Some(queues) = &mut self.endpoints[id.index()].queues
            && let Some(marker) = queues.flushes.pop_finished()
        {
            self.push_event(Event::Complete(id, marker.completion, marker.status));
        }
        let endpoint = &mut self.endpoints[id.index()];
        let unfenced = endpoint.outstanding == 0 && endpoint.flags.contains(Flags::FENCED);
        if unfenced {
            endpoint.flags.remove(Flags::FENCED);
        }
        let flushing = endpoint.queues.as_ref().is_some_and(|queues| !queues.flushes.markers.is_empty());
        endpoint.watched = flushing || endpoint.flags.contains(Flags::FENCED);
        if unfenced {
            self.schedule(id);
        }
    }

    /// Holds back the endpoint's later operations until its earlier ones, pending ones too, have
    /// completed.
    pub fn fence(&mut self, id: EndpointId) {
        self.fence_outstanding(id);
        self.queue_fence(id);
    }

    /// The same for the operations that have started.
    pub(super) fn fence_outstanding(&mut self, id: EndpointId) {
        self.leave_bundle(id);
        let endpoint = &mut self.endpoints[id.index()];
        if endpoint.outstanding > 0 {
            endpoint.flags.insert(Flags::FENCED);
            endpoint.watched = true;
        }
    }

    /// Holds back all later operations until all that have started have completed, and until the
    /// pending ones of their own endpoint have.
    pub fn fence_all(&mut self) {
        self.seal_bundle();
        if self.backlogged > 0 {
            (0..self.endpoints.capacity() as u32).for_each(|index| self.queue_fence(EndpointId(index)));
        }
        if self.unflushed() > 0 {
            self.fenced = true;
            self.reserve = usize::MAX;
        }
    }

    /// Whether an interface fence still holds, lifting it if not.
    pub(super) fn fence_holds(&mut self) -> bool {
        if self.fenced && self.unflushed() == 0 {
            self.fenced = false;
            self.reserve = admission::reserve(&self.settings);
        }
        self.fenced
    }

    /// Whether every operation, pending request and callback has run its course.
    pub fn is_flushed(&self) -> bool {
        self.unflushed() == 0 && self.backlogged == 0 && self.shared.agenda.events().is_empty()
    }

    fn unflushed(&self) -> usize {
        self.shared.slots.requests() + self.parked - self.background
    }
}
