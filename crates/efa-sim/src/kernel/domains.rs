//! Protection domains and their address handles.

use efa_fabric::{NicId, wire::Domain};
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
    let slot = claim(&mut tables, |tables| tables.hold_handle(nic, domain, peer))?;
    call.context.address_handles.push((slot as u32, domain));
    message.reply(slot as u32, [0, slot as u32])
}

pub fn destroy_handle(call: &mut Call<'_>, slot: u32) -> Result<(), Errno> {
    let held = &mut call.context.address_handles;
    held.swap_remove(held.iter().rposition(|&(other, _)| other == slot).ok_or(Errno::INVAL)?);
    call.nic.settle();
    call.nic.tables().release_handle(call.context.nic, slot as usize);
    Ok(())
}
