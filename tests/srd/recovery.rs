//! A queue pair that the device has stopped comes back as new, on both data paths: first in the device
//! layer alone, then through UCT.

use crate::harness::bare::completion;
use crate::harness::*;
use efa_fabric::{Choices, Deregistration};
use efa_io::cq;
use efa_io::wqe::{Destination, Narrow, Wide, Wqe};
use uct_srd::efa::{self, DataPath, Direct, InlineSize, Port, QueueOptions, Verbs};
use uct_srd::proto::address::{Gid, Identity};
use uct_srd::proto::{AddressHandle, Nic, Pool, Registered};

/// Fewer than the 16 places that the ring is rounded up to.
const DEPTH: u16 = 6;
/// It calls every sender unknown.
const FORGETFUL: Choices = Choices { unknown_sender_one_in: 1, ..Choices::KIND };

/// One of two queue pairs that send to each other.
struct Side<Q> {
    port: Port<Q>,
    identity: Identity,
    buffers: Vec<efa::Buffer>,
    peer: Option<(efa::AddressHandle, Destination)>,
}

impl<Q: DataPath> Side<Q> {
    fn pair() -> [Self; 2] {
        let options =
            QueueOptions { inline_size: InlineSize::Bytes(Q::Entry::INLINE), ..bare::options(DEPTH.into()) };
        let mut sides = [0, 1].map(|nic| {
            // SAFETY: no test has more than `DEPTH` requests in a queue, or touches a buffer's bytes.
            let (mut port, identity) = unsafe { bare::port::<Q>(&bare::device(nic), &options) };
            Self { buffers: port.allocate(Pool::Receive, DEPTH.into()).unwrap(), port, identity, peer: None }
        });
        let peers = [sides[1].identity, sides[0].identity];
        for (side, peer) in sides.iter_mut().zip(peers) {
            let handle = side.port.resolve(peer.gid).unwrap();
            side.peer = Some((handle.clone(), Destination::new(handle.number(), peer.qp, peer.qkey)));
            side.post_receives(0..DEPTH);
        }
        sides
    }

    fn post_receives(&mut self, ids: impl IntoIterator<Item = u16>) {
        bare::post_receives(&mut self.port, &self.buffers, ids);
    }

    fn message(&self, immediate: u32) -> Q::Entry {
        let mut entry = Q::Entry::default();
        entry.set_inline_send(self.peer.as_ref().unwrap().1, immediate, &[7; 8][..]).unwrap();
        entry
    }

    /// Sends messages, as many at a time as the queues hold, and checks each completion on both sides.
    fn send(&mut self, to: &mut Self, count: u16) {
        for batch in Vec::from_iter(0..count).chunks(DEPTH.into()) {
            for &id in batch {
                let entry = self.message(id.into());
                self.port.queue().post(&entry, id);
            }
            let sent = batch.iter().map(|_| completion(self.port.queue()).req_id);
            assert_eq!(sorted(sent), batch);
            let arrived = Vec::from_iter(batch.iter().map(|_| completion(to.port.queue())));
            assert_eq!(sorted(arrived.iter().map(|packet| packet.immediate as u16)), batch);
            to.post_receives(arrived.iter().map(|packet| packet.req_id));
        }
    }

    fn on_device(&self) -> efa_fabric::QueuePair {
        let Identity { qp, qkey, .. } = self.identity;
        fabric()
            .queue_pairs()
            .into_iter()
            .find(|it| (it.number, it.qkey) == (qp, qkey))
            .expect("it is the same")
    }

    fn recover(&mut self) -> Vec<(cq::Entry, Option<Gid>)> {
        let mut ended = Vec::new();
        assert!(self.port.recover(|completion, sender| ended.push((completion, sender))).unwrap());
        assert!(!self.on_device().stopped);
        drain_device();
        assert!(!self.port.queue().has_completion());
        self.post_receives(0..DEPTH);
        ended
    }
}

fn sorted(ids: impl Iterator<Item = u16>) -> Vec<u16> {
    let mut ids = Vec::from_iter(ids);
    ids.sort_unstable();
    ids
}

fn setup(choices: Choices) -> Setup {
    Setup::new().preload(&[]).choose(choices)
}

