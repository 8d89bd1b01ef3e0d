//! UCX's completions and pending requests, which the protocol knows as tokens.

use std::ptr;

use uct_abi::sys::*;

use crate::proto::Token;

/// The token for a completion or a pending request, unless it is null.
#[inline(always)]
pub fn token<T>(pointer: *mut T) -> Option<Token> {
    Token::new(pointer.expose_provenance())
}

#[inline(always)]
pub fn pointer<T>(token: Token) -> *mut T {
    ptr::with_exposed_provenance_mut(token.get())
}

/// Counts a completion down, keeping its first error, and calls its function at zero.
///
/// # Safety
/// `completion` is one that the caller of an operation is waiting on.
#[inline(always)]
pub unsafe fn fire(completion: *mut uct_completion_t, status: ucs_status_t) {
    // SAFETY: the caller's promise.
    unsafe {
        if status != UCS_OK && (*completion).status == UCS_OK {
            (*completion).status = status;
        }
        (*completion).count -= 1;
        if (*completion).count == 0
            && let Some(function) = (*completion).func
        {
            function(completion);
        }
    }
}
