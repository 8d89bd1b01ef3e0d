//! Jobs in which only some processes have the plugin.

use crate::harness::mock_gpu::{self, GpuMemory};
use crate::harness::*;

const SIZE: usize = 1 << 20;

/// The stages that a node goes through.
#[derive(Clone, Copy, Debug, PartialEq, serde::Serialize, serde::Deserialize)]
enum Stage {
    BuiltIn,
    Both,
    Plugin,
}

impl Stage {
    fn on(self, host: usize) -> Process {
        let process = Process::on(host).set("UCX_WARN_UNUSED_ENV_VARS", "n");
        match self {
            Self::BuiltIn => process.preload(&[]),
            Self::Both => process.set("UCX_SRD_BUILTIN", "keep"),
            Self::Plugin => process,
        }
    }
}

fn app() -> App {
    App::on_any_transport(ucp::Worker::new(&context_on_either_srd(FEATURES, &[])).unwrap())
}

/// Starts two processes, and passes on what they say to each other.
fn between<A: Argument + Clone>(sides: [Process; 2], argument: A, body: fn(A)) {
    let peers = sides.map(|side| side.spawn_with(argument.clone(), body));
    loop {
        let said = peers.each_ref().map(|peer| peer.recv::<serde_json::Value>());
        if said[0] == DONE {
            return peers.into_iter().for_each(Peer::join);
        }
        peers.iter().zip(said.into_iter().rev()).for_each(|(peer, value)| peer.send(value));
    }
}

const DONE: &str = "done";

/// Messages, rendezvous, put and get, on the plugin or on the built-in, and all of it through the NICs.
fn transfer((on_plugin, as_nixl): (bool, bool)) {
    if as_nixl {
        mock_gpu::load();
    }
    let (link, app) = (Link::parent(), app());
    let ep = app.pair(&link, if as_nixl { ErrorMode::Peer } else { ErrorMode::None });
    let before = fabric().host_counters(this_host());
    [8, 5000, SIZE].into_iter().for_each(|len| swap_messages(&app, &ep, len));
    let content = pattern(2, SIZE).repeat(2);
    let (host, gpu) = (Buffer::from_bytes(&content), GpuMemory::new(0, &content));
    // The built-in registers no dmabuf on an EFA.
    let on_gpu = as_nixl && on_plugin;
    let memory = app.map(if on_gpu { &gpu.buffer } else { &host });
    let (address, rkey) = swap_keys(&link, &ep, &memory);
    let (fetched, source) = (Buffer::new(SIZE), patterned(3, SIZE));
    let requests = [
        ep.get(fetched.all(), address, &rkey),
        ep.put(source.all(), address + SIZE as u64, &rkey),
        ep.flush(),
    ];
    requests.into_iter().for_each(complete);
    link.meet();
    expect_bytes(&fetched.to_vec(), &pattern(2, SIZE));
    expect_bytes(&if on_gpu { gpu.to_vec() } else { host.to_vec() }[SIZE..], &pattern(3, SIZE));
    let counted = fabric().host_counters(this_host()) - before;
    assert!(counted.write_bytes >= SIZE as u64 && counted.read_bytes >= SIZE as u64, "{counted:?}");
    let by_plugin = total_counter("wqes");
    assert!(if on_plugin { by_plugin >= counted.wqes } else { by_plugin == 0 }, "{by_plugin} of {counted:?}");
    drop(rkey);
    part(&link, ep);
    link.send(DONE.to_owned());
}

fn every_neighbouring_stage(as_nixl: bool) {
    use Stage::*;
    choose_transports(as_nixl.then_some("srd,mock_gpu"));
    for [first, second] in [[Both, BuiltIn], [Both, Both], [Plugin, Both]] {
        println!("{first:?} and {second:?}");
        between([first.on(0), second.on(1)], (second != BuiltIn, as_nixl), transfer);
    }
}

#[test]
fn with_keep_a_process_reaches_peers_with_and_without_the_plugin() {
    Setup::new().free_running().run_with(false, every_neighbouring_stage);
}

