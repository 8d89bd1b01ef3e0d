//! Creates a completion queue, with a channel for events and with senders' addresses where it can.

use std::io;
use std::mem::offset_of;
use std::os::fd::BorrowedFd;
use std::ptr;
use std::sync::Arc;

use rustix::fs::{OFlags, fcntl_setfl};

use super::device::Device;
use super::error::{Fallback, Problem};
use super::owned::Owned;
use super::plan::Plan;
use super::sys::*;
use super::timer::Ticker;

/// What the verbs data path reads from a completion.
const FIELDS: u32 =
    IBV_WC_EX_WITH_BYTE_LEN | IBV_WC_EX_WITH_IMM | IBV_WC_EX_WITH_SRC_QP | IBV_WC_EX_WITH_SLID;

/// An extended completion queue of libefa.
pub(super) struct CompletionQueue {
    // These three are dropped in this order.
    raw: Owned<ibv_cq>,
    events: Events,
    device: Arc<Device>,
    reports_senders: bool,
}

/// What tells a sleeper of completions.
enum Events {
    Channel(Channel),
    Ticker(Ticker),
}

/// A completion channel that does not block.
struct Channel(Owned<ibv_comp_channel>);

impl Channel {
    fn new(device: &Device) -> Result<Self, Problem> {
        let library = device.library();
        // SAFETY: the context is open, and a queue drops its channel after itself and before the device.
        let raw = unsafe {
            Owned::new((library.ibv_create_comp_channel)(device.context()), library.ibv_destroy_comp_channel)
        };
        let channel = Self(raw.map_err(|error| Problem::Call("ibv_create_comp_channel", error))?);
        fcntl_setfl(channel.fd(), OFlags::NONBLOCK).map_err(|error| Problem::Call("fcntl", error.into()))?;
        Ok(channel)
    }

    fn fd(&self) -> BorrowedFd<'_> {
        // SAFETY: the channel keeps its descriptor open until it is destroyed.
        unsafe { BorrowedFd::borrow_raw((*self.0.as_ptr()).fd) }
    }
}

impl CompletionQueue {
    /// Creates one that cannot overflow under `plan`. What the device refuses it goes to `fallbacks`.
    pub fn new(
        device: &Arc<Device>,
        plan: &Plan,
        channel: bool,
        fallbacks: &mut Vec<Fallback>,
    ) -> Result<Self, Problem> {
        // The driver offers senders whatever the firmware can do. They matter more than a channel does.
        let senders = device.info.reports_senders && device.library().efadv_create_cq.is_some();
        let (queue, refusal) = Self::with_best_events(device, plan, channel, senders).or_else(|problem| {
            if !senders {
                return Err(problem);
            }
            fallbacks.push(Fallback::NoSenders(problem));
            Self::with_best_events(device, plan, channel, false)
        })?;
        fallbacks.extend(refusal.map(Fallback::NoChannel));
        Ok(queue)
    }

    /// Gives the queue, and the device's reason if it refused a `channel`.
    fn with_best_events(
        device: &Arc<Device>,
        plan: &Plan,
        channel: bool,
        senders: bool,
    ) -> Result<(Self, Option<Problem>), Problem> {
        let create = |events| Self::with(device, plan, events, senders);
        let refusal = match channel.then(|| Channel::new(device).map(Events::Channel).and_then(create)) {
            // rdma-core 59 keeps the doorbell, which such a queue needs, from the direct data path.
            Some(Ok(queue)) if plan.direct && queue.ring().is_some_and(|ring| ring.doorbell.is_null()) => {
                None
            }
            Some(Ok(queue)) => return Ok((queue, None)),
            Some(Err(problem)) => Some(problem),
            None => None,
        };
        let ticker = Ticker::new().map_err(|error| Problem::Call("timerfd_create", error))?;
        Ok((create(Events::Ticker(ticker))?, refusal))
    }

