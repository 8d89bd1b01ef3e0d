//! Workers that sleep on their event descriptor.

use crate::harness::*;

const BOTH: u32 = sys::UCT_EVENT_SEND_COMP | sys::UCT_EVENT_RECV;

/// Progresses one interface until it can be armed.
fn arm(node: &Node) {
    while node.progress() > 0 || node.arm(BOTH) != Status::OK {}
}

fn is_awake(node: &Node, time: Duration) -> bool {
    is_readable(node.event_fd().unwrap(), time)
}

/// Runs one interface on events alone until `condition` holds.
fn sleep_until(node: &Node, condition: impl Fn() -> bool) {
    loop {
        arm(node);
        if condition() {
            return;
        }
        assert!(is_awake(node, patience()), "a wakeup was lost");
    }
}

/// Runs a UCP worker on events alone until the request completes.
fn sleep_on(app: &App, request: ucp::Request) {
    while !request.is_done() {
        if app.progress() == 0 && !request.is_done() && app.arm() == Status::OK {
            assert!(is_readable(app.event_fd().unwrap(), patience()), "a wakeup was lost");
        }
    }
    assert_eq!(request.status(), Status::OK);
}

#[test]
fn the_descriptor_fires_for_receives_and_send_completions() {
    Setup::new().on_every_path(|| {
        let Rig { ep, a, b, .. } = &Rig::new(8);
        // More rounds than the device's event counter has values.
        for _ in 0..10 {
            arm(a);
            arm(b);
            drain_device();
            assert!(!is_awake(a, Duration::ZERO) && !is_awake(b, Duration::ZERO));
            let done = Completion::default();
            assert_eq!(ep.try_send(Am::Zcopy, 100, Some(&done)), Status::IN_PROGRESS);
            drain_device();
            assert!(is_awake(a, patience()) && is_awake(b, patience()));
            assert_eq!((a.arm(BOTH), b.arm(BOTH)), (Status::BUSY, Status::BUSY));
            assert_eq!((a.arm(BOTH), b.arm(BOTH)), (Status::BUSY, Status::BUSY), "the work is still there");
            finish(&done);
            b.catch_up(ep);
        }
    });
}

#[test]
fn a_sleeping_sender_is_woken_to_retry() {
    Setup::new().free_running().on_both_paths(|| {
        let Rig { ep, a, b, .. } = &Rig::new(8);
        let fault = disturb(Fault::fail(device_status::REMOTE_NOT_READY).times(6));
        let done = Completion::default();
        assert_eq!(ep.try_send(Am::Zcopy, 100, Some(&done)), Status::IN_PROGRESS);
        sleep_until(a, || done.outstanding() == 0);
        assert_eq!((fault.hits(), done.status()), (6, Status::OK));
        b.catch_up(ep);
    });
}

#[test]
fn sleepers_are_woken_for_handshakes_pending_requests_and_errors() {
    Setup::new().free_running().on_both_paths(|| {
        let rig = Rc::new(Rig::cold(64));
        arm(&rig.b);
        assert_eq!(rig.try_post(Rma::PutShort, 0..32, None), Status::NO_RESOURCE);
        let putter = rig.clone();
        assert_eq!(
            rig.ep.pending_add(&Pending::new(move || putter.try_post(Rma::PutShort, 0..32, None))),
            Status::OK
        );
        arm(&rig.a);
        assert!(is_awake(&rig.b, patience()));
        arm(&rig.b);
        sleep_until(&rig.a, || rig.target.buffer().read(0..32) == pattern(1, 32));

        arm(&rig.a);
        assert_eq!(rig.ep.invalidate(), Status::OK);
        assert!(is_awake(&rig.a, patience()));
        sleep_until(&rig.a, || !rig.a.errors().is_empty());
    });
}

