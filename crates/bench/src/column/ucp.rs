//! Both UCX columns at the UCP layer. Requests end in callbacks, as in `ucx_perftest` and Open MPI.

use std::{
    cell::Cell,
    ffi::c_void,
    mem::{ManuallyDrop, forget},
    ptr,
};

use anyhow::{Result, ensure};
use ucx_client::{
    Status, load, sys,
    ucp::{Context, ErrorMode, Worker},
};

use super::{
    harness,
    payload::{Inbox, Payload, Piece},
};
use crate::case::{Case, Protocol};

const AM_ID: u32 = 1;
const TAG: u64 = 7;

/// One side's requests. It is never freed.
struct Side {
    api: &'static sys::Api,
    worker: sys::ucp_worker_h,
    /// Briefly negative if a callback runs inside the call that made its request.
    in_flight: Cell<isize>,
    inbox: &'static Inbox,
}

impl Side {
    fn leak(worker: &Worker, inbox: &'static Inbox) -> Result<&'static Self> {
        Ok(Box::leak(Box::new(Self { api: load()?, worker: worker.raw(), in_flight: Cell::new(0), inbox })))
    }

    fn params(&self, cb: sys::ucp_request_param_t__bindgen_ty_1) -> sys::ucp_request_param_t {
        sys::ucp_request_param_t {
            op_attr_mask: sys::UCP_OP_ATTR_FIELD_CALLBACK | sys::UCP_OP_ATTR_FIELD_USER_DATA,
            cb,
            user_data: ptr::from_ref(self).cast_mut().cast(),
            ..Default::default()
        }
    }

    /// Takes the result of a call.
    #[inline]
    fn started(&self, request: *mut c_void) {
        if !request.is_null() {
            assert!(request as isize > 0, "a UCP call failed: {}", Status(request as isize as i8));
            self.in_flight.set(self.in_flight.get() + 1);
        }
    }

    #[inline]
    fn progress(&self) -> usize {
        // SAFETY: the worker lasts as long as the process.
        unsafe { self.api.ucp_worker_progress(self.worker) as usize }
    }
}

unsafe extern "C" fn ended(request: *mut c_void, status: Status, side: *mut c_void) {
    assert!(status == Status::OK, "a UCP request failed: {status}");
    // SAFETY: the argument is the side that made the request, which nothing else frees.
    unsafe {
        let side = &*side.cast::<Side>();
        side.in_flight.set(side.in_flight.get() - 1);
        side.api.ucp_request_free(request);
    }
}

unsafe extern "C" fn received<Info>(request: *mut c_void, status: Status, _info: Info, side: *mut c_void) {
    // SAFETY: the same request and argument.
    unsafe { ended(request, status, side) };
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
            let params = side.params(sys::ucp_request_param_t__bindgen_ty_1 { recv_am: Some(received) });
            let to = side.inbox.next(len).to.cast();
            side.started(side.api.ucp_am_recv_data_nbx(side.worker, data, to, len, &params));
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
        let mode = if case.peer { ErrorMode::Peer } else { ErrorMode::None };
        let (ep, reverse) = (near.connect(&far.address()?, mode)?, far.connect(&near.address()?, mode)?);
        let lanes = ep.lanes()?;
        ensure!(lanes.iter().all(|(transport, _)| transport == "srd"), "UCP chose the lanes {lanes:?}");

        let (sender, receiver) = (Side::leak(&near, payload.inbox)?, Side::leak(&far, payload.inbox)?);
        let send = sender.params(sys::ucp_request_param_t__bindgen_ty_1 { send: Some(ended) });
        let mut link = Self {
            protocol,
            sender,
            receiver,
            ep: ep.raw(),
            reverse: reverse.raw(),
            rkey: ptr::null_mut(),
            send,
            receive: receiver.params(sys::ucp_request_param_t__bindgen_ty_1 { recv: Some(received) }),
            flush: send,
            put_list: None,
        };
        match protocol {
            Protocol::Tag => {}
            Protocol::Am => link.handle_active_messages()?,
            Protocol::Stream => {
                link.receive.cb.recv_stream = Some(received);
                link.receive.op_attr_mask |= sys::UCP_OP_ATTR_FIELD_FLAGS;
                link.receive.flags = sys::UCP_STREAM_RECV_FLAG_WAITALL;
            }
            Protocol::Put | Protocol::Get => {
                let (local, remote) = payload.local_and_remote();
                let (local, remote) = (near.context().map(local)?, far.context().map(remote)?);
                let rkey = ep.unpack(&remote.pack()?)?;
                link.rkey = rkey.raw();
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

    fn handle_active_messages(&self) -> Result<()> {
        let fields = sys::UCP_AM_HANDLER_PARAM_FIELD_ID
            | sys::UCP_AM_HANDLER_PARAM_FIELD_CB
            | sys::UCP_AM_HANDLER_PARAM_FIELD_ARG;
        let (Side { api, worker, .. }, arg) = (self.receiver, self.receive.user_data);
        let handler = sys::ucp_am_handler_param {
            field_mask: fields.into(),
            id: AM_ID,
            flags: 0,
            cb: Some(handle_am),
            arg,
        };
        // SAFETY: a live worker, and the side is never freed.
        Ok(unsafe { api.ucp_worker_set_am_recv_handler(*worker, &handler) }.check("set_am_recv_handler")?)
    }
}

impl harness::Link for Link {
    /// Receives are posted ahead of their messages, and a burst of puts ends with a flush.
    #[inline]
    fn post(&mut self, burst: &'static [Piece]) {
        let Self { sender, receiver, ep, reverse, rkey, ref send, ref receive, .. } = *self;
        let api = sender.api;
        macro_rules! each {
            ($side:ident, |$piece:ident| $call:expr) => {
                for $piece in burst {
                    // SAFETY: the handles and the piece last as long as the process.
                    $side.started(unsafe { $call });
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
            Protocol::Put => {
                match &mut self.put_list {
                    Some(put) => put(),
                    None => {
                        each!(sender, |p| api.ucp_put_nbx(ep, p.from.cast(), p.len, p.to as u64, rkey, send))
                    }
                }
                // SAFETY: the endpoint lasts as long as the process.
                sender.started(unsafe { api.ucp_ep_flush_nbx(ep, &self.flush) });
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
        self.sender.in_flight.get() as usize
    }

    #[inline]
    fn receiving(&self) -> bool {
        self.receiver.in_flight.get() > 0 || self.receiver.inbox.is_waiting()
    }
}
