//! Both UCX columns at the UCT layer.

use std::{
    cell::Cell,
    ffi::c_void,
    mem::{ManuallyDrop, forget},
    ptr,
};

use anyhow::{Result, ensure};
use ucx_client::{
    Status, load, sys,
    uct::{self, Device, Iface, IfaceParams, Worker},
};

use super::{
    harness,
    payload::{Inbox, Payload, Piece},
};
use crate::case::{Call, Case, Verb};

pub const AM_ID: u8 = 1;

/// The sender's and the receiver's interface, each on its own NIC and worker.
#[derive(Clone)]
pub struct Sides {
    pub sender: Iface,
    pub receiver: Iface,
}

/// The `srd` devices, of which there are at least two.
pub fn devices() -> Result<Vec<Device>> {
    let devices = uct::devices("srd")?;
    ensure!(devices.len() >= 2, "UCX lists {} srd devices, and the fabric has more", devices.len());
    Ok(devices)
}

impl Sides {
    pub fn open() -> Result<Self> {
        Self::open_on(&devices()?)
    }

    pub fn open_on(devices: &[Device]) -> Result<Self> {
        let open = |device| Iface::open(&Worker::new()?, device, &IfaceParams::default());
        Ok(Self { sender: open(&devices[0])?, receiver: open(&devices[1])? })
    }

    /// Sends the receiver's active messages to `inbox`.
    pub fn deliver_to(&self, inbox: &'static Inbox) -> Result<()> {
        unsafe extern "C" fn handle(
            inbox: *mut c_void,
            data: *mut c_void,
            len: usize,
            _flags: u32,
        ) -> Status {
            // SAFETY: the argument is the inbox, and the data is valid during the call.
            unsafe { (*inbox.cast::<Inbox>()).deliver(data.cast(), len) };
            Status::OK
        }
        let argument = ptr::from_ref(inbox).cast_mut().cast();
        // SAFETY: a live interface, and the inbox is never freed.
        let status = unsafe {
            load()?.uct_iface_set_am_handler(self.receiver.raw(), AM_ID, Some(handle), argument, 0)
        };
        Ok(status.check("uct_iface_set_am_handler")?)
    }
}

/// What a send needs besides its endpoint and piece. It is never freed.
struct Sender {
    ops: sys::uct_iface_ops,
    memh: sys::uct_mem_h,
    rkey: sys::uct_rkey_t,
    /// Counts the operations in flight, plus one so that its function never runs.
    completion: *mut sys::uct_completion_t,
    queued: Cell<usize>,
}

impl Sender {
    #[inline(always)]
    fn outstanding(&self) -> sys::uct_completion_t {
        // SAFETY: the completion is never freed, and only this thread uses it.
        unsafe { *self.completion }
    }
}

/// A message on a pending queue.
#[repr(C)]
struct Request {
    pending: sys::uct_pending_req_t,
    sender: &'static Sender,
    ep: sys::uct_ep_h,
    piece: &'static Piece,
}

unsafe extern "C" fn pack(to: *mut c_void, piece: *mut c_void) -> usize {
    // SAFETY: the argument is a piece that fits the transport's buffer.
    unsafe {
        let piece = &*piece.cast::<Piece>();
        ptr::copy_nonoverlapping(piece.from, to.cast(), piece.len);
        piece.len
    }
}

unsafe extern "C" fn unpack(to: *mut c_void, data: *const c_void, len: usize) {
    // SAFETY: the argument is the sink of a piece of this length.
    unsafe { ptr::copy_nonoverlapping(data.cast::<u8>(), to.cast(), len) };
}

unsafe extern "C" fn never(_completion: *mut sys::uct_completion_t) {
    unreachable!("an operation completed twice");
}

const VERBS: [Verb; 3] = [Verb::Send, Verb::Put, Verb::Get];
const CALLS: [Call; 3] = [Call::Short, Call::Bcopy, Call::Zcopy];

/// One UCT call, chosen at compile time so that the timed loop is what a program would write.
struct Operation<const VERB: usize, const CALL: usize>;

