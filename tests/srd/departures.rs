//! Peers that go away before UCP has finished with them, or has begun.

use crate::harness::*;

#[test]
fn a_death_at_any_step_of_wireup_is_reported() {
    let setup = Setup::hosts(2).set("UCX_KEEPALIVE_INTERVAL", "50ms");
    for setup in [setup.clone(), setup.set("UCX_SRD_BACKGROUND", "n")] {
        setup.run(|| {
            let (app, message) = (App::new(), Buffer::new(4 << 20));
            for steps in [None, Some(0), Some(1), Some(2), Some(4), Some(50)] {
                let peer = Process::on(1).spawn(|| {
                    let (link, app) = (Link::parent(), App::new());
                    app.driver.pause();
                    link.send(app.address().unwrap());
                    loop {
                        link.recv::<()>();
                        link.send(app.progress());
                    }
                });
                let received = fabric().host_counters(1).received;
                let ep = app.connect_to(&peer.recv::<Vec<u8>>(), ErrorMode::Peer);
                let send = ep.tag_send(message.all(), 1);
                if let Some(steps) = steps {
                    until("the peer's device has a packet", || fabric().host_counters(1).received > received);
                    turn_for(Duration::from_millis(10));
                    (0..steps).for_each(|_| (peer.send(()), peer.recv::<u32>()).0);
                }
                assert!(ep.errors().is_empty() && !send.is_done());
                peer.kill();
                until(&format!("a death after {steps:?} steps is reported"), || !ep.errors().is_empty());
                expect_lost_peer(ep.errors()[0]);
                assert!(outcome(&send).is_error());
                outcome(&ep.close(true));
                if steps.is_none() {
                    // A NIC may report a peer that died before any packet as one that never answered.
                    take_complaints();
                }
            }
        });
    }
}

#[test]
fn an_endpoint_that_never_sent_closes_cleanly_after_its_peer_has_left() {
    for created_in_time in [true, false] {
        Setup::hosts(2).run_with(created_in_time, |created_in_time| {
            let (app, sink) = (App::new(), Buffer::new(100));
            // Our handshake finds nobody there.
            let hold = disturb(Fault::hold().from_host(0));
            let peer = Process::on(1).spawn(|| {
                let (link, app) = (Link::parent(), App::new());
                let ep = app.pair(&link, ErrorMode::None);
                complete(ep.tag_send(patterned(1, 100).all(), 1));
                complete(ep.flush());
                link.linger();
                complete(ep.close(false));
            });
            let address = peer.swap(app.address().unwrap());
            let connect = || app.connect_to(&address, ErrorMode::None);
            let early = created_in_time.then(connect);
            complete(app.tag_recv(sink.all(), 1, !0));
            expect_bytes(&sink.to_vec(), &pattern(1, 100));
            peer.join();

            let (ep, undelivered) = (early.unwrap_or_else(connect), fabric().counters().undelivered);
            drop(hold);
            until("the handshake has failed", || fabric().counters().undelivered > undelivered);
            settle();
            complete(ep.close(false));
        });
    }
}
