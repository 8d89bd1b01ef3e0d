//! The network interfaces of a node, as `ioctl` shows them: `lo`, and `lo` again for launchers.

use std::{
    ffi::{c_char, c_int, c_short, c_ulong, c_void},
    mem, slice,
};

use efa_fabric::node::LAUNCHER_INTERFACE;
use libc::{IFNAMSIZ, ifconf, ifreq};

use super::node::own_name;

const QUESTIONS: [c_ulong; 6] = [
    libc::SIOCGIFFLAGS,
    libc::SIOCGIFINDEX,
    libc::SIOCGIFADDR,
    libc::SIOCGIFNETMASK,
    libc::SIOCGIFHWADDR,
    libc::SIOCGIFMTU,
];

fn padded(name: &str) -> [c_char; IFNAMSIZ] {
    std::array::from_fn(|i| name.as_bytes().get(i).map_or(0, |&byte| byte as c_char))
}

/// # Safety
/// As for libc's `ioctl`.
pub(super) unsafe fn ioctl(fd: c_int, request: c_ulong, argument: *mut c_void) -> c_int {
    let concerns_us = request == libc::SIOCGIFCONF || QUESTIONS.contains(&request);
    // SAFETY: the caller's duty. Each of these requests takes the structure that it is cast to.
    unsafe {
        match request {
            _ if !concerns_us || argument.is_null() || own_name().is_none() => pass(fd, request, argument),
            libc::SIOCGIFCONF => list(fd, &mut *argument.cast()),
            _ => ask(fd, request, &mut *argument.cast()),
        }
    }
}

/// # Safety
/// `argument` suits `request`.
unsafe fn pass<T>(fd: c_int, request: c_ulong, argument: *mut T) -> c_int {
    // SAFETY: the caller's duty.
    unsafe { libc::syscall(libc::SYS_ioctl, fd, request, argument) as c_int }
}

/// # Safety
/// `request` is one of `QUESTIONS`.
unsafe fn ask(fd: c_int, request: c_ulong, interface: &mut ifreq) -> c_int {
    let (asked, ours) = (interface.ifr_name, padded(LAUNCHER_INTERFACE));
    let is_ours = asked[..=LAUNCHER_INTERFACE.len()] == ours[..=LAUNCHER_INTERFACE.len()];
    if is_ours {
        interface.ifr_name = padded("lo");
    }
    // SAFETY: these requests take an `ifreq`, and `SIOCGIFFLAGS` fills in its flags.
    unsafe {
        let outcome = pass(fd, request, interface);
        if is_ours && outcome == 0 && request == libc::SIOCGIFFLAGS {
            interface.ifr_ifru.ifru_flags &= !(libc::IFF_LOOPBACK as c_short);
        }
        interface.ifr_name = asked;
        outcome
    }
}

/// # Safety
/// The buffer of `listing` is null, which asks for the length alone, or has the length that it states.
unsafe fn list(fd: c_int, listing: &mut ifconf) -> c_int {
    let names = ["lo", LAUNCHER_INTERFACE];
    let mut count = names.len();
    // SAFETY: the caller's duty, and zero is a valid `ifreq`.
    unsafe {
        if !listing.ifc_ifcu.ifcu_req.is_null() {
            count = count.min(listing.ifc_len.max(0) as usize / size_of::<ifreq>());
            for (entry, name) in
                slice::from_raw_parts_mut(listing.ifc_ifcu.ifcu_req, count).iter_mut().zip(names)
            {
                *entry = ifreq { ifr_name: padded(name), ..mem::zeroed() };
                if ask(fd, libc::SIOCGIFADDR, entry) != 0 {
                    return -1;
                }
            }
        }
    }
    listing.ifc_len = (count * size_of::<ifreq>()) as c_int;
    0
}
