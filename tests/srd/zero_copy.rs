//! Large transfers stay on RDMA under the settings that applications use.

use crate::harness::*;
use std::ffi::c_void;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};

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

#[test]
fn an_active_message_of_64_kibibytes_is_not_copied_by_its_sender() {
    one_nic().fabric(|config| config.gpu_by_address = true).run(|| {
        const LEN: usize = 64 << 10;
        // The CPU faults on this memory, which UCP takes for the host's.
        let (source, (ep, _back, _a, b)) = (mock_gpu::GpuMemory::new(0, &pattern(5, LEN)), connected());
        let arrived = Rc::new(RefCell::new(Vec::new()));
        let sink = arrived.clone();
        let handler = move |message: ucp::Message<'_>| {
            let (header, buffer) = (
                message.header.to_vec(),
                message.data().map_or_else(|| Buffer::new(LEN), Buffer::from_bytes),
            );
            let fetch = message.data().is_none().then(|| message.fetch(buffer.all()));
            sink.borrow_mut().push((header, buffer, fetch));
        };
        b.on_am(0, handler).unwrap();
        let (eager, reply) = (sys::UCP_AM_SEND_FLAG_EAGER, sys::UCP_AM_SEND_FLAG_REPLY);
        for header in [&b""[..], b"a header of the user's"] {
            for flags in [0, reply, eager, eager | reply] {
                let send = ep.am_send(0, header, source.buffer.all(), flags);
                until("the message arrives", || !arrived.borrow().is_empty());
                let (received, buffer, fetch) = arrived.take().remove(0);
                assert!(received == header && (flags & eager == 0 || fetch.is_none()));
                fetch.into_iter().chain([send]).for_each(complete);
                expect_bytes(&buffer.to_vec(), &pattern(5, LEN));
            }
        }
    });
}

#[test]
fn destroying_a_worker_completes_no_get_before_the_device_has_let_go() {
    static RELEASED: AtomicBool = AtomicBool::new(false);
    static CALLED: AtomicBool = AtomicBool::new(false);
    /// Stands for a callback that frees the buffer, whose memory is then reused.
    unsafe extern "C" fn reuse(request: *mut c_void, _: Status, buffer: *mut c_void) {
        assert!(RELEASED.load(SeqCst), "the device still held the get");
        CALLED.store(true, SeqCst);
        // SAFETY: the argument is the test's buffer, and the request is over.
        unsafe {
            buffer.write_bytes(0xee, SIZE);
            ucx_client::load().unwrap().ucp_request_free(request);
        }
    }
    Setup::hosts(2).on_both_paths(|| {
        let (a, b, sink) = (App::new(), App::new(), Buffer::new(SIZE));
        let (ep, window) = (a.connect_to(&b.address().unwrap(), ErrorMode::None), b.map(&patterned(1, SIZE)));
        let (address, rkey) = (window.buffer().address(), ep.unpack(&window.pack().unwrap()).unwrap());
        complete(ep.get(sink.all(), address, &rkey));
        let (hold, start) = (disturb(Fault::hold().only_rdma()), sink.as_ptr().cast());
        let mut params = sys::ucp_request_param_t { user_data: start, ..Default::default() };
        params.op_attr_mask = sys::UCP_OP_ATTR_FIELD_CALLBACK | sys::UCP_OP_ATTR_FIELD_USER_DATA;
        params.cb.send = Some(reuse);
        // SAFETY: the buffer outlives the worker.
        unsafe {
            ucx_client::load().unwrap().ucp_get_nbx(ep.raw(), start, SIZE, address, rkey.raw(), &params)
        };
        until("the get is on its way", || hold.hits() > 0);
        let releaser = std::thread::spawn(move || {
            std::thread::sleep(Duration::from_millis(200));
            RELEASED.store(true, SeqCst);
            drop(hold);
        });
        drop((rkey, ep, a));
        releaser.join().unwrap();
        turn_for(Duration::from_millis(50));
        assert!(CALLED.load(SeqCst) && sink.to_vec() == vec![0xee; SIZE]);
        take_complaints();
    });
}
