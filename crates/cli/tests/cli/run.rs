use std::{
    collections::HashMap,
    env, fs,
    io::{BufRead, BufReader},
    os::unix::process::ExitStatusExt,
    process::{Child, Command, Stdio},
};

use efa_fabric::{Fabric, NicId, wire::Shared};
use nix::{
    sys::signal::{Signal, kill},
    unistd::Pid,
};

use crate::{Installation, assert_has, expect, text};

/// The variables that `env` prints when started so.
pub fn environment(command: &mut Command) -> HashMap<String, String> {
    let printed = expect(command.arg("env"), 0);
    printed
        .lines()
        .filter_map(|line| line.split_once('='))
        .map(|(name, value)| (name.into(), value.into()))
        .collect()
}

/// Starts a script that prints one line and then waits for its input to close.
pub fn start(command: &mut Command, script: &str) -> (Child, String) {
    let mut child =
        command.args(["sh", "-c", script]).stdin(Stdio::piped()).stdout(Stdio::piped()).spawn().unwrap();
    let mut line = String::new();
    BufReader::new(child.stdout.as_mut().unwrap()).read_line(&mut line).unwrap();
    (child, line.trim().into())
}

#[test]
fn arguments_and_exit_codes_pass_through() {
    let here = Installation::new();
    for run in ["run --", "run --sim --", "run --sim"] {
        let script = r#"printf '%s|' "$@"; exit 7"#;
        let printed =
            expect(here.command(run).args(["sh", "-c", script, "sh", "a b", "$HOME", "--sim", ""]), 7);
        assert_eq!(printed, "a b|$HOME|--sim||");
        assert_has(&expect(here.command(run).arg("no-such-program"), 127), "cannot start no-such-program");
        expect(here.command(run).arg("./lib"), 126);
    }
    here.assert_nothing_is_left();
}

#[test]
fn signals_reach_the_command_and_its_fate_is_shared() {
    let here = Installation::new();
    for signal in [Signal::SIGTERM, Signal::SIGINT, Signal::SIGHUP, Signal::SIGUSR1] {
        let mut command = Command::new("env");
        command.arg("--default-signal").arg(here.path("bin/ucx-srd")).args(["run", "--sim"]);
        let (mut child, _) = start(command.env("TMPDIR", here.path("tmp")), "echo; exec cat");
        let _input = child.stdin.take();
        kill(Pid::from_raw(child.id() as i32), signal).unwrap();
        assert_eq!(child.wait().unwrap().signal(), Some(signal as i32));
        here.assert_nothing_is_left();
    }

    let (mut child, _) =
        start(&mut here.command("run --sim"), "trap 'exit 9' TERM; echo; while :; do sleep 0.1; done");
    kill(Pid::from_raw(child.id() as i32), Signal::SIGTERM).unwrap();
    assert_eq!(child.wait().unwrap().code(), Some(9));

    let killed = here.command("run --sim sh -c").arg("kill -KILL $$").status().unwrap();
    assert_eq!(killed.signal(), Some(Signal::SIGKILL as i32));
    here.assert_nothing_is_left();
}

#[test]
fn the_plugin_is_the_srd_unless_the_builtin_is_asked_for() {
    let here = Installation::new();
    let serving = |command: &mut Command| {
        let listing = expect(command.args(["ucx_info", "-d", "-t", "srd"]), 0);
        let before_each_device = listing.split("Transport: srd").collect::<Vec<_>>();
        let component = |text: &&str| text.rsplit("Component: ").next()?.lines().next().map(str::to_owned);
        before_each_device[..before_each_device.len() - 1].iter().filter_map(component).collect::<Vec<_>>()
    };
    assert_eq!(serving(&mut here.command("run --sim --nics 2")), ["srd", "srd"]);
    assert_eq!(serving(&mut here.command("run --sim --builtin")), ["ib"]);
    assert_eq!(
        serving(here.command("run --sim bin/ucx-srd run --builtin").env("UCX_PLUGIN_PATH", "lib")),
        ["ib"]
    );

    let spaced = Installation::named("a prefix");
    assert_eq!(serving(&mut spaced.command("run --sim")), ["srd"]);
}

#[test]
fn preloads_are_added_once_and_after_those_of_the_user() {
    let here = Installation::new();
    let found =
        environment(here.command("run --sim bin/ucx-srd run").env("LD_PRELOAD", "libm.so.6 libdl.so.2"));
    let (plugin, device) = (here.path("lib/libuct_srd.so"), here.path("lib/libefa_sim.so"));
    assert_eq!(found["LD_PRELOAD"], format!("libm.so.6:libdl.so.2:{}:{}", text(&plugin), text(&device)));
}

