//! Workers and interfaces.

use super::callbacks::Handler;
use super::{Device, EpId, Md, Message};
use crate::library::{Release, api, array_text};
use crate::{Result, Status, load, symbol, sys};
use std::ffi::{CString, c_void};
use std::os::fd::BorrowedFd;
use std::{any::Any, cell::RefCell, ptr, rc::Rc};

/// Calls a slot of an interface's operation table, as UCT's inline functions do.
macro_rules! op {
    ($iface:expr, $slot:ident($($argument:expr),*)) => {
        (*$iface).ops.$slot.unwrap_unchecked()($($argument),*)
    };
}
pub(super) use op;

/// A single-threaded progress engine, shared by its clones.
#[derive(Clone)]
pub struct Worker {
    raw: sys::uct_worker_h,
    _release: Rc<Release>,
}

impl Worker {
    /// Creates a worker.
    pub fn new() -> Result<Self> {
        let api = load()?;
        let (mut context, mut raw) = (ptr::null_mut(), ptr::null_mut());
        // SAFETY: the context outlives the worker, and each is destroyed once.
        let release = unsafe {
            api.ucs_async_context_create(sys::UCS_ASYNC_MODE_THREAD_SPINLOCK, &mut context)
                .check("ucs_async_context_create")?;
            let owner = Release::new(move || api.ucs_async_context_destroy(context));
            api.uct_worker_create(context, sys::UCS_THREAD_MODE_SINGLE, &mut raw)
                .check("uct_worker_create")?;
            Release::new(move || {
                api.uct_worker_destroy(raw);
                drop(owner);
            })
        };
        Ok(Self { raw, _release: Rc::new(release) })
    }

    /// UCX's handle.
    pub fn raw(&self) -> sys::uct_worker_h {
        self.raw
    }

    /// `uct_worker_progress`: runs every progress callback once, and returns the number of events.
    #[inline]
    pub fn progress(&self) -> u32 {
        let mut events = 0;
        // SAFETY: the array of callbacks ends with a null one.
        unsafe {
            let mut element =
                (&raw const (*self.raw).progress_q.fast_elems).cast::<sys::ucs_callbackq_elem>();
            while let Some(callback) = (*element).cb {
                events += callback((*element).arg);
                element = element.add(1);
            }
        }
        events
    }
}

/// How to open an interface.
#[derive(Clone, Default)]
pub struct IfaceParams {
    /// Overrides of the environment, named without `UCX_`: `("SRD_TX_QUEUE_LEN", "64")`.
    pub settings: Vec<(String, String)>,
    /// Bytes reserved for the receiver before each message.
    pub rx_headroom: usize,
    /// An alignment, and the offset in each message that has it.
    pub am_alignment: Option<(usize, usize)>,
    /// Opens it without an error handler.
    pub no_error_handler: bool,
}

impl IfaceParams {
    /// The defaults, with these settings.
    pub fn with(settings: &[(&str, &str)]) -> Self {
        Self {
            settings: settings.iter().map(|&(name, value)| (name.into(), value.into())).collect(),
            ..Self::default()
        }
    }
}

/// Where an interface can be reached.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[allow(missing_docs)]
pub struct Address {
    pub device: Vec<u8>,
    pub iface: Vec<u8>,
}

type ErrorCallback = Rc<dyn Fn(EpId, Status)>;

#[derive(Default)]
struct Callbacks {
    am_handlers: RefCell<Vec<Box<dyn Any>>>,
    on_error: RefCell<Option<ErrorCallback>>,
    errors: RefCell<Vec<(EpId, Status)>>,
}

/// An open interface with progress enabled, shared by its clones.
#[derive(Clone)]
pub struct Iface {
    raw: sys::uct_iface_h,
    shared: Rc<Shared>,
}

struct Shared {
    _close: Release,
    callbacks: Rc<Callbacks>,
    rx_headroom: usize,
    worker: Worker,
    md: Md,
}

unsafe extern "C" fn handle_error(callbacks: *mut c_void, ep: sys::uct_ep_h, status: Status) -> Status {
    // SAFETY: the callbacks outlive the interface.
    let callbacks = unsafe { &*callbacks.cast::<Callbacks>() };
    callbacks.errors.borrow_mut().push((EpId(ep as usize), status));
    let callback = callbacks.on_error.borrow().clone();
    if let Some(callback) = callback {
        callback(EpId(ep as usize), status);
    }
    Status::OK
}

