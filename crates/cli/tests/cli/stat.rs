use std::{
    io::{BufRead, BufReader},
    os::unix::process::CommandExt,
    process::{self, Stdio},
    ptr,
};

use nix::libc;
use serde_json::{Value, json};

use crate::{
    Installation,
    application::{self, Application, Order},
    assert_has, expect,
};

const CAP_SYS_PTRACE: libc::c_ulong = 19;

fn opened(here: &Installation) -> Application {
    let application = Application::start(here);
    application.order(Order::Open);
    application
}

/// The sending and the receiving interface.
fn interfaces(here: &Installation, application: &Application) -> [Value; 2] {
    let printed = expect(&mut here.command(&format!("stat --json -i 0.2 {}", application.pid)), 0);
    serde_json::from_value(serde_json::from_str::<Value>(&printed).unwrap()["interfaces"].take()).unwrap()
}

/// The cells of a process's rows in a table.
fn rows(table: &str, pid: u32) -> Vec<Vec<&str>> {
    let rows = table.lines().map(|line| line.split_whitespace().collect::<Vec<_>>());
    rows.filter(|cells| cells.first() == Some(&&*pid.to_string())).collect()
}

#[test]
fn totals_are_exact_in_each_format() {
    application::serve_if_child();
    let here = Installation::new();
    let application = opened(&here);
    let pid = application.pid;
    application.order(Order::Rename("app".into()));
    application.order(Order::Transfer(10));
    let [sender, _] = interfaces(&here, &application);
    let facts = ["pid", "command", "device", "data_path"].map(|name| &sender[name]);
    assert_eq!(json!(facts), json!([pid, "app", "efa_0", "direct"]));
    let totals =
        ["messages", "puts", "put_bytes", "gets", "get_bytes", "atomics"].map(|name| &sender["total"][name]);
    assert_eq!(json!(totals), json!([0, 10, 40960, 10, 10000, 10]));

    let growth = |order| {
        let before = interfaces(&here, &application);
        application.order(order);
        let after = interfaces(&here, &application);
        move |side: usize, name: &str| {
            after[side]["total"][name].as_u64().unwrap() - before[side]["total"][name].as_u64().unwrap()
        }
    };
    let lone = growth(Order::Send(100));
    assert_eq!([lone(0, "messages"), lone(0, "entries")], [100, 100]);
    assert_eq!([lone(0, "bytes"), lone(1, "received_packets")], [1600, 100]);
    let burst = growth(Order::Burst(5000));
    assert_eq!(burst(0, "messages"), 5000);
    assert!(burst(0, "entries") < 5000, "a burst shares entries");

    let table = expect(&mut here.command(&format!("stat -i 0.01 {pid}")), 0);
    let retries = interfaces(&here, &application)[0]["total"]["retries"].to_string();
    assert_eq!(
        rows(&table, pid)[0][1..],
        ["app", "efa_0", "direct", "0", "0", "0", "0", "0", "1/0", "0", &retries, "0"]
    );
    assert_eq!(rows(&table, pid)[1][2..10], ["efa_1", "verbs", "0", "0", "0", "0", "0", "0/1"]);
    // Without a process named, it finds this one among any others.
    assert_eq!(rows(&expect(&mut here.command("stat -i 0.01"), 0), pid), rows(&table, pid));

    application.order(Order::Rename("a\"b\\c\nd\x1b".into()));
    let metrics = expect(&mut here.command(&format!("stat --prometheus {pid}")), 0);
    let labels = format!(
        "{{pid=\"{pid}\",command=\"a\\\"b\\\\c\\nd\x1b\",device=\"efa_0\",qp=\"{}\",data_path=\"direct\"}}",
        sender["qp"]
    );
    assert_has(
        &metrics,
        &format!("# TYPE ucx_srd_messages_total counter\nucx_srd_messages_total{labels} 5100\n"),
    );
    assert_has(&metrics, &format!("# TYPE ucx_srd_peers_out gauge\nucx_srd_peers_out{labels} 1\n"));
    assert!(metrics.ends_with("\nucx_srd_unreadable_processes 0\n"), "{metrics}");
    let table = expect(&mut here.command(&format!("stat -i 0.01 {pid}")), 0);
    assert!(table.lines().count() == 3 && !table.contains('\x1b'), "{table}");
}

#[test]
fn retries_a_backlog_and_errors_show() {
    let here = Installation::new();
    let application = opened(&here);
    let after = |order| {
        application.order(order);
        let [sender, _] = interfaces(&here, &application);
        json!([sender["total"]["retries"], sender["now"]["backlog"], sender["total"]["errors"]])
    };
    assert_eq!(after(Order::Send(1)), json!([0, 0, 0]));
    application.order(Order::Refuse(3));
    assert_eq!(after(Order::Send(1)), json!([3, 0, 0]));
    assert_eq!(after(Order::Stall(7)), json!([3, 7, 0]));
    assert_eq!(after(Order::Resume)[1], 0);
    assert_eq!(after(Order::Fail)[2], 1);
}