#[test]
fn mpi_settings_give_way_to_the_users() {
    let here = Installation::new();
    let defaults = environment(&mut here.command("run"));
    assert_eq!(defaults["OMPI_MCA_pml"], "ucx");
    assert_eq!(defaults["OMPI_MCA_pml_ucx_tls"], "any");
    assert_eq!(defaults["OMPI_MCA_pml_ucx_devices"], "any");
    assert_eq!(defaults["MPIR_CVAR_CH4_NETMOD"], "ucx");
    assert!(!defaults.contains_key("UCX_TLS"));

    fs::create_dir(here.path(".openmpi")).unwrap();
    fs::write(here.path(".openmpi/mca-params.conf"), "# pml_ucx_devices = efa_0\nosc = rdma\n").unwrap();
    let chosen =
        [("OMPI_MCA_pml", "ob1"), ("OMPI_MCA_opal_common_ucx_tls", "srd"), ("MPICH_CH4_NETMOD", "ofi")];
    let found = environment(here.command("run").envs(chosen));
    assert_eq!(found["OMPI_MCA_pml"], "ob1");
    assert_eq!(found["OMPI_MCA_pml_ucx_devices"], "any");
    for name in ["OMPI_MCA_osc", "OMPI_MCA_pml_ucx_tls", "MPIR_CVAR_CH4_NETMOD"] {
        assert!(!found.contains_key(name), "{name}");
    }

    let on_the_command_line = expect(&mut here.command("run sh -c env --mca osc_ucx_devices efa_0"), 0);
    assert!(!on_the_command_line.contains("OMPI_MCA_pml_ucx_devices"));
}

#[test]
fn all_32_nics_are_used_with_either_srd() {
    let here = Installation::new();
    for srd in ["", "--builtin"] {
        let resources = expect(&mut here.command(&format!("run --sim --nics 32 {srd} ucx_info -p -u t")), 0);
        assert_eq!(resources.matches("srd/efa_").count(), 32, "{resources}");
    }
}

#[test]
fn a_large_transfer_is_spread_over_four_nics() {
    let here = Installation::new();
    let rails = |nics: usize| {
        let mut found = environment(&mut here.command(&format!("run --sim --nics {nics}")));
        ["UCX_MAX_RNDV_RAILS", "UCX_MAX_RMA_RAILS"].map(|name| found.remove(name).unwrap_or_default())
    };
    assert_eq!([rails(1), rails(2), rails(32)], [["", ""], ["", "2"], ["4", "4"]]);

    for test in ["tag_bw", "ucp_put_bw", "ucp_get"] {
        let mut command = here.command("run --sim --nics 4 sh -c");
        let script = r#"ucx_perftest -l -t "$0" -s 8388608 -n 2 -w 0 && echo $EFA_SIM_FABRIC >&2 && cat"#;
        command.args([script, test]).env("UCX_TLS", "srd").stdin(Stdio::piped()).stdout(Stdio::null());
        let (mut child, mut fabric) = (command.stderr(Stdio::piped()).spawn().unwrap(), String::new());
        BufReader::new(child.stderr.as_mut().unwrap()).read_line(&mut fabric).unwrap();
        let fabric = Fabric::watch(fabric.trim().as_ref()).unwrap();
        let shares = [0, 1, 2, 3].map(|index| fabric.nic_counters(NicId::new(0, index)).rdma_bytes() >> 20);
        assert!(child.wait().unwrap().success());
        assert!(shares.iter().all(|&mebibytes| mebibytes >= 3), "{test}: {shares:?}");
    }
}

#[test]
fn whatever_ucx_reads_as_the_users_choice_stays() {
    let here = Installation::new();
    let ours = ["UCX_MAX_COMPONENT_MDS", "UCX_MAX_RNDV_RAILS", "UCX_MAX_RMA_RAILS"];
    let in_force = |file: &[u8]| {
        fs::write(here.path("ucx.conf"), file).unwrap();
        let all = expect(&mut here.command("run --sim --nics 17 --builtin ucx_info -c"), 0);
        ours.map(|name| all.lines().find_map(|line| line.strip_prefix(name)).unwrap().to_owned()).concat()
    };
    for (file, values) in [
        (&b"\xef\xbb\xbfUCX_MAX_COMPONENT_MDS=8\r\n"[..], "=8=4=4"),
        (b"# caf\xe9\nUCX_MAX_COMPONENT_MDS = 8 ; ours\n", "=8=4=4"),
        (b"UCX_MAX_COMPONENT_MDS: 8\nUCX_MAX_RMA_RAILS:3", "=8=4=3"),
        (b"[any]\nUCX_MAX_RNDV_RAILS=2\n", "=17=2=4"),
        (b"; UCX_MAX_RMA_RAILS=3\n[other]\nCPU vendor=nobody\nUCX_MAX_RNDV_RAILS=1\n", "=17=4=4"),
    ] {
        assert_eq!(in_force(file), values, "{}", file.escape_ascii());
    }

    // A UCX that cannot be asked has its files searched for the names.
    fs::write(here.path("lib/libucp.so.0"), "").unwrap();
    fs::write(here.path("ucx.conf"), "UCX_MAX_RMA_RAILS: 3").unwrap();
    let found = environment(here.command("run --sim --nics 4").env("LD_LIBRARY_PATH", "lib"));
    assert_eq!(ours.map(|name| found.contains_key(name)), [false, true, false]);
}