impl Iface {
    /// Opens an interface on a device.
    pub fn open(worker: &Worker, device: &Device, options: &IfaceParams) -> Result<Self> {
        let (api, md) = (api(), device.md.clone());
        let (transport, name) = (CString::new(&*device.transport)?, CString::new(&*device.name)?);
        let callbacks = Rc::<Callbacks>::default();
        let mut fields = sys::UCT_IFACE_PARAM_FIELD_OPEN_MODE
            | sys::UCT_IFACE_PARAM_FIELD_DEVICE
            | sys::UCT_IFACE_PARAM_FIELD_RX_HEADROOM;
        let mut params = sys::uct_iface_params {
            open_mode: sys::UCT_IFACE_OPEN_MODE_DEVICE.into(),
            rx_headroom: options.rx_headroom,
            ..Default::default()
        };
        params.mode.device.tl_name = transport.as_ptr();
        params.mode.device.dev_name = name.as_ptr();
        if let Some(alignment) = options.am_alignment {
            fields |= sys::UCT_IFACE_PARAM_FIELD_AM_ALIGNMENT | sys::UCT_IFACE_PARAM_FIELD_AM_ALIGN_OFFSET;
            (params.am_alignment, params.am_align_offset) = alignment;
        }
        if !options.no_error_handler {
            fields |= sys::UCT_IFACE_PARAM_FIELD_ERR_HANDLER | sys::UCT_IFACE_PARAM_FIELD_ERR_HANDLER_ARG;
            params.err_handler = Some(handle_error);
            params.err_handler_arg = Rc::as_ptr(&callbacks).cast_mut().cast();
        }
        params.field_mask = fields.into();

        let (mut config, mut raw) = (ptr::null_mut(), ptr::null_mut());
        // SAFETY: the strings and the configuration live across the open; the interface is closed once,
        // before its callbacks, worker and domain go.
        let close = unsafe {
            api.uct_md_iface_config_read(md.raw(), transport.as_ptr(), ptr::null(), ptr::null(), &mut config)
                .check("uct_md_iface_config_read")?;
            let _config = Release::new(move || api.uct_config_release(config.cast()));
            for (name, value) in &options.settings {
                let (name, value) = (CString::new(&**name)?, CString::new(&**value)?);
                api.uct_config_modify(config.cast(), name.as_ptr(), value.as_ptr())
                    .check("uct_config_modify")?;
            }
            api.uct_iface_open(md.raw(), worker.raw, &params, config, &mut raw).check("uct_iface_open")?;
            op!(raw, iface_progress_enable(raw, sys::UCT_PROGRESS_SEND | sys::UCT_PROGRESS_RECV));
            Release::new(move || api.uct_iface_close(raw))
        };
        let shared =
            Shared { _close: close, callbacks, rx_headroom: options.rx_headroom, worker: worker.clone(), md };
        Ok(Self { raw, shared: Rc::new(shared) })
    }

    /// UCX's handle.
    #[inline]
    pub fn raw(&self) -> sys::uct_iface_h {
        self.raw
    }

    /// Its memory domain.
    pub fn md(&self) -> &Md {
        &self.shared.md
    }

    /// Its worker.
    pub fn worker(&self) -> &Worker {
        &self.shared.worker
    }

    /// Its directory for [`crate::vfs`].
    pub fn vfs_path(&self) -> String {
        crate::vfs::populated(format!("/uct/worker/{:p}/iface/{:p}", self.worker().raw, self.raw))
    }

    /// Its capabilities.
    pub fn attr(&self) -> sys::uct_iface_attr {
        let mut attr = sys::uct_iface_attr::default();
        // SAFETY: a live interface.
        unsafe { api().uct_iface_query(self.raw, &mut attr) }.check("uct_iface_query").expect("it is open");
        attr
    }

    /// The most elements in one scatter-gather put and get; 0 where UCX or the transport lacks it.
    pub fn max_sgl(&self) -> (usize, usize) {
        // SAFETY: from 1.22, mask bit N selects the count in word N + 1, for each operation that exists.
        let count = |operation, bit: usize| unsafe {
            symbol::<*const c_void>(operation)?;
            let query: unsafe extern "C" fn(sys::uct_iface_h, *mut usize) -> Status =
                symbol(c"uct_iface_query_v2")?;
            let mut attr = [0; 16];
            attr[0] = 1 << bit;
            (query(self.raw, attr.as_mut_ptr()) == Status::OK).then_some(attr[bit + 1])
        };
        (count(c"uct_ep_put_sgl_zcopy", 0).unwrap_or(0), count(c"uct_ep_get_sgl_zcopy", 1).unwrap_or(0))
    }

