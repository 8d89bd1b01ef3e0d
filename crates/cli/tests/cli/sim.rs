//! `run --sim`: its hosts, and the life of its fabric.

use std::{
    fs::{self, File},
    io::{Read, Write},
    os::unix::{fs::DirBuilderExt, process::ExitStatusExt},
    path::Path,
    process::Command,
    thread,
    time::{Duration, Instant},
};

use nix::{
    pty::openpty,
    sys::signal::{Signal, kill},
    unistd::Pid,
};

use crate::{Installation, assert_has, expect, run::start, text};

#[track_caller]
fn wait_until(what: &str, mut done: impl FnMut() -> bool) {
    let start = Instant::now();
    while !done() {
        assert!(start.elapsed() < Duration::from_secs(60), "gave up waiting until {what}");
        thread::sleep(Duration::from_millis(5));
    }
}

#[test]
fn each_host_is_a_node_with_a_name_and_a_boot_id() {
    let here = Installation::new();
    let identity = "uname -n; hostname; cat /proc/sys/kernel/random/boot_id";
    let lines = |options: &str| -> Vec<String> {
        expect(here.command(options).arg(identity), 0).lines().map(String::from).collect()
    };
    assert_eq!(lines("run --sim --hosts 1 sh -c"), lines("run sh -c"));
    let (first, third) = (lines("run --sim sh -c"), lines("run --sim --hosts 3 efa-rsh HOST2"));
    assert_eq!([&first[..2], &third[..2]], [["host0"; 2], ["host2"; 2]]);
    assert!(first[2].len() == 36 && first[2] != third[2] && first[2] != lines("run sh -c")[2]);

    assert_has(&expect(&mut here.command("run --sim getent ahostsv4 host1"), 0), "127.239.1.1");
    let interfaces = expect(&mut here.command("run --sim ucx_info -d -t tcp"), 0);
    assert!(interfaces.matches("Device: ").count() == 1 && interfaces.contains("Device: lo"), "{interfaces}");

    expect(&mut here.command("run --sim efa-rsh host1 exit 7"), 7);
    assert_has(&expect(&mut here.command("run --sim efa-rsh host2 true"), 255), "use host0 to host1");
    assert_has(&expect(&mut here.command("run --sim efa-rsh host1"), 255), "usage");
    here.assert_nothing_is_left();
}

#[test]
fn a_program_that_links_ucx_crosses_hosts_on_the_nic_by_default() {
    let here = Installation::new();
    let script = concat!(env!("CARGO_MANIFEST_DIR"), "/../../scripts/perftest.sh");
    let mut command = here.command("run --sim --counters");
    command
        .arg(script)
        .args(["-t", "tag_lat", "-n", "100", "-w", "0"])
        .env("CARGO_TARGET_DIR", here.path("built"));
    let printed = expect(command.env("UCX_LOG_LEVEL", "info"), 0);
    let counter = |name| printed.lines().find_map(|line| line.strip_prefix(name)?.trim().parse::<u64>().ok());
    assert!(counter("sends ") >= Some(200) && counter("datagrams ") == Some(0), "{printed}");
    assert_has(&printed, "[host1:");
}

#[test]
fn ctrl_c_during_the_set_up_keeps_the_command_from_starting() {
    let here = Installation::new();
    // The set-up cannot end before somebody reads this file.
    expect(Command::new("mkfifo").arg(here.path("counted")), 0);
    let terminal = openpty(None, None).unwrap();
    let mut command = Command::new("setsid");
    command.args(["--ctty", "env", "--default-signal"]).arg(here.path("bin/ucx-srd"));
    command.args(["run", "--sim", "--counters=counted", "touch", "ran"]).current_dir(here.path(""));
    let mut child = command.env("TMPDIR", here.path("tmp")).stdin(terminal.slave).spawn().unwrap();
    let has_signal = |set: &str| {
        let status = fs::read_to_string(format!("/proc/{}/status", child.id())).unwrap();
        let mask = status.lines().find_map(|line| line.strip_prefix(set)).unwrap();
        status.contains("ucx-srd") && u64::from_str_radix(mask.trim(), 16).unwrap() & 2 != 0
    };
    wait_until("the set-up has begun", || has_signal("SigBlk:"));
    let mut keyboard = File::from(terminal.master);
    keyboard.write_all(b"\x03").unwrap();
    wait_until("the terminal has sent the signal", || has_signal("ShdPnd:"));

    File::open(here.path("counted")).unwrap().read_to_end(&mut Vec::new()).unwrap();
    assert_eq!(child.wait().unwrap().signal(), Some(Signal::SIGINT as i32));
    assert!(!here.path("ran").exists());
    here.assert_nothing_is_left();
}

#[test]
fn a_tmpdir_of_any_length_gives_a_device() {
    let here = Installation::new();
    let base = tempfile::tempdir_in("/tmp").unwrap();
    let fabric = format!("--fabric={:x<64}", std::process::id());
    for length in [110, 111, 204] {
        let directory = base.path().join("d".repeat(length - text(base.path()).len() - 1));
        fs::create_dir(&directory).unwrap();
        let mut command = here.with_ucx("run --sim --hosts 11 --host 10 --nics 11");
        command.arg(&fabric).args(["ucx_info", "-d", "-t", "srd"]).env("TMPDIR", &directory);
        assert_eq!(expect(&mut command, 0).matches("Device: efa_").count(), 11, "{length}");
        fs::remove_dir(directory).unwrap();
    }
}

#[test]
fn a_killed_run_leaves_no_directory() {
    let here = Installation::new();
    let begin = |options| start(&mut here.command(options), "echo $EFA_SIM_FABRIC; exec cat");
    for options in ["run --sim", "run --sim --fabric ours"] {
        let (mut child, fabric) = begin(options);
        child.kill().and_then(|()| child.wait()).unwrap();
        wait_until("the fabric has gone", || !Path::new(&fabric).exists());
    }

    // If every process is killed, as at the end of a batch job, the next run clears up.
    let ((mut child, fabric), (mut living, in_use)) = (begin("run --sim"), begin("run --sim"));
    let is_child = |pid: &i32| {
        let status = fs::read_to_string(format!("/proc/{pid}/status")).unwrap_or_default();
        status.contains("Name:\tucx-srd\n") && status.contains(&format!("PPid:\t{}\n", child.id()))
    };
    let mut pids =
        fs::read_dir("/proc").unwrap().filter_map(|entry| entry.ok()?.file_name().to_str()?.parse().ok());
    kill(Pid::from_raw(pids.find(is_child).unwrap()), Signal::SIGKILL).unwrap();
    child.kill().and_then(|()| child.wait()).unwrap();
    let namesake = here.path("tmp/efa-fabric.notes");
    fs::DirBuilder::new().mode(0o700).create(&namesake).unwrap();
    wait_until("a later run has removed the fabric", || {
        expect(&mut here.command("run --sim true"), 0);
        !Path::new(&fabric).exists()
    });
    assert!(Path::new(&in_use).exists() && living.wait().unwrap().success());
    fs::remove_dir(namesake).unwrap();
    wait_until("nothing is left", || fs::read_dir(here.path("tmp")).unwrap().next().is_none());
}
