use std::{
    env,
    io::{BufRead, BufReader, Read, Write},
    net::TcpStream,
    process::{Child, ChildStdout, Stdio},
};

use efa_fabric::{Fabric, Fault};

use crate::{Installation, assert_has, expect};

/// A side that listens on a free loopback port.
struct Listener {
    child: Child,
    output: BufReader<ChildStdout>,
    address: String,
}

impl Listener {
    fn start(here: &Installation, options: &str) -> Self {
        let mut command = here.with_ucx(&format!("selftest --listen 127.0.0.1:0 {options}"));
        let mut child = command.stdout(Stdio::piped()).spawn().unwrap();
        let mut output = BufReader::new(child.stdout.take().unwrap());
        let announced = |line: String| Some(line.strip_prefix("Waiting on ")?.split(' ').next()?.to_owned());
        let address = (&mut output).lines().map(Result::unwrap).find_map(announced).unwrap();
        Self { child, output, address }
    }

    fn finish(mut self, code: i32) -> String {
        let mut text = String::new();
        self.output.read_to_string(&mut text).unwrap();
        assert_eq!(self.child.wait().unwrap().code(), Some(code), "{text}");
        text
    }
}

impl Drop for Listener {
    fn drop(&mut self) {
        let _ = self.child.kill();
    }
}

fn passes(report: &str, check: &str) -> usize {
    report.lines().filter(|line| line.split_whitespace().take(2).eq(["ok", check])).count()
}

#[test]
fn every_data_path_is_checked_and_timed_beside_the_builtin() {
    let here = Installation::new();
    let report = expect(&mut here.with_ucx("selftest --sim --seed 3 --nics 2 --device efa_1 --counters"), 0);
    for stage in [
        "direct path, narrow entries: direct, 32 B inline",
        "direct path, wide entries: direct, 80 B inline",
        "verbs path, narrow entries: verbs, 32 B inline",
        "verbs path, wide entries: verbs, 80 B inline",
        "direct, 80 B inline to verbs, 32 B inline",
    ] {
        assert_has(&report, stage);
    }
    for check in ["am_short", "am_zcopy", "put_short", "put_sgl", "get_bcopy", "get_zcopy", "wakeup"] {
        assert_eq!(passes(&report, check), 5, "{check}: {report}");
    }
    assert_eq!(report.matches("us latency").count(), 2, "{report}");
    assert_has(&report, "not EFA figures");
    assert_has(&report, " 0 failed");
    assert!(!report.contains("    | "), "UCX logged something: {report}");
    here.assert_nothing_is_left();
}

#[test]
fn what_the_device_lacks_is_skipped_and_not_passed() {
    let report = expect(&mut Installation::new().with_ucx("selftest --sim --profile v1 --no-timing"), 0);
    assert_has(&report, "direct path, narrow entries: skipped");
    assert_has(&report, "verbs path, wide entries: skipped");
    assert_eq!((passes(&report, "am_bcopy"), passes(&report, "put_zcopy")), (1, 0), "{report}");
    assert!(!report.contains("us latency"));
}

#[test]
fn two_hosts_of_different_generations_meet() {
    let here = Installation::new();
    let fabric = "--sim --fabric pair --profile v4,v2 --reorder --no-timing";
    let listener = Listener::start(&here, fabric);
    let connector =
        expect(&mut here.with_ucx(&format!("selftest --connect {} --host 1 {fabric}", listener.address)), 0);
    for report in [listener.finish(0), connector] {
        assert_has(&report, "direct path, wide entries: direct, 80 B inline to direct, 32 B inline");
        assert_eq!(passes(&report, "put_zcopy"), 5, "{report}");
    }
    here.assert_nothing_is_left();
}

#[test]
fn a_fabric_that_drops_everything_fails_both_sides_with_the_cause() {
    if let Ok(fabric) = Fabric::current() {
        fabric.add_fault(Fault::partition()).unwrap();
        return;
    }
    let here = Installation::new();
    let fabric = "--sim --fabric cut";
    let listener = Listener::start(&here, fabric);
    let this_test = [env::current_exe().unwrap(), "a_fabric_that_drops_everything".into()];
    expect(here.command(&format!("run {fabric}")).args(this_test), 0);
    let connector =
        expect(&mut here.with_ucx(&format!("selftest --connect {} --host 1 {fabric}", listener.address)), 1);
    let both = listener.finish(1) + &connector;
    assert_has(&both, "FAILED");
    assert_has(&both, "security group");
}

#[test]
fn a_stranger_on_the_port_is_turned_away() {
    let here = Installation::new();
    let listener = Listener::start(&here, "--sim --fabric alone");
    let mut stranger = TcpStream::connect(&listener.address).unwrap();
    stranger.write_all(b"hello\n").unwrap();
    assert_has(&listener.finish(1), "not this version of this program");
}

#[test]
fn bad_requests_fail_with_the_reason() {
    let here = Installation::new();
    assert_has(&expect(&mut here.with_ucx("selftest --sim --device efa_9"), 1), "choose one of efa_0:1");
    assert_has(&expect(&mut here.with_ucx("selftest --sim --nics 0"), 1), "no EFA");
    assert_has(&expect(&mut here.with_ucx("selftest --sim --listen 127.0.0.1:0"), 1), "--fabric NAME");
    let no_port = "selftest --sim --fabric x --connect 127.0.0.1:port";
    assert_has(&expect(&mut here.with_ucx(no_port), 1), "is no HOST or HOST:PORT");
}
