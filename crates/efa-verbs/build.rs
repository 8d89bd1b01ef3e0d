//! Generates the verbs bindings. No verbs function is linked.

use std::{env, error::Error, path::PathBuf};

fn main() -> Result<(), Box<dyn Error>> {
    println!("cargo::rerun-if-env-changed=SRD_VERBS_INCLUDE");
    let include =
        env::var("SRD_VERBS_INCLUDE").map_err(|_| "SRD_VERBS_INCLUDE is not set: run `make` once")?;
    bindgen::builder()
        .header_contents("verbs.h", "#include <infiniband/efadv.h>")
        .clang_arg(format!("-I{include}"))
        .allowlist_function("ibv_((get|free)_device_list|get_device_name|(open|close)_device|alloc_pd)")
        .allowlist_function("ibv_((create|destroy)_(ah|cq|comp_channel)|(modify|query|destroy)_qp)")
        .allowlist_function(
            "ibv_((reg|reg_dmabuf|dereg)_mr|query_(gid|port_speed)|get_cq_event|ack_cq_events)",
        )
        .allowlist_function("efadv_(create_(cq|qp_ex)|query_(ah|cq|qp_wqs))")
        .allowlist_type("ibv_(access_flags|send_flags|qp_(attr_mask|init_attr_mask))")
        .allowlist_var("EFADV_.*")
        .dynamic_library_name("Verbs")
        .prepend_enum_name(false)
        .derive_default(true)
        .generate_comments(false)
        .layout_tests(false)
        .generate()?
        .write_to_file(PathBuf::from(env::var("OUT_DIR")?).join("verbs.rs"))?;
    Ok(())
}
