//! The verbs data path, for libraries without direct rings and for split completion queues.
//!
//! It takes the same entries as the direct one and posts each through libefa.

use std::collections::VecDeque;
use std::ffi::{c_int, c_uint, c_void};
use std::marker::PhantomData;
use std::ptr;

use arrayvec::ArrayVec;
use efa_io::wqe::{Data, Operation, Rdma, Wqe};
use efa_io::{LKEY_MASK, cq, rq};

use super::barrier;
use super::data_path::{DataPath, Tally};
use super::handle::HandleLookup;
use super::queue_pair::QueuePair;
use super::sys::*;
use crate::proto::Queue;
use crate::proto::address::Gid;

/// Completions taken from the library at a time, and requests given to it.
const BATCH: usize = 32;
/// Marks the `wr_id` of a receive. An opcode is not valid in a failed completion.
const RECEIVE: u64 = 1 << 16;

type ReadField<T> = unsafe extern "C" fn(*mut ibv_cq_ex) -> T;
type StartRdma = unsafe extern "C" fn(*mut ibv_qp_ex, u32, u64);

/// A queue pair's objects in libefa, and the functions that they point to.
struct Calls {
    qp: *mut ibv_qp_ex,
    start: unsafe extern "C" fn(*mut ibv_qp_ex),
    send: unsafe extern "C" fn(*mut ibv_qp_ex, u32),
    read: Option<StartRdma>,
    write: Option<StartRdma>,
    /// Set if writes get the hint.
    hint: Option<(*mut efadv_qp, unsafe extern "C" fn(*mut efadv_qp, u32))>,
    set_inline: unsafe extern "C" fn(*mut ibv_qp_ex, *mut c_void, usize),
    set_buffers: unsafe extern "C" fn(*mut ibv_qp_ex, usize, *const ibv_sge),
    set_peer: unsafe extern "C" fn(*mut ibv_qp_ex, *mut ibv_ah, u32, u32),
    complete: unsafe extern "C" fn(*mut ibv_qp_ex) -> c_int,
    post_receives: unsafe extern "C" fn(*mut ibv_qp, *mut ibv_recv_wr, *mut *mut ibv_recv_wr) -> c_int,

    cq: *mut ibv_cq_ex,
    start_poll: unsafe extern "C" fn(*mut ibv_cq_ex, *mut ibv_poll_cq_attr) -> c_int,
    next_poll: ReadField<c_int>,
    end_poll: ReadField<()>,
    device_status: ReadField<u32>,
    flags: ReadField<c_uint>,
    length: ReadField<u32>,
    immediate: ReadField<u32>,
    sender_qp: ReadField<u32>,
    sender_handle: ReadField<u32>,
    /// Set if completions have it.
    sender_gid: Option<(*mut efadv_cq, unsafe extern "C" fn(*mut efadv_cq, *mut ibv_gid) -> c_int)>,
    arm: unsafe extern "C" fn(*mut ibv_cq, c_int) -> c_int,
}

impl Calls {
    fn of(pair: &QueuePair) -> Option<Self> {
        let (library, cq) = (pair.device().library(), pair.completions().as_ptr().cast::<ibv_cq_ex>());
        let hints = library.efadv_qp_from_ibv_qp_ex.filter(|_| pair.plan().hint_writes);
        let senders = library.efadv_cq_from_ibv_cq_ex.filter(|_| pair.completions().reports_senders());
        // SAFETY: the context is open, and both queues are live and were created as extended ones of libefa.
        unsafe {
            let qp = ptr::NonNull::new((library.ibv_qp_to_qp_ex)(pair.as_ptr()))?.as_ptr();
            let context = pair.device().context();
            Some(Self {
                qp,
                start: (*qp).wr_start?,
                send: (*qp).wr_send_imm?,
                read: (*qp).wr_rdma_read,
                write: (*qp).wr_rdma_write,
                hint: hints.map(|efa| efa(qp)).and_then(|efa| Some((efa, (*efa).wr_set_processing_hints?))),
                set_inline: (*qp).wr_set_inline_data?,
                set_buffers: (*qp).wr_set_sge_list?,
                set_peer: (*qp).wr_set_ud_addr?,
                complete: (*qp).wr_complete?,
                post_receives: (*context).ops.post_recv?,
                cq,
                start_poll: (*cq).start_poll?,
                next_poll: (*cq).next_poll?,
                end_poll: (*cq).end_poll?,
                device_status: (*cq).read_vendor_err?,
                flags: (*cq).read_wc_flags?,
                length: (*cq).read_byte_len?,
                immediate: (*cq).read_imm_data?,
                sender_qp: (*cq).read_src_qp?,
                sender_handle: (*cq).read_slid?,
                sender_gid: senders.map(|efa| efa(cq)).and_then(|efa| Some((efa, (*efa).wc_read_sgid?))),
                arm: (*context).ops.req_notify_cq?,
            })
        }
    }

