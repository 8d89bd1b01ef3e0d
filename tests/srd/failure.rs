//! Peers that die, never answer or start late.

use crate::harness::*;

/// A process that runs `serve`, with its address and key.
fn server(host: usize) -> (Peer, Address, Key) {
    let peer = Process::on(host).spawn(serve);
    let (address, key) = (peer.recv_address(), peer.recv());
    (peer, address, key)
}

#[test]
fn a_killed_peer_ends_every_request_and_spares_the_others() {
    Setup::hosts(3).on_both_paths(|| {
        let (a, (b, b_address, b_key), (c, c_address, _)) = (Node::new(0), server(1), server(2));
        let [first, second, to_c] =
            [(&b_address, 0), (&b_address, 1), (&c_address, 0)].map(|(to, id)| a.sender(to, id));
        let (local, remote) = (Window::new(&a, &Buffer::new(4096)), b_key.unpack(&a));
        post(|| Rma::GetZcopy.try_post(&first, &local, &remote, 0..4096, None));
        flush(&first);
        expect_bytes(&local.buffer().to_vec(), &pattern(1, 4096));

        let hold = disturb(Fault::hold().to_host(1));
        let requests: [Completion; 5] = Default::default();
        post(|| first.try_send(Am::Zcopy, 1000, Some(&requests[0])));
        for (operation, done) in [Rma::PutZcopy, Rma::GetZcopy, Rma::GetBcopy].into_iter().zip(&requests[1..])
        {
            post(|| operation.try_post(&first, &local, &remote, 0..4096, Some(done)));
        }
        assert_eq!(first.flush(0, Some(&requests[4])), Status::IN_PROGRESS);
        second.send(10);
        b.kill();
        drop(hold);
        to_c.send(500);
        for done in &requests {
            expect_lost_peer(finish(done));
            assert_eq!(done.calls(), 1);
        }
        for ep in [&first, &second] {
            expect_lost_peer(a.failure_of(ep));
            assert!(
                ![Status::OK, Status::NO_RESOURCE].contains(&ep.try_short()),
                "a failed endpoint took a send"
            );
            flush_with(ep, sys::UCT_FLUSH_FLAG_CANCEL);
        }
        assert_eq!(expect_log(&["efa_0", "the peer", "EFA status"])[0].level, Level::Diag);
        to_c.send(500);
        flush(&to_c);
        assert_eq!((a.errors().len(), a.flush()), (2, Status::OK));
        assert!(a.counter("peer_errors") > 0);
        c.join();
    });
}

#[test]
fn a_check_finds_the_death_of_an_idle_peer() {
    Setup::hosts(2).on_every_path(|| {
        let (a, (b, address, _)) = (Node::new(0), server(1));
        let (ep, done) = (a.connect(&address).unwrap(), Completion::default());
        post(|| ep.check(Some(&done)));
        assert_eq!(finish(&done), Status::OK);
        flush(&ep);
        assert!(a.errors().is_empty());
        b.kill();
        post(|| ep.check(None));
        assert!(a.errors().is_empty(), "the handler ran inside the call");
        expect_lost_peer(a.failure_of(&ep));
    });
}

fn serve_ucp() {
    let (link, app) = (Link::parent(), App::new());
    let ep = app.pair(&link, ErrorMode::Peer);
    let window = app.map(&patterned(1, 1 << 20));
    let _key = swap_keys(&link, &ep, &window);
    link.linger();
}

