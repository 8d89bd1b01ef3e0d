//! How messages are laid out for handlers, and how the buffers that they keep come back.

use std::cell::Cell;
use std::ffi::c_void;
use std::mem::offset_of;
use std::ptr;

use uct_abi::Host;
use uct_abi::layout::AmHandler;
use uct_abi::sys::*;

use super::status::Outcome;
use crate::efa::BufferLayout;
use crate::proto::RxBuffer;

/// The largest headroom and alignment. Each receive buffer pays for both.
const MAX_PADDING: usize = 1 << 20;

/// Precedes the descriptor of a kept message. UCX reads the last word to release it.
#[repr(C, packed)]
struct Receipt {
    /// The allocation, if the message is a copy.
    copy: Option<Box<[u8]>>,
    buffer: RxBuffer,
    release: *const uct_recv_desc_t,
}

pub struct Loans {
    pub layout: BufferLayout,
    /// What the handler may write before a message that it can keep.
    headroom: usize,
    /// One less than the alignment that the user asked for.
    align_mask: usize,
    /// The longest message that the interface advertises. UCP has no room to copy a longer one,
    /// which a peer with a larger segment size can send.
    longest_to_copy: usize,
    release: uct_recv_desc_t,
    /// Has the layout of a receive buffer, for a message that cannot be delivered where it is.
    scratch: Cell<Option<Box<[u8]>>>,
}

impl Loans {
    /// Where the hook is that UCX passes when it releases a message.
    pub const HOOK_OFFSET: usize = offset_of!(Self, release);

    /// The layout of receive buffers of `segment` bytes.
    ///
    /// # Safety
    /// `params` is the argument of `iface_open`.
    pub unsafe fn new(host: &Host, params: *const uct_iface_params_t, segment: u16) -> Outcome<Self> {
        let (mut align, mut align_offset) = (0, 0);
        // SAFETY: the caller's promise, and the mask says which parameters are set.
        let (headroom, asked) = unsafe {
            let status = (host.functions.uct_iface_param_am_alignment)(
                params,
                segment.into(),
                0,
                0,
                &mut align,
                &mut align_offset,
            );
            if status != UCS_OK {
                return Err(status);
            }
            let has = |field| (*params).field_mask & u64::from(field) != 0;
            let headroom = if has(UCT_IFACE_PARAM_FIELD_RX_HEADROOM) { (*params).rx_headroom } else { 0 };
            (headroom, has(UCT_IFACE_PARAM_FIELD_AM_ALIGNMENT))
        };
        if !align.is_power_of_two() || align.max(headroom) > MAX_PADDING {
            tracing::error!(
                "am_alignment is {align} and rx_headroom {headroom}; keep both within 1 MiB, the first a power of two"
            );
            return Err(UCS_ERR_INVALID_PARAM);
        }
        Ok(Self {
            layout: BufferLayout { segment, headroom: size_of::<Receipt>() + headroom, align, align_offset },
            headroom,
            align_mask: if asked { align - 1 } else { 0 },
            longest_to_copy: 0,
            release: uct_recv_desc_t::default(),
            scratch: Cell::new(None),
        })
    }

    /// The same for an interface that advertises messages up to `max_message`, and takes them back in `release`.
    pub fn for_interface(
        self,
        max_message: usize,
        release: unsafe extern "C" fn(*mut uct_recv_desc_t, *mut c_void),
    ) -> Self {
        Self { release: uct_recv_desc_t { cb: Some(release) }, longest_to_copy: max_message, ..self }
    }

    /// Ends a loan. Returns its receive buffer, unless it was of a copy.
    ///
    /// # Safety
    /// A handler has kept `descriptor`, and is done with it.
    #[inline(always)]
    pub unsafe fn take_back(descriptor: *mut c_void) -> Option<RxBuffer> {
        // SAFETY: `lend` wrote the receipt.
        let Receipt { copy, buffer, .. } = unsafe { descriptor.cast::<Receipt>().sub(1).read() };
        copy.is_none().then_some(buffer)
    }

    /// Calls the handler, which may keep the receive buffer that `message` starts. Returns whether it does.
    ///
    /// # Safety
    /// The bytes stay put meanwhile, and have the layout's headroom before them.
    #[inline(always)]
    pub unsafe fn lend(
        &self,
        handler: AmHandler,
        message: *mut [u8],
        buffer: RxBuffer,
        copy: &mut Option<Box<[u8]>>,
    ) -> bool {
        // SAFETY: the caller's promise.
        unsafe {
            let kept = (handler.cb)(handler.arg, message.cast(), message.len(), UCT_CB_PARAM_FLAG_DESC)
                == UCS_INPROGRESS;
            if kept {
                let descriptor = ptr::with_exposed_provenance_mut::<Receipt>(message.addr() - self.headroom);
                descriptor.sub(1).write(Receipt { copy: copy.take(), buffer, release: &self.release });
            }
            kept
        }
    }

    /// Calls the handler with bytes that it cannot keep.
    ///
    /// # Safety
    /// The bytes, at most a segment, stay put meanwhile.
    #[inline(always)]
    pub unsafe fn show(&self, handler: AmHandler, message: *mut [u8]) {
        // SAFETY: the caller's promise.
        unsafe {
            if self.shortfall(message.addr()) & self.align_mask == 0 && message.len() <= self.longest_to_copy
            {
                (handler.cb)(handler.arg, message.cast(), message.len(), 0);
            } else {
                self.show_copy(handler, &*message);
            }
        }
    }

    /// What is missing for `address` to be aligned, before masking.
    #[inline(always)]
    fn shortfall(&self, address: usize) -> usize {
        address.wrapping_add(self.layout.align_offset).wrapping_neg()
    }

    /// Delivers an aligned copy, which the handler may keep if it is too long to copy again.
    #[cold]
    #[inline(never)]
    fn show_copy(&self, handler: AmHandler, message: &[u8]) {
        let BufferLayout { segment, headroom, align, .. } = self.layout;
        let mut scratch = self.scratch.take();
        let bytes = scratch.get_or_insert_with(|| vec![0; headroom + align + usize::from(segment)].into());
        let start =
            headroom + (self.shortfall(bytes.as_mut_ptr().expose_provenance() + headroom) & (align - 1));
        let copy = &mut bytes[start..][..message.len()];
        copy.copy_from_slice(message);
        let copy = ptr::from_mut(copy);
        // SAFETY: the copy has its headroom, and its allocation stays ours or goes into the receipt.
        unsafe {
            if message.len() > self.longest_to_copy {
                self.lend(handler, copy, 0, &mut scratch);
            } else {
                (handler.cb)(handler.arg, copy.cast(), message.len(), 0);
            }
        }
        self.scratch.set(scratch);
    }
}
