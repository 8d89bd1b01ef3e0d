//! Calls from the protocol back into UCX, and the receive buffers that handlers keep.

use std::cell::UnsafeCell;
use std::ffi::c_void;
use std::mem::offset_of;
use std::ptr;

use uct_abi::Host;
use uct_abi::layout::BaseIface;
use uct_abi::sys::*;

use super::iface::{Common, Iface};
use super::log;
use super::status::{self, Outcome, guard};
use crate::efa::{BufferLayout, DataPath, Port};
use crate::proto::{self, Core, Dispatched, Failure, Fetched, Message, RxBuffer, Status, Token};

/// The largest headroom and alignment. Each receive buffer pays for both.
const MAX_PADDING: usize = 1 << 20;

/// The function that unpacks a buffered read.
pub type Unpack = unsafe extern "C" fn(*mut c_void, *const c_void, usize);

/// Precedes the descriptor of a kept buffer. UCX reads the last word to release it.
#[repr(C, packed)]
struct Receipt {
    buffer: RxBuffer,
    release: *const uct_recv_desc_t,
}

/// How messages are laid out for handlers, and how kept ones come back.
pub struct Loans {
    pub layout: BufferLayout,
    /// What the handler may write before a message that it can keep.
    headroom: usize,
    release: uct_recv_desc_t,
    /// One less than the alignment that the user asked for.
    align_mask: usize,
    /// Where a message that shared a packet is copied to align it.
    scratch: UnsafeCell<Vec<u8>>,
}

impl Loans {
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
            release: uct_recv_desc_t::default(),
            align_mask: if asked { align - 1 } else { 0 },
            scratch: UnsafeCell::new(if asked { vec![0; align + usize::from(segment)] } else { Vec::new() }),
        })
    }

    pub fn released_by(self, release: unsafe extern "C" fn(*mut uct_recv_desc_t, *mut c_void)) -> Self {
        Self { release: uct_recv_desc_t { cb: Some(release) }, ..self }
    }

    /// The bytes at `data`, or a copy of them that is aligned as the user asked.
    ///
    /// # Safety
    /// `data` has `length` bytes, at most a segment, and no handler is running.
    #[inline(always)]
    unsafe fn aligned(&self, data: *mut u8, length: usize) -> *mut u8 {
        let shortfall = |address: *mut u8| {
            address.addr().wrapping_add(self.layout.align_offset).wrapping_neg() & self.align_mask
        };
        if shortfall(data) == 0 {
            return data;
        }
        // SAFETY: the scratch area has room for a segment at any alignment, and nothing else uses it.
        unsafe {
            let scratch = (*self.scratch.get()).as_mut_ptr();
            let copy = scratch.add(shortfall(scratch));
            copy.copy_from_nonoverlapping(data, length);
            copy
        }
    }
}

/// Takes back a buffer that a handler kept.
pub unsafe extern "C" fn release<Q: DataPath>(hook: *mut uct_recv_desc_t, descriptor: *mut c_void) {
    // SAFETY: `deliver` wrote the receipt, whose hook is a field of an interface with this data path.
    guard((), || unsafe {
        let iface =
            Iface::<Q>::of(hook.byte_sub(offset_of!(Common, loans) + offset_of!(Loans, release)).cast());
        let buffer = descriptor.cast::<Receipt>().sub(1).read().buffer;
        if iface.common.origin.is_here() {
            iface.with_core(|core| core.release(buffer));
        }
    });
}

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

impl<Q: DataPath> proto::Host for Iface<Q> {
    type Nic = Port<Q>;

    #[inline(always)]
    fn core<T>(&self, action: impl FnOnce(&mut Core<Port<Q>>) -> T) -> T {
        self.with_core(action)
    }

    #[inline(always)]
    fn deliver(&self, message: Message) -> bool {
        let bytes: *mut [u8] = self.with_core(|core| ptr::from_mut(core.message_bytes(&message)));
        let (data, length, loans) = (bytes.cast::<u8>(), bytes.len(), &self.common.loans);
        // SAFETY: the base is constructed and its handlers are never null. The bytes stay put during
        // the call, and a buffer has the layout's headroom before it.
        unsafe {
            let base = self.common.base.get().cast::<BaseIface>();
            super::observed::received(base, message.id, data, length);
            let handler = (*base).am[usize::from(message.id % proto::wire::MESSAGE_IDS)];
            let Some(buffer) = message.loan() else {
                (handler.cb)(handler.arg, loans.aligned(data, length).cast(), length, 0);
                return false;
            };
            let kept =
                (handler.cb)(handler.arg, data.cast(), length, UCT_CB_PARAM_FLAG_DESC) == UCS_INPROGRESS;
            if kept {
                let descriptor = ptr::with_exposed_provenance_mut::<Receipt>(data.addr() - loans.headroom);
                descriptor.sub(1).write(Receipt { buffer, release: &loans.release });
            }
            kept
        }
    }

    fn unpack(&self, fetched: Fetched) {
        let (fetch, data) = (fetched.fetch, self.with_core(|core| core.fetched_bytes(fetched).as_ptr()));
        let [function, argument] = fetch.unpack.map(ptr::with_exposed_provenance_mut::<c_void>);
        // SAFETY: `get_bcopy` stored this function and its argument, and `data` has the bytes it asked for.
        unsafe { std::mem::transmute::<*mut c_void, Unpack>(function)(argument, data.cast(), fetch.length) };
    }

    #[inline(always)]
    fn complete(&self, completion: Token, status: Status) {
        // SAFETY: the token is of a completion that an operation in progress was given.
        unsafe { fire(pointer(completion), status::of_status(status)) };
    }

    #[inline(always)]
    fn dispatch(&self, request: Token) -> Dispatched {
        let request = pointer::<uct_pending_req_t>(request);
        // SAFETY: the token is of a request that has been ours since `pending_add`.
        match unsafe { (*request).func.map_or(UCS_OK, |function| function(request)) } {
            UCS_OK => Dispatched::Done,
            UCS_INPROGRESS => Dispatched::Partly,
            _ => Dispatched::Blocked,
        }
    }

    fn fail(&self, Failure { endpoint, peer, cause, repeat }: Failure) {
        let common = &self.common;
        let ep = ptr::with_exposed_provenance_mut(self.with_core(|core| core.context(endpoint)));
        let describe = |level| {
            let (name, own) = (&common.device.info.name, common.address.identity);
            log::limited(
                &common.errors,
                level,
                format_args!("{name}: the endpoint from {own} to {peer} failed: {cause}"),
            );
        };
        // The cause goes before whatever the handler logs, or does to the process.
        if !repeat {
            describe(if cause.is_routine() { common.failure_level } else { UCS_LOG_LEVEL_ERROR });
        }
        // SAFETY: the context of a live endpoint is its handle.
        let handled = unsafe {
            (common.host.functions.uct_iface_handle_ep_err)(
                common.base.get().cast(),
                ep,
                status::of_error(cause.error()),
            )
        };
        if handled != UCS_OK && !repeat && cause.is_routine() && common.failure_level > UCS_LOG_LEVEL_ERROR {
            describe(UCS_LOG_LEVEL_ERROR);
        }
    }
}
