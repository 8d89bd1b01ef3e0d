//! Generates the bindings from UCX's installed headers.

use bindgen::callbacks::{DeriveTrait, ImplementsTrait, IntKind, ParseCallbacks};
use std::{env, error::Error, path::PathBuf};

/// The functions that every supported release exports; loading fails if one is absent.
const FUNCTIONS: &[&str] = &[
    "ucs_(config_parser_fill_opts|async_context_(create|destroy)|status_string|log_(push|pop)_handler)",
    "ucs_(vfs_path_(read_file|list_dir)|string_buffer_(init|cleanup|cstr))",
    "ucs_topo_(sys_device_bdf_name|find_device_by_bdf_name)",
    "uct_(query_components|release_component_list|component_query|config_(release|get|modify))",
    "uct_md_(open|close|query|config_read|iface_config_read|query_tl_resources)",
    "uct_(md_(mem_reg|mem_dereg|mkey_pack)_v2|rkey_(unpack|release)|release_tl_resource_list)",
    "uct_iface_(open|close|query|get_(device_)?address|is_reachable_v2|set_am_handler|event_(fd_get|arm))",
    "uct_(worker_(create|destroy)|ep_(create|destroy|check|invalidate|is_connected))",
    "ucp_(get_version|init_version|cleanup|config_(read|modify|release)|mem_(map|query|unmap))",
    "ucp_worker_(create|destroy|query|release_address|progress|get_efd|arm|wait|signal|fence)",
    "ucp_(worker_(flush_nbx|set_am_recv_handler)|ep_(create|query|close_nbx|flush_nbx|rkey_unpack))",
    "ucp_(tag_(send|send_sync|recv)|stream_(send|recv)|am_(send|recv_data)|put|get|atomic_op)_nbx",
    "ucp_(request_(check_status|cancel|free)|tag_(recv_request_test|probe_nb)|am_data_release)",
    "ucp_(rkey_(pack|buffer_release|destroy)|listener_(create|query|destroy))",
];

#[derive(Debug)]
struct Types;

impl ParseCallbacks for Types {
    /// `Status` stands in for `ucs_status_t`, and derives everything.
    fn blocklisted_type_implements_trait(&self, _name: &str, _: DeriveTrait) -> Option<ImplementsTrait> {
        Some(ImplementsTrait::Yes)
    }

    /// Gives the capability flags the type of the fields that hold them.
    fn int_macro(&self, name: &str, _value: i64) -> Option<IntKind> {
        name.starts_with("UCT_IFACE_FLAG_").then_some(IntKind::U64)
    }
}

fn main() -> Result<(), Box<dyn Error>> {
    println!("cargo::rerun-if-changed=ucx.h");
    println!("cargo::rerun-if-env-changed=SRD_UCX_PREFIX");
    let prefix = env::var("SRD_UCX_PREFIX").map_err(|_| "SRD_UCX_PREFIX is not set: run `make` once")?;
    let out = PathBuf::from(env::var("OUT_DIR")?);
    bindgen::builder()
        .header("ucx.h")
        .clang_arg(format!("-I{prefix}/include"))
        .allowlist_function(FUNCTIONS.join("|"))
        .allowlist_type("uc[pt]_.*|ucs_mem_flags.*")
        .allowlist_var("UC[PT]_.*")
        .blocklist_type("ucs_status_t")
        .dynamic_library_name("Api")
        .dynamic_link_require_all(true)
        .clang_macro_fallback()
        .clang_macro_fallback_build_dir(&out)
        .parse_callbacks(Box::new(Types))
        .prepend_enum_name(false)
        .derive_default(true)
        .generate_comments(false)
        .layout_tests(false)
        .generate()?
        .write_to_file(out.join("ucx.rs"))?;
    Ok(())
}
