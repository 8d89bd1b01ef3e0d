//! A device that runs out of pinned memory, address handles or queue pairs.

use crate::harness::*;
use uct_srd::efa::{QueueOptions, QueuePair};
use uct_srd::proto::address::Gid;

fn limit(change: impl FnOnce(&mut Limits)) {
    let mut limits = fabric().config().limits;
    change(&mut limits);
    fabric().set_limits(limits);
}

fn held() -> [u64; 4] {
    let now = fabric().counters();
    [now.queue_pairs, now.completion_queues, now.regions, now.pinned_bytes]
}

const BUDGETS: [fn(&mut Limits); 2] =
    [|limits| limits.pinned_bytes = 4 << 20, |limits| limits.pinned_pages = 1024];

#[test]
fn an_interface_past_the_memory_budget_fails_and_a_smaller_one_opens() {
    Setup::new().on_both_paths(|| {
        for budget in BUDGETS {
            limit(budget);
            let device = device(0);
            assert!(Node::open(&device, &IfaceParams::default()).is_err());
            expect_log(&["efa_0", "bytes", "ulimit -l"]);
            assert_eq!(held(), [0; 4]);
            let node = Node::small(0);
            node.connected(&node, 0);
        }
    });
}

#[test]
fn a_registration_past_the_memory_budget_names_the_size_and_the_limit() {
    Setup::new().run(|| {
        for budget in BUDGETS {
            limit(budget);
            let (md, large) = (device(0).md, Buffer::new(8 << 20));
            assert!(md.register(&large).is_err());
            expect_log(&["efa_0", "8388608", "ulimit -l"]);
            assert!(
                md.register_with(&large, sys::UCT_MD_MEM_ACCESS_RMA | sys::UCT_MD_MEM_FLAG_HIDE_ERRORS, None)
                    .is_err()
            );
            expect_quiet_log();
            assert_eq!(held(), [0; 4]);
            md.register(&Buffer::new(1 << 20)).unwrap();
        }
    });
}

#[test]
fn traffic_goes_on_when_no_more_memory_can_be_pinned() {
    Setup::new().run(|| {
        let Rig { ep, b, .. } = &Rig::new(8);
        post(|| ep.try_send(Am::Bcopy, 1000, None));
        limit(|limits| limits.pinned_bytes = 0);
        ep.send(scaled(20_000));
        b.catch_up(ep);
        assert!(take_complaints().len() < 10);
    });
}

#[test]
fn one_handle_serves_each_host_and_a_ninth_fails_alone() {
    Setup::hosts(10).fabric(|config| config.limits.address_handles = 8).run(|| {
        let a = Node::new(0);
        let mut hosts: Vec<_> =
            (1..10).map(|host| Process::on(host).set("UCX_SRD_RX_QUEUE_LEN", "64").spawn(serve)).collect();
        let addresses: Vec<_> =
            hosts.iter().map(|host| (host.recv_address(), host.recv::<Key>()).0).collect();
        let talk = |sender: &Sender| (sender.send(5), flush(sender)).1;
        let mut senders: Vec<_> = (0..160).map(|id| a.sender(&addresses[usize::from(id / 20)], id)).collect();
        senders.iter().for_each(talk);
        assert_eq!(fabric().host_counters(0).address_handles, 8);

        assert!(a.connect(&addresses[8]).is_err());
        expect_log(&["efa_0", "8 address handles"]);
        senders.iter().for_each(talk);
        // The first host departs, and its handle goes to the ninth.
        senders.drain(..20);
        hosts.remove(0).kill();
        until("the handle is reclaimed", || fabric().host_counters(0).address_handles == 7);
        talk(&a.sender(&addresses[8], 0));
        assert!(a.errors().is_empty());
    });
}

#[test]
fn handles_of_senders_that_died_make_room_for_new_ones() {
    Setup::hosts(6).fabric(|config| config.limits.address_handles = 2).run(|| {
        let server = Node::new(0);
        let window = Window::new(&server, &Buffer::new(64));
        for host in 1..6 {
            let client = Process::on(host).spawn_with(window.key(), |key| {
                let (link, node) = (Link::parent(), Node::small(0));
                let ep = node.connect(&link.recv_address()).unwrap();
                post(|| ep.put_short(&[this_host() as u8], key.address, &key.unpack(&node).rkey));
                flush(&ep);
                link.meet();
                link.linger();
            });
            client.send_address(server.address());
            client.meet();
            assert_eq!(window.buffer().read(0..1), [host as u8]);
            client.kill();
        }
        take_complaints();
    });
}

#[test]
fn a_seventeenth_interface_fails_alone() {
    Setup::new().fabric(|config| config.limits.queue_pairs = 16).on_both_paths(|| {
        let mut nodes: Vec<_> = (0..15).map(|_| Node::small(0)).collect();
        let device = device(0);
        let open = || Node::open(&device, &IfaceParams::with(&[("SRD_RX_QUEUE_LEN", "64")]));
        nodes.push(open().unwrap());
        let before = held();
        assert!(open().is_err());
        expect_log(&["efa_0", "queue pair", "16"]);
        assert_eq!(held(), before);
        nodes.pop();
        open().unwrap().connected(&nodes[0], 0);
    });
}

#[test]
fn unused_handles_are_kept_within_a_share_that_leaves_room_for_other_processes() {
    Setup::hosts(17).preload(&[]).fabric(|config| config.limits.address_handles = 16).run(|| {
        let gid = |host| Gid(NicId { host, index: 0 }.gid());
        let (device, other) = (bare::device(0), bare::device(0));
        let pair =
            QueuePair::new(&device, &QueueOptions { keep_handles: true, ..bare::options(16) }).unwrap();
        let visit = |host| drop(device.address_handle(gid(host)).unwrap());
        assert_eq!(traffic(|| (0..100).for_each(|round| visit(1 + round % 2))).handle_commands, 2);
        (1..17).for_each(visit);
        assert_eq!((fabric().counters().address_handles, device.address_handles()), (2, 0));
        assert!(device.expire_handles().is_some());

        // Another process takes the rest, and the next peer gets the place of an unused handle.
        let taken = Vec::from_iter((1..15).map(|host| other.address_handle(gid(host)).unwrap()));
        visit(1);
        assert_eq!((fabric().counters().address_handles, device.expire_handles()), (14, None));
        drop((taken, pair));
        assert_eq!(fabric().counters().address_handles, 0);
    });
}
