//! What every command works with.

use efa_fabric::{Profile, wire::Tables};
use rustix::io::Errno;
use zerocopy::{FromBytes, Immutable, IntoBytes};

use super::{abi::parse, context::Context, pinning::Dmabufs};
use crate::nic::Nic;

/// A command in progress.
pub struct Call<'a> {
    pub context: &'a mut Context,
    pub nic: &'a mut Nic,
    pub dmabufs: &'a mut Dmabufs,
    pub dice: &'a mut fastrand::Rng,
    pub leaked_channels: &'a mut u32,
}

/// The bytes of a command: the part that every driver has, and EFA's own.
pub struct Message<'a> {
    pub core: &'a [u8],
    pub efa: &'a [u8],
    pub core_reply: &'a mut [u8],
    pub efa_reply: &'a mut [u8],
}

impl Message<'_> {
    pub fn core<T: FromBytes + IntoBytes>(&self) -> T {
        parse(self.core)
    }

    pub fn reply(
        &mut self,
        core: impl IntoBytes + Immutable,
        efa: impl IntoBytes + Immutable,
    ) -> Result<(), Errno> {
        for (reply, bytes) in
            [(&mut *self.core_reply, core.as_bytes()), (&mut *self.efa_reply, efa.as_bytes())]
        {
            let length = bytes.len().min(reply.len());
            reply[..length].copy_from_slice(&bytes[..length]);
            reply[length..].fill(0);
        }
        Ok(())
    }
}

impl Call<'_> {
    pub fn profile(&self) -> &'static Profile {
        self.nic.shared.profile(self.context.nic)
    }

    pub fn check_domain(&self, domain: u32) -> Result<(), Errno> {
        if self.context.domains.contains(&domain) { Ok(()) } else { Err(Errno::INVAL) }
    }
}

/// Takes something that is limited, if need be from what dead processes held.
pub fn claim<T>(tables: &mut Tables<'_>, take: impl Fn(&mut Tables<'_>) -> Option<T>) -> Result<T, Errno> {
    take(tables)
        .or_else(|| {
            tables.reap();
            take(tables)
        })
        .ok_or(Errno::NOMEM)
}

/// An offset in the memfd as libefa wants it: the key of a page, and the offset in that page.
pub fn page_and_offset(offset: u64) -> (u64, u32) {
    let within = offset % rustix::param::page_size() as u64;
    (offset - within, within as u32)
}
