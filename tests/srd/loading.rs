//! How the plugin gets into UCX, and how it stays out.

use crate::harness::*;
use std::path::{Path, PathBuf};
use std::{env, fs, os::unix::fs::symlink, process::Command};

/// The component of each device that offers srd.
fn providers() -> Vec<(String, String)> {
    uct::devices("srd")
        .unwrap()
        .iter()
        .map(|device| (device.md.component().name.clone(), device.name.clone()))
        .collect()
}

fn expect_providers(component: &str) {
    assert_eq!(providers(), ["efa_0:1", "efa_1:1"].map(|device| (component.into(), device.into())));
}

fn the_plugin_alone_serves_srd() {
    expect_providers("srd");
    expect_providers("srd");
    let names: Vec<_> = uct::components().unwrap().iter().map(|component| component.name.clone()).collect();
    let ours: Vec<_> = (0..names.len()).filter(|&index| names[index] == "srd").collect();
    assert!(ours.len() == 2 && !names[..ours[1]].contains(&"ib".into()), "{names:?}");
    talk(&App::new(), &App::new());
}

fn talk(from: &ucp::Worker, to: &ucp::Worker) {
    let (ep, sink) = (from.connect(&to.address().unwrap(), ErrorMode::None).unwrap(), Buffer::new(100));
    let requests = [ep.tag_send(patterned(0, 100).all(), 1), to.tag_recv(sink.all(), 1, !0)];
    requests.into_iter().for_each(complete);
    expect_bytes(&sink.to_vec(), &pattern(0, 100));
}

/// UCX works on its loopback transport, and offers no srd.
fn ucx_carries_on() {
    assert_eq!(providers(), []);
    let worker = ucp::Worker::new(&ucp::Context::new(FEATURES, &[("TLS", "self")]).unwrap()).unwrap();
    talk(&worker, &worker);
}

/// A directory with a copy of the plugin, under the names that UCX looks for.
fn plugin_directory() -> tempfile::TempDir {
    let directory = tempfile::tempdir().unwrap();
    fs::copy(plugin(), directory.path().join("libuct_srd.so")).unwrap();
    for name in ["libuct_srd.so.0", "libuct_srd.so.0.0.0"] {
        symlink("libuct_srd.so", directory.path().join(name)).unwrap();
    }
    directory
}

fn installed(name: &str) -> PathBuf {
    env::split_paths(&library_path())
        .map(|directory| directory.join(name))
        .find(|path| path.exists())
        .unwrap()
}

#[test]
fn preloading_displaces_the_built_in_srd() {
    Setup::new().preload(&[]).run(|| expect_providers("ib"));
    Setup::new().run(the_plugin_alone_serves_srd);
}

#[test]
fn the_plugin_path_displaces_the_built_in_srd() {
    let directory = plugin_directory();
    Setup::new().preload(&[]).set("UCX_PLUGIN_PATH", directory.path()).run(the_plugin_alone_serves_srd);
}

#[test]
fn two_copies_by_both_routes_register_once() {
    let directory = plugin_directory();
    Setup::new().set("UCX_PLUGIN_PATH", directory.path()).run(the_plugin_alone_serves_srd);
    Setup::new()
        .preload(&[plugin(), directory.path().join("libuct_srd.so")])
        .run(the_plugin_alone_serves_srd);
}

#[test]
fn the_plugin_needs_none_of_ucxs_verbs_modules() {
    Setup::new().set("UCX_MODULES", "^ib,efa,rdmacm").run(the_plugin_alone_serves_srd);
}

#[test]
fn a_process_without_ucx_is_left_alone() {
    let output = Command::new("cat").arg("/proc/self/maps").env("LD_PRELOAD", plugin()).output().unwrap();
    let maps = String::from_utf8_lossy(&output.stdout);
    assert!(output.status.success() && output.stderr.is_empty() && maps.contains("libuct_srd.so"));
    assert!(
        !["libuct.", "libucs.", "libibverbs", "libefa."].iter().any(|name| maps.contains(name)),
        "{maps}"
    );
}

#[test]
fn without_a_nic_ucx_carries_on() {
    Setup::new().fabric(|config| config.hosts[0].nics = 0).run(ucx_carries_on);
}

#[test]
fn without_rdma_core_ucx_carries_on() {
    // UCX's own libraries, beside files that hide any rdma-core of the system.
    let directory = tempfile::tempdir().unwrap();
    for name in ["libucp.so.0", "libuct.so.0", "libucs.so.0", "libucm.so.0"] {
        fs::copy(installed(name), directory.path().join(name)).unwrap();
    }
    for name in ["libibverbs.so.1", "libefa.so.1"] {
        fs::write(directory.path().join(name), "").unwrap();
    }
    let setup = Setup::new().set("LD_LIBRARY_PATH", directory.path()).set("UCX_LOG_LEVEL", "debug");
    setup.set("UCX_MODULES", "^ib,efa,rdmacm").run(|| {
        ucx_carries_on();
        expect_log(&["srd", "install rdma-core"]);
    });
}

/// Renames a symbol of a library, so that it cannot be found.
fn hide(image: &mut [u8], symbol: &str) {
    let name = format!("\0{symbol}\0");
    let start = image.windows(name.len()).position(|window| window == name.as_bytes()).expect(symbol);
    image[start + 1] = b'_';
}

