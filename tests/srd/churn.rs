//! Endpoints and peers that come and go leave nothing behind.

use crate::harness::*;

/// Counts plain messages, each of which is one byte repeated.
fn count_messages(node: &Node) -> Rc<Cell<usize>> {
    let count = Rc::new(Cell::new(0));
    let counter = count.clone();
    node.on_am(PLAIN, move |message| {
        assert_eq!(message.data(), [0x5a; 8]);
        counter.set(counter.get() + 1);
    });
    count
}

fn greet(node: &Node, address: &Address) -> uct::Ep {
    let ep = node.connect(address).unwrap();
    post(|| ep.am_short(PLAIN, u64::from_ne_bytes([0x5a; 8]), &[]));
    ep
}

#[test]
fn a_hundred_thousand_endpoints_leave_under_a_mebibyte() {
    // One process holds both sides, so the bound covers their sum.
    Setup::new().run(|| {
        let (a, b) = (Node::new(0), Node::new(1));
        let (count, address) = (count_messages(&b), b.address());
        let cycles = |cycles: usize| {
            let expected = count.get() + cycles;
            for cycle in 0..cycles {
                let ep = greet(&a, &address);
                // Some close at once, some after a flush, and some after the connection has gone.
                match cycle % 100 {
                    0..10 => flush(&ep),
                    10 => (drop(ep), settle()).1,
                    _ => _ = turn(),
                }
            }
            until("all arrive", || count.get() == expected);
            settle();
        };
        cycles(scaled(2000));
        let footprint = Footprint::now();
        cycles(scaled(100_000));
        footprint.expect_level();
        assert!(a.errors().is_empty());
        until("the handles are unused", || a.counter("address_handles") + b.counter("address_handles") == 0);
        assert_eq!((a.counter("peers"), b.counter("peers")), (0, 0));
    });
}

#[test]
fn a_peer_that_comes_back_finds_its_handle_which_goes_later_with_no_call() {
    fn commands() -> (u64, [Node; 2]) {
        let (a, b) = (Node::small(0), Node::small(1));
        let counted = traffic(|| {
            for id in 0..20 {
                drop(a.connected(&b, id));
                until("both have let go", || {
                    a.counter("address_handles") + b.counter("address_handles") == 0
                });
            }
        });
        (counted.handle_commands, [a, b])
    }
    Setup::new().run(|| {
        let ((commands, _nodes), start) = (commands(), Instant::now());
        assert_eq!((commands, fabric().counters().address_handles), (2, 2));
        while fabric().counters().address_handles > 0 {
            assert!(start.elapsed() < patience(), "the handles stay");
            std::thread::sleep(Duration::from_millis(50));
        }
    });
    // Nobody would give them back later.
    Setup::new().set("UCX_SRD_BACKGROUND", "n").run(|| assert_eq!(commands().0, 80));
}

#[test]
fn ten_thousand_endpoints_live_at_once_on_one_handle() {
    Setup::new().run(|| {
        let (a, b) = (Node::new(0), Node::new(1));
        let count = count_messages(&b);
        let endpoints: Vec<_> = (0..scaled(10_000)).map(|_| greet(&a, &b.address())).collect();
        until("all arrive", || count.get() == endpoints.len());
        assert_eq!((b.counter("peers"), fabric().counters().address_handles), (1, 2));
    });
}

/// Opens an interface for every ten connections, and abandons it with the last one still open.
fn come_and_go(cycles: usize) {
    let (link, device) = (Link::parent(), device(0));
    let (server, mut footprint) = (link.recv_address(), None);
    let params = IfaceParams::with(&[("SRD_TX_QUEUE_LEN", "16"), ("SRD_RX_QUEUE_LEN", "16")]);
    for round in 0..cycles / 10 {
        let node = Node::open(&device, &params).unwrap();
        (0..9).for_each(|_| flush(&greet(&node, &server)));
        let last = greet(&node, &server);
        flush(&last);
        assert!(node.errors().is_empty());
        // Its goodbye never arrives, as if the process had exited.
        let silence = disturb(Fault::fail(device_status::UNRESPONSIVE).from_host(this_host()));
        drop((last, node, silence));
        if round == cycles / 100 {
            footprint = Some(Footprint::now());
        }
    }
    footprint.unwrap().expect_level();
    link.send(());
}

#[test]
fn a_server_levels_off_under_ten_thousand_reconnections() {
    Setup::hosts(3).fabric(|config| config.reuse_qp_numbers = false).run(|| {
        let server = Node::new(0);
        let (count, cycles) = (count_messages(&server), scaled(5000));
        let clients = [1, 2].map(|host| Process::on(host).spawn_with(cycles, come_and_go));
        clients.iter().for_each(|client| client.send_address(server.address()));
        until("the server is warm", || count.get() > cycles / 5);
        let footprint = Footprint::now();
        until("all arrive", || count.get() == 2 * cycles);
        clients.iter().for_each(|client| client.recv::<()>());
        clients.into_iter().for_each(Peer::join);
        settle();
        footprint.expect_level();
        assert!(server.counter("peers") < 200, "{} peers of 1000 dead ones remain", server.counter("peers"));
        assert!(fabric().counters().address_handles <= 2 && server.errors().is_empty());
    });
}

#[test]
fn ucp_endpoints_reconnect_straight_after_closing() {
    Setup::new().run(|| {
        let (a, b) = (App::new(), App::new());
        let (address, sink) = (b.address().unwrap(), Buffer::new(100));
        for cycle in 0..scaled(1000) as u64 {
            let ep = a.connect_to(&address, ErrorMode::Peer);
            complete(ep.tag_send(patterned(cycle, 100).all(), cycle));
            complete(ep.close(false));
            complete(b.tag_recv(sink.all(), cycle, !0));
            expect_bytes(&sink.to_vec(), &pattern(cycle, 100));
        }
    });
}
