//! Memory registration.

use std::os::fd::RawFd;

use efa_fabric::wire::{Region, access};
use rustix::io::Errno;

use super::{
    abi::{self, IoctlAttribute},
    call::{Call, Message, claim},
    context::Registration,
    pinning::{Pinned, mark_defined},
    query::MAX_REGION_BYTES,
};

/// Access flags that a driver may ignore, such as relaxed ordering.
const OPTIONAL_ACCESS: u32 = 0x3ff << 20;

fn check(call: &Call<'_>, request: &abi::RegMr, page_size: u64) -> Result<(), Errno> {
    call.check_domain(request.domain)?;
    let profile = call.profile();
    let supported = OPTIONAL_ACCESS
        | access::LOCAL_WRITE
        | if profile.read { access::REMOTE_READ } else { 0 }
        | if profile.write { access::REMOTE_WRITE } else { 0 };
    if request.access & (access::REMOTE_WRITE | access::LOCAL_WRITE) == access::REMOTE_WRITE
        || request.start % page_size != request.iova % page_size
        || !(1..=MAX_REGION_BYTES).contains(&request.length)
        || request.start.checked_add(request.length + page_size).is_none()
    {
        return Err(Errno::INVAL);
    }
    if request.access & !supported == 0 { Ok(()) } else { Err(Errno::OPNOTSUPP) }
}

/// Returns the handle, the local key and the remote key.
fn add(call: &mut Call<'_>, request: &abi::RegMr, pinned: Pinned, dmabuf: bool) -> Result<[u32; 3], Errno> {
    let (nic, mut tables) = (call.context.nic, call.nic.tables());
    let page_size = tables.shared.config.page_size;
    let region = Region {
        owner: tables.me,
        nic: tables.shared.position(nic) as u32,
        domain: request.domain,
        access: request.access,
        generation: 0,
        backing: pinned.backing,
        start: request.iova,
        length: request.length,
        position: pinned.position,
        pinned_bytes: (request.start % page_size + request.length).next_multiple_of(page_size),
    };
    let (slot, region) = claim(&mut tables, |tables| tables.add_region(region))?;
    let counters = tables.counters(nic);
    *if dmabuf { &mut counters.dmabuf_registrations } else { &mut counters.registrations } += 1;
    drop(tables);
    let lkey = region.lkey(slot);
    call.context.regions.insert(slot as u32, Registration { domain: request.domain, lkey, _pinned: pinned });
    Ok([slot as u32, lkey, region.rkey(slot)])
}

pub fn register(call: &mut Call<'_>, message: &mut Message<'_>) -> Result<(), Errno> {
    let request: abi::RegMr = message.core();
    check(call, &request, rustix::param::page_size() as u64)?;
    let (writable, gpu) = (request.access & access::LOCAL_WRITE != 0, call.nic.shared.config.gpu_by_address);
    let pinned = call.dmabufs.pin_address(request.start..request.start + request.length, writable, gpu)?;
    if writable {
        mark_defined(request.start, request.length);
    }
    message.reply(add(call, &request, pinned, false)?, ())
}

/// # Safety
/// The attributes for the keys point to writable words.
pub unsafe fn register_dmabuf(call: &mut Call<'_>, attributes: &mut [IoctlAttribute]) -> Result<(), Errno> {
    let [_, domain, offset, length, iova, fd, access, lkey_address, rkey_address] =
        abi::attribute_values(attributes)?;
    let request = abi::RegMr { start: offset, length, iova, domain: domain as u32, access: access as u32 };
    check(call, &request, call.nic.shared.config.page_size)?;
    let pinned = call.dmabufs.pin_file(fd as RawFd, offset..offset + length)?;
    let [handle, lkey, rkey] = add(call, &request, pinned, true)?;
    attributes
        .iter_mut()
        .filter(|attribute| attribute.id == 0)
        .for_each(|attribute| attribute.data = handle.into());
    // SAFETY: the caller's duty.
    unsafe {
        (lkey_address as *mut u32).write(lkey);
        (rkey_address as *mut u32).write(rkey);
    }
    Ok(())
}

pub fn deregister(call: &mut Call<'_>, handle: u32) -> Result<(), Errno> {
    let registration = call.context.regions.remove(&handle).ok_or(Errno::INVAL)?;
    call.nic.release_key(call.context.nic, registration.lkey);
    call.nic.tables().remove_region(handle as usize);
    Ok(())
}
