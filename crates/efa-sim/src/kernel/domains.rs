//! Protection domains and their address handles.

use efa_fabric::{
    NicId,
    wire::{Domain, Handle},
};
use rustix::io::Errno;

use super::{
    abi,
    call::{Call, Message, claim},
};

pub fn allocate(call: &mut Call<'_>, message: &mut Message<'_>) -> Result<(), Errno> {
    let (nic, mut tables) = (call.context.nic, call.nic.tables());
    let domain = Domain { owner: tables.me };
    let slot = claim(&mut tables, |tables| tables.domains(nic).insert(domain))? as u32;
    call.context.domains.push(slot);
    message.reply(slot, [0, slot])
}

pub fn free(call: &mut Call<'_>, domain: u32) -> Result<(), Errno> {
    call.check_domain(domain)?;
    let context = &mut *call.context;
    if context.address_handles.iter().any(|&(_, of)| of == domain)
        || context.regions.values().any(|region| region.domain == domain)
        || context.queue_pairs.keys().any(|&key| call.nic.queues[key as usize].sender.setup.domain == domain)
    {
        return Err(Errno::BUSY);
    }
    context.domains.retain(|&other| other != domain);
    call.nic.tables().domains(context.nic).remove(domain as usize);
    Ok(())
}

/// Handles for one GID in one domain are one object.
pub fn create_handle(call: &mut Call<'_>, message: &mut Message<'_>) -> Result<(), Errno> {
    let abi::CreateAh { domain, gid, .. } = message.core();
    call.check_domain(domain)?;
    let (nic, mut tables) = (call.context.nic, call.nic.tables());
    let peer = NicId::from_gid(&gid).filter(|&peer| tables.shared.exists(peer)).ok_or(Errno::INVAL)?;
    if tables.refuses_handle(nic, peer, call.dice) {
        return Err(Errno::INVAL);
    }
    let fresh = Handle { owner: tables.me, domain, gid, references: 0, serial: tables.next_serial() };
    let slot = claim(&mut tables, |tables| {
        tables.handle_for(nic, domain, peer).or_else(|| {
            let has_room = tables.counters(nic).address_handles < tables.state.limits.address_handles;
            let slot = has_room.then(|| tables.handles(nic).insert(fresh))??;
            tables.counters(nic).address_handles += 1;
            Some(slot)
        })
    })?;
    tables.handles(nic).get(slot).ok_or(Errno::INVAL)?.references += 1;
    call.context.address_handles.push((slot as u32, domain));
    message.reply(slot as u32, [0, slot as u32])
}

pub fn destroy_handle(call: &mut Call<'_>, slot: u32) -> Result<(), Errno> {
    let held = &mut call.context.address_handles;
    held.swap_remove(held.iter().rposition(|&(other, _)| other == slot).ok_or(Errno::INVAL)?);
    call.nic.settle();
    let (nic, mut tables) = (call.context.nic, call.nic.tables());
    let serial = tables.next_serial();
    let handle = tables.handles(nic).get(slot as usize).ok_or(Errno::INVAL)?;
    handle.serial = serial;
    handle.references -= 1;
    if handle.references == 0 {
        tables.handles(nic).remove(slot as usize);
        tables.counters(nic).address_handles -= 1;
    }
    Ok(())
}
