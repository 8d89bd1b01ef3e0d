//! Steady state allocates nothing, and the counters tell the truth.

use crate::harness::*;

#[test]
fn steady_state_allocates_nothing() {
    Setup::new().on_every_path(|| {
        let mut opened = None;
        assert!(allocations(|| opened = Some(device(0))) > 0, "allocations are not being counted");
        let rig = Rig::new(8192);
        let (sender, done) = (Rc::new(rig.a.connected(&rig.b, 1)), Completion::default());
        let requests: Vec<_> = (0..64).map(|_| sender.short_request()).collect();
        let operations = Rma::offered(&rig.a);
        let round = || {
            for (index, &operation) in operations.iter().cycle().take(100).enumerate() {
                rig.post(operation, 0..index + 1, Some(&done));
            }
            rig.ep.fence();
            rig.ep.send(300);
            rig.ep.flush(0, Some(&done));
            fill(|| sender.try_any());
            requests.iter().for_each(|request| assert_eq!(sender.pending_add(request), Status::OK));
            let total = sender.sent() + 64;
            until("the round ends", || rig.b.received(1) == total && rig.a.flush() == Status::OK);
        };
        (0..30).for_each(|_| round());
        assert_eq!(allocations(|| (0..scaled(50)).for_each(|_| round())), 0);
    });
}

#[test]
fn an_idle_interface_reports_no_progress_and_sends_nothing() {
    Setup::new().on_every_path(|| {
        let Rig { a, b, .. } = &Rig::new(8);
        let counted = traffic(|| {
            (0..10_000).for_each(|_| assert_eq!((a.progress(), b.progress(), step_device()), (0, 0, 0)))
        });
        assert_eq!(counted.wqes, 0);
    });
}

#[test]
fn the_counters_agree_with_the_device() {
    Setup::new().fabric(|config| config.trap_doorbells = !*VALGRIND).on_both_paths(|| {
        let Rig { ep, a, b, .. } = &Rig::new(8);
        ep.send(1000);
        b.catch_up(ep);
        settle();
        let device = fabric().nic_counters(NicId::new(0, 0));
        assert_eq!(["wqes", "inline_wqes"].map(|name| a.counter(name)), [device.wqes, device.inline_wqes]);
        assert!(
            *VALGRIND || a.counter("doorbells") == device.doorbells,
            "{} rung, {device:?}",
            a.counter("doorbells")
        );
        assert_eq!(
            ["peers", "address_handles", "dropped", "peer_errors"].map(|name| b.counter(name)),
            [1, 1, 0, 0]
        );
        assert!(b.counter("reordered") > 0);
    });
}

#[test]
fn the_counters_are_logged_at_close() {
    Setup::new().set("UCX_LOG_LEVEL", "debug").run(|| {
        let rig = Rig::new(8);
        ucx_client::log::take();
        drop(rig);
        let lines = expect_log(&["efa_0", "wqes", "inline", "reordered", "dropped", "peer_errors"]);
        assert_eq!((lines.len(), lines[0].level), (1, Level::Debug));
    });
}

#[test]
fn the_batch_limit_holds_even_at_one() {
    for (max_batch, inline) in [(1, "32"), (2, "80"), (16, "32"), (16, "80"), (0, "80")] {
        let setup =
            Setup::new().profile(Profile { max_batch, ..Profile::V3 }).set("UCX_SRD_TX_QUEUE_LEN", "64");
        setup.set("UCX_SRD_INLINE_SIZE", inline).fabric(|config| config.trap_doorbells = !*VALGRIND).run(
            || {
                let rig = Rc::new(Rig::new(4096));
                fill(|| rig.ep.try_short());
                for start in (0..4096).step_by(16) {
                    let putter = rig.clone();
                    let request =
                        Pending::new(move || putter.try_post(Rma::PutShort, start..start + 16, None));
                    assert_eq!(rig.ep.pending_add(&request), Status::OK);
                }
                flush(&rig.ep);
                rig.expect_equal(0..4096);
            },
        );
    }
}