impl<const VERB: usize, const CALL: usize> Operation<VERB, CALL> {
    #[inline(always)]
    fn try_send(sender: &Sender, ep: sys::uct_ep_h, piece: &Piece) -> Status {
        let &Sender { ref ops, memh, rkey, completion, .. } = sender;
        let (Piece { from, to, len }, argument) = (*piece, ptr::from_ref(piece).cast_mut().cast());
        let iov = |buffer: *mut u8| sys::uct_iov_t {
            buffer: buffer.cast(),
            length: len,
            memh,
            stride: 0,
            count: 1,
        };
        let packed = |result: isize| Status(result.min(0) as i8);
        macro_rules! call {
            ($slot:ident($($argument:expr),*)) => {
                // SAFETY: the interface offers the call at this size, and the piece is never freed.
                unsafe { ops.$slot.unwrap_unchecked()(ep, $($argument),*) }
            };
        }
        let status = match (VERBS[VERB], CALLS[CALL]) {
            (Verb::Send, Call::Short) if len < 8 => call!(ep_am_short_iov(AM_ID, &iov(from), 1)),
            (Verb::Send, Call::Short) => {
                call!(ep_am_short(
                    AM_ID,
                    from.cast::<u64>().read_unaligned(),
                    from.add(8).cast(),
                    len as u32 - 8
                ))
            }
            (Verb::Send, Call::Bcopy) => packed(call!(ep_am_bcopy(AM_ID, Some(pack), argument, 0))),
            (Verb::Send, Call::Zcopy) => {
                call!(ep_am_zcopy(AM_ID, ptr::null(), 0, &iov(from), 1, 0, completion))
            }
            (Verb::Put, Call::Short) => call!(ep_put_short(from.cast(), len as u32, to as u64, rkey)),
            (Verb::Put, Call::Bcopy) => packed(call!(ep_put_bcopy(Some(pack), argument, to as u64, rkey))),
            (Verb::Put, Call::Zcopy) => call!(ep_put_zcopy(&iov(from), 1, to as u64, rkey, completion)),
            (Verb::Get, Call::Zcopy) => call!(ep_get_zcopy(&iov(to), 1, from as u64, rkey, completion)),
            (Verb::Get, _) => {
                call!(ep_get_bcopy(Some(unpack), to.cast(), len, from as u64, rkey, completion))
            }
        };
        if status != Status::IN_PROGRESS {
            return status;
        }
        // SAFETY: the completion is never freed, and only this thread uses it.
        unsafe { (*completion).count += 1 };
        Status::OK
    }

    unsafe extern "C" fn retry(request: *mut sys::uct_pending_req_t) -> Status {
        // SAFETY: every queued request is the first field of a `Request`.
        let Request { sender, ep, piece, .. } = unsafe { &*request.cast::<Request>() };
        let status = Self::try_send(sender, *ep, piece);
        if status == Status::OK {
            sender.queued.set(sender.queued.get() - 1);
        } else {
            assert_eq!(status, Status::NO_RESOURCE);
        }
        status
    }

    #[cold]
    fn enqueue(link: &mut Link, ep: sys::uct_ep_h, piece: &'static Piece, refusal: Status) {
        assert_eq!(refusal, Status::NO_RESOURCE);
        let (sender, queued) = (link.sender, link.sender.queued.get());
        // Nothing leaves a queue while a burst is posted, so the requests from `queued` on are free.
        let request = link.requests.as_mut_ptr().wrapping_add(queued);
        // SAFETY: there is a request for each piece of a burst, and the last burst has left the queues.
        let added = unsafe {
            (*request).pending.func = Some(Self::retry);
            ((*request).ep, (*request).piece) = (ep, piece);
            sender.ops.ep_pending_add.unwrap_unchecked()(ep, request.cast(), 0)
        };
        assert_eq!(added, Status::OK);
        sender.queued.set(queued + 1);
    }

    fn post(link: &mut Link, burst: &'static [Piece]) {
        let sender = link.sender;
        for piece in burst {
            let ep = link.turn.ep;
            link.turn = link.turn.next();
            let status = Self::try_send(sender, ep, piece);
            if status != Status::OK {
                Self::enqueue(link, ep, piece, status);
            }
        }
    }
}

/// An endpoint in a ring of them, which costs the same to follow at any length.
struct Turn {
    ep: sys::uct_ep_h,
    next: Cell<*const Turn>,
}

