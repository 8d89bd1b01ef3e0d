//! Asks UCX what the user has set, in the environment or in any `ucx.conf` that it reads.

use crate::{Result, library, sys};
use std::ffi::{CStr, CString, c_char, c_int, c_void};

/// The default of the field that is asked for. No line of a file holds it.
const UNSET: &CStr = c"\nunset\n";

unsafe extern "C" fn read(text: *const c_char, value: *mut c_void, _: *const c_void) -> c_int {
    // SAFETY: UCX passes a C string, and the place that `chosen` gave it.
    unsafe {
        *value.cast::<Option<String>>() = (CStr::from_ptr(text) != UNSET).then(|| library::text(text));
    }
    1
}

/// `read` drops the value that it replaces.
extern "C" fn release(_: *mut c_void, _: *const c_void) {}

/// The value that UCX reads for `UCX_<name>`, if the user has given one.
///
/// # Panics
/// If `name` holds a NUL.
pub fn chosen(name: &str) -> Result<Option<String>> {
    let name = CString::new(name).expect("a name holds no NUL");
    let parser = sys::ucs_config_parser_t { read: Some(read), release: Some(release), ..Default::default() };
    let field = sys::ucs_config_field_t {
        name: name.as_ptr(),
        dfl_value: UNSET.as_ptr(),
        doc: c"".as_ptr(),
        offset: 0,
        parser,
    };
    let mut table = [field, Default::default()];
    let mut entry = sys::ucs_config_global_list_entry_t {
        name: name.as_ptr(),
        table: table.as_mut_ptr(),
        size: size_of::<Option<String>>(),
        ..Default::default()
    };
    let (api, mut value) = (crate::load()?, None::<String>);
    // SAFETY: the table ends in an empty field, and only `read` touches the value. UCX keeps no pointer.
    unsafe { api.ucs_config_parser_fill_opts((&raw mut value).cast(), &mut entry, c"UCX_".as_ptr(), 0) }
        .check("ucs_config_parser_fill_opts")?;
    Ok(value)
}
