//! UCX's circular lists, whose functions are inline.

use crate::sys::ucs_list_link_t;

/// Adds `link` before `place`, which is at the end if that is the head.
///
/// # Safety
/// `place` is in a list that nobody else is using, and `link` lasts as long as it is listed.
pub unsafe fn insert_before(place: *mut ucs_list_link_t, link: *mut ucs_list_link_t) {
    // SAFETY: the caller's promise.
    unsafe {
        *link = ucs_list_link_t { prev: (*place).prev, next: place };
        (*(*place).prev).next = link;
        (*place).prev = link;
    }
}

/// Takes `link` out of its list.
///
/// # Safety
/// It is in a list that nobody else is using.
pub unsafe fn remove(link: *mut ucs_list_link_t) {
    // SAFETY: the caller's promise.
    unsafe {
        let ucs_list_link_t { prev, next } = *link;
        ((*prev).next, (*next).prev) = (next, prev);
    }
}

/// # Safety
/// `head` heads a circular list whose links are at `offset` in a `T`.
pub(crate) unsafe fn members<T>(head: *mut ucs_list_link_t, offset: usize) -> impl Iterator<Item = *mut T> {
    // SAFETY: the caller's promise.
    let links = std::iter::successors(Some(head), |&link| Some(unsafe { (*link).next }));
    links.skip(1).take_while(move |&link| link != head).map(move |link| link.wrapping_byte_sub(offset).cast())
}
