//! Each host is a node of its own to UCX, so `Process::on` chooses between the two kinds of peer.

use crate::harness::*;

/// The transports that reach the other process when srd and its kin are left out.
fn other_transports(link: &Link) -> Vec<String> {
    let context = ucp::Context::new(sys::UCP_FEATURE_TAG, &[("TLS", "^ib,srd")]).unwrap();
    let worker = ucp::Worker::new(&context).unwrap();
    let ep = worker.connect(&link.swap(worker.address().unwrap()), ErrorMode::None);
    let lanes = ep.as_ref().map_or(Vec::new(), |ep| ep.lanes().unwrap());
    link.meet();
    lanes.into_iter().map(|(transport, _)| transport).collect()
}

#[test]
fn shared_memory_and_tcp_stay_within_a_host() {
    Setup::hosts(2).set("UCX_LOG_LEVEL", "warn").run(|| {
        both_sides(Process::on(0), |link| {
            let found = other_transports(link);
            assert!(found.iter().any(|name| name == "sysv" || name == "posix"), "{found:?}");
        });
        both_sides(Process::on(1), |link| {
            assert_eq!(other_transports(link), [""; 0]);
            expect_log(&["no active messages transport"]);
        });
    });
}
