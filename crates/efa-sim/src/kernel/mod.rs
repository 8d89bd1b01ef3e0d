//! The kernel driver: the commands that libibverbs writes to a command descriptor.

mod abi;
mod call;
mod completion_queues;
mod context;
mod domains;
mod pinning;
mod query;
mod queue_pairs;
mod regions;

use std::{
    io,
    os::fd::{IntoRawFd, RawFd},
    slice,
    time::Duration,
};

use abi::{ExtendedHeader, Header};
use call::{Call, Message};
use context::Context;
use efa_fabric::{
    NicId,
    wire::{Owner, Shared},
};
use rustc_hash::FxHashMap;
use rustix::io::Errno;
use zerocopy::FromBytes;

use crate::nic::Nic;

const EXTENDED: u32 = 1 << 31;
const CREATE_AH: u32 = 5;
const DESTROY_AH: u32 = 8;

/// The driver, as far as this process uses it.
pub struct Driver {
    pub nic: Nic,
    contexts: FxHashMap<RawFd, Context>,
    dmabufs: pinning::Dmabufs,
    dice: fastrand::Rng,
    leaked_channels: u32,
}

type Handler = fn(&mut Call<'_>, &mut Message<'_>) -> Result<(), Errno>;

/// A command's handler, and the sizes of its core part and core reply when it is not extended.
fn command(number: u32) -> Option<(Handler, usize, usize)> {
    Some(match number {
        0 => (query::context, 0, 8),
        1 => (query::device, 0, 176),
        2 => (query::port, 8, 40),
        3 => (domains::allocate, 0, 4),
        4 => (|call, message| domains::free(call, message.core()), 4, 0),
        CREATE_AH => (domains::create_handle, 48, 4),
        DESTROY_AH => (|call, message| domains::destroy_handle(call, message.core()), 4, 0),
        9 => (regions::register, 32, 12),
        13 => (|call, message| regions::deregister(call, message.core()), 4, 0),
        17 => (completion_queues::create_channel, 0, 4),
        18 => (completion_queues::create, 24, 8),
        20 => (|call, message| message.reply(completion_queues::destroy(call, message.core())?, ()), 8, 8),
        24 => (queue_pairs::create, 48, 32),
        25 => (queue_pairs::query, 8, 128),
        26 => (queue_pairs::modify, 112, 0),
        27 => (
            |call, message| queue_pairs::destroy(call, message.core()).and_then(|()| message.reply((), ())),
            8,
            4,
        ),
        _ => return None,
    })
}

impl Driver {
    pub fn new(shared: &'static Shared, me: Owner) -> io::Result<Self> {
        let dice = fastrand::Rng::with_seed(shared.config.seed);
        Ok(Self {
            nic: Nic::new(shared, me)?,
            contexts: FxHashMap::default(),
            dmabufs: Default::default(),
            dice,
            leaked_channels: 0,
        })
    }

    pub fn open(&mut self, nic: NicId) -> Result<RawFd, Errno> {
        let fd = self.nic.memory.command_descriptor()?.into_raw_fd();
        // The number may be that of a descriptor that was closed unseen.
        let _ = self.close(fd);
        self.contexts.insert(fd, Context { nic, ..Context::default() });
        Ok(fd)
    }

    pub fn nic_of(&mut self, fd: RawFd) -> Result<NicId, Errno> {
        Ok(self.call(fd)?.context.nic)
    }

