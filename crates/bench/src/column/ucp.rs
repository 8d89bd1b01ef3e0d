//! Both UCX columns at the UCP layer.

use std::{
    ffi::c_void,
    mem::{ManuallyDrop, forget},
    ptr,
};

use anyhow::{Result, ensure};
use srd_patterns::Requests;
use ucx_client::{
    Buffer, Status, sys,
    ucp::{Context, Ep, ErrorMode, Worker},
};

use super::{
    harness,
    payload::{Inbox, Payload, Piece},
};
use crate::case::{Case, Protocol};

const AM_ID: u32 = 1;
const TAG: u64 = 7;

/// One side's worker. It is never freed.
struct Side {
    worker: sys::ucp_worker_h,
    requests: &'static Requests,
    inbox: &'static Inbox,
}

impl Side {
    fn leak(worker: &Worker, inbox: &'static Inbox) -> Result<&'static Self> {
        Ok(Box::leak(Box::new(Self { worker: worker.raw(), requests: Requests::leak()?, inbox })))
    }

    #[inline]
    fn progress(&self) -> usize {
        // SAFETY: the worker lasts as long as the process.
        unsafe { self.requests.api.ucp_worker_progress(self.worker) as usize }
    }
}

unsafe extern "C" fn handle_am(
    side: *mut c_void,
    _header: *const c_void,
    _header_len: usize,
    data: *mut c_void,
    len: usize,
    attributes: *const sys::ucp_am_recv_param,
) -> Status {
    // SAFETY: the argument is the receiving side, and `data` is the message or its descriptor.
    unsafe {
        let side = &*side.cast::<Side>();
        if (*attributes).recv_attr & u64::from(sys::UCP_AM_RECV_ATTR_FLAG_RNDV) == 0 {
            side.inbox.deliver(data.cast(), len);
        } else {
            let (requests, to) = (side.requests, side.inbox.next(len).to.cast());
            let params = requests.for_data_receive();
            requests.started(requests.api.ucp_am_recv_data_nbx(side.worker, data, to, len, &params));
        }
    }
    Status::OK
}

pub struct Link {
    protocol: Protocol,
    sender: &'static Side,
    receiver: &'static Side,
    ep: sys::ucp_ep_h,
    /// The receiver's end, which a stream needs.
    reverse: sys::ucp_ep_h,
    rkey: sys::ucp_rkey_h,
    send: sys::ucp_request_param_t,
    receive: sys::ucp_request_param_t,
    flush: sys::ucp_request_param_t,
    /// Posts the whole burst as one scatter-gather list.
    put_list: Option<ManuallyDrop<Box<dyn FnMut()>>>,
}

fn open_worker(case: &Case, protocol: Protocol, device: &str) -> Result<Worker> {
    let features = match protocol {
        Protocol::Tag => sys::UCP_FEATURE_TAG,
        Protocol::Am => sys::UCP_FEATURE_AM,
        Protocol::Stream => sys::UCP_FEATURE_STREAM,
        Protocol::Put | Protocol::Get => sys::UCP_FEATURE_RMA,
        Protocol::Atomic => sys::UCP_FEATURE_AMO64,
    };
    let mut settings = vec![("TLS", "srd"), ("NET_DEVICES", device)];
    // As NIXL does. It also keeps the built-in on RDMA under peer error handling.
    settings.extend(case.scatter.then_some(("RNDV_THRESH", "inf")));
    Ok(Worker::new(&Context::new(features, &settings)?)?)
}

impl Link {
    /// Connects two workers, which then last as long as the process.
    pub fn open(protocol: Protocol, case: &Case, payload: &Payload) -> Result<Self> {
        let (near, far) = (open_worker(case, protocol, "efa_0:1")?, open_worker(case, protocol, "efa_1:1")?);
        let mode = if case.peer_errors { ErrorMode::Peer } else { ErrorMode::None };
        let (ep, reverse) = (near.connect(&far.address()?, mode)?, far.connect(&near.address()?, mode)?);
        let lanes = ep.lanes()?;
        ensure!(lanes.iter().all(|(transport, _)| transport == "srd"), "UCP chose the lanes {lanes:?}");

        let (sender, receiver) = (Side::leak(&near, payload.inbox)?, Side::leak(&far, payload.inbox)?);
        let send = sender.requests.for_send();
        let mut link = Self {
            protocol,
            sender,
            receiver,
            ep: ep.raw(),
            reverse: reverse.raw(),
            rkey: ptr::null_mut(),
            send,
            receive: receiver.requests.for_tag_receive(),
            flush: send,
            put_list: None,
        };
        match protocol {
            Protocol::Tag if case.hint => link.send.op_attr_mask |= sys::UCP_OP_ATTR_FLAG_MULTI_SEND,
            Protocol::Tag => {}
            Protocol::Am => link.handle_active_messages()?,
            Protocol::Stream => {
                link.receive = receiver.requests.for_data_receive();
                link.receive.op_attr_mask |= sys::UCP_OP_ATTR_FIELD_FLAGS;
                link.receive.flags = sys::UCP_STREAM_RECV_FLAG_WAITALL;
            }
            Protocol::Put | Protocol::Get | Protocol::Atomic => {
                let (local, remote) = payload.local_and_remote();
                let (local, remote) = (near.context().map(local)?, far.context().map(remote)?);
                let rkey = ep.unpack(&remote.pack()?)?;
                link.rkey = rkey.raw();
                if protocol == Protocol::Atomic {
                    link.send.op_attr_mask |=
                        sys::UCP_OP_ATTR_FIELD_DATATYPE | sys::UCP_OP_ATTR_FIELD_REPLY_BUFFER;
                    link.send.datatype = 8 << sys::UCP_DATATYPE_SHIFT | u64::from(sys::UCP_DATATYPE_CONTIG);
                    link.send.reply_buffer = Box::into_raw(Box::new(0u64)).cast();
                }
                if protocol == Protocol::Atomic && !case.mute {
                    link.swap_from_target(&near, &reverse)?;
                }
                if case.scatter {
                    link.send.op_attr_mask |= sys::UCP_OP_ATTR_FIELD_MEMH;
                    link.send.memh = local.raw();
                }
                if case.sgl {
                    let mut list = ucx_client::ucp::Sgl::default();
                    for piece in payload.timed {
                        let start = piece.from as usize - payload.source.as_ptr() as usize;
                        list.push(local.span(start..start + piece.len), piece.to as u64, &rkey);
                    }
                    // The flush that follows shows when the list has ended.
                    let put =
                        move || assert!(!ep.put_sgl(&mut list).status().is_error(), "UCP refused the list");
                    link.put_list = Some(ManuallyDrop::new(Box::new(put)));
                }
                forget((local, remote, rkey));
            }
        }
        forget((near, far, reverse));
        Ok(link)
    }

