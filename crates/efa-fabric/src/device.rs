//! Steps the device of this process by hand.

use std::{ffi::c_void, time::Duration};

use crate::Error;

type Advance = unsafe extern "C" fn(nanoseconds: u64) -> usize;

/// The preloaded device of this process. It executes the requests that this process has posted.
#[derive(Clone, Copy, Debug)]
pub struct Device {
    advance: Advance,
}

impl Device {
    /// Finds `libefa_sim.so` in this process.
    pub fn current() -> Result<Self, Error> {
        // SAFETY: the name is terminated, and the library defines it with the signature `Advance`.
        let advance = unsafe {
            std::mem::transmute::<*mut c_void, Option<Advance>>(libc::dlsym(
                libc::RTLD_DEFAULT,
                c"efa_sim_advance".as_ptr(),
            ))
        };
        advance.map(|advance| Self { advance }).ok_or(Error::Absent)
    }

    /// Executes what has been rung, and returns the number of requests that completed since the last step. When the
    /// fabric reorders, some are left for later steps. A step makes no system call and allocates
    /// nothing while traffic is steady and stays in this process, unless it raises an event.
    pub fn step(&self) -> usize {
        self.advance(Duration::ZERO)
    }

    /// Lets `time` of device time pass, then steps. Under `Config::wqe_rate` and manual stepping,
    /// this is the only thing that lets entries through; idle time is not saved up.
    pub fn advance(&self, time: Duration) -> usize {
        // SAFETY: the function has no preconditions, and a preloaded library is never unloaded.
        unsafe { (self.advance)(time.as_nanos().try_into().unwrap_or(u64::MAX)) }
    }
}