    fn call(&mut self, fd: RawFd) -> Result<Call<'_>, Errno> {
        let context = self.contexts.get_mut(&fd).ok_or(Errno::ACCESS)?;
        Ok(Call {
            context,
            nic: &mut self.nic,
            dmabufs: &mut self.dmabufs,
            dice: &mut self.dice,
            leaked_channels: &mut self.leaked_channels,
        })
    }

    /// Destroys what is left of a context.
    pub fn close(&mut self, fd: RawFd) -> Result<(), Errno> {
        let call = &mut self.call(fd)?;
        let queue_pairs: Vec<_> = call.context.queue_pairs.keys().copied().collect();
        let regions: Vec<_> = call.context.regions.keys().copied().collect();
        queue_pairs.into_iter().try_for_each(|handle| queue_pairs::destroy(call, handle))?;
        regions.into_iter().try_for_each(|handle| regions::deregister(call, handle))?;
        while let Some(&handle) = call.context.completion_queues.last() {
            completion_queues::destroy(call, handle)?;
        }
        while let Some(&(handle, _)) = call.context.address_handles.last() {
            domains::destroy_handle(call, handle)?;
        }
        while let Some(&handle) = call.context.domains.last() {
            domains::free(call, handle)?;
        }
        self.contexts.remove(&fd);
        Ok(())
    }

    /// Runs a command. Returns how long it blocks, which the caller waits out without the driver.
    ///
    /// # Safety
    /// Any response address in it points to as many writable bytes as its header says.
    pub unsafe fn write(&mut self, fd: RawFd, bytes: &[u8]) -> Result<Duration, Errno> {
        let (header, body) = Header::read_from_prefix(bytes).map_err(|_| Errno::INVAL)?;
        let (handler, core_size, reply_size) = command(header.command & !EXTENDED).ok_or(Errno::OPNOTSUPP)?;
        let (in_words, out_words) = (usize::from(header.in_words), usize::from(header.out_words));
        let (response, body, core_size, reply_size, total_reply) = if header.command & EXTENDED != 0 {
            let (more, body) = ExtendedHeader::read_from_prefix(body).map_err(|_| Errno::INVAL)?;
            (
                more.response,
                body,
                8 * in_words,
                8 * out_words,
                8 * (out_words + usize::from(more.driver_out_words)),
            )
        } else if reply_size > 0 {
            let (response, body) = u64::read_from_prefix(body).map_err(|_| Errno::INVAL)?;
            (response, body, core_size, reply_size, 4 * out_words)
        } else {
            (0, body, core_size, 0, 0)
        };
        let reply = if response == 0 {
            &mut []
        } else {
            // SAFETY: the caller's duty.
            unsafe { slice::from_raw_parts_mut(response as *mut u8, total_reply) }
        };
        let (core, efa) = body.split_at_checked(core_size).ok_or(Errno::INVAL)?;
        let (core_reply, efa_reply) = reply.split_at_mut_checked(reply_size).ok_or(Errno::NOSPC)?;
        let call = &mut self.call(fd)?;
        handler(call, &mut Message { core, efa, core_reply, efa_reply })?;
        let is_slow = matches!(header.command, CREATE_AH | DESTROY_AH);
        Ok(if is_slow { call.profile().choices.handle_time } else { Duration::ZERO })
    }

    /// Runs an ioctl. Refusing all but those that have no other form makes the library use `write`.
    ///
    /// # Safety
    /// `argument` is what `request` calls for.
    pub unsafe fn ioctl(
        &mut self,
        fd: RawFd,
        request: u32,
        argument: *mut abi::IoctlHeader,
    ) -> Result<(), Errno> {
        const VERBS_IOCTL: u32 = 0xc018_1b01;
        const REG_DMABUF_MR: (u16, u16) = (7, 4);
        const QUERY_PORT_SPEED: (u16, u16) = (0, 7);
        // SAFETY: the caller's duty; the header says how many attributes follow it.
        unsafe {
            let header = *argument.as_ref().filter(|_| request == VERBS_IOCTL).ok_or(Errno::NOTTY)?;
            let attributes = slice::from_raw_parts_mut(argument.add(1).cast(), header.attributes.into());
            match (header.object, header.method) {
                REG_DMABUF_MR => regions::register_dmabuf(&mut self.call(fd)?, attributes),
                QUERY_PORT_SPEED => query::speed(&self.call(fd)?, attributes),
                _ => Err(Errno::NOTTY),
            }
        }
    }
}
