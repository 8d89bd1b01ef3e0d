//! Generates the verbs types from the installed headers. No verbs function is linked.

use std::env;
use std::path::PathBuf;

fn main() {
    println!("cargo::rerun-if-env-changed=SRD_VERBS_INCLUDE");
    // UCX never takes a component off its list, so the plugin must stay loaded.
    println!("cargo::rustc-cdylib-link-arg=-Wl,-z,nodelete");

    let include = env::var("SRD_VERBS_INCLUDE").expect("no toolchain is configured: run `make` once");
    bindgen::builder()
        .header(format!("{include}/infiniband/efadv.h"))
        .clang_arg(format!("-I{include}"))
        .allowlist_type("(ibv|efadv)_.*|verbs_context")
        .allowlist_var("(IBV|EFADV)_.*")
        .prepend_enum_name(false)
        .derive_default(true)
        .generate_comments(false)
        .parse_callbacks(Box::new(bindgen::CargoCallbacks::new()))
        .generate()
        .expect("cannot read the rdma-core headers: run scripts/configure.sh")
        .write_to_file(PathBuf::from(env::var_os("OUT_DIR").expect("cargo sets OUT_DIR")).join("verbs.rs"))
        .expect("cannot write the bindings");
}
