//! Ownership of what libibverbs creates.

use std::ffi::c_int;
use std::io;
use std::ptr::NonNull;

use super::fork::Origin;

/// Turns a call's null result into its error.
pub(super) fn created<T>(result: *mut T) -> io::Result<NonNull<T>> {
    NonNull::new(result).ok_or_else(io::Error::last_os_error)
}

/// A verbs object, destroyed on drop unless this is a forked child.
pub(super) struct Owned<T> {
    raw: NonNull<T>,
    destroy: unsafe extern "C" fn(*mut T) -> c_int,
    origin: Origin,
}

// SAFETY: libibverbs ties no object to a thread, and locks inside the calls that take one.
unsafe impl<T> Send for Owned<T> {}
// SAFETY: a shared reference gives out nothing but the pointer.
unsafe impl<T> Sync for Owned<T> {}

impl<T> Owned<T> {
    /// Takes the result of a call that has just returned, or gives its error.
    ///
    /// # Safety
    /// `result` is null or a new object that `destroy` ends. The owner drops it after all that is
    /// made from it, and before what it was made from.
    pub unsafe fn new(result: *mut T, destroy: unsafe extern "C" fn(*mut T) -> c_int) -> io::Result<Self> {
        Ok(Self { raw: created(result)?, destroy, origin: Origin::here() })
    }

    #[inline(always)]
    pub fn as_ptr(&self) -> *mut T {
        self.raw.as_ptr()
    }

    /// The process that created it.
    pub fn origin(&self) -> Origin {
        self.origin
    }
}

impl<T> Drop for Owned<T> {
    fn drop(&mut self) {
        if self.origin.is_here() {
            // SAFETY: `new` was promised that this ends the object, and that nothing uses it by now.
            unsafe { (self.destroy)(self.as_ptr()) };
        }
    }
}
