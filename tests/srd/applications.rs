//! UCP between two processes: every protocol, size and pair of devices.

use crate::harness::*;
use ucx_client::ucp::Ep;

const LARGEST: usize = (1 << 20) + 3;
const SIZES: [usize; 16] =
    [0, 1, 8, 24, 25, 72, 73, 1000, 4096, 8192, 8900, 9000, 20_000, 65_536, 300_000, LARGEST];

/// The bytes that this side and the other send at a size.
fn payloads(len: usize) -> (Buffer, Vec<u8>) {
    let key = |host: usize| (2 * len + host) as u64;
    (patterned(key(this_host()), len), pattern(key(1 - this_host()), len))
}

/// Both sides send every size before either receives.
fn exchange(
    send: impl Fn(&Buffer) -> ucp::Request,
    receive: impl Fn(&Buffer) -> ucp::Request,
    sizes: &[usize],
) {
    let sends: Vec<_> = sizes.iter().map(|&len| send(&payloads(len).0)).collect();
    for &len in sizes {
        let sink = Buffer::new(len);
        complete(receive(&sink));
        expect_bytes(&sink.to_vec(), &payloads(len).1);
    }
    sends.into_iter().for_each(complete);
}

fn active_messages(app: &App, link: &Link, ep: &Ep) {
    let arrived = Rc::new(RefCell::new(Vec::new()));
    let sink = arrived.clone();
    let handler = move |message: ucp::Message<'_>| {
        assert_eq!(message.header, b"header");
        let buffer = message.data().map_or_else(|| Buffer::new(message.len), Buffer::from_bytes);
        let fetch = message.data().is_none().then(|| message.fetch(buffer.all()));
        sink.borrow_mut().push((buffer, fetch));
    };
    app.on_am(0, handler).unwrap();
    link.meet();
    let sends = SIZES.map(|len| ep.am_send(0, b"header", payloads(len).0.all(), 0));
    until("every message arrives", || arrived.borrow().len() == SIZES.len());
    for ((buffer, fetch), len) in arrived.take().into_iter().zip(SIZES) {
        fetch.into_iter().for_each(complete);
        expect_bytes(&buffer.to_vec(), &payloads(len).1);
    }
    sends.into_iter().for_each(complete);
}

fn one_sided(app: &App, link: &Link, ep: &Ep) {
    let window = app.map(&Buffer::new(LARGEST + 1));
    let (address, rkey) = swap_keys(link, ep, &window);
    for len in SIZES {
        let ((ours, theirs), sink) = (payloads(len), Buffer::new(len));
        complete(ep.put(ours.all(), address + 1, &rkey));
        complete(if len % 2 == 0 { ep.flush() } else { app.flush() });
        complete(ep.get(sink.all(), address + 1, &rkey));
        expect_bytes(&sink.to_vec(), &ours.to_vec());
        link.meet();
        expect_bytes(&window.buffer().read(1..1 + len), &theirs);
        link.meet();
    }
}

fn everything(link: &Link) {
    for mode in [ErrorMode::None, ErrorMode::Peer] {
        let app = &App::new();
        let ep = app.pair(link, mode);
        let receive = |sink: &Buffer| app.tag_recv(sink.all(), 1, !0);
        exchange(|data| ep.tag_send(data.all(), 1), receive, &SIZES);
        exchange(|data| ep.tag_send_sync(data.all(), 1), receive, &SIZES);
        exchange(|data| ep.stream_send(data.all()), |sink| ep.stream_recv(sink.all()), &SIZES[1..]);
        active_messages(app, link, &ep);
        one_sided(app, link, &ep);
        part(link, ep);
    }
}

#[test]
fn every_protocol_moves_every_byte() {
    Setup::hosts(2).on_every_path(|| both_sides(Process::on(1), everything));
}

#[test]
fn every_rendezvous_scheme_moves_every_byte() {
    for scheme in ["get_zcopy", "put_zcopy", "am"] {
        let setup = Setup::hosts(2).set("UCX_RNDV_SCHEME", scheme).set("UCX_RNDV_THRESH", "1000");
        setup.run(|| both_sides(Process::on(1), everything));
    }
}

#[test]
fn the_verbs_path_and_wide_entries_talk_to_the_direct_path() {
    Setup::hosts(2).run(|| both_sides(Process::on(1).set("UCX_SRD_DIRECT", "n"), everything));
    Setup::hosts(2).wide().run(|| both_sides(Process::on(1).set("UCX_SRD_INLINE_SIZE", "32"), everything));
}

fn tag_and_one_sided(link: &Link) {
    let app = App::new();
    let ep = app.pair(link, ErrorMode::None);
    exchange(|data| ep.tag_send(data.all(), 1), |sink| app.tag_recv(sink.all(), 1, !0), &SIZES);
    one_sided(&app, link, &ep);
    part(link, ep);
}

/// The setting without which two devices refuse each other, if there is one.
fn required_setting(first: Profile, second: Profile) -> Option<&'static str> {
    match (first.read && second.read, first.sub_cqs == second.sub_cqs, first.write == second.write) {
        (false, ..) | (true, true, true) => None,
        (true, false, _) => Some("UCX_SRD_RDMA_READ"),
        (true, true, false) => Some("UCX_SRD_RDMA_WRITE"),
    }
}

