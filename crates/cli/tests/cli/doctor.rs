use std::{
    env, fs,
    path::{Path, PathBuf},
    process::{Command, Stdio},
};

use serde_json::{Value, json};

use crate::{Installation, assert_has, expect, text, text_of};

fn report(command: &mut Command, code: i32) -> Value {
    let report: Value = serde_json::from_str(&expect(command.arg("--json"), code)).unwrap();
    assert_eq!(report["works"], code == 0);
    report
}

/// The cause and the fix of each problem of a severity.
fn problems(report: &Value, severity: &str) -> String {
    let found =
        report["problems"].as_array().unwrap().iter().filter(|problem| problem["severity"] == severity);
    found.map(|problem| format!("{} {}\n", problem["cause"], problem["fix"])).collect()
}

#[test]
fn a_healthy_machine_is_described() {
    let here = Installation::new();
    let found = report(&mut here.with_ucx("doctor --sim --nics 2"), 0);
    assert_eq!(found["problems"], json!([]));
    assert_eq!((&found["settings"], &found["between_hosts"]), (&json!({}), &json!("srd")));
    assert_eq!(found["software_device"], true);
    assert_eq!(found["plugin"], text(&here.path("lib/libuct_srd.so")));
    assert_eq!(
        (&found["srd_under_run"], &found["srd_in_this_environment"]),
        (&json!("plugin"), &json!("builtin"))
    );
    assert!(found["ucx"]["version"].as_str().unwrap().starts_with("1."));
    assert!(found["rdma_core"]["version"].as_str().unwrap().parse::<f64>().unwrap() >= 63.0);
    assert_eq!(found["nics"][1]["name"], "efa_1");
    assert_eq!(found["nics"][1]["pci_address"], efa_fabric::topology::nic_address(1));

    let printed = expect(here.with_ucx("doctor --sim").env("UCX_PLUGIN_PATH", here.path("lib")), 0);
    assert_has(&printed, "direct data path, 32 B inline of at most 80");
    assert_has(&printed, "locked memory");
    assert_has(&printed, "srd works");
    here.assert_nothing_is_left();
}

#[test]
fn capabilities_follow_the_device() {
    let here = Installation::new();
    for (profile, generation, data_path, most_inline, rdma) in [
        ("v1", 1, "verbs", 32, [false, false]),
        ("read-only", 3, "direct", 32, [true, false]),
        ("v2", 2, "direct", 32, [true, true]),
        ("v4", 4, "direct", 80, [true, true]),
    ] {
        let nic =
            report(&mut here.with_ucx(&format!("doctor --sim --profile {profile}")), 0)["nics"][0].take();
        let offers = |name| nic["interface"]["capabilities"].as_array().unwrap().contains(&json!(name));
        assert_eq!(nic["generation"], generation);
        assert_eq!(nic["interface"]["data_path"], data_path);
        assert_eq!(nic["interface"]["max_inline_size"], most_inline);
        assert_eq!(["read", "write"].map(offers), rdma, "{profile}");
    }
}

#[test]
fn the_users_settings_are_in_effect() {
    let here = Installation::new();
    let settings = [("UCX_SRD_DIRECT", "n"), ("UCX_SRD_INLINE_SIZE", "64")];
    let found = report(here.with_ucx("run --sim bin/ucx-srd doctor").envs(settings), 0);
    assert_eq!(found["srd_in_this_environment"], "plugin");
    assert_eq!(found["nics"][0]["interface"]["data_path"], "verbs");
    assert_eq!(found["nics"][0]["interface"]["inline_size"], 64);
    assert_eq!(found["settings"]["UCX_SRD_DIRECT"], "n");
}

#[test]
fn the_transport_that_ucp_would_choose_is_judged() {
    let here = Installation::new();
    for (name, value, transport) in [
        ("UCX_TLS", "srd,tcp,sm,self", "srd"),
        ("UCX_TLS", "ud_v,sm", "ud_verbs"),
        ("UCX_NET_DEVICES", "lo", "tcp"),
    ] {
        let found = report(here.with_ucx("doctor --sim").env(name, value), i32::from(transport != "srd"));
        assert_eq!(found["between_hosts"], transport, "{found}");
        assert_eq!(problems(&found, "error").contains(&format!("over {transport}, not")), transport != "srd");
    }
    let found = report(here.with_ucx("doctor --sim").env("UCX_SRD_BUILTIN", "keep"), 0);
    assert_eq!(found["srd_under_run"], "both");
    assert_eq!(found["nics"][0]["interface"]["data_path"], "direct");
}

