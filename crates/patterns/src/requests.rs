//! Counts UCP's requests, which end in callbacks as in `ucx_perftest` and Open MPI.

use std::{cell::Cell, ffi::c_void, ptr};

use anyhow::Result;
use ucx_client::{Status, load, sys};

/// The requests of one worker. It is never freed, since one may outlive its caller.
pub struct Requests {
    /// UCX's functions.
    pub api: &'static sys::Api,
    /// Briefly negative if a callback runs inside the call that made its request.
    in_flight: Cell<isize>,
    failure: Cell<Status>,
}

unsafe extern "C" fn ended(request: *mut c_void, status: Status, requests: *mut c_void) {
    // SAFETY: the argument is what counts the request, which nothing else frees.
    unsafe {
        let requests = &*requests.cast::<Requests>();
        if status != Status::OK {
            requests.failure.set(status);
        }
        requests.in_flight.set(requests.in_flight.get() - 1);
        requests.api.ucp_request_free(request);
    }
}

unsafe extern "C" fn received<Info>(request: *mut c_void, status: Status, _: Info, requests: *mut c_void) {
    // SAFETY: the same request and argument.
    unsafe { ended(request, status, requests) };
}

type Callback = sys::ucp_request_param_t__bindgen_ty_1;

impl Requests {
    /// A count of none.
    pub fn leak() -> Result<&'static Self> {
        Ok(Box::leak(Box::new(Self {
            api: load()?,
            in_flight: Cell::new(0),
            failure: Cell::new(Status::OK),
        })))
    }

    fn params(&'static self, cb: Callback) -> sys::ucp_request_param_t {
        sys::ucp_request_param_t {
            op_attr_mask: sys::UCP_OP_ATTR_FIELD_CALLBACK | sys::UCP_OP_ATTR_FIELD_USER_DATA,
            cb,
            user_data: ptr::from_ref(self).cast_mut().cast(),
            ..Default::default()
        }
    }

    /// The parameters of a send, a put, a get, an atomic operation or a flush.
    pub fn for_send(&'static self) -> sys::ucp_request_param_t {
        self.params(Callback { send: Some(ended) })
    }

    /// The parameters of a tagged receive.
    pub fn for_tag_receive(&'static self) -> sys::ucp_request_param_t {
        self.params(Callback { recv: Some(received) })
    }

    /// The parameters of a receive from a stream, or of the data of an active message.
    pub fn for_data_receive(&'static self) -> sys::ucp_request_param_t {
        self.params(Callback { recv_stream: Some(received) })
    }

    /// Takes the result of a call that was made with such parameters.
    #[inline]
    pub fn started(&self, request: *mut c_void) {
        match request as isize {
            0 => {}
            1.. => self.in_flight.set(self.in_flight.get() + 1),
            error => self.failure.set(Status(error as i8)),
        }
    }

    /// The number that have not ended.
    #[inline]
    pub fn in_flight(&self) -> usize {
        self.in_flight.get() as usize
    }

    /// Fails if a call or a request has.
    pub fn health(&self) -> Result<()> {
        Ok(self.failure.get().check("a UCP request")?)
    }
}
