//! Opens UCX and resolves its functions.

use crate::{Error, Result, sys::Api};
use libloading::os::unix::{Library, RTLD_GLOBAL, RTLD_NOW};
use std::ffi::{CStr, OsStr, c_char};
use std::sync::OnceLock;

/// The directories of the UCX and rdma-core that this was built with, as an `LD_LIBRARY_PATH`.
pub const BUILD_LIBRARY_PATH: &str = env!("SRD_LIBRARY_PATH");

static API: OnceLock<Api> = OnceLock::new();

/// Opens the UCX that the dynamic loader finds, unless one is open.
pub fn load() -> Result<&'static Api> {
    load_from("libucp.so.0")
}

/// Opens the UCX that this `libucp` belongs to, unless one is open.
pub fn load_from(libucp: impl AsRef<OsStr>) -> Result<&'static Api> {
    if let Some(api) = API.get() {
        return Ok(api);
    }
    // SAFETY: UCX is never unloaded, and the signatures come from its headers. The symbols are looked
    // up globally, as a linked program's are, so that a preloaded plugin can wrap them.
    let api = unsafe {
        Library::open(Some(libucp), RTLD_NOW | RTLD_GLOBAL).map_err(Error::Load)?.into_raw();
        Api::from_library(Library::this()).map_err(Error::Load)?
    };
    Ok(API.get_or_init(|| api))
}

/// The functions, for code that holds something which only a loaded UCX gives out.
pub(crate) fn api() -> &'static Api {
    load().expect("UCX is loaded")
}

/// The loaded UCX's major, minor and patch version.
pub fn version() -> Result<(u32, u32, u32)> {
    let (mut major, mut minor, mut patch) = (0, 0, 0);
    // SAFETY: three valid outputs.
    unsafe { load()?.ucp_get_version(&mut major, &mut minor, &mut patch) };
    Ok((major, minor, patch))
}

/// A function of the loaded UCX that [`Api`] leaves out, if this release has it.
///
/// # Safety
/// `F` is the function's type.
pub unsafe fn symbol<F: Copy>(name: &CStr) -> Option<F> {
    // SAFETY: the caller vouches for the type.
    unsafe { Library::this().get::<F>(name.to_bytes_with_nul()).ok().map(|symbol| *symbol) }
}

/// # Safety
/// `string` ends in a NUL.
pub(crate) unsafe fn text(string: *const c_char) -> String {
    // SAFETY: the caller's promise.
    unsafe { CStr::from_ptr(string) }.to_string_lossy().into_owned()
}

/// The text in a fixed-size C array.
pub(crate) fn array_text(array: &[c_char]) -> String {
    let bytes: Vec<u8> = array.iter().map(|c| c.to_ne_bytes()[0]).take_while(|&byte| byte != 0).collect();
    String::from_utf8_lossy(&bytes).into_owned()
}

/// Runs a release function when dropped. What the function captures lives until then.
pub(crate) struct Release(Option<Box<dyn FnOnce()>>);

impl Release {
    pub(crate) fn new(release: impl FnOnce() + 'static) -> Self {
        Self(Some(Box::new(release)))
    }
}

impl Drop for Release {
    fn drop(&mut self) {
        if let Some(release) = self.0.take() {
            release();
        }
    }
}
