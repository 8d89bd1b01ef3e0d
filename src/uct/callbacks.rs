//! Calls from the protocol back into UCX.

use std::ffi::c_void;
use std::ptr;

use uct_abi::activation;
use uct_abi::layout::BaseIface;
use uct_abi::sys::*;

use super::completion::{fire, pointer};
use super::inside::Inside;
use super::status;
use crate::efa::{DataPath, Port};
use crate::proto::atomic::Width;
use crate::proto::wire;
use crate::proto::{self, Core, Dispatched, Failure, Fetched, Message, Prior, Status, Token};

/// The function that unpacks a buffered read.
pub type Unpack = unsafe extern "C" fn(*mut c_void, *const c_void, usize);

impl<Q: DataPath> Inside<'_, Q> {
    /// Has UCP poll an interface that serves atomics, as the messages of its own emulation would.
    #[inline(never)]
    pub fn activate_for_atomics(&self) {
        if self.with_core(Core::take_had_atomic) && self.common().caller.is_ucp_with_atomics() {
            let mut payload = activation::PAYLOAD;
            // SAFETY: the base is constructed, and this is a whole message for the handler that UCP has set.
            unsafe {
                let handler = (*self.common().base.get().cast::<BaseIface>()).am[usize::from(activation::ID)];
                (handler.cb)(handler.arg, (&raw mut payload).cast(), size_of_val(&payload), 0);
            }
        }
    }
}

impl<Q: DataPath> proto::Host for Inside<'_, Q> {
    type Nic = Port<Q>;

    #[inline(always)]
    fn core<T>(&self, action: impl FnOnce(&mut Core<Port<Q>>) -> T) -> T {
        self.with_core(action)
    }

    #[inline(always)]
    fn deliver(&self, message: Message) -> bool {
        let bytes: *mut [u8] = self.with_core(|core| ptr::from_mut(core.message_bytes(&message)));
        let (data, length, loans) = (bytes.cast::<u8>(), bytes.len(), &self.common().loans);
        // SAFETY: the base is constructed and its handlers are never null. The bytes stay put during
        // the call, and a buffer has the layout's headroom before it.
        unsafe {
            let base = self.common().base.get().cast::<BaseIface>();
            super::observed::received(base, message.id, data, length);
            let handler = (*base).am[usize::from(message.id % wire::MESSAGE_IDS)];
            match message.loan() {
                Some(buffer) => loans.lend(handler, bytes, buffer, &mut None),
                None => {
                    loans.show(handler, bytes);
                    false
                }
            }
        }
    }

    #[inline(always)]
    fn deliver_bundle(&self, bundle: Message) -> bool {
        let bytes: *mut [u8] = self.with_core(|core| ptr::from_mut(core.message_bytes(&bundle)));
        let (base, loans) = (self.common().base.get().cast::<BaseIface>(), &self.common().loans);
        // SAFETY: the bytes stay put during the call, and no reference to them spans a handler.
        let part_at = |offset| wire::parse_part(unsafe { &*bytes }, offset);
        // SAFETY: each part lies within those bytes, and the base is constructed.
        wire::parts(bytes.len(), part_at, |id, place| unsafe {
            let data = bytes.cast::<u8>().add(place.start);
            super::observed::received(base, id, data, place.len());
            loans.show((*base).am[usize::from(id)], ptr::slice_from_raw_parts_mut(data, place.len()));
        })
    }

    #[inline(always)]
    fn store(&self, Prior { place, width, value }: Prior) {
        // SAFETY: the token is of the result of an operation of this width, which has not completed.
        unsafe {
            match width {
                Width::Bits32 => pointer::<u32>(place).write_unaligned(value as u32),
                Width::Bits64 => pointer::<u64>(place).write_unaligned(value),
            }
        }
    }

    fn pause(&self) {
        std::thread::yield_now();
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

    fn fail(&self, failure: Failure) {
        let ep = ptr::with_exposed_provenance_mut(self.with_core(|core| core.context(failure.endpoint)));
        // SAFETY: the context of a live endpoint is its handle.
        unsafe { super::failure::report(self.common(), ep, failure) };
    }
}