/// Copies libefa without these functions.
fn libefa_without(functions: &[&str], directory: &Path) -> PathBuf {
    let mut image = fs::read(installed("libefa.so.1")).unwrap();
    functions.iter().for_each(|function| hide(&mut image, &format!("efadv_{function}")));
    let path = directory.join("libefa.so.1");
    fs::write(&path, image).unwrap();
    path
}

#[test]
fn an_older_libefa_is_used_as_far_as_it_goes() {
    let newest_first = [
        "get_max_sq_depth",
        "get_max_rq_depth",
        "query_qp_wqs",
        "query_cq",
        "query_mr",
        "create_cq",
        "cq_from_ibv_cq_ex",
    ];
    // As it was at EFA_1.4, EFA_1.3 and EFA_1.1.
    for (missing, data_path) in [(2, "direct"), (4, "verbs"), (7, "verbs")] {
        let directory = tempfile::tempdir().unwrap();
        let libefa = libefa_without(&newest_first[..missing], directory.path());
        let setup = Setup::new().preload(&[plugin(), libefa]).set("UCX_MODULES", "^ib,efa,rdmacm").wide();
        setup.set("UCX_LOG_LEVEL", "debug").set("SRD_TEST_DATA_PATH", data_path).run_with(
            missing,
            |missing| {
                let rig = Rig::new(4096);
                rig.ep.send(500);
                rig.post(Rma::PutZcopy, 0..4096, None);
                flush(&rig.ep);
                rig.expect_equal(0..4096);
                rig.b.catch_up(&rig.ep);
                if missing > 2 {
                    expect_log(&["srd", "no direct rings", "rdma-core 59"]);
                }
            },
        );
    }
}

/// Lists the components of a UCX with this source for libucp, and one symbol hidden. Returns the output.
fn in_a_changed_ucx(libucp: &str, renamed: Option<&str>, unknown_ucx: &str) -> String {
    let directory = tempfile::tempdir().unwrap();
    let place = |name| directory.path().join(name);
    let mut image = fs::read(installed("libuct.so.0")).unwrap();
    if let Some(symbol) = renamed {
        hide(&mut image, symbol);
    }
    fs::write(place("libuct.so.0"), image).unwrap();
    fs::write(place("ucp.c"), libucp).unwrap();
    let mut compiler = Command::new("cc");
    compiler.args(["-shared", "-fPIC", "-Wl,--no-as-needed", "-o"]);
    assert!(compiler.args(["libucp.so.0", "ucp.c", "libuct.so.0"].map(place)).status().unwrap().success());
    fs::write(place("main.c"), LIST_COMPONENTS).unwrap();
    assert!(
        Command::new("cc")
            .arg("-o")
            .args(["list", "main.c"].map(place))
            .arg("-ldl")
            .status()
            .unwrap()
            .success()
    );
    let path =
        env::join_paths([directory.path().into()].into_iter().chain(env::split_paths(&library_path())));
    let mut list = Command::new(place("list"));
    list.env("LD_LIBRARY_PATH", path.unwrap())
        .env("LD_PRELOAD", plugin())
        .env("UCX_MODULES", "^ib,efa,rdmacm");
    let output = list.env("UCX_SRD_UNKNOWN_UCX", unknown_ucx).output().unwrap();
    assert!(output.status.success(), "{output:?}");
    String::from_utf8([output.stdout, output.stderr].concat()).unwrap()
}

/// A component starts with its name.
const LIST_COMPONENTS: &str = r#"
#include <dlfcn.h>
#include <stdio.h>
int main(void) {
    char **components;
    unsigned count;
    if (!dlopen("libucp.so.0", RTLD_LAZY | RTLD_GLOBAL)) return 1;
    signed char (*query)(char ***, unsigned *) = dlsym(dlopen(0, RTLD_LAZY), "uct_query_components");
    if (query(&components, &count)) return 2;
    while (count--) printf("<%s>", components[count]);
}"#;

#[test]
fn it_stays_out_of_a_ucx_whose_layouts_it_would_have_to_guess() {
    let calling_itself =
        |minor| format!("void ucp_get_version(int *a, int *b, int *c) {{ *a = 1, *b = {minor}, *c = 0; }}");
    let known = in_a_changed_ucx(&calling_itself(22), None, "");
    assert!(known.contains("<srd>") && !known.contains("stays out"), "{known}");
    // Without its newest function, 1.22 has the symbols of 1.21 and its own order of the tables.
    for (minor, renamed, cause) in
        [(24, None, "1.24 is newer"), (22, Some("uct_ep_put_sgl_zcopy"), "symbols of UCX 1.21")]
    {
        let refused = in_a_changed_ucx(&calling_itself(minor), renamed, "");
        let said = ["stays out", cause, "UCX_SRD_UNKNOWN_UCX=try", "<self>"];
        assert!(said.iter().all(|it| refused.contains(it)) && !refused.contains("<srd>"), "{refused}");
        assert!(in_a_changed_ucx(&calling_itself(minor), renamed, "Try").contains("<srd>"));
    }
}

#[test]
fn a_list_without_srd_keeps_ucxs_datagrams() {
    Setup::hosts(2).run(|| {
        for (list, devices) in [(None, 0), (Some("srd,sm"), 0), (Some("^srd"), 1), (Some("ud"), 1)] {
            choose_transports(list);
            assert_eq!(uct::devices("ud_verbs").unwrap().len(), devices, "{list:?}");
        }
    });
}