#[test]
fn watching_waits_for_an_interface_follows_its_rate_and_ends_with_the_process() {
    let here = Installation::new();
    let application = Application::start(&here);
    let mut command = here.command(&format!("stat --watch --json -i 0.2 {}", application.pid));
    let mut watcher = command.stdout(Stdio::piped()).stderr(Stdio::piped()).spawn().unwrap();
    let lines = BufReader::new(watcher.stdout.take().unwrap()).lines();
    let mut samples = lines.take(300).map(|line| serde_json::from_str::<Value>(&line.unwrap()).unwrap());
    assert_has(samples.next().unwrap()["unreadable"][0]["reason"].as_str().unwrap(), "no interface");

    application.order(Order::Open);
    application.order(Order::Stream);
    let messages = |sample: Value| {
        ["total", "per_second"].map(|kind| sample["interfaces"][0][kind]["messages"].as_f64().unwrap_or(0.0))
    };
    let mut figures = samples.by_ref().map(messages);
    let [mut total, _] = figures.find(|[_, rate]| *rate > 0.0).unwrap();
    // The time that a rate implies is at least the interval, and more on a busy machine.
    let seconds = figures
        .find_map(|[next, rate]| (rate > 0.0).then_some((next - std::mem::replace(&mut total, next)) / rate));
    assert!((0.2..20.0).contains(&seconds.unwrap()), "{seconds:?}");
    application.order(Order::Send(0));
    assert!(figures.any(|[total, rate]| total > 0.0 && rate == 0.0));

    application.kill();
    let complaints = crate::text_of(watcher.wait_with_output().unwrap(), 0);
    assert_eq!(complaints.matches("no interface").count(), 1, "{complaints}");
}

#[test]
fn only_open_interfaces_show_and_nothing_outlives_the_process() {
    let here = Installation::new();
    let application = opened(&here);
    let (pid, stat) =
        (application.pid, |pid, code| expect(&mut here.command(&format!("stat -i 0.01 {pid}")), code));
    assert_has(&stat(application.order(Order::Fork), 1), "no interface");
    assert_eq!(rows(&stat(pid, 0), pid).len(), 2);
    application.order(Order::Close);
    assert_has(&stat(pid, 1), "no interface");
    application.order(Order::Open);
    assert_eq!(rows(&stat(pid, 0), pid).len(), 2);

    application.kill();
    assert_has(&stat(pid, 1), &format!("process {pid}: it is not running"));
    assert_has(&expect(&mut here.command(&format!("stat --watch {pid}")), 1), "it is not running");
    here.assert_nothing_is_left();
}

#[test]
fn a_process_is_hidden_from_those_who_may_not_read_its_memory() {
    let here = Installation::new();
    let application = opened(&here);
    application.order(Order::Protect);
    let unprivileged = |words: &str, code| {
        let mut command = here.command(words);
        // SAFETY: one system call, which makes root like any other user and changes nothing for those.
        unsafe { command.pre_exec(|| Ok(_ = libc::prctl(libc::PR_CAPBSET_DROP, CAP_SYS_PTRACE))) };
        expect(&mut command, code)
    };
    let named = unprivileged(&format!("stat {}", application.pid), 1);
    assert_has(&named, "you may not");
    for printed in [named, unprivileged("stat -i 0.01", 0)] {
        assert!(rows(&printed, application.pid).is_empty(), "{printed}");
    }
}

#[test]
fn a_plugin_with_another_layout_is_named_and_the_rest_are_shown() {
    // SAFETY: a new mapping, which nothing reads. It stays, and makes this process look like such a plugin's.
    unsafe {
        let file =
            libc::memfd_create(c"ucx-srd 9.9.9 00000000 1000 1 direct efa_0".as_ptr(), libc::MFD_CLOEXEC);
        assert_ne!(
            libc::mmap(ptr::null_mut(), 1, libc::PROT_NONE, libc::MAP_PRIVATE, file, 0),
            libc::MAP_FAILED
        );
        libc::prctl(libc::PR_SET_PTRACER, libc::PR_SET_PTRACER_ANY);
    }
    let (here, foreign) = (Installation::new(), process::id());
    let application = opened(&here);
    for (pids, code) in [(format!("{foreign} {}", application.pid), 1), (String::new(), 0)] {
        let printed = expect(&mut here.command(&format!("stat -i 0.01 {pids}")), code);
        assert_has(&printed, &format!("process {foreign}: its plugin (release 9.9.9) lays out its counters"));
        assert_eq!([foreign, application.pid].map(|pid| rows(&printed, pid).len()), [0, 2]);
    }
}

#[test]
fn bad_arguments_are_refused() {
    let here = Installation::new();
    for words in ["-i 0", "-i nan", "-i 1e99", "--interval=-1", "python", "--prometheus --watch"] {
        assert_has(&expect(&mut here.command(&format!("stat {words}")), 2), "error:");
    }
}