impl Turn {
    fn ring(eps: &[uct::Ep]) -> &'static Self {
        let turn = |ep: &uct::Ep| Self { ep: ep.raw(), next: Cell::new(ptr::null()) };
        let turns: &[Self] = Vec::from_iter(eps.iter().map(turn)).leak();
        turns.iter().zip(turns.iter().cycle().skip(1)).for_each(|(turn, next)| turn.next.set(next));
        &turns[0]
    }

    #[inline(always)]
    fn next(&self) -> &'static Self {
        // SAFETY: the ring is closed, and never freed.
        unsafe { &*self.next.get() }
    }
}

type Post = fn(&mut Link, &'static [Piece]);

fn post_function<const VERB: usize>(call: Call) -> Post {
    [Operation::<VERB, 0>::post, Operation::<VERB, 1>::post, Operation::<VERB, 2>::post][call as usize]
}

/// The call that the row asks for, or else the first that the interface offers at the row's size.
fn choose(verb: Verb, case: &Case, attr: &sys::uct_iface_attr) -> Option<Call> {
    let (am, put, get) = (attr.cap.am, attr.cap.put, attr.cap.get);
    let limits = match verb {
        Verb::Send => [am.max_short, am.max_bcopy, am.max_zcopy],
        Verb::Put => [put.max_short, put.max_bcopy, put.max_zcopy],
        Verb::Get => [0, get.max_bcopy, get.max_zcopy],
    };
    CALLS
        .into_iter()
        .find(|&call| case.size <= limits[call as usize] && case.call.is_none_or(|asked| asked == call))
}

pub struct Link {
    post: Post,
    sender: &'static Sender,
    turn: &'static Turn,
    requests: Vec<Request>,
    inbox: Option<&'static Inbox>,
    workers: ManuallyDrop<[Worker; 2]>,
}

impl Link {
    /// Connects the sides, which then last as long as the process.
    pub fn open(verb: Verb, case: &Case, payload: &Payload, sides: &Sides) -> Result<Option<Self>> {
        let Some(call) = choose(verb, case, &sides.sender.attr()) else { return Ok(None) };
        sides.deliver_to(payload.inbox)?;
        let (local, remote) = payload.local_and_remote();
        let (local, remote) = (sides.sender.md().register(local)?, sides.receiver.md().register(remote)?);
        let rkey = sides.sender.md().unpack(&remote.pack()?)?;
        let address = sides.receiver.address();
        let eps =
            (0..case.endpoints).map(|_| sides.sender.connect(&address)).collect::<Result<Vec<_>, _>>()?;
        let completion = sys::uct_completion_t { func: Some(never), count: 1, status: Status::OK };
        let sender: &Sender = Box::leak(Box::new(Sender {
            // SAFETY: an open interface begins with its table.
            ops: unsafe { (*sides.sender.raw()).ops },
            memh: local.raw(),
            rkey: rkey.raw(),
            completion: Box::into_raw(Box::new(completion)),
            queued: Cell::new(0),
        }));
        let request = |piece| Request { pending: Default::default(), sender, ep: ptr::null_mut(), piece };
        let link = Self {
            post: [post_function::<0>, post_function::<1>, post_function::<2>][verb as usize](call),
            sender,
            turn: Turn::ring(&eps),
            requests: payload.timed.iter().map(request).collect(),
            inbox: (verb == Verb::Send).then_some(payload.inbox),
            workers: ManuallyDrop::new([sides.sender.worker().clone(), sides.receiver.worker().clone()]),
        };
        forget((sides.clone(), local, remote, rkey, eps));
        Ok(Some(link))
    }
}

impl harness::Link for Link {
    #[inline]
    fn post(&mut self, burst: &'static [Piece]) {
        if let Some(inbox) = self.inbox {
            inbox.expect(burst);
        }
        (self.post)(self, burst);
    }

    #[inline]
    fn poll_sender(&mut self) -> usize {
        self.workers[0].progress() as usize
    }

    #[inline]
    fn poll_receiver(&mut self) -> usize {
        self.workers[1].progress() as usize
    }

    #[inline]
    fn sending(&self) -> usize {
        self.sender.outstanding().count as usize - 1 + self.sender.queued.get()
    }

    fn has_failed(&self) -> bool {
        self.sender.outstanding().status != Status::OK
    }

    #[inline]
    fn receiving(&self) -> bool {
        self.inbox.is_some_and(Inbox::is_waiting)
    }
}