    /// UCP polls only an interface that its worker has used, or that has brought it a message.
    fn swap_from_target(&self, near: &Worker, reverse: &Ep) -> Result<()> {
        let word = near.context().map(&Buffer::new(8))?;
        let (rkey, requests) = (reverse.unpack(&word.pack()?)?, self.receiver.requests);
        let params = sys::ucp_request_param_t { user_data: requests.for_send().user_data, ..self.send };
        let (swap, operand, address) =
            (sys::UCP_ATOMIC_OP_SWAP, params.reply_buffer, word.buffer().address());
        // SAFETY: the handles, the word and the buffer for the reply are never freed.
        requests.started(unsafe {
            requests.api.ucp_atomic_op_nbx(reverse.raw(), swap, operand, 1, address, rkey.raw(), &params)
        });
        forget((word, rkey));
        Ok(())
    }

    fn handle_active_messages(&self) -> Result<()> {
        let fields = sys::UCP_AM_HANDLER_PARAM_FIELD_ID
            | sys::UCP_AM_HANDLER_PARAM_FIELD_CB
            | sys::UCP_AM_HANDLER_PARAM_FIELD_ARG;
        let (Side { requests, worker, .. }, arg) =
            (self.receiver, ptr::from_ref(self.receiver).cast_mut().cast());
        let handler = sys::ucp_am_handler_param {
            field_mask: fields.into(),
            id: AM_ID,
            flags: 0,
            cb: Some(handle_am),
            arg,
        };
        // SAFETY: a live worker, and the side is never freed.
        Ok(unsafe { requests.api.ucp_worker_set_am_recv_handler(*worker, &handler) }
            .check("set_am_recv_handler")?)
    }
}

impl harness::Link for Link {
    /// Receives are posted ahead of their messages, and a burst of puts ends with a flush.
    #[inline]
    fn post(&mut self, burst: &'static [Piece]) {
        let Self { sender, receiver, ep, reverse, rkey, ref send, ref receive, .. } = *self;
        let api = sender.requests.api;
        macro_rules! each {
            ($side:ident, |$piece:ident| $call:expr) => {
                for $piece in burst {
                    // SAFETY: the handles and the piece last as long as the process.
                    $side.requests.started(unsafe { $call });
                }
            };
        }
        match self.protocol {
            Protocol::Tag => {
                each!(receiver, |p| api.ucp_tag_recv_nbx(
                    receiver.worker,
                    p.to.cast(),
                    p.len,
                    TAG,
                    !0,
                    receive
                ));
                each!(sender, |p| api.ucp_tag_send_nbx(ep, p.from.cast(), p.len, TAG, send));
            }
            Protocol::Am => {
                receiver.inbox.expect(burst);
                each!(sender, |p| api.ucp_am_send_nbx(ep, AM_ID, ptr::null(), 0, p.from.cast(), p.len, send));
            }
            Protocol::Stream => {
                each!(receiver, |p| api.ucp_stream_recv_nbx(reverse, p.to.cast(), p.len, &mut 0, receive));
                each!(sender, |p| api.ucp_stream_send_nbx(ep, p.from.cast(), p.len, send));
            }
            Protocol::Get => {
                each!(sender, |p| api.ucp_get_nbx(ep, p.to.cast(), p.len, p.from as u64, rkey, send))
            }
            Protocol::Atomic => {
                let swap = sys::UCP_ATOMIC_OP_SWAP;
                each!(sender, |p| api.ucp_atomic_op_nbx(ep, swap, p.from.cast(), 1, p.to as u64, rkey, send));
            }
            Protocol::Put => {
                match &mut self.put_list {
                    Some(put) => put(),
                    None => {
                        each!(sender, |p| api.ucp_put_nbx(ep, p.from.cast(), p.len, p.to as u64, rkey, send))
                    }
                }
                // SAFETY: the endpoint lasts as long as the process.
                sender.requests.started(unsafe { api.ucp_ep_flush_nbx(ep, &self.flush) });
            }
        }
    }

    #[inline]
    fn poll_sender(&mut self) -> usize {
        self.sender.progress()
    }

    #[inline]
    fn poll_receiver(&mut self) -> usize {
        self.receiver.progress()
    }

    #[inline]
    fn sending(&self) -> usize {
        self.sender.requests.in_flight()
    }

    #[inline]
    fn receiving(&self) -> bool {
        self.receiver.requests.in_flight() > 0 || self.receiver.inbox.is_waiting()
    }

    fn has_failed(&self) -> bool {
        [self.sender, self.receiver].iter().any(|side| side.requests.health().is_err())
    }
}
