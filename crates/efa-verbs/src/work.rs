//! Posts and polls through libefa, which works on every generation and rdma-core.

use std::{io, ptr};

use crate::{
    library::{Error, Outcome, sys::*},
    nic::Handle,
    queue_pair::QueuePair,
};

/// Where a send goes.
#[derive(Clone, Copy, Debug)]
pub struct Destination {
    /// The handle of the peer's device.
    pub handle: Handle,
    /// The number of its queue pair.
    pub qp: u16,
    /// The key to present.
    pub qkey: u32,
}

/// The end of a send or receive.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Completion {
    /// What it was posted with.
    pub id: u64,
    /// The device's own status; 0 for success.
    pub status: u8,
}

fn operation<T>(operation: Option<T>) -> T {
    operation.expect("libibverbs sets every operation")
}

impl QueuePair {
    fn operations(&self) -> &ibv_context_ops {
        // SAFETY: the device is open for as long as the queue pair lives.
        unsafe { &(*self.nic().context).ops }
    }

    /// Posts a send of one registered buffer.
    ///
    /// # Safety
    /// The destination's handle is a live one of this queue pair's device.
    pub unsafe fn send(&self, id: u64, mut buffer: ibv_sge, to: Destination) -> Result<(), Error> {
        let mut request = ibv_send_wr {
            wr_id: id,
            sg_list: &mut buffer,
            num_sge: 1,
            opcode: IBV_WR_SEND,
            send_flags: IBV_SEND_SIGNALED,
            ..Default::default()
        };
        // SAFETY: any bytes are valid in the union, the queue pair is live, and so is the handle.
        unsafe {
            let address = &mut request.wr.ud;
            (address.ah, address.remote_qpn, address.remote_qkey) = (to.handle.object, to.qp.into(), to.qkey);
            operation(self.operations().post_send)(self.qp, &mut request, &mut ptr::null_mut())
        }
        .checked("ibv_post_send")
        .map(drop)
    }

    /// Posts a receive into one registered buffer.
    pub fn receive(&self, id: u64, mut buffer: ibv_sge) -> Result<(), Error> {
        let mut request = ibv_recv_wr { wr_id: id, sg_list: &mut buffer, num_sge: 1, next: ptr::null_mut() };
        // SAFETY: the queue pair is live, and the device writes only to memory that was lent to it.
        unsafe { operation(self.operations().post_recv)(self.qp, &mut request, &mut ptr::null_mut()) }
            .checked("ibv_post_recv")
            .map(drop)
    }

    /// Takes the next completion, if there is one.
    pub fn poll(&self) -> Result<Option<Completion>, Error> {
        let mut found = ibv_wc::default();
        // SAFETY: the queue is live, and there is room for one completion.
        match unsafe { operation(self.operations().poll_cq)(self.cq, 1, &mut found) } {
            0 => Ok(None),
            1 => Ok(Some(Completion { id: found.wr_id, status: found.vendor_err as u8 })),
            error => Err(Error { call: "ibv_poll_cq", cause: io::Error::from_raw_os_error(error.abs()) }),
        }
    }
}