    /// Its address.
    pub fn address(&self) -> Address {
        let attr = self.attr();
        let mut address =
            Address { device: vec![0; attr.device_addr_len], iface: vec![0; attr.iface_addr_len] };
        // SAFETY: each output has the length that the interface reported.
        let statuses = unsafe {
            [
                api().uct_iface_get_device_address(self.raw, address.device.as_mut_ptr().cast()),
                api().uct_iface_get_address(self.raw, address.iface.as_mut_ptr().cast()),
            ]
        };
        assert_eq!(statuses, [Status::OK; 2], "an open interface has an address");
        address
    }

    /// Whether the address is reachable, over the network or on this very device, and if not, why.
    pub fn reaches(&self, address: &Address, same_device: bool) -> std::result::Result<(), String> {
        let mut reason = [0; 256];
        let params = sys::uct_iface_is_reachable_params_t {
            field_mask: 0x7f,
            device_addr: address.device.as_ptr().cast(),
            iface_addr: address.iface.as_ptr().cast(),
            info_string: reason.as_mut_ptr(),
            info_string_length: reason.len(),
            scope: (!same_device).into(),
            device_addr_length: address.device.len(),
            iface_addr_length: address.iface.len(),
        };
        // SAFETY: every pointer comes with its length.
        let reachable = unsafe { api().uct_iface_is_reachable_v2(self.raw, &params) } != 0;
        if reachable { Ok(()) } else { Err(array_text(&reason)) }
    }

    /// Sets the handler of an active message id, below 32.
    pub fn on_am<F: Fn(&mut Message) + 'static>(&self, id: u8, handler: F) {
        let handler = Box::new(Handler(handler, self.shared.rx_headroom));
        let argument = (&raw const *handler).cast_mut().cast();
        self.shared.callbacks.am_handlers.borrow_mut().push(handler);
        // SAFETY: the boxed handler is kept until the interface is closed.
        unsafe { api().uct_iface_set_am_handler(self.raw, id, Some(Handler::<F>::call), argument, 0) }
            .check("uct_iface_set_am_handler")
            .expect("the id is valid");
    }

    /// Runs `callback` inside the error handler.
    pub fn on_error(&self, callback: impl Fn(EpId, Status) + 'static) {
        self.shared.callbacks.on_error.replace(Some(Rc::new(callback)));
    }

    /// Every call of the error handler so far.
    pub fn errors(&self) -> Vec<(EpId, Status)> {
        self.shared.callbacks.errors.borrow().clone()
    }

    /// Progresses this interface alone.
    #[inline]
    pub fn progress(&self) -> u32 {
        // SAFETY: a live interface, whose table is full.
        unsafe { op!(self.raw, iface_progress(self.raw)) }
    }

    /// `OK` once nothing is outstanding on any endpoint.
    #[inline]
    pub fn flush(&self) -> Status {
        // SAFETY: as above.
        unsafe { op!(self.raw, iface_flush(self.raw, 0, ptr::null_mut())) }
    }

    /// Orders later operations after earlier ones, on all endpoints.
    pub fn fence(&self) -> Status {
        // SAFETY: as above.
        unsafe { op!(self.raw, iface_fence(self.raw, 0)) }
    }

    /// The descriptor that becomes readable after [`Iface::arm`].
    pub fn event_fd(&self) -> Result<BorrowedFd<'_>> {
        let mut fd = -1;
        // SAFETY: the descriptor is open as long as the interface.
        unsafe {
            api().uct_iface_event_fd_get(self.raw, &mut fd).check("uct_iface_event_fd_get")?;
            Ok(BorrowedFd::borrow_raw(fd))
        }
    }

    /// Asks for `UCT_EVENT_*` events. `BUSY` means that progress has work.
    pub fn arm(&self, events: u32) -> Status {
        // SAFETY: a live interface.
        unsafe { api().uct_iface_event_arm(self.raw, events) }
    }
}