#[test]
#[serial_test::serial(both_cores)]
fn no_wakeup_is_lost_in_a_hundred_thousand_exchanges() {
    for (setup, exchanges) in [(Setup::hosts(2), 100_000), (Setup::hosts(2).verbs(), 4000)] {
        setup.set("SRD_TEST_EXCHANGES", scaled(exchanges).to_string()).run(|| {
            both_sides(Process::on(1), |link| {
                let app = App::with(sys::UCP_FEATURE_TAG | sys::UCP_FEATURE_WAKEUP);
                let (ep, mut rng) =
                    (app.pair(link, ErrorMode::None), fastrand::Rng::with_seed(seed() + this_host() as u64));
                let (data, sink) = (patterned(1, 100_000), Buffer::new(100_000));
                for exchange in 0..std::env::var("SRD_TEST_EXCHANGES").unwrap().parse::<usize>().unwrap() {
                    let (start, len) =
                        (exchange % 1000, if exchange % 1000 == 0 { 90_000 } else { 8 + exchange % 100 });
                    let pause = Instant::now() + Duration::from_nanos(rng.u64(..20_000));
                    while Instant::now() < pause {}
                    if exchange % 2 == this_host() {
                        sleep_on(&app, ep.tag_send(data.span(start..start + len), 1));
                    } else {
                        sleep_on(&app, app.tag_recv(sink.span(0..len), 1, !0));
                        expect_bytes(&sink.read(0..len), &data.read(start..start + len));
                    }
                }
                part(link, ep);
            });
        });
    }
}

#[test]
#[serial_test::serial(both_cores)]
fn an_idle_worker_stays_asleep() {
    // Without a channel, a timer wakes it.
    Setup::new().choose(efa_fabric::Choices::KIND).free_running().on_both_paths(|| {
        let [a, b] = [(); 2].map(|()| App::with(sys::UCP_FEATURE_TAG | sys::UCP_FEATURE_WAKEUP));
        let (ep, data) = (a.connect_to(&b.address().unwrap(), ErrorMode::None), Buffer::new(8));
        [ep.tag_send(data.all(), 1), b.tag_recv(data.all(), 1, !0), ep.flush()]
            .into_iter()
            .for_each(complete);
        turn_for(Duration::from_millis(50));
        for app in [&a, &b] {
            let (mut wakeups, start) = (0, Instant::now());
            while start.elapsed() < Duration::from_millis(300) {
                let busy = app.progress() > 0 || app.arm() == Status::BUSY;
                wakeups +=
                    usize::from(busy || is_readable(app.event_fd().unwrap(), Duration::from_millis(100)));
            }
            assert!(wakeups < 10, "{wakeups} wakeups");
        }
    });
}

#[test]
fn adaptive_progress_notices_a_worker_that_has_only_ever_idled() {
    Setup::new().set("UCX_ADAPTIVE_PROGRESS", "y").on_every_path(|| {
        let (a, b) = (App::new(), App::new());
        let window = b.map(&patterned(1, 100_000));
        turn_for(Duration::from_millis(20));
        // The target's only work is the handshake, for which its interface has to be woken.
        let (ep, sink) = (a.connect_to(&b.address().unwrap(), ErrorMode::None), Buffer::new(100_000));
        complete(ep.get(sink.all(), window.buffer().address(), &ep.unpack(&window.pack().unwrap()).unwrap()));
        expect_bytes(&sink.to_vec(), &pattern(1, 100_000));
    });
}

#[test]
fn a_worker_that_has_only_served_an_atomic_still_wakes_for_a_message() {
    Setup::hosts(2).set("UCX_ADAPTIVE_PROGRESS", "y").on_both_paths(|| {
        let [a, b] = [(); 2].map(|()| App::with(FEATURES | sys::UCP_FEATURE_AMO64 | sys::UCP_FEATURE_WAKEUP));
        let (ep, window) = (a.connect_to(&b.address().unwrap(), ErrorMode::None), b.map(&Buffer::new(8)));
        let (data, rkey) = (Buffer::new(8), ep.unpack(&window.pack().unwrap()).unwrap());
        let add = ucx_client::Atomic { operator: ucx_client::Operator::Add, operand: 1, bytes: 8 };
        let received = b.tag_recv(data.all(), 1, !0);
        complete(ep.atomic(add, window.buffer().address(), &rkey, Some(&Buffer::new(8))));
        b.driver.pause();
        while b.progress() > 0 || b.arm() != Status::OK {}
        complete(ep.tag_send(data.all(), 1));
        assert!(is_readable(b.event_fd().unwrap(), patience()), "a wakeup was lost");
        sleep_on(&b, received);
    });
}
