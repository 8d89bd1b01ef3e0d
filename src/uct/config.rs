//! The configuration tables. UCX collects each value as text, and `settings` parses it.

use std::ffi::{CStr, CString, c_char, c_void};
use std::mem::offset_of;

use uct_abi::layout::IfaceConfig;
use uct_abi::sys::*;
use uct_abi::{Host, config};

use super::environment;
use super::settings::{Description, Key, Prefix};

/// What UCX fills for an interface.
#[repr(C)]
pub struct Config {
    pub base: IfaceConfig,
    /// Indexed by [`Key`].
    values: [*const c_char; Key::ALL.len()],
}

impl Config {
    /// The text of a setting.
    pub fn text(&self, key: Key) -> String {
        // SAFETY: UCX has filled each value with a string that lives as long as the configuration.
        unsafe { CStr::from_ptr(self.values[key as usize]) }.to_string_lossy().into_owned()
    }
}

/// Ends a table, and keeps it for the life of the process.
fn table(fields: impl IntoIterator<Item = ucs_config_field_t>) -> *mut ucs_config_field_t {
    fields.into_iter().chain([ucs_config_field_t::default()]).collect::<Vec<_>>().leak().as_mut_ptr()
}

/// A C string for the life of the process.
fn lasting(text: &str) -> &'static CStr {
    Box::leak(CString::new(text).unwrap_or_default().into_boxed_c_str())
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

/// Lists the settings of the whole process, which a memory domain reads for itself.
pub fn md_entry(host: &Host) -> ucs_config_global_list_entry_t {
    const TEXT: usize = size_of::<*const c_char>();
    let fields = environment::KEYS.iter().enumerate().map(|(index, key)| host.text_field(key, index * TEXT));
    entry(c"SRD plugin", environment::PREFIX, table(fields), environment::KEYS.len() * TEXT)
}

/// The keys in the nested `IB_` table answer to `UCX_IB_` as well as to `UCX_SRD_`.
pub fn iface_entry(host: &Host) -> ucs_config_global_list_entry_t {
    let functions = &host.functions;
    let text = |key: Key| {
        let Description { name, default, syntax, doc, .. } = key.description();
        let lasting =
            config::Key { name: lasting(name), default: lasting(default), syntax, doc: lasting(doc) };
        host.text_field(&lasting, offset_of!(Config, values) + key as usize * size_of::<*const c_char>())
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
    let fields =
        |prefix| Key::ALL.iter().copied().filter(move |key| key.description().prefix == prefix).map(text);
    let base = nested(c"", host.variables.uct_iface_config_table);
    let shared = table([base].into_iter().chain(fields(Prefix::SrdOrIb)));
    entry(
        c"srd transport (plugin)",
        c"SRD_",
        table([nested(c"IB_", shared)].into_iter().chain(fields(Prefix::Srd))),
        size_of::<Config>(),
    )
}
