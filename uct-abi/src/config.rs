//! Tables of settings, whose values UCX collects as text from the environment and its files.

use std::ffi::{CStr, c_char};
use std::ptr;

use crate::Host;
use crate::sys::*;

/// A setting, as `ucx_info -f` shows it.
#[derive(Clone, Copy)]
pub struct Key {
    /// Its name, less `UCX_` and its table's prefix.
    pub name: &'static CStr,
    /// Its value when it is not set.
    pub default: &'static CStr,
    /// The values that it takes.
    pub syntax: &'static CStr,
    /// What it does.
    pub doc: &'static CStr,
}

impl Host {
    /// The field that stores the text of `key` as a C string at `offset`.
    pub fn text_field(&self, key: &Key, offset: usize) -> ucs_config_field_t {
        let functions = &self.functions;
        ucs_config_field_t {
            name: key.name.as_ptr(),
            dfl_value: key.default.as_ptr(),
            doc: key.doc.as_ptr(),
            offset,
            parser: ucs_config_parser_t {
                read: Some(functions.ucs_config_sscanf_string),
                write: Some(functions.ucs_config_sprintf_string),
                clone: Some(functions.ucs_config_clone_string),
                release: Some(functions.ucs_config_release_string),
                help: Some(functions.ucs_config_help_generic),
                doc: Some(functions.ucs_config_doc_nop),
                arg: key.syntax.as_ptr().cast(),
            },
        }
    }

    /// The value that UCX reads for `UCX_<prefix><key>`, unless it runs out of memory.
    pub fn setting(&self, prefix: &CStr, key: &Key) -> Option<String> {
        let mut table = [self.text_field(key, 0), ucs_config_field_t::default()];
        let (table, mut text) = (table.as_mut_ptr(), ptr::null::<c_char>());
        let mut entry =
            ucs_config_global_list_entry_t { prefix: prefix.as_ptr(), table, ..Default::default() };
        let values = (&raw mut text).cast();
        // SAFETY: the table has one field, a string at the start of `values`, which is copied and then released.
        unsafe {
            ((self.functions.ucs_config_parser_fill_opts)(values, &mut entry, c"UCX_".as_ptr(), 0) == UCS_OK)
                .then(|| {
                    let value =
                        CStr::from_ptr(values.cast::<*const c_char>().read()).to_string_lossy().into_owned();
                    (self.functions.ucs_config_parser_release_opts)(values, table);
                    value
                })
        }
    }
}
