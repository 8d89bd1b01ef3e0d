//! The verbs data path, for libraries without direct rings and for split completion queues.
//!
//! It takes the same entries as the direct engine and posts each through libefa.

use std::collections::VecDeque;
use std::marker::PhantomData;
use std::ptr::{self, NonNull};
use std::sync::Arc;

use arrayvec::ArrayVec;
use efa_io::wqe::{Data, Operation, Rdma, Wqe};
use efa_io::{LKEY_MASK, cq, rq};

use super::device::Device;
use super::handle::Recent;
use super::port::DataPath;
use super::queue_pair::QueuePair;
use super::sys::*;
use crate::proto::Queue;

/// Completions taken in one call to the library, and receives posted in one.
const BATCH: usize = 32;
/// Marks the `wr_id` of a receive. An opcode is not valid in a failed completion.
const RECEIVE: u64 = 1 << 16;

/// Calls a function that a verbs object points to. libefa fills all that are used here.
macro_rules! call {
    ($object:expr, $($field:ident).+ ($($argument:expr),*)) => {
        (*$object).$($field).+.expect(concat!("libefa has ", stringify!($($field).+)))($($argument),*)
    };
}

/// The queues of one queue pair, behind libefa.
pub struct Verbs<E> {
    qp: *mut ibv_qp_ex,
    cq: *mut ibv_cq,
    context: *mut ibv_context,
    device: Arc<Device>,
    handle: Recent,
    /// The requests of the batch that is open in the library.
    batch: ArrayVec<u16, BATCH>,
    receives: ArrayVec<(u16, ibv_sge), BATCH>,
    /// Completions taken from the library, and made up for requests that it refused.
    polled: VecDeque<cq::Entry>,
    /// The library had no more than those, so the poll after them need not ask it again.
    exhausted: bool,
    entry: PhantomData<E>,
}

impl<E: Wqe> Verbs<E> {
    #[cold]
    fn refuse(&mut self, req_id: u16, flags: u8, status: u8) {
        self.polled.push_back(cq::Entry { req_id, status, flags, ..Default::default() });
    }

    /// Adds `entry` to the library's batch, opening one if need be.
    #[inline(always)]
    fn add(&mut self, entry: &E, id: u16) {
        let (to, operation, data) = entry.decode();
        let (ah, peer_qp, qkey) = to.parts();
        let Some(handle) = self.device.handles.raw(ah, &mut self.handle) else {
            return self.refuse(id, cq::QUEUE_SEND, cq::status::LOCAL_BAD_AH);
        };
        let qp = self.qp;
        // SAFETY: the queue pair is ours, the caller holds the address handle, and the library
        // copies what it is shown before each call returns.
        unsafe {
            if self.batch.is_empty() {
                call!(qp, wr_start(qp));
            }
            ((*qp).wr_id, (*qp).wr_flags) = (id.into(), IBV_SEND_SIGNALED);
            match operation {
                // The library swaps the immediate's bytes, and the direct engine does not.
                Operation::Send(immediate) => call!(qp, wr_send_imm(qp, immediate.to_be())),
                Operation::Rdma(Rdma::Read, remote) => {
                    call!(qp, wr_rdma_read(qp, remote.key, remote.address))
                }
                Operation::Rdma(Rdma::Write, remote) => {
                    call!(qp, wr_rdma_write(qp, remote.key, remote.address))
                }
            }
            match data {
                Data::Inline(bytes) => {
                    call!(qp, wr_set_inline_data(qp, bytes.as_ptr().cast_mut().cast(), bytes.len()))
                }
                Data::Buffers(buffers) => {
                    let list: ArrayVec<_, 2> = buffers
                        .iter()
                        .map(|it| ibv_sge { addr: it.address, length: it.length, lkey: it.key })
                        .collect();
                    call!(qp, wr_set_sge_list(qp, list.len(), list.as_ptr()));
                }
            }
            call!(qp, wr_set_ud_addr(qp, handle.as_ptr(), peer_qp.into(), qkey));
        }
        self.batch.push(id);
    }

