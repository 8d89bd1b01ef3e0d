//! Reads UCX's virtual file system from inside the process.

use crate::{Result, library::text, load, sys};
use std::ffi::{CString, c_char, c_void};

/// The names in a directory, such as `/uct/worker`.
pub fn list(path: &str) -> Result<Vec<String>> {
    unsafe extern "C" fn push(name: *const c_char, names: *mut c_void) {
        // SAFETY: `names` is the vector below, and `name` a C string.
        unsafe { (*names.cast::<Vec<String>>()).push(text(name)) };
    }
    let (path, mut names) = (CString::new(path)?, Vec::<String>::new());
    // SAFETY: the callback runs only during the call.
    unsafe { load()?.ucs_vfs_path_list_dir(path.as_ptr(), Some(push), (&raw mut names).cast()) }
        .check("ucs_vfs_path_list_dir")?;
    Ok(names)
}

/// A file's text, without the final newline.
pub fn read(path: &str) -> Result<String> {
    let (api, path) = (load()?, CString::new(path)?);
    let mut buffer = sys::ucs_string_buffer_t::default();
    // SAFETY: the string buffer is initialised, copied out and released in turn.
    let (status, content) = unsafe {
        api.ucs_string_buffer_init(&mut buffer);
        let status = api.ucs_vfs_path_read_file(path.as_ptr(), &mut buffer);
        let content = text(api.ucs_string_buffer_cstr(&buffer));
        api.ucs_string_buffer_cleanup(&mut buffer);
        (status, content)
    };
    status.check("ucs_vfs_path_read_file").map(|()| content.trim_end().to_owned())
}

/// The directory of every open interface in the process, UCP's included.
pub fn interfaces() -> Result<Vec<String>> {
    let mut directories = Vec::new();
    for worker in list("/uct/worker")? {
        let parent = format!("/uct/worker/{worker}/iface");
        directories.extend(
            list(&parent).unwrap_or_default().iter().map(|iface| populated(format!("{parent}/{iface}"))),
        );
    }
    Ok(directories)
}

/// Lists an interface's directory, since UCX creates its files only then.
pub(crate) fn populated(directory: String) -> String {
    let _ = list(&directory);
    directory
}