#[test]
fn with_keep_nixls_settings_stay_zero_copy() {
    let setup = mock_gpu::enable(Setup::new().free_running()).set("UCX_RNDV_THRESH", "inf");
    setup
        .set("UCX_ADDRESS_VERSION", "v2")
        .set("UCX_MAX_RMA_RAILS", "2")
        .run_with(true, every_neighbouring_stage);
}

#[test]
fn one_worker_serves_both_kinds_of_peer_at_once() {
    Setup::hosts(3).set("UCX_SRD_BUILTIN", "keep").set("UCX_WARN_UNUSED_ENV_VARS", "n").run(|| {
        let app = App::new();
        for (host, stage) in [(1, Stage::BuiltIn), (2, Stage::Both)] {
            let peer = stage.on(host).spawn(|| {
                let (link, app) = (Link::parent(), self::app());
                let ep = app.pair(&link, ErrorMode::None);
                swap_messages(&app, &ep, SIZE);
                part(&link, ep);
            });
            let ep = app.pair(&peer, ErrorMode::None);
            swap_messages(&app, &ep, SIZE);
            assert_eq!(total_counter("wqes") > 0, stage == Stage::Both);
            part(&peer, ep);
            peer.join();
        }
    });
}

#[test]
fn with_keep_a_listener_connects_both_kinds_of_peer() {
    fn connect(on_plugin: bool) {
        let (link, app) = (Link::parent(), app());
        let ep = if this_host() == 0 {
            let listener = ucp::Listener::new(&app).unwrap();
            link.swap(listener.port());
            until("the client dials", || listener.has_client());
            listener.accept(ErrorMode::Peer).unwrap()
        } else {
            app.dial(link.swap(0), ErrorMode::Peer).unwrap()
        };
        complete(ep.flush());
        swap_messages(&app, &ep, SIZE);
        assert_eq!(total_counter("wqes") > 0, on_plugin);
        link.meet();
        complete(ep.close(true));
        link.send(DONE.to_owned());
    }
    Setup::hosts(2).set("UCX_TLS", "srd,tcp").set("UCX_NET_DEVICES", "efa_0:1,lo").run(|| {
        use Stage::*;
        for stages @ [server, client] in [[Both, BuiltIn], [BuiltIn, Both], [Both, Both]] {
            between([server.on(0), client.on(1)], !stages.contains(&BuiltIn), connect);
        }
    });
}

#[test]
fn without_keep_a_refused_peer_is_warned_of_once() {
    expect_one_warning(Setup::new());
}

#[test]
fn keep_hides_no_refusal_where_ucx_has_no_built_in() {
    expect_one_warning(Setup::new().set("UCX_SRD_BUILTIN", "keep").set("UCX_MODULES", "^ib,efa,rdmacm"));
}

fn expect_one_warning(setup: Setup) {
    setup.set("UCX_LOG_LEVEL", "warn").run(|| {
        let peer = Stage::BuiltIn.on(1).set("UCX_MODULES", "all").spawn(|| {
            let (link, app) = (Link::parent(), app());
            let error = app.connect(&link.swap(app.address().unwrap()), ErrorMode::None).err().unwrap();
            assert_eq!(error.status(), Some(Status::UNREACHABLE));
            expect_log(&["no active messages transport"]);
        });
        let app = App::new();
        let address = peer.swap(app.address().unwrap());
        for _ in 0..3 {
            assert_eq!(
                app.connect(&address, ErrorMode::None).err().unwrap().status(),
                Some(Status::UNREACHABLE)
            );
        }
        let warnings = expect_log(&["a peer is unreachable", "built-in", "UCX_SRD_BUILTIN=keep"]);
        assert!(warnings.len() == 1 && warnings[0].level == Level::Warn, "{warnings:?}");
        peer.join();
    });
}

#[test]
fn a_bad_value_fails_the_context_and_is_named() {
    Setup::new().set("UCX_SRD_BUILTIN", "yes").run(|| {
        assert_eq!(ucp::Context::new(FEATURES, &[]).err().unwrap().status(), Some(Status::INVALID_PARAM));
        expect_log(&["UCX_SRD_BUILTIN", "yes", "replace or keep"]);
    });
}