    fn take_from_library(&mut self) {
        let mut completions = [const { std::mem::MaybeUninit::<ibv_wc>::uninit() }; BATCH];
        // SAFETY: the queue is ours, and the call writes at most `BATCH` completions.
        let count = unsafe {
            call!(self.context, ops.poll_cq(self.cq, BATCH as i32, completions.as_mut_ptr().cast()))
        };
        self.exhausted = (1..BATCH as i32).contains(&count);
        for completion in &completions[..count.max(0) as usize] {
            // SAFETY: the library has filled this one. It leaves out only fields that `translate` skips.
            self.polled.push_back(unsafe { translate(completion.as_ptr()) });
        }
    }
}

/// # Safety
/// The library has filled `completion`.
unsafe fn translate(completion: *const ibv_wc) -> cq::Entry {
    // SAFETY: the caller's promise. Each field is read only for the kind of completion that has it.
    unsafe {
        let (id, succeeded) = ((*completion).wr_id, (*completion).status == IBV_WC_SUCCESS);
        let status = if succeeded {
            cq::status::OK
        } else {
            ((*completion).vendor_err as u8).max(cq::status::FLUSHED)
        };
        let mut entry = cq::Entry { req_id: id as u16, status, flags: cq::QUEUE_SEND, ..Default::default() };
        if id & RECEIVE != 0 {
            entry.flags = cq::QUEUE_RECEIVE;
            if succeeded && (*completion).wc_flags & IBV_WC_WITH_IMM != 0 {
                entry.flags |= cq::FLAG_IMMEDIATE;
                entry.length = (*completion).byte_len as u16;
                (entry.ah, entry.src_qp) = ((*completion).slid, (*completion).src_qp as u16);
                entry.immediate = u32::from_be((*completion).__bindgen_anon_1.imm_data);
            }
        }
        entry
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
        let open = !self.batch.is_empty();
        // SAFETY: a batch is open on our queue pair.
        if open && unsafe { call!(self.qp, wr_complete(self.qp)) } != 0 {
            self.batch
                .clone()
                .into_iter()
                .for_each(|id| self.refuse(id, cq::QUEUE_SEND, cq::status::LOCAL_QP_ERROR));
        }
        self.batch.clear();
        open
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
        let mut requests = [ibv_recv_wr::default(); BATCH];
        let mut first = ptr::null_mut();
        for (request, (id, buffer)) in requests.iter_mut().zip(&mut receives) {
            *request =
                ibv_recv_wr { wr_id: RECEIVE | u64::from(*id), next: first, sg_list: buffer, num_sge: 1 };
            first = request;
        }
        let mut refused = ptr::null_mut();
        // SAFETY: the queue pair is ours, and `refused` is null or the rest of the list above.
        unsafe {
            if !first.is_null()
                && call!(self.context, ops.post_recv(self.qp.cast(), first, &mut refused)) != 0
            {
                while let Some(request) = refused.as_ref() {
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
        if self.polled.is_empty() && !std::mem::take(&mut self.exhausted) {
            self.has_completion();
        }
        self.polled.pop_front()
    }
}

impl<E: Wqe> DataPath for Verbs<E> {
    const NAME: &str = "verbs";
    const LOOKS_WITHOUT_TAKING: bool = false;

    unsafe fn attach(pair: &QueuePair) -> Option<Self> {
        // SAFETY: the queue pair was created with extended operations.
        let qp = NonNull::new(unsafe { (pair.device.library().ibv_qp_to_qp_ex)(pair.qp) })?;
        Some(Self {
            qp: qp.as_ptr(),
            cq: pair.cq,
            context: pair.device.context(),
            device: pair.device.clone(),
            handle: Recent::default(),
            exhausted: false,
            batch: ArrayVec::new(),
            receives: ArrayVec::new(),
            polled: VecDeque::with_capacity(BATCH),
            entry: PhantomData,
        })
    }

    fn arm(&mut self, _events_read: u32) {
        // SAFETY: the queue is ours, and only one with a channel is armed.
        unsafe { call!(self.context, ops.req_notify_cq(self.cq, 0)) };
        super::barrier::full();
    }
}