fn comes_back_from_every_place_in_the_ring<Q: DataPath>() {
    let [mut a, mut b] = Side::<Q>::pair();
    for before in 0..40 {
        a.send(&mut b, before);
        b.send(&mut a, before / 2);
        // When it stops, a packet has arrived unseen, two sends are in the device, and one is not rung for.
        let packet = b.message(99);
        b.port.queue().post(&packet, 0);
        completion(b.port.queue());
        let (held, entry) = (disturb(Fault::hold()), a.message(0));
        (0..2).for_each(|id| a.port.queue().post(&entry, id));
        drain_device();
        fabric().stop(a.on_device());
        a.port.queue().post_batched(&entry, 2);
        let ended = a.recover();
        drop(held);

        let ids = |sends| sorted(ended.iter().filter(|it| it.0.is_send() == sends).map(|it| it.0.req_id));
        assert_eq!((ids(true), ids(false)), (vec![0, 1, 2], Vec::from_iter(0..DEPTH)));
        let unflushed = ended.iter().filter(|it| it.0.status != device_status::FLUSHED);
        assert_eq!(Vec::from_iter(unflushed.map(|it| (it.0.immediate, it.1))), [(99, Some(b.identity.gid))]);
        drain_device();
        assert!(!b.port.queue().has_completion(), "a flushed or filling entry was sent");
    }
    a.port.arm();
    assert!(!is_readable(a.port.channel(), Duration::ZERO));
    b.send(&mut a, 1);
    assert!(is_readable(a.port.channel(), patience()));
    a.send(&mut b, 100);
}

#[test]
fn every_request_ends_once_and_the_rings_start_again() {
    let with = |profile| Setup::new().preload(&[]).profile(profile).choose(FORGETFUL);
    with(Profile::V3).run(comes_back_from_every_place_in_the_ring::<Direct<Narrow>>);
    with(Profile::V3).run(comes_back_from_every_place_in_the_ring::<Verbs<Narrow>>);
    with(Profile::V4).run(comes_back_from_every_place_in_the_ring::<Direct<Wide>>);
    with(Profile::V4).run(comes_back_from_every_place_in_the_ring::<Verbs<Wide>>);
    with(Profile::V1_READ).run(comes_back_from_every_place_in_the_ring::<Verbs<Narrow>>);
}

fn loses_memory_in_flight<Q: DataPath>(stops: bool) {
    let [mut a, mut b] = Side::<Q>::pair();
    a.send(&mut b, 20);
    // These are too many to fit beside the others, so the last has a region of its own.
    let payload = a.port.allocate(Pool::Send, 4).unwrap().pop().unwrap();
    let (held, mut entry) = (disturb(Fault::hold()), Q::Entry::default());
    entry.set_send(a.peer.as_ref().unwrap().1, 0, efa_io::sq::Buffer { length: 8, ..payload.range() }, None);
    a.port.queue().post(&entry, 1);
    drain_device();
    drop((payload, held));
    drain_device();
    assert!(a.port.queue().has_completion());
    assert_ne!(a.port.queue().poll().unwrap().status, device_status::OK);
    if stops {
        assert_eq!(a.recover().len(), usize::from(DEPTH));
    } else {
        assert!(!a.port.recover(|_, _| panic!("a running queue pair is left alone")).unwrap());
    }
    drain_device();
    if b.port.queue().has_completion() {
        let packet = completion(b.port.queue());
        b.post_receives([packet.req_id]);
    }
    a.send(&mut b, 40);
    b.send(&mut a, 40);
}

#[test]
fn only_a_queue_pair_that_has_stopped_in_either_way_is_reset() {
    for &deregistration in Deregistration::WAYS {
        let setup = setup(Choices { deregistration, ..FORGETFUL });
        let stops = matches!(deregistration, Deregistration::Stops | Deregistration::StopsSending);
        setup.run_with(stops, loses_memory_in_flight::<Direct<Narrow>>);
        setup.run_with(stops, loses_memory_in_flight::<Verbs<Narrow>>);
    }
}

fn stays_stopped<Q: DataPath>() {
    let ([mut a, _b], mut ended) = (Side::<Q>::pair(), 0);
    fabric().stop(a.on_device());
    let error = a.port.recover(|_, _| ended += 1).unwrap_err().to_string();
    assert!(["efa_0", "stopped", "restart the worker"].iter().all(|word| error.contains(word)), "{error}");
    assert_eq!(ended, DEPTH);
}

#[test]
fn a_device_that_refuses_the_reset_is_named() {
    let setup = setup(Choices { refuses_reset: true, ..FORGETFUL });
    setup.run(stays_stopped::<Direct<Narrow>>);
    setup.run(stays_stopped::<Verbs<Narrow>>);
}

/// Stops the queue pair of a node that is alone on its NIC.
fn stop(nic: usize) {
    fabric().stop(fabric().queue_pairs().into_iter().find(|pair| pair.nic.index == nic).unwrap());
}

#[test]
fn a_sender_that_is_stopped_sends_its_messages_again_and_fails_only_the_rdma() {
    Setup::new().on_both_paths(|| {
        let rig = Rig::new(4096);
        let messages = rig.a.connected(&rig.b, 1);
        let (held, done) =
            (disturb(Fault::hold().from_nic(NicId { host: 0, index: 0 })), Completion::default());
        rig.post(Rma::PutZcopy, 0..4096, Some(&done));
        messages.send(50);
        settle();
        stop(0);
        drop(held);
        assert!(finish(&done).is_error() && rig.a.failure_of(&rig.ep).is_error());
        assert!(expect_log(&["efa_0", "queue pair"]).iter().any(|line| line.level <= Level::Warn));
        // Each time the ring is at another place, and some of the messages have already arrived.
        for round in 0..8 {
            messages.send(1 + 400 * round);
            stop(0);
            messages.send(20);
            rig.b.catch_up(&messages);
        }
        assert_eq!((rig.a.errors().len(), fabric().counters().stops), (1, 9));
        take_complaints();
    });
}