#[test]
fn ucp_learns_of_a_killed_peer_idle_or_busy() {
    for busy in [false, true] {
        Setup::hosts(3).set("UCX_KEEPALIVE_INTERVAL", "50ms").run_with(busy, |busy| {
            let app = App::new();
            let local = app.map(&Buffer::new(1 << 20));
            let [b, c] = [1, 2].map(|host| Process::on(host).spawn(serve_ucp));
            let [to_b, to_c] = [&b, &c].map(|peer| app.pair(peer, ErrorMode::Peer));
            let [(b_address, b_key), (c_address, c_key)] =
                [swap_keys(&b, &to_b, &local), swap_keys(&c, &to_c, &local)];
            let all = local.span(0..1 << 20);
            complete(to_b.get(all, b_address, &b_key));
            turn_for(Duration::from_millis(200));
            assert!(to_b.errors().is_empty());

            let hold = disturb(Fault::hold().to_host(1));
            let start = || {
                [
                    to_b.tag_send_sync(all, 1),
                    to_b.put(all, b_address, &b_key),
                    to_b.get(all, b_address, &b_key),
                    to_b.flush(),
                ]
            };
            let requests = busy.then(start);
            b.kill();
            drop(hold);
            until("the endpoint fails", || !to_b.errors().is_empty());
            let outcomes: Vec<_> = requests.iter().flatten().map(outcome).collect();
            assert!(outcomes.iter().all(|status| status.is_error()), "{outcomes:?}");
            local.buffer().write(0, &[0; 4096]);
            complete(to_c.get(all, c_address, &c_key));
            expect_bytes(&local.buffer().to_vec(), &pattern(1, 1 << 20));
            assert_eq!((to_b.errors().len(), to_c.errors().len()), (1, 0));
            expect_lost_peer(to_b.errors()[0]);
            drop((b_key, c_key));
            for ep in [to_b, to_c] {
                outcome(&ep.close(true));
            }
        });
    }
}

#[test]
fn keepalive_gets_past_a_peer_that_takes_nothing() {
    Setup::hosts(3).set("UCX_KEEPALIVE_INTERVAL", "50ms").run(|| {
        let app = App::new();
        let local = app.map(&Buffer::new(8));
        let [b, c] = [1, 2].map(|host| Process::on(host).spawn(serve_ucp));
        let [to_b, to_c] = [&b, &c].map(|peer| app.pair(peer, ErrorMode::Peer));
        let keys = [swap_keys(&b, &to_b, &local), swap_keys(&c, &to_c, &local)];
        turn_for(Duration::from_millis(200));

        let stall = disturb(Fault::not_ready().to_host(1));
        let _first = to_b.tag_send(local.span(0..8), 1);
        turn_for(Duration::from_millis(200));
        c.kill();
        until("the idle endpoint fails", || !to_c.errors().is_empty());
        assert!(to_b.errors().is_empty());
        drop((stall, keys));
        for ep in [to_b, to_c] {
            outcome(&ep.close(true));
        }
    });
}

#[test]
fn a_peer_that_starts_ten_seconds_late_is_waited_for() {
    Setup::hosts(2).set("UCX_KEEPALIVE_INTERVAL", "1s").set("UCX_SRD_RX_QUEUE_LEN", "64").run(|| {
        both_sides(Process::on(1), |link| {
            let app = App::new();
            app.driver.pause();
            let (ep, window) = (app.pair(link, ErrorMode::Peer), app.map(&Buffer::new(1 << 20)));
            let ((address, rkey), source) = (swap_keys(link, &ep, &window), patterned(1, 1 << 20));
            let pieces = || (0..1000).map(|index| index * 1000..(index + 1) * 1000);
            if this_host() == 0 {
                let mut requests = vec![ep.put(source.all(), address, &rkey), ep.flush()];
                requests.extend(pieces().map(|range| ep.tag_send(source.span(range), 1)));
                app.driver.resume();
                requests.into_iter().for_each(complete);
            } else {
                std::thread::sleep(Duration::from_secs(10));
                app.driver.resume();
                let sink = Buffer::new(1_000_000);
                pieces().for_each(|range| complete(app.tag_recv(sink.span(range), 1, !0)));
                expect_bytes(&sink.to_vec(), &source.read(0..1_000_000));
            }
            link.meet();
            assert!(
                ep.errors().is_empty() && (this_host() == 0 || window.buffer().to_vec() == source.to_vec())
            );
            drop(rkey);
            part(link, ep);
        });
    });
}