    fn with(device: &Arc<Device>, plan: &Plan, events: Events, senders: bool) -> Result<Self, Problem> {
        let (library, context) = (device.library(), device.context());
        let (channel, comp_vector) = match &events {
            Events::Channel(channel) => (channel.0.as_ptr(), device.next_vector()),
            Events::Ticker(_) => (ptr::null_mut(), 0),
        };
        let mut attr = ibv_cq_init_attr_ex {
            cqe: plan.completions().min(device.info.max_completions),
            channel,
            comp_vector,
            wc_flags: FIELDS.into(),
            ..Default::default()
        };
        let mut efa = efadv_cq_init_attr { wc_flags: EFADV_WC_EX_WITH_SGID.into(), ..Default::default() };
        let with_senders = library.efadv_create_cq.filter(|_| senders);
        // SAFETY: context and channel are open and are dropped later, and libefa is told its struct's size.
        // An extended queue starts with a plain one, and is destroyed as one.
        let raw = unsafe {
            let created = match (with_senders, create_cq_ex(device)) {
                (Some(create), _) => create(context, &mut attr, &mut efa, size_of_val(&efa) as u32),
                (None, Some(create)) => create(context, &mut attr),
                (None, None) => {
                    return Err(Problem::Call("ibv_create_cq_ex", io::ErrorKind::Unsupported.into()));
                }
            };
            Owned::new(created.cast(), library.ibv_destroy_cq)
        };
        let raw =
            raw.map_err(|error| Problem::of_queue("ibv_create_cq", error, device.info.max_queue_pairs))?;
        Ok(Self { raw, events, device: device.clone(), reports_senders: with_senders.is_some() })
    }

    pub fn as_ptr(&self) -> *mut ibv_cq {
        self.raw.as_ptr()
    }

    /// Whether a completion has the GID of a sender that it gives no address handle for.
    pub fn reports_senders(&self) -> bool {
        self.reports_senders
    }

    /// Describes its ring, if the library can.
    pub fn ring(&self) -> Option<efadv_cq_attr> {
        let (query, mut attr) = (self.device.library().efadv_query_cq?, efadv_cq_attr::default());
        // SAFETY: the queue is live, and the query is told its zeroed struct's size.
        (unsafe { query(self.as_ptr(), &mut attr, size_of_val(&attr) as u32) } == 0).then_some(attr)
    }

    /// The descriptor that is readable, or soon will be, when the queue has had a completion since it was armed.
    pub fn channel(&self) -> BorrowedFd<'_> {
        match &self.events {
            Events::Channel(channel) => channel.fd(),
            Events::Ticker(ticker) => ticker.fd(),
        }
    }

    /// What stands in for the channel, if the device gave none.
    pub fn ticker(&self) -> Option<&Ticker> {
        if let Events::Ticker(ticker) = &self.events { Some(ticker) } else { None }
    }

    /// Reads and acknowledges the events in the channel, if there is one. Returns how many.
    pub fn take_events(&self) -> Option<u32> {
        let Events::Channel(channel) = &self.events else { return None };
        let (library, channel) = (self.device.library(), channel.0.as_ptr());
        let (mut queue, mut context, mut count) = (ptr::null_mut(), ptr::null_mut(), 0);
        // SAFETY: the channel is live and does not block, and only this queue raises events on it.
        unsafe {
            while (library.ibv_get_cq_event)(channel, &mut queue, &mut context) == 0 {
                (library.ibv_ack_cq_events)(self.as_ptr(), 1);
                count += 1;
            }
        }
        Some(count)
    }
}

type CreateCq = unsafe extern "C" fn(*mut ibv_context, *mut ibv_cq_init_attr_ex) -> *mut ibv_cq_ex;

/// `ibv_create_cq_ex`, which is no symbol but a pointer in the struct that ends with the context.
fn create_cq_ex(device: &Device) -> Option<CreateCq> {
    // SAFETY: libibverbs allocates every context as that last field. The struct only ever grows at its
    // start, and has had this pointer since before there was an EFA.
    unsafe {
        (*device.context().byte_sub(offset_of!(verbs_context, context)).cast::<verbs_context>()).create_cq_ex
    }
}
