use std::{
    env, fs,
    io::{BufRead, BufReader, Read, Write},
    net::TcpStream,
    process::{Child, ChildStdout, Stdio},
    time::Duration,
};

use efa_fabric::{Choices, Config, DeadPeer, Deregistration, Fabric, Fault, Profile, WrongQkey, topology};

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
    assert_has(&report, "plugin  built-in    JOIN=n PACKET_RATE_HINT=y      SL=8 INLINE_SIZE=max");
    for pattern in ["Ping-pong of 8 B", "1024 hinted sends of 8 B", "64 consecutive gets of 4 KiB"] {
        let times = report.lines().find_map(|line| line.trim().strip_prefix(pattern)).unwrap_or_default();
        let times = times.split_whitespace().filter(|time| time.parse().is_ok_and(|time: f64| time > 0.0));
        assert_eq!(times.count(), 6, "{pattern}: {report}");
    }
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
    assert!(!report.contains("ns per operation"));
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

/// Runs the program on a fabric that no option of it describes.
fn on(fabric: &Fabric, words: &str) -> String {
    let here = Installation::new();
    expect(here.with_ucx(words).envs(fabric.env(0)).env("LD_PRELOAD", here.path("lib/libefa_sim.so")), 0)
}

/// The time that follows `words` in a report.
fn time_after(report: &str, words: &str) -> Duration {
    let time =
        report.split(words).nth(1).unwrap().split([' ', ',', '\n']).find(|word| !word.is_empty()).unwrap();
    let (number, unit) = time.split_at(time.find(char::is_alphabetic).unwrap());
    let scale =
        [("s", 1.0), ("ms", 1e-3), ("µs", 1e-6), ("ns", 1e-9)].into_iter().find(|(name, _)| *name == unit);
    Duration::from_secs_f64(number.parse::<f64>().unwrap() * scale.unwrap().1)
}

#[test]
fn each_open_question_gets_the_answer_that_the_device_chose() {
    const DELAY: Duration = Duration::from_millis(40);
    const HANDLE_TIME: Duration = Duration::from_millis(3);
    let cases = [
        (WrongQkey::Refused, "refused, with status 9", 9, "goes on; the request gets status 5"),
        (WrongQkey::Dropped, "dropped and acknowledged", 8, "goes on; the request gets status 1"),
        (WrongQkey::Unchecked, "not checked: delivered", 13, "stops sending; the request gets status 1"),
        (WrongQkey::Refused, "refused, with status 15", 15, "stops; the request gets status 1"),
    ];
    for (way, (wrong_qkey, qkey_answer, status, deregistration_answer)) in cases.into_iter().enumerate() {
        let choices = Choices {
            wrong_qkey,
            dead_peer: DeadPeer::WAYS[way],
            dead_peer_delay: DELAY,
            deregistration: Deregistration::WAYS[way],
            handle_time: HANDLE_TIME,
            ..Choices::KIND
        };
        // The first generation has the fewest other stages.
        let fabric = Fabric::create(&Config::new(2, 1, Profile::V1).choose(choices)).unwrap();
        let report = on(&fabric, "selftest --no-timing").split_whitespace().collect::<Vec<_>>().join(" ");
        assert_has(&report, &format!("wrong qkey {qkey_answer}"));
        assert_has(&report, &format!("deregistration in flight the queue pair {deregistration_answer}"));
        assert!(time_after(&report, &format!("departed peer status {status} after")) >= DELAY, "{report}");
        assert_eq!(report.contains("only reset"), wrong_qkey == WrongQkey::Unchecked, "{report}");
        for words in ["address handle", "to create and"] {
            assert!(time_after(&report, words) >= HANDLE_TIME, "{report}");
        }
        assert_eq!((fabric.violations(), fabric.counters().queue_pairs), (vec![], 0));
    }
}

#[test]
fn the_drivers_counters_are_shown_where_it_has_them() {
    let fabric = Fabric::create(&Config::new(1, 2, Profile::V3)).unwrap();
    let counters = topology::sysfs_root(fabric.path(), 0).join("class/infiniband/efa_1/ports/1/hw_counters");
    fs::create_dir(&counters).unwrap();
    for (file, text) in [
        ("retrans_pkts", "12\n"),
        ("rx_drops", "3\n"),
        ("unresponsive_remote_events", "1\n"),
        ("retrans_timeout_events", "?"),
    ] {
        fs::write(counters.join(file), text).unwrap();
    }
    let report = on(&fabric, "doctor");
    assert_has(&report, "so far: packets retransmitted 12, packets dropped 3, unresponsive peers 1\n");
    assert_eq!(report.matches("so far").count(), 1, "{report}");
    let report: serde_json::Value = serde_json::from_str(&on(&fabric, "doctor --json")).unwrap();
    assert_eq!(report["nics"][1]["counters"]["retrans_pkts"], 12);
}