#[test]
fn a_cut_in_either_direction_points_to_the_security_group() {
    for (from, to) in [(0, 1), (1, 0)] {
        for rdma_first in [false, true] {
            Setup::new().run_with((from, to, rdma_first), |(from, to, rdma_first)| {
                let _cut =
                    disturb(Fault::partition().from_nic(NicId::new(0, from)).to_nic(NicId::new(0, to)));
                let rig = Rig::cold(8);
                if rdma_first {
                    assert_eq!(rig.try_post(Rma::PutZcopy, 0..8, None), Status::NO_RESOURCE);
                } else {
                    rig.ep.send(50);
                }
                expect_lost_peer(rig.a.failure_of(&rig.ep));
                let peer = std::net::Ipv6Addr::from(NicId::new(0, 1).gid()).to_string();
                assert_eq!(expect_log(&["efa_0", &peer, "never answered", "security group"]).len(), 1);
            });
        }
    }
}

#[test]
fn old_firmwares_timeout_on_a_new_peer_points_to_the_security_group_too() {
    Setup::new().run(|| {
        let (_fault, rig) = (disturb(Fault::fail(device_status::UNRESPONSIVE)), Rig::cold(8));
        rig.ep.send(1);
        expect_lost_peer(rig.a.failure_of(&rig.ep));
        expect_log(&["never answered", "security group"]);
    });
}

#[test]
fn each_error_status_ends_the_requests_with_its_own_message() {
    Setup::new().on_both_paths(|| {
        let mut messages = std::collections::BTreeSet::new();
        let statuses: Vec<u8> =
            (1..=19).filter(|&status| status != device_status::REMOTE_NOT_READY).collect();
        for &status in &statuses {
            let (rig, done) = (Rig::new(64), Completion::default());
            let _fault = disturb(Fault::fail(status).from_nic(NicId::new(0, 0)));
            (0..100).for_each(|_| rig.post(Rma::PutZcopy, 0..64, Some(&done)));
            assert!(finish(&done).is_error() && rig.a.failure_of(&rig.ep).is_error(), "status {status}");
            let lines = expect_log(&["efa_0", "status"]);
            assert!(lines.len() <= 2, "status {status} floods the log: {lines:#?}");
            messages.insert(lines[0].text.clone());
        }
        assert_eq!(messages.len(), statuses.len(), "{messages:#?}");
    });
}

#[test]
fn an_error_after_delivery_never_delivers_twice() {
    // The fault counts packets.
    Setup::new().set("UCX_SRD_JOIN", "n").on_both_paths(|| {
        let rig = Rig::new(8);
        let fault = disturb(Fault::fail_after_delivery(device_status::UNRESPONSIVE).after(20).times(1));
        (0..50).for_each(|_| assert_eq!(rig.ep.try_short(), Status::OK));
        expect_lost_peer(rig.a.failure_of(&rig.ep));
        assert_eq!(fault.hits(), 1);
        rig.b.catch_up(&rig.ep);
        // The peer is still there, and a new endpoint reaches it.
        rig.a.connected(&rig.b, 1).send(100);
        until("all arrive", || rig.b.received(1) == 101);
    });
}

#[test]
fn invalidating_fails_one_endpoint_from_progress() {
    Setup::new().on_both_paths(|| {
        let (rig, done) = (Rig::new(4096), Completion::default());
        let sibling = rig.a.connected(&rig.b, 1);
        rig.post(Rma::GetZcopy, 0..4096, Some(&done));
        assert_eq!(rig.ep.invalidate(), Status::OK);
        assert!(rig.a.errors().is_empty());
        assert!(rig.a.failure_of(&rig.ep).is_error());
        finish(&done);
        sibling.send(100);
        rig.b.catch_up(&sibling);
        assert_eq!(rig.a.errors().len(), 1);
    });
}