    /// The library's current completion.
    ///
    /// # Safety
    /// A poll has found one, and has not ended.
    #[inline(always)]
    unsafe fn completion(&self) -> cq::Entry {
        let cq = self.cq;
        // SAFETY: there is a current completion, and each field is read only for the kind that has it.
        unsafe {
            let id = (*cq).wr_id;
            let flags = if id & RECEIVE == 0 { cq::QUEUE_SEND } else { cq::QUEUE_RECEIVE };
            let mut entry = cq::Entry { req_id: id as u16, flags, ..Default::default() };
            if (*cq).status != IBV_WC_SUCCESS {
                entry.status = ((self.device_status)(cq) as u8).max(cq::status::FLUSHED);
            } else if id & RECEIVE != 0 && (self.flags)(cq) & IBV_WC_WITH_IMM != 0 {
                entry.flags |= cq::FLAG_IMMEDIATE;
                entry.length = (self.length)(cq) as u16;
                (entry.ah, entry.src_qp) = ((self.sender_handle)(cq) as u16, (self.sender_qp)(cq) as u16);
                entry.immediate = u32::from_be((self.immediate)(cq));
            }
            entry
        }
    }
}

/// The queues of one queue pair, behind libefa.
pub struct Verbs<E> {
    calls: Calls,
    handles: HandleLookup,
    /// The requests of the batch that is open in the library.
    batch: ArrayVec<u16, BATCH>,
    receives: ArrayVec<(u16, ibv_sge), BATCH>,
    /// Completions taken from the library, and made up for requests that it refused.
    polled: VecDeque<cq::Entry>,
    /// The library had no more than those, so the poll after them need not ask it again.
    drained: bool,
    tally: Tally,
    /// How many completions have been made up.
    refused: u32,
    /// Senders without an address handle, each with the number of completions, of any origin, up to its own.
    senders: VecDeque<(u32, Gid)>,
    /// Keeps what `calls` points to alive, and others away from it.
    pair: Box<QueuePair>,
    entry: PhantomData<E>,
}

// SAFETY: the pointers lead to objects of the pair, which only this value uses. libefa ties none to a
// thread: even the spin lock that an open batch holds has no owner.
unsafe impl<E> Send for Verbs<E> {}

impl<E: Wqe> Verbs<E> {
    #[cold]
    fn refuse(&mut self, req_id: u16, flags: u8, status: u8) {
        self.refused = self.refused.wrapping_add(1);
        self.polled.push_back(cq::Entry { req_id, status, flags, ..Default::default() });
    }

    /// How many completions have entered `polled`.
    fn gathered(&self) -> u32 {
        self.tally.completions.wrapping_add(self.refused)
    }

