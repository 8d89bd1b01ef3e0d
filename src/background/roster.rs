//! The interfaces in the thread's care, and when each is due for a look or a visit.

use std::os::fd::BorrowedFd;
use std::time::{Duration, Instant};

use rustix::event::epoll::{self, EventData, EventFlags};
use slab::Slab;

use super::lock::BiasedLock;
use crate::efa::Alarm;

/// Pause between looks at an interface whose owner is about. Two pass before it counts as left.
pub const LOOK_PERIOD: Duration = Duration::from_millis(9);
/// How long before a look an owner may take it instead.
const LEAD: Duration = Duration::from_millis(3);
/// The first pause before a visit is tried again.
const SHORTEST_PAUSE: Duration = Duration::from_micros(25);

/// An interface, as the thread sees it.
pub trait Ward: Sync {
    fn lock(&self) -> &BiasedLock;

    /// What the thread can do for it, unless it is to keep off.
    fn care(&self) -> Option<Care<'_>>;

    /// Gives back what has long been unused, which needs no lock. Returns how soon to call again.
    fn tidy(&self) -> Option<Duration>;

    /// Does what needs no callback, sets the alarm for what comes next, and arms the channel.
    ///
    /// # Safety
    /// The caller is within [`BiasedLock::visit`] on its lock.
    unsafe fn visit(&self);
}

/// What calls the thread to a ward.
#[derive(Clone, Copy)]
pub struct Care<'a> {
    pub alarm: &'a Alarm,
    /// Readable when a completion may have come.
    pub channel: BorrowedFd<'a>,
}

/// Why the thread turns to a ward.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Call {
    Look,
    Alarm,
    Channel,
}

impl Call {
    fn data(self, key: usize) -> EventData {
        EventData::new_u64((key as u64) << 1 | u64::from(self == Self::Alarm))
    }

