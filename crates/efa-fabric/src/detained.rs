//! Lets a program decide when each request of its process arrives and completes.

use std::ffi::{CStr, c_void};

use crate::{Error, NicId, Operation};

/// A queue pair: its NIC and its number.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Station(pub NicId, pub u16);

/// A request that the device has read and checked, and holds until it is told to go on.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Detained {
    /// Names it until it has completed.
    pub ticket: usize,
    /// The queue pair that posted it.
    pub from: Station,
    /// The queue pair that it is addressed to.
    pub to: Station,
    /// What it does.
    pub operation: Operation,
    /// Whether its payload is in the entry.
    pub inline: bool,
    /// Bytes of payload.
    pub length: usize,
}

/// Takes one request, after the argument that it was passed with.
#[doc(hidden)]
pub type Collect = unsafe extern "C" fn(*mut c_void, *const c_void);

/// The preloaded device of this process, driven one request at a time. It needs manual stepping, and
/// takes the place of [`Device::step`](crate::Device::step).
#[derive(Clone, Copy, Debug)]
pub struct Detention {
    detain: unsafe extern "C" fn(Collect, *mut c_void),
    deliver: extern "C" fn(ticket: usize) -> bool,
    complete: extern "C" fn(ticket: usize),
}

/// # Safety
/// `F` is the type of the function.
unsafe fn function<F: Copy>(name: &CStr) -> Result<F, Error> {
    // SAFETY: the name is terminated, and the caller vouches for the type.
    unsafe {
        let address = libc::dlsym(libc::RTLD_DEFAULT, name.as_ptr());
        if address.is_null() { Err(Error::Absent) } else { Ok(std::mem::transmute_copy(&address)) }
    }
}

impl Detention {
    /// Finds `libefa_sim.so` in this process. It must come from the same build as the caller.
    pub fn current() -> Result<Self, Error> {
        // SAFETY: the library defines these with the types of the fields, and is never unloaded.
        unsafe {
            Ok(Self {
                detain: function(c"efa_sim_detain")?,
                deliver: function(c"efa_sim_deliver")?,
                complete: function(c"efa_sim_complete")?,
            })
        }
    }

    /// Appends the requests that have been rung since the last call, each queue's in order.
    pub fn detain(&self, requests: &mut Vec<Detained>) {
        unsafe extern "C" fn push(requests: *mut c_void, request: *const c_void) {
            // SAFETY: the device passes back the vector, and a request.
            unsafe { (*requests.cast::<Vec<Detained>>()).push(*request.cast()) };
        }
        // SAFETY: the vector is what `push` expects, and is borrowed for the call.
        unsafe { (self.detain)(push, std::ptr::from_mut(requests).cast()) };
    }

    /// Lets a request take effect. False if the device has to try again, as when the peer has no
    /// receive posted.
    pub fn deliver(&self, ticket: usize) -> bool {
        (self.deliver)(ticket)
    }

    /// Writes the completion of a request that has been delivered.
    pub fn complete(&self, ticket: usize) {
        (self.complete)(ticket);
    }
}