#[test]
fn a_receiver_that_is_stopped_hears_again_even_if_it_makes_no_call() {
    Setup::new().on_both_paths(|| {
        let rig = Rig::new(4096);
        for is_away in [false, true] {
            if is_away {
                rig.b.driver.pause();
            }
            stop(1);
            until("it runs again", || fabric().queue_pairs().iter().all(|pair| !pair.stopped));
            rig.post(Rma::PutZcopy, 0..4096, None);
            rig.ep.send(1500);
            flush(&rig.ep);
            rig.expect_equal(0..4096);
            rig.b.driver.resume();
            rig.b.catch_up(&rig.ep);
        }
        assert!(rig.a.errors().is_empty());
        take_complaints();
    });
}

#[test]
fn an_interface_that_cannot_be_brought_back_fails_every_endpoint_aloud() {
    Setup::new().choose(Choices { refuses_reset: true, ..Choices::KIND }).on_both_paths(|| {
        let rig = Rig::new(8);
        let idle = rig.a.connected(&rig.b, 1);
        stop(0);
        assert!([&rig.ep, &idle].iter().all(|ep| rig.a.failure_of(ep).is_error()));
        assert!(
            expect_log(&["efa_0", "cannot be brought back"]).iter().any(|line| line.level <= Level::Warn)
        );
        assert!(rig.ep.try_short().is_error());
    });
}

#[test]
fn memory_that_is_deregistered_in_flight_keeps_its_key_until_the_device_is_done() {
    for &deregistration in Deregistration::WAYS {
        Setup::new().choose(Choices { deregistration, ..Choices::KIND }).on_both_paths(|| {
            let rig = Rig::new(64 << 10);
            // With one piece a transfer is posted at once, and with many the last ones wait in an open entry.
            for (operation, pieces) in
                [(Some(Rma::PutZcopy), 1), (Some(Rma::GetZcopy), 1), (Some(Rma::PutZcopy), 64), (None, 1)]
            {
                let (buffer, done) = (patterned(pieces as u64 + 10, 64 << 10), Completion::default());
                let (region, held) = (rig.a.md().register(&buffer).unwrap(), disturb(Fault::hold()));
                for range in (0..pieces).map(|piece| piece * 1024..(piece + 1) * 1024) {
                    post(|| match operation {
                        Some(operation) => {
                            operation.try_post(&rig.ep, &region, &rig.remote, range.clone(), Some(&done))
                        }
                        None => rig.ep.am_zcopy(PLAIN, &[], &[region.iov(range.clone())], Some(&done)),
                    });
                }
                drain_device();
                drop(held);
                let regions = fabric().counters().regions;
                drop(region);
                assert_eq!((finish(&done), fabric().counters().regions), (Status::OK, regions - 1));
                let arrived = operation.map_or_else(
                    || rig.b.receive(1).remove(0),
                    |_| rig.target.buffer().read(0..pieces * 1024),
                );
                expect_bytes(&arrived, &buffer.read(0..pieces * 1024));
            }
            assert!(rig.a.errors().is_empty() && fabric().counters().stops == 0);
        });
    }
}

#[test]
fn deregistration_also_waits_for_a_message_that_its_receiver_has_refused() {
    Setup::new().on_both_paths(|| {
        let (rig, buffer, done) = (Rig::new(8), patterned(5, 1024), Completion::default());
        let (region, stall) = (rig.a.md().register(&buffer).unwrap(), disturb(Fault::not_ready()));
        post(|| rig.ep.am_zcopy(PLAIN, &[], &[region.iov(0..1024)], Some(&done)));
        until("it has been tried again", || rig.a.counter("retries") > 5);
        // It is parked now, and holds no slot.
        settle();
        drop(stall);
        drop(region);
        assert_eq!(finish(&done), Status::OK);
        expect_bytes(&rig.b.receive(1)[0], &buffer.to_vec());
    });
}

#[test]
fn deregistration_gives_up_on_a_request_that_never_ends_and_the_rest_goes_on() {
    Setup::new().choose(Choices { deregistration: Deregistration::Stops, ..Choices::KIND }).run(|| {
        let rig = Rig::new(8);
        let (other, done) = (rig.a.connected(&rig.b, 1), Completion::default());
        let (region, held) = (rig.a.md().register(&Buffer::new(8)).unwrap(), disturb(Fault::hold()));
        post(|| Rma::PutZcopy.try_post(&rig.ep, &region, &rig.remote, 0..8, Some(&done)));
        drain_device();
        drop((region, held));
        assert!(finish(&done).is_error() && rig.a.failure_of(&rig.ep).is_error());
        other.send(100);
        rig.b.catch_up(&other);
        take_complaints();
    });
}
