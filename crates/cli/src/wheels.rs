//! Finds the copies of UCX that Python's wheels bring with them.

use std::{ffi::OsStr, fs, os::unix::ffi::OsStrExt, path::PathBuf, process::Command};

use crate::launch::{on_path, this_program};

/// It imports nothing that a file in the working directory could stand in for.
const PRINT_MODULE_PATH: &str =
    "import os, sys; sys.stdout.buffer.write(b'\\0'.join(map(os.fsencode, sys.path)))";

/// The library directories of NIXL's wheels, and then of RAPIDS's `libucx`. They need not exist.
pub fn ucx_directories() -> Vec<PathBuf> {
    // An environment that this program was installed into counts even if it is not activated.
    let beside = this_program().ok().map(|program| program.with_file_name("python3"));
    let pythons = beside.into_iter().chain(on_path("python3").or_else(|| on_path("python")));
    pythons.flat_map(module_path).flat_map(in_site).collect()
}

/// Where a Python looks for packages, or nothing if it does not run.
fn module_path(python: PathBuf) -> Vec<PathBuf> {
    let printed = Command::new(python).args(["-c", PRINT_MODULE_PATH]).output().map(|output| output.stdout);
    let entries = printed.iter().flat_map(|bytes| bytes.split(|&byte| byte == 0));
    entries.filter(|entry| !entry.is_empty()).map(|entry| OsStr::from_bytes(entry).into()).collect()
}

fn in_site(site: PathBuf) -> Vec<PathBuf> {
    // There is one for each release of CUDA, such as `nixl_cu12.libs`.
    let is_nixl = |name: &[u8]| name.starts_with(b"nixl") && name.ends_with(b".libs");
    let entries = fs::read_dir(&site).into_iter().flatten().flatten();
    let mut found: Vec<_> =
        entries.filter(|it| is_nixl(it.file_name().as_bytes())).map(|it| it.path()).collect();
    found.sort();
    found.push(site.join("libucx/lib"));
    found
}
