//! Large transfers stay on RDMA under the settings that applications use.

use crate::harness::*;

const SIZE: usize = 4 << 20;

/// Two workers in peer error mode, connected both ways.
fn connected() -> (ucp::Ep, ucp::Ep, App, App) {
    let (a, b) = (App::new(), App::new());
    let [there, back] =
        [(&a, &b), (&b, &a)].map(|(from, to)| from.connect_to(&to.address().unwrap(), ErrorMode::Peer));
    transfer(&there, &b, SIZE);
    settle();
    (there, back, a, b)
}

fn transfer(ep: &ucp::Ep, to: &App, len: usize) {
    let sink = Buffer::new(len);
    [to.tag_recv(sink.all(), 1, !0), ep.tag_send(patterned(1, len).all(), 1)].into_iter().for_each(complete);
    expect_bytes(&sink.to_vec(), &pattern(1, len));
}

fn one_nic() -> Setup {
    Setup::new().set("UCX_NET_DEVICES", "efa_0:1")
}

#[test]
fn four_mebibytes_take_under_ten_entries_in_peer_mode() {
    one_nic().on_both_paths(|| {
        let (ep, _back, _a, b) = &connected();
        let window = b.map(&Buffer::new(SIZE));
        let rkey = ep.unpack(&window.pack().unwrap()).unwrap();
        let put = || {
            complete(ep.put(patterned(2, SIZE).all(), window.buffer().address(), &rkey));
            complete(ep.flush());
        };
        put();
        for counted in [traffic(|| transfer(ep, b, SIZE)), traffic(put)] {
            assert!(counted.wqes < 10 && counted.rdma_bytes() == SIZE as u64, "{counted:?}");
        }
        expect_bytes(&window.buffer().to_vec(), &pattern(2, SIZE));
    });
}

#[test]
fn eight_kibibytes_are_one_packet() {
    one_nic().run(|| {
        let (ep, _back, _a, b) = &connected();
        transfer(ep, b, 8192);
        assert_eq!(traffic(|| transfer(ep, b, 8192)).wqes, 1);
    });
}

#[test]
fn a_buffer_is_free_once_a_forced_close_has_cancelled_its_transfer() {
    // The peer's device reads the sender's buffer in one scheme, and writes the receiver's in the other.
    for (scheme, sender_closes) in
        [("get_zcopy", true), ("put_zcopy", false), ("get_zcopy", false), ("put_zcopy", true)]
    {
        one_nic().set("UCX_RNDV_SCHEME", scheme).run_with(sender_closes, |sender_closes| {
            let (there, back, _a, b) = connected();
            let (source, sink) = (patterned(3, SIZE), Buffer::new(SIZE));
            let hold = disturb(Fault::hold().only_rdma());
            let (send, receive) = (there.tag_send(source.all(), 1), b.tag_recv(sink.all(), 1, !0));
            until("the transfer is on its way", || hold.hits() > 0);
            let (closed, open, cancelled, reused) =
                if sender_closes { (there, back, &send, &source) } else { (back, there, &receive, &sink) };
            let closing = closed.close(true);
            settle();
            let mut hold = Some(hold);
            if !cancelled.is_done() {
                // This side's own device holds the buffer, and cannot be stopped.
                hold.take();
            }
            outcome(cancelled);
            reused.write(0, &pattern(4, SIZE));
            drop(hold);
            outcome(&closing);
            settle();
            expect_bytes(&reused.to_vec(), &pattern(4, SIZE));
            assert!(!sender_closes || sink.read(0..64) != pattern(4, 64), "the peer read the reused buffer");
            outcome(&open.close(true));
            until("both requests end", || send.is_done() && receive.is_done());
            take_complaints();
        });
    }
}