    /// Adds `entry` to the library's batch, opening one if need be.
    #[inline(always)]
    fn add(&mut self, entry: &E, id: u16) {
        let (to, operation, data) = entry.decode();
        let (ah, peer_qp, qkey) = to.parts();
        let Some(handle) = self.handles.find(ah) else {
            return self.refuse(id, cq::QUEUE_SEND, cq::status::LOCAL_BAD_AH);
        };
        let (calls, qp) = (&self.calls, self.calls.qp);
        // SAFETY: the pair keeps the queue pair alive, the rules of `attach` keep the address handle
        // alive, and the library copies what it is shown before each call returns.
        unsafe {
            if self.batch.is_empty() {
                (calls.start)(qp);
            }
            ((*qp).wr_id, (*qp).wr_flags) = (id.into(), IBV_SEND_SIGNALED);
            match operation {
                // The library swaps the immediate's bytes, and the direct data path does not.
                Operation::Send(immediate) => (calls.send)(qp, immediate.to_be()),
                Operation::Rdma(direction, remote) => {
                    let start = if direction == Rdma::Read { calls.read } else { calls.write };
                    start.expect("the device has this kind of RDMA")(qp, remote.key, remote.address);
                    if let Some((efa, set_hints)) = calls.hint
                        && entry.is_small_write()
                    {
                        set_hints(efa, EFADV_WR_PROCESSING_HINT_BURST_PPS_SENSITIVE);
                    }
                }
            }
            match data {
                Data::Inline(bytes) => (calls.set_inline)(qp, bytes.as_ptr().cast_mut().cast(), bytes.len()),
                Data::Buffers(buffers) => {
                    let list: ArrayVec<_, 2> = buffers
                        .iter()
                        .map(|it| ibv_sge { addr: it.address, length: it.length, lkey: it.key })
                        .collect();
                    (calls.set_buffers)(qp, list.len(), list.as_ptr());
                }
            }
            (calls.set_peer)(qp, handle, peer_qp.into(), qkey);
        }
        self.batch.push(id);
    }

    #[inline(always)]
    fn take_from_library(&mut self) {
        self.drained = false;
        // SAFETY: the pair keeps the queue alive.
        if unsafe { (self.calls.start_poll)(self.calls.cq, &mut ibv_poll_cq_attr::default()) } == 0 {
            // SAFETY: that poll has found a completion.
            unsafe { self.finish_poll() };
        }
    }

    /// Takes up to a batch of completions into `polled`, which is empty.
    ///
    /// # Safety
    /// A poll has just started and found one.
    #[inline(never)]
    unsafe fn finish_poll(&mut self) {
        // libefa gives places back to the device only when a poll ends on a completion, so every batch's does.
        let most = BATCH - self.tally.completions as usize % BATCH;
        // SAFETY: a completion is current at first and after each `next_poll` that succeeds. The poll ends once.
        unsafe {
            loop {
                let completion = self.calls.completion();
                self.polled.push_back(completion);
                if completion.ah == cq::UNKNOWN_AH {
                    self.note_sender();
                }
                if self.polled.len() == most || (self.calls.next_poll)(self.calls.cq) != 0 {
                    break;
                }
            }
            (self.calls.end_poll)(self.calls.cq);
        }
        self.drained = self.polled.len() < most;
        self.tally.completions = self.tally.completions.wrapping_add(self.polled.len() as u32);
    }

    /// # Safety
    /// The library's current completion is a packet, and the last one in `polled`.
    #[cold]
    unsafe fn note_sender(&mut self) {
        let Some((efa, read)) = self.calls.sender_gid else { return };
        // Enough for a batch, and for the completion that was polled just before it.
        if self.senders.len() > BATCH {
            self.senders.pop_front();
        }
        let mut gid = ibv_gid::default();
        // SAFETY: there is a current packet, and the call fills all of `gid` when it succeeds.
        let gid = unsafe { (read(efa, &mut gid) == 0).then_some(Gid(gid.raw)) };
        self.senders.extend(gid.map(|gid| (self.gathered().wrapping_add(self.polled.len() as u32), gid)));
    }
}

impl<E: Wqe> Queue for Verbs<E> {
    type Entry = E;

    fn post(&mut self, entry: &E, id: u16) {
        self.add(entry, id);
        self.ring();
    }

    fn post_batched(&mut self, entry: &E, id: u16) -> bool {
        self.add(entry, id);
        self.batch.is_full() && self.ring()
    }

