//! The configuration tables. UCX collects each value as text, and `settings` parses it.

use std::ffi::{CStr, c_char, c_void};
use std::mem::offset_of;

use uct_abi::Host;
use uct_abi::layout::IfaceConfig;
use uct_abi::sys::*;

use super::settings::{KEYS, Key, SHARED_KEYS};

/// What UCX fills for an interface.
#[repr(C)]
pub struct Config {
    pub base: IfaceConfig,
    /// In the order of [`KEYS`].
    values: [*const c_char; KEYS.len()],
}

impl Config {
    /// The text of the setting called `name`.
    pub fn text(&self, name: &CStr) -> String {
        let index = KEYS.iter().position(|key| key.name == name).expect("the setting is listed");
        // SAFETY: UCX has filled each value with a string that lives as long as the configuration.
        unsafe { CStr::from_ptr(self.values[index]) }.to_string_lossy().into_owned()
    }
}

/// Ends a table, and keeps it for the life of the process.
fn table(fields: impl IntoIterator<Item = ucs_config_field_t>) -> *mut ucs_config_field_t {
    fields.into_iter().chain([ucs_config_field_t::default()]).collect::<Vec<_>>().leak().as_mut_ptr()
}

fn entry(
    name: &'static CStr,
    prefix: &'static CStr,
    table: *mut ucs_config_field_t,
    size: usize,
) -> ucs_config_global_list_entry_t {
    ucs_config_global_list_entry_t {
        name: name.as_ptr(),
        prefix: prefix.as_ptr(),
        table,
        size,
        ..Default::default()
    }
}

/// For a configuration that the component does not have.
pub fn unused_entry() -> ucs_config_global_list_entry_t {
    entry(c"", c"", std::ptr::null_mut(), 0)
}

/// A memory domain has no settings.
pub fn md_entry() -> ucs_config_global_list_entry_t {
    entry(c"SRD plugin memory domain", c"SRD_", table([]), 1)
}

/// The keys in the nested `IB_` table answer to `UCX_IB_` as well as to `UCX_SRD_`.
pub fn iface_entry(host: &Host) -> ucs_config_global_list_entry_t {
    let functions = &host.functions;
    let text = |(index, key): (usize, &Key)| ucs_config_field_t {
        name: key.name.as_ptr(),
        dfl_value: key.default.as_ptr(),
        doc: key.doc.as_ptr(),
        offset: offset_of!(Config, values) + index * size_of::<*const c_char>(),
        parser: ucs_config_parser_t {
            read: Some(functions.ucs_config_sscanf_string),
            write: Some(functions.ucs_config_sprintf_string),
            clone: Some(functions.ucs_config_clone_string),
            release: Some(functions.ucs_config_release_string),
            help: Some(functions.ucs_config_help_generic),
            doc: Some(functions.ucs_config_doc_nop),
            arg: key.syntax.as_ptr().cast(),
        },
    };
    let nested = |prefix: &'static CStr, fields: *mut ucs_config_field_t| ucs_config_field_t {
        name: prefix.as_ptr(),
        dfl_value: c"".as_ptr(),
        parser: ucs_config_parser_t {
            read: Some(functions.ucs_config_sscanf_table),
            write: None,
            clone: Some(functions.ucs_config_clone_table),
            release: Some(functions.ucs_config_release_table),
            help: Some(functions.ucs_config_help_table),
            doc: Some(functions.ucs_config_doc_nop),
            arg: fields.cast::<c_void>(),
        },
        ..Default::default()
    };
    let mut fields = KEYS.iter().enumerate().map(text);
    let base = nested(c"", host.variables.uct_iface_config_table);
    let shared = table([base].into_iter().chain(fields.by_ref().take(SHARED_KEYS)));
    entry(
        c"srd transport (plugin)",
        c"SRD_",
        table([nested(c"IB_", shared)].into_iter().chain(fields)),
        size_of::<Config>(),
    )
}