#[test]
fn each_problem_comes_with_its_fix() {
    let here = Installation::new();
    let errors = |options: &str, settings: &[(&str, &str)]| {
        let found =
            report(here.with_ucx(&format!("doctor --sim {options}")).envs(settings.iter().copied()), 1);
        problems(&found, "error") + &found["log"].to_string()
    };
    assert_has(&errors("--nics 0", &[]), "no EFA");
    assert_has(&errors("", &[("UCX_TLS", "SRD,sm")]), "add srd to the list");
    assert_has(&errors("", &[("UCX_TLS", "^ib")]), "leaves srd out");
    assert_has(&errors("", &[("UCX_NET_DEVICES", "efa_7:1")]), "UCX_NET_DEVICES must name");
    let too_wide = errors("", &[("UCX_SRD_INLINE_SIZE", "81")]);
    assert_has(&too_wide, "efa_0 does not open");
    assert_has(&too_wide, "80");

    fs::write(here.path("libucp.so.0"), "not a library").unwrap();
    assert_has(&errors("--ucx .", &[]), "install UCX 1.18 or later");
    assert_has(&expect(&mut here.command("doctor --ucx tmp"), 2), "holds a libucp");

    let crowded = report(&mut here.with_ucx("doctor --sim --nics 32"), 0);
    assert_eq!(problems(&crowded, "warning"), "");
}

#[test]
fn an_efa_without_its_driver_and_a_low_locked_memory_limit_are_found() {
    let here = Installation::new();
    let device = here.path("sys/bus/pci/devices/0000:10:00.0");
    fs::create_dir_all(&device).unwrap();
    fs::write(device.join("vendor"), "0x1d0f\n").unwrap();
    fs::write(device.join("device"), "0xefa1\n").unwrap();
    let mut command = here.with_ucx("run --builtin sh -c");
    command.args([r#"ulimit -l 64 && bin/ucx-srd doctor "$@""#, "sh"]).env("SYSFS_PATH", here.path("sys"));
    let found = report(&mut command, 1);
    assert_eq!(found["locked_memory_limit"], 64 << 10);
    assert_has(&problems(&found, "error"), "modprobe efa");
    assert_has(&problems(&found, "warning"), "ulimit -l unlimited");
}

/// Where a package of the tests is.
fn package(words: &[&str]) -> PathBuf {
    let script = Path::new(env!("CARGO_MANIFEST_DIR")).join("../../scripts/package.sh");
    let output = Command::new(script).args(words).stderr(Stdio::inherit()).output().unwrap();
    text_of(output, 0).trim().into()
}

#[test]
fn the_ucx_in_a_wheel_is_found() {
    let here = Installation::new();
    let [nixl, rapids] = [package(&["ucx", "nixl"]), package(&["ucx", "wheel-1.21.0"])];
    let (python, rdma_core) = (package(&["python"]).join("bin"), package(&["rdma-core", "65.0"]));
    let with_packages = |words: &str, sites: &[PathBuf]| {
        let mut command = here.command(words);
        command.env("PATH", &python).env("PYTHONPATH", env::join_paths(sites).unwrap());
        command.env("LD_LIBRARY_PATH", &rdma_core);
        command
    };
    let sites = [nixl.join(".."), rapids.join("../..")].map(|site| site.canonicalize().unwrap());
    for (sites, used, others) in
        [(&sites[..1], &nixl, vec![]), (&sites[1..], &rapids, vec![]), (&sites[..], &nixl, vec![&rapids])]
    {
        let found = report(&mut with_packages("doctor --sim", sites), 0);
        assert!(found["ucx"]["path"].as_str().unwrap().starts_with(text(used)), "{found}");
        assert_eq!(found["other_ucx"], json!(others));
    }
    let printed = expect(&mut with_packages("doctor --sim", &sites), 0);
    assert_has(&printed, &format!("also found, for --ucx: {}", text(&rapids)));
}
