//! Client-server connections, on the loopback address.

use super::{Ep, ErrorMode, Worker};
use crate::library::{Release, api};
use crate::{Result, sys};
use std::{cell::RefCell, collections::VecDeque, ffi::c_void, net::Ipv4Addr, ptr};

type Requests = RefCell<VecDeque<sys::ucp_conn_request_h>>;

/// Waits for clients on a port that the system picks.
pub struct Listener {
    _destroy: Release,
    requests: Box<Requests>,
    worker: Worker,
    port: u16,
}

fn loopback(port: u16) -> libc::sockaddr_in {
    libc::sockaddr_in {
        sin_family: libc::AF_INET as libc::sa_family_t,
        sin_port: port.to_be(),
        sin_addr: libc::in_addr { s_addr: Ipv4Addr::LOCALHOST.to_bits().to_be() },
        sin_zero: [0; 8],
    }
}

fn sockaddr(address: &libc::sockaddr_in) -> sys::ucs_sock_addr {
    sys::ucs_sock_addr { addr: ptr::from_ref(address).cast(), addrlen: size_of_val(address) as u32 }
}

unsafe extern "C" fn queue_request(request: sys::ucp_conn_request_h, requests: *mut c_void) {
    // SAFETY: the queue outlives the listener, and UCP calls this from the worker's progress.
    unsafe { &*requests.cast::<Requests>() }.borrow_mut().push_back(request);
}

impl Listener {
    /// Starts listening.
    pub fn new(worker: &Worker) -> Result<Self> {
        let (api, requests, address) = (api(), Box::<Requests>::default(), loopback(0));
        let arg = (&raw const *requests).cast_mut().cast();
        let fields = sys::UCP_LISTENER_PARAM_FIELD_SOCK_ADDR | sys::UCP_LISTENER_PARAM_FIELD_CONN_HANDLER;
        let params = sys::ucp_listener_params {
            field_mask: fields.into(),
            sockaddr: sockaddr(&address),
            conn_handler: sys::ucp_listener_conn_handler { cb: Some(queue_request), arg },
            ..Default::default()
        };
        let field_mask = sys::UCP_LISTENER_ATTR_FIELD_SOCKADDR.into();
        let (mut raw, mut attr) =
            (ptr::null_mut(), sys::ucp_listener_attr { field_mask, ..Default::default() });
        // SAFETY: the listener is destroyed once, before its queue and its worker go. Its address is IPv4.
        unsafe {
            api.ucp_listener_create(worker.raw(), &params, &mut raw).check("ucp_listener_create")?;
            let destroy = Release::new(move || api.ucp_listener_destroy(raw));
            api.ucp_listener_query(raw, &mut attr).check("ucp_listener_query")?;
            let port = u16::from_be((*(&raw const attr.sockaddr).cast::<libc::sockaddr_in>()).sin_port);
            Ok(Self { _destroy: destroy, requests, worker: worker.clone(), port })
        }
    }

    /// What a client gives to [`Worker::dial`].
    pub fn port(&self) -> u16 {
        self.port
    }

    /// Whether [`Listener::accept`] has a client to take.
    pub fn has_client(&self) -> bool {
        !self.requests.borrow().is_empty()
    }

    /// Connects to the client that has waited longest.
    pub fn accept(&self, mode: ErrorMode) -> Result<Ep> {
        let conn_request = self.requests.borrow_mut().pop_front().expect("a client is waiting");
        let field_mask = sys::UCP_EP_PARAM_FIELD_CONN_REQUEST.into();
        let peer = sys::ucp_ep_params { field_mask, conn_request, ..Default::default() };
        // SAFETY: a request of this listener, used once.
        unsafe { self.worker.create_ep(peer, mode) }
    }
}

impl Worker {
    /// Connects to a [`Listener`].
    pub fn dial(&self, port: u16, mode: ErrorMode) -> Result<Ep> {
        let address = loopback(port);
        let peer = sys::ucp_ep_params {
            field_mask: (sys::UCP_EP_PARAM_FIELD_SOCK_ADDR | sys::UCP_EP_PARAM_FIELD_FLAGS).into(),
            flags: sys::UCP_EP_PARAMS_FLAGS_CLIENT_SERVER,
            sockaddr: sockaddr(&address),
            ..Default::default()
        };
        // SAFETY: UCP copies the address.
        unsafe { self.create_ep(peer, mode) }
    }
}
