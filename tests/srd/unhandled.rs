//! A lost peer in a program that does not handle errors.

use crate::harness::*;

fn at_the_default_level() -> Setup {
    Setup::new()
        .set("UCX_LOG_LEVEL", "warn")
        .set("UCX_WARN_UNUSED_ENV_VARS", "n")
        .set("UCX_HANDLE_ERRORS", "none")
        .set("UCX_NET_DEVICES", "efa_0:1")
}

#[track_caller]
fn expect_fatal(output: &str) {
    assert!(
        ["SIGABRT", "efa_0", "EFA status", "does not handle"].iter().all(|it| output.contains(it)),
        "{output}"
    );
}

#[test]
fn without_a_uct_handler_it_is_fatal() {
    expect_fatal(&at_the_default_level().last_words(|| {
        let a =
            Node::open(&device(0), &IfaceParams { no_error_handler: true, ..Default::default() }).unwrap();
        let sender = a.connected(&Node::new(1), 0);
        sender.send(100);
        turn_for(patience());
    }));
}

/// Sends to a worker that has gone since it last received.
fn lose_a_message(mode: ErrorMode) -> (ucp::Ep, App) {
    let (a, b, data) = (App::new(), App::new(), Buffer::new(100));
    let ep = a.connect_to(&b.address().unwrap(), mode);
    [ep.tag_send(data.all(), 1), b.tag_recv(data.all(), 1, !0)].into_iter().for_each(complete);
    settle();
    drop(b);
    outcome(&ep.tag_send(data.all(), 1));
    until("the endpoint fails", || total_counter("peer_errors") > 0);
    settle();
    (ep, a)
}

#[test]
fn without_error_handling_ucp_logs_it_or_ends() {
    if ucx_release() < 22 {
        return expect_fatal(&at_the_default_level().last_words(|| drop(lose_a_message(ErrorMode::None))));
    }
    at_the_default_level().run(|| {
        let _open = lose_a_message(ErrorMode::None);
        assert_eq!(expect_log(&["efa_0", "EFA status"])[0].level, Level::Error);
    });
}

#[test]
fn with_error_handling_it_is_left_to_the_application() {
    at_the_default_level().run(|| {
        let (ep, _a) = lose_a_message(ErrorMode::Peer);
        assert_eq!(ep.errors().len(), 1);
        expect_quiet_log();
    });
}
