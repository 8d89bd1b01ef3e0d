//! Generates UCX's public types from the installed headers. No UCX function is linked.

use std::env;
use std::path::PathBuf;

const HEADERS: [&str; 6] = [
    "uct/api/uct.h",
    "ucs/config/parser.h",
    "ucs/config/global_opts.h",
    "ucs/type/class.h",
    "ucs/vfs/base/vfs_obj.h",
    "ucs/stats/libstats.h",
];

fn main() {
    println!("cargo::rerun-if-env-changed=SRD_UCX_PREFIX");
    let prefix = env::var("SRD_UCX_PREFIX").expect("no toolchain is configured: run `make` once");
    bindgen::builder()
        .headers(HEADERS.map(|header| format!("{prefix}/include/{header}")))
        .clang_arg(format!("-I{prefix}/include"))
        .allowlist_type("uc[ts]_.*")
        .allowlist_var("UC[TS]_.*")
        .prepend_enum_name(false)
        .derive_default(true)
        .generate_comments(false)
        .clang_macro_fallback()
        .clang_macro_fallback_build_dir(out_dir())
        .generate()
        .expect("cannot read the UCX headers: run scripts/configure.sh")
        .write_to_file(out_dir().join("ucx.rs"))
        .expect("cannot write the bindings");
}

fn out_dir() -> PathBuf {
    env::var_os("OUT_DIR").expect("cargo sets OUT_DIR").into()
}