    pub fn decode(data: EventData) -> (Self, usize) {
        (if data.u64() & 1 == 1 { Self::Alarm } else { Self::Channel }, (data.u64() >> 1) as usize)
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum State {
    /// The thread looks from time to time whether the owner still calls progress.
    Attended,
    /// The thread does the work, until the owner's next call.
    Left,
}

struct Member {
    ward: &'static dyn Ward,
    state: State,
    pause: Duration,
    /// How often the owner had called progress at the last look.
    polls: u64,
}

pub struct Roster {
    members: Slab<Member>,
    next_look: Option<Instant>,
}

impl Roster {
    pub const fn new() -> Self {
        Self { members: Slab::new(), next_look: None }
    }

    /// `poller` is the thread's, if the ward wants care. Returns the ward's key.
    pub fn add(&mut self, ward: &'static dyn Ward, poller: Option<BorrowedFd<'_>>) -> std::io::Result<usize> {
        let place = self.members.vacant_entry();
        if let Some((care, poller)) = ward.care().zip(poller) {
            for timer in care.alarm.descriptors() {
                epoll::add(poller, timer, Call::Alarm.data(place.key()), EventFlags::IN | EventFlags::ET)?;
            }
        }
        let key = place.key();
        place.insert(Member { ward, state: State::Attended, pause: SHORTEST_PAUSE, polls: 0 });
        Ok(key)
    }

    pub fn remove(&mut self, key: usize, poller: Option<BorrowedFd<'_>>) {
        let mut member = self.members.remove(key);
        if let Some((care, poller)) = member.ward.care().zip(poller) {
            member.set_state(State::Attended, key, poller);
            care.alarm.descriptors().into_iter().for_each(|timer| _ = epoll::delete(poller, timer));
        }
        // The alarm for it goes with the thread.
        self.next_look = self.next_look.filter(|_| self.needs_thread());
    }

    pub fn needs_thread(&self) -> bool {
        self.members.iter().any(|(_, member)| member.ward.care().is_some())
    }

    /// Forgets all wards, which stay locked for good.
    pub fn abandon_after_fork(&mut self) {
        self.members.drain().for_each(|member| member.ward.lock().mark_forked());
        self.next_look = None;
    }

    /// Whether the thread has to keep looking.
    fn has_attended(&self) -> bool {
        self.members.iter().any(|(_, member)| {
            member.ward.care().is_some()
                && (member.state == State::Attended || !member.ward.lock().is_contested())
        })
    }

    /// Looks at all wards if that is due, and sets `alarm` for the next look. Returns whether one is needed.
    pub fn look(&mut self, poller: BorrowedFd<'_>, alarm: &Alarm) -> bool {
        let now = Instant::now();
        if self.next_look.take_if(|due| *due <= now).is_some() {
            self.members.iter_mut().for_each(|(key, member)| member.answer(Call::Look, key, poller));
        }
        let is_needed = self.has_attended();
        if is_needed && self.next_look.is_none() {
            self.plan_look(now, alarm);
        }
        is_needed
    }

    /// Takes the next look in the thread's place, if it is near and would find nothing to do. Returns
    /// when to offer that again.
    pub fn look_instead(&mut self, now: Instant, alarm: &Alarm) -> Instant {
        match self.next_look {
            None => now + LEAD,
            Some(due) if now + LEAD < due => due - LEAD,
            Some(_) if self.members.iter().all(|(_, member)| member.is_as_expected()) => {
                self.members.iter_mut().for_each(|(_, member)| _ = member.note_polls());
                self.plan_look(now, alarm) - LEAD
            }
            Some(due) => due,
        }
    }

    fn plan_look(&mut self, now: Instant, alarm: &Alarm) -> Instant {
        alarm.set(Some(LOOK_PERIOD));
        *self.next_look.insert(now + LOOK_PERIOD)
    }

    /// Tidies all wards. Returns how soon one needs that again.
    pub fn tidy(&self) -> Option<Duration> {
        self.members.iter().filter_map(|(_, member)| member.ward.tidy()).min()
    }

    /// The ward may have gone since its descriptor called, and another may have its key.
    pub fn answer(&mut self, call: Call, key: usize, poller: BorrowedFd<'_>) {
        if let Some(member) = self.members.get_mut(key) {
            member.answer(call, key, poller);
        }
    }

    /// One last visit to each, so that nothing that was accepted stays behind.
    pub fn answer_all(&mut self, poller: BorrowedFd<'_>) {
        self.members.iter_mut().for_each(|(key, member)| member.answer(Call::Alarm, key, poller));
    }
}

impl Member {
    /// Whether its owner still polls, or is still away, as its state says.
    fn is_as_expected(&self) -> bool {
        let lock = self.ward.lock();
        self.ward.care().is_none()
            || match self.state {
                State::Attended => lock.polls() != self.polls,
                State::Left => lock.is_contested(),
            }
    }

    /// Returns whether the owner has polled since the last look.
    fn note_polls(&mut self) -> bool {
        let has_polled = std::mem::replace(&mut self.polls, self.ward.lock().polls()) != self.polls;
        if has_polled {
            self.pause = SHORTEST_PAUSE;
        }
        has_polled
    }

    fn answer(&mut self, call: Call, key: usize, poller: BorrowedFd<'_>) {
        let Some(care) = self.ward.care() else { return };
        if !self.ward.lock().is_contested() {
            self.set_state(State::Attended, key, poller);
        }
        let is_due = match call {
            Call::Look => self.state == State::Attended && !self.note_polls(),
            Call::Channel => self.state == State::Left,
            Call::Alarm => true,
        };
        if !is_due {
            return;
        }
        // SAFETY: this is within the visit.
        if self.ward.lock().visit(|| unsafe { self.ward.visit() }).is_some() {
            self.pause = SHORTEST_PAUSE;
            return self.set_state(State::Left, key, poller);
        }
        self.set_state(State::Attended, key, poller);
        // What the alarm is for may outlast the owner's call.
        if call == Call::Alarm {
            care.alarm.set_no_later(self.pause);
            self.pause = (2 * self.pause).min(LOOK_PERIOD);
        }
    }

    /// The channel calls only while the ward is left, so that a worker's own events cost the thread nothing.
    fn set_state(&mut self, state: State, key: usize, poller: BorrowedFd<'_>) {
        if std::mem::replace(&mut self.state, state) == state {
            return;
        }
        let Some(Care { channel, .. }) = self.ward.care() else { return };
        let changed = match state {
            State::Left => epoll::add(poller, channel, Call::Channel.data(key), EventFlags::IN),
            State::Attended => epoll::delete(poller, channel),
        };
        if let Err(error) = changed {
            tracing::warn!(
                "the background thread cannot watch a device: {error}; raise fs.epoll.max_user_watches"
            );
        }
    }
}
