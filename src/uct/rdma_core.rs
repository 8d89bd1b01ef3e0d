//! Picks the copy of rdma-core that goes with the UCX in this process.

use std::path::Path;

use once_cell::sync::OnceCell;
use uct_abi::loader;

use crate::efa::{Library, Problem};

const LIBEFA: &str = "libefa.so.1";

/// rdma-core, opened at the first call.
pub fn library() -> Result<&'static Library, Problem> {
    static LIBRARY: OnceCell<Library> = OnceCell::new();
    LIBRARY.get_or_try_init(|| {
        let library = open()?;
        let missing = match (library.has_direct_rings(), library.has_wide_entries()) {
            (false, _) => ", which has no direct rings (rdma-core 59) and no wide entries (63)",
            (true, false) => ", which has no wide entries (rdma-core 63)",
            (true, true) => "",
        };
        let path = loader::path_at(library.address()).unwrap_or_default();
        tracing::debug!("using {}{missing}", path.display());
        Ok(library)
    })
}

/// Opens rdma-core at once if UCX comes with a renamed libibverbs, as in NIXL's wheel. Were UCX's
/// modules to load the system's copy first, its own calls would be bound to the renamed one.
///
/// That leaves UCX's own transports with a libibverbs that knows no EFA. If they are to stay, they
/// are bound to the system's copy too.
pub fn open_ahead_of_a_bundled_copy(for_ucx_too: bool) {
    let hosts = loader::loaded("libuct");
    let mut neighbours = hosts.iter().filter_map(|path| path.parent()?.read_dir().ok()).flatten().flatten();
    let bundled = neighbours.find(|file| file.file_name().as_encoded_bytes().starts_with(b"libibverbs-"));
    // A failure is reported when devices are listed.
    if let Some(bundled) = bundled
        && let Ok(library) = library()
        && for_ucx_too
    {
        // SAFETY: UCX is about to load that file itself.
        unsafe { loader::supplant(&bundled.path(), library.address()) };
    }
}

/// Prefers a libefa that is loaded, then one beside the loaded libibverbs or libuct.
fn open() -> Result<Library, Problem> {
    // SAFETY: each path has libefa's name, and is where the process takes its libraries from.
    let load = |path: &Path| unsafe { Library::open(path) };
    let neighbours = [loader::loaded("libibverbs"), loader::loaded("libuct")].concat();
    let mut candidates =
        loader::loaded("libefa").into_iter().chain(neighbours.iter().map(|path| path.with_file_name(LIBEFA)));
    candidates.find_map(|path| load(&path).ok()).map_or_else(|| load(LIBEFA.as_ref()), Ok)
}