fn refuse_each_other(link: &Link) {
    let (app, hosts) = (App::new(), &fabric().config().hosts);
    let error = app.connect(&link.swap(app.address().unwrap()), ErrorMode::None).err().unwrap();
    assert_eq!(error.status(), Some(Status::UNREACHABLE));
    expect_log(&[&format!("{}=n", required_setting(hosts[0].profile, hosts[1].profile).unwrap())]);
    link.meet();
}

#[test]
fn every_pair_of_profiles_works_or_names_the_setting_that_makes_it_work() {
    let profiles =
        [Profile::V1, Profile::V1_READ, Profile::SEND_ONLY, Profile::READ_ONLY, Profile::V2, Profile::V3];
    for (index, first) in profiles.into_iter().enumerate() {
        for second in profiles.into_iter().skip(index) {
            println!("{first:x?} and {second:x?}");
            let hosts = Config::with_profiles([first, second]).hosts;
            let mut setup = Setup::hosts(2).wide().fabric(|config| config.hosts = hosts);
            if let Some(setting) = required_setting(first, second) {
                setup.run(|| both_sides(Process::on(1), refuse_each_other));
                setup = setup.set(setting, "n");
            }
            setup.run(|| both_sides(Process::on(1), tag_and_one_sided));
        }
    }
}

/// `tests/releases/compat.sh` gives the second host an rdma-core that does not know of RDMA write.
#[test]
fn a_side_is_written_to_whatever_its_rdma_core() {
    Setup::hosts(2).profile(Profile::V2).set("UCX_MODULES", "^ib,efa,rdmacm").run(|| {
        let peer = std::env::var_os("SRD_TEST_PEER_LIBRARY_PATH").map_or(Process::on(1), |path| {
            Process::on(1).set("LD_LIBRARY_PATH", path).set("SRD_TEST_DATA_PATH", "verbs")
        });
        both_sides(peer, tag_and_one_sided);
        let [first, second] = [0, 1].map(|host| fabric().host_counters(host));
        assert!(
            first.write_bytes > 0 && first.read_bytes > 0 && second.read_bytes > 0,
            "{first:?} {second:?}"
        );
    });
}

#[test]
fn many_small_messages_keep_their_order() {
    Setup::hosts(2).on_both_paths(|| {
        both_sides(Process::on(1), |link| {
            let app = App::new();
            let ep = app.pair(link, ErrorMode::None);
            let count = scaled(50_000);
            let ((ours, theirs), sink) = (payloads(8 * count), Buffer::new(8 * count));
            let pieces = || (0..count).map(|index| 8 * index..8 * index + 8);
            let sends: Vec<_> = pieces().map(|range| ep.tag_send(ours.span(range), 1)).collect();
            pieces().for_each(|range| complete(app.tag_recv(sink.span(range), 1, !0)));
            sends.into_iter().for_each(complete);
            expect_bytes(&sink.to_vec(), &theirs);
            part(link, ep);
        });
    });
}

fn with_a_smaller_segment() {
    both_sides(Process::on(1).set("UCX_SRD_SEG_SIZE", "1k"), |link| {
        let app = App::new();
        match app.connect(&link.swap(app.address().unwrap()), ErrorMode::None) {
            Ok(ep) => (part(link, ep), everything(link)).1,
            Err(_) => (expect_log(&["SEG_SIZE"]), link.meet()).1,
        }
    });
}

#[test]
fn unequal_segment_sizes_work_or_are_unreachable() {
    Setup::hosts(2).run(with_a_smaller_segment);
}

#[test]
fn unequal_segment_sizes_work_or_are_unreachable_with_the_second_address_format() {
    Setup::hosts(2).set("UCX_ADDRESS_VERSION", "v2").run(with_a_smaller_segment);
}

/// Host 0 listens and host 1 dials, as under UCXX.
fn through_a_listener(link: &Link) {
    let app = App::with(FEATURES | sys::UCP_FEATURE_WAKEUP);
    let ep = if this_host() == 0 {
        let listener = ucp::Listener::new(&app).unwrap();
        link.send(listener.port());
        until("the client dials", || listener.has_client());
        listener.accept(ErrorMode::Peer).unwrap()
    } else {
        app.dial(link.recv(), ErrorMode::Peer).unwrap()
    };
    complete(ep.flush());
    let counted = traffic(|| {
        link.meet();
        exchange(|data| ep.tag_send(data.all(), 1), |sink| app.tag_recv(sink.all(), 1, !0), &SIZES);
        link.meet();
    });
    let moved = counted.send_bytes + counted.read_bytes + counted.write_bytes;
    let sent = 2 * SIZES.iter().sum::<usize>() as u64;
    assert!(moved >= sent, "the NICs carried {moved} of {sent} bytes, with lanes {:?}", ep.lanes());
    assert!(total_counter("wqes") >= SIZES.len() as u64);
    active_messages(&app, link, &ep);
    link.meet();
    complete(ep.close(true));
}

#[test]
fn a_connection_through_a_listener_carries_its_data_on_srd() {
    let setup = Setup::hosts(2).set("UCX_TLS", "srd,tcp").set("UCX_NET_DEVICES", "efa_0:1,lo");
    setup.on_both_paths(|| both_sides(Process::on(1), through_a_listener));
}
