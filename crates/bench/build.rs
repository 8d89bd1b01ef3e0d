//! Generates the verbs bindings with which the floor sets up its rings.

use std::{env, error::Error, path::PathBuf};

fn main() -> Result<(), Box<dyn Error>> {
    println!("cargo::rerun-if-env-changed=SRD_VERBS_INCLUDE");
    let include =
        env::var("SRD_VERBS_INCLUDE").map_err(|_| "SRD_VERBS_INCLUDE is not set: run `make` once")?;
    bindgen::builder()
        .header_contents("floor.h", "#include <infiniband/efadv.h>")
        .clang_arg(format!("-I{include}"))
        .allowlist_function(
            "ibv_(get_device_list|open_device|alloc_pd|reg_mr|query_gid|create_(cq|ah)|modify_qp)",
        )
        .allowlist_function("efadv_(create_qp_ex|query_(ah|cq|qp_wqs))")
        .allowlist_type("ibv_(access_flags|qp_(attr_mask|init_attr_mask|create_send_ops_flags))")
        .allowlist_var("EFADV_.*")
        .dynamic_library_name("Verbs")
        .dynamic_link_require_all(true)
        .prepend_enum_name(false)
        .derive_default(true)
        .generate_comments(false)
        .layout_tests(false)
        .generate()?
        .write_to_file(PathBuf::from(env::var("OUT_DIR")?).join("verbs.rs"))?;
    Ok(())
}
