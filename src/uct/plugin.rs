//! The plugin within one copy of UCX, and the way to it from a component.

use std::ffi::c_uint;

use uct_abi::layout::{Component, Transport};
use uct_abi::sys::*;
use uct_abi::{Host, Table};

use super::environment::Environment;
use super::nics::Nics;
use super::status::Outcome;

/// It lasts as long as the process.
pub struct Plugin {
    pub host: Host,
    pub md_ops: Table,
    pub nics: Nics,
}

/// What UCX lists, and writes its links into.
#[repr(C)]
pub struct Registration {
    pub component: Component,
    pub transport: Transport,
    pub plugin: &'static Plugin,
    /// Which of the plugin's two components it is.
    pub index: usize,
}

impl Plugin {
    /// # Safety
    /// `component` is that of a [`Registration`].
    pub unsafe fn of(component: *mut Component) -> &'static Self {
        // SAFETY: the component is the first field of a registration, which is never freed.
        unsafe { (*component.cast::<Registration>()).plugin }
    }

    /// The process's settings as they are now. A bad one is logged.
    pub fn environment(&self) -> Outcome<Environment> {
        Environment::read(&self.host).map_err(|invalid| {
            tracing::error!("{invalid}");
            UCS_ERR_INVALID_PARAM
        })
    }

    /// Hands `items` to UCX, which frees them.
    ///
    /// # Safety
    /// The two outputs are writable.
    pub unsafe fn hand_over<T>(&self, items: Vec<T>, start: *mut *mut T, count: *mut c_uint) -> Outcome {
        // SAFETY: the array has room for the items, and the rest is the caller's promise.
        unsafe {
            let array = (self.host.functions.ucs_calloc)(
                items.len().max(1),
                size_of::<T>(),
                c"srd resources".as_ptr(),
            );
            if array.is_null() {
                return Err(UCS_ERR_NO_MEMORY);
            }
            array.cast::<T>().copy_from_nonoverlapping(items.as_ptr(), items.len());
            (*start, *count) = (array.cast(), items.len() as c_uint);
        }
        Ok(UCS_OK)
    }
}