    fn ring(&mut self) -> bool {
        if self.batch.is_empty() {
            return false;
        }
        // SAFETY: `add` has opened a batch on the pair's queue pair.
        if unsafe { (self.calls.complete)(self.calls.qp) } == 0 {
            self.tally.sends = self.tally.sends.wrapping_add(self.batch.len() as u32);
        } else {
            self.batch
                .clone()
                .into_iter()
                .for_each(|id| self.refuse(id, cq::QUEUE_SEND, cq::status::LOCAL_QP_ERROR));
        }
        self.batch.clear();
        true
    }

    #[inline(always)]
    fn post_receive(&mut self, descriptor: rq::Descriptor) {
        if self.receives.is_full() {
            self.ring_receives();
        }
        let rq::Descriptor { address, req_id, length, lkey_ctrl } = descriptor;
        self.receives
            .push((req_id, ibv_sge { addr: address, length: length.into(), lkey: lkey_ctrl & LKEY_MASK }));
    }

    fn ring_receives(&mut self) {
        let mut receives = std::mem::take(&mut self.receives);
        self.tally.receives = self.tally.receives.wrapping_add(receives.len() as u32);
        let mut requests = [ibv_recv_wr::default(); BATCH];
        let mut first = ptr::null_mut();
        for (request, (id, buffer)) in requests.iter_mut().zip(&mut receives) {
            *request =
                ibv_recv_wr { wr_id: RECEIVE | u64::from(*id), next: first, sg_list: buffer, num_sge: 1 };
            first = request;
        }
        let mut refused = ptr::null_mut();
        // SAFETY: the pair keeps the queue pair alive, and `refused` is null or the rest of the list above.
        unsafe {
            if !first.is_null() && (self.calls.post_receives)(self.calls.qp.cast(), first, &mut refused) != 0
            {
                while let Some(request) = refused.as_ref() {
                    self.tally.receives = self.tally.receives.wrapping_sub(1);
                    self.refuse(request.wr_id as u16, cq::QUEUE_RECEIVE, cq::status::FLUSHED);
                    refused = request.next;
                }
            }
        }
    }

    #[inline(always)]
    fn has_completion(&mut self) -> bool {
        // Polling takes the lock that an open batch holds.
        if self.polled.is_empty() && self.batch.is_empty() {
            self.take_from_library();
        }
        !self.polled.is_empty()
    }

    #[inline(always)]
    fn poll(&mut self) -> Option<cq::Entry> {
        if self.polled.is_empty() && !std::mem::take(&mut self.drained) {
            self.has_completion();
        }
        self.polled.pop_front()
    }

    fn unknown_sender(&self) -> Option<Gid> {
        let just_polled = self.gathered().wrapping_sub(self.polled.len() as u32);
        self.senders.iter().rfind(|&&(number, _)| number == just_polled).map(|&(_, gid)| gid)
    }
}

impl<E: Wqe> DataPath for Verbs<E> {
    const NAME: &str = "verbs";

    unsafe fn attach(pair: Box<QueuePair>) -> Result<Self, Box<QueuePair>> {
        let Some(calls) = Calls::of(&pair) else { return Err(pair) };
        Ok(Self {
            calls,
            handles: HandleLookup::new(pair.device()),
            batch: ArrayVec::new(),
            receives: ArrayVec::new(),
            polled: VecDeque::with_capacity(BATCH),
            drained: false,
            tally: Tally::default(),
            refused: 0,
            senders: VecDeque::new(),
            pair,
            entry: PhantomData,
        })
    }

    fn pair(&self) -> &QueuePair {
        &self.pair
    }

    fn arm(&mut self) {
        if self.pair.completions().take_events().is_some() {
            // SAFETY: the pair keeps the queue alive, and one with a channel has the doorbell that this writes.
            unsafe { (self.calls.arm)(self.calls.cq.cast(), 0) };
            barrier::full();
        }
    }

    fn tally(&self) -> Tally {
        self.tally
    }

    unsafe fn rewind(&mut self) {
        // libefa has rewound the rings by itself.
        self.tally = Tally::default();
        self.senders.clear();
    }
}