#[test]
fn each_host_gets_its_profile_and_its_nics() {
    let here = Installation::new();
    let report = expect(
        &mut here.with_ucx("run --sim --profile V2,v1_read,v4 --nics 3 --host 2 bin/ucx-srd doctor"),
        0,
    );
    assert_eq!(report.matches("EFA v4 (0xefa3)").count(), 3, "{report}");
}

#[test]
fn a_named_fabric_is_shared_and_goes_with_its_last_user() {
    let here = Installation::new();
    let join = |options| start(&mut here.command(options), "echo $EFA_SIM_FABRIC; cat");
    let (mut first, path) = join("run --sim --fabric ours");
    let (mut second, same_path) = join("run --sim --fabric ours --host 1");
    assert_eq!(path, same_path);
    assert_has(&expect(&mut here.command("run --sim --fabric ours --nics 2 true"), 125), "other settings");

    assert!(first.wait().unwrap().success());
    assert!(fs::exists(&path).unwrap());
    assert!(second.wait().unwrap().success());
    here.assert_nothing_is_left();
}

#[test]
fn counters_go_to_standard_error_or_to_a_file() {
    let here = Installation::new();
    let wqes = |counters: &str| -> u64 {
        counters.lines().find_map(|line| line.strip_prefix("wqes ")).unwrap().trim().parse().unwrap()
    };
    assert_eq!(wqes(&expect(&mut here.command("run --sim --counters true"), 0)), 0);
    let perftest = "run --sim --counters=counted ucx_perftest -l -t tag_lat -n 100 -w 0";
    expect(here.command(perftest).env("UCX_TLS", "srd"), 0);
    assert!(wqes(&fs::read_to_string(here.path("counted")).unwrap()) >= 100);
}

#[test]
fn a_healthy_run_counts_no_errors_and_explains_its_refusals() {
    let here = Installation::new();
    // A short receive queue makes the receiver turn sends away.
    let mut flood =
        here.command("run --sim --counters ucx_perftest -l -t tag_bw -s 4000 -n 2000 -w 0 -O 256");
    let printed = expect(flood.env("UCX_TLS", "srd").env("UCX_SRD_RX_QUEUE_LEN", "16"), 0);
    let row =
        |name| printed.lines().find_map(|line| line.strip_prefix(name)?.trim().split_once(' ')).unwrap();
    assert_eq!(row("errors ").0, "0", "{printed}");
    assert!(row("refused ").0 != "0" && row("refused ").1.contains("sends again"), "{printed}");
}

#[test]
fn a_violation_fails_a_command_that_succeeds() {
    if let Ok(fabric) = Fabric::current() {
        return Shared::open(fabric.path()).unwrap().violation(NicId::default(), 0, "a made-up rule");
    }
    let here = Installation::new();
    let script = r#"ulimit -c 0; "$0" a_violation_fails >/dev/null 2>&1; true"#;
    let printed = expect(here.command("run --sim sh -c").arg(script).arg(env::current_exe().unwrap()), 125);
    assert_has(&printed, "device violation");
    assert_has(&printed, "a made-up rule");
    here.assert_nothing_is_left();
}

#[test]
fn bad_options_are_refused_with_the_reason() {
    let here = Installation::new();
    for (options, code, reason) in [
        ("--nics 2", 2, "--sim"),
        ("--sim --profile v9", 2, "choose one of v1"),
        ("--sim --nics 33", 125, "use 0 to 32"),
        ("--sim --hosts 1000", 125, "use 1 to 256"),
        ("--sim --host 2", 125, "raise --hosts"),
        ("--sim --hosts 3 --profile v1,v2", 125, "2 profiles for 3 hosts"),
        ("--sim --fabric ../up", 125, "cannot name"),
        ("--sim --counters=absent/file", 125, "cannot write counters"),
    ] {
        assert_has(&expect(&mut here.command(&format!("run {options} -- touch ran")), code), reason);
    }
    fs::remove_file(here.path("lib/libuct_srd.so")).unwrap();
    assert_has(&expect(&mut here.command("run -- touch ran"), 125), "install again");
    assert!(!here.path("ran").exists());
    here.assert_nothing_is_left();
}
