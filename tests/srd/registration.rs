//! Memory that cannot be written, and deregistration.

use crate::harness::*;
use std::io::Write;
use std::os::fd::AsFd;

const SIZE: usize = 1 << 20;

fn protect(buffer: &Buffer, access: libc::c_int) {
    // SAFETY: the buffer is a mapping of its own, which nothing writes while it is read-only.
    assert_eq!(unsafe { libc::mprotect(buffer.as_ptr().cast(), SIZE, access) }, 0);
}

/// A constant, and a file that is mapped read-only.
fn read_only_buffers() -> [Buffer; 2] {
    let mut file = tempfile::tempfile().unwrap();
    file.write_all(&pattern(1, SIZE)).unwrap();
    [patterned(1, SIZE), Buffer::inaccessible(file.as_fd(), SIZE)].map(|buffer| {
        protect(&buffer, libc::PROT_READ);
        buffer
    })
}

fn one_nic() -> Setup {
    Setup::new().set("UCX_WARN_UNUSED_ENV_VARS", "n").set("UCX_NET_DEVICES", "efa_0:1")
}

#[test]
fn a_read_only_buffer_is_sent_at_every_size() {
    for scheme in ["auto", "put_zcopy"] {
        one_nic().set("UCX_RNDV_SCHEME", scheme).run(|| {
            let (a, b) = (App::new(), App::new());
            for mode in [ErrorMode::None, ErrorMode::Peer] {
                let ep = a.connect_to(&b.address().unwrap(), mode);
                for source in read_only_buffers() {
                    for len in [8, 4096, 16 << 10, SIZE] {
                        let sink = Buffer::new(len);
                        let counted = traffic(|| {
                            [b.tag_recv(sink.all(), 1, !0), ep.tag_send(source.span(0..len), 1)]
                                .into_iter()
                                .for_each(complete);
                        });
                        expect_bytes(&sink.to_vec(), &pattern(1, SIZE)[..len]);
                        assert!(len < SIZE || counted.rdma_bytes() == SIZE as u64, "{counted:?}");
                    }
                }
                complete(ep.close(false));
            }
        });
    }
}

#[test]
fn a_read_only_buffer_that_ucp_has_cached_is_put_over_further_nics() {
    let setup = Setup::hosts(2).fabric(|config| config.hosts.iter_mut().for_each(|host| host.nics = 4));
    setup.set("UCX_WARN_UNUSED_ENV_VARS", "n").set("UCX_MAX_RMA_RAILS", "4").run(|| {
        let (a, b, [source, _]) = (App::new(), App::new(), read_only_buffers());
        let (ep, window) = (a.connect_to(&b.address().unwrap(), ErrorMode::None), b.map(&Buffer::new(SIZE)));
        let (sink, rkey) = (Buffer::new(SIZE), ep.unpack(&window.pack().unwrap()).unwrap());
        // The eager send widens the rendezvous's registration, with its flags, and on one NIC alone.
        let half = SIZE / 2;
        for range in [0..half, half - 8000..half + 8000] {
            [b.tag_recv(sink.all(), 1, !0), ep.tag_send(source.span(range), 1)]
                .into_iter()
                .for_each(complete);
        }
        [ep.put(source.span(0..half), window.buffer().address(), &rkey), ep.flush()]
            .into_iter()
            .for_each(complete);
        expect_bytes(&window.buffer().read(0..half), &pattern(1, SIZE)[..half]);
    });
}

#[test]
fn a_buffer_that_was_sent_read_only_receives_once_it_is_writable() {
    for scheme in ["auto", "put_zcopy"] {
        one_nic().set("UCX_RNDV_SCHEME", scheme).run(|| {
            let (a, b, [buffer, _]) = (App::new(), App::new(), read_only_buffers());
            let [there, back] = [(&a, &b), (&b, &a)]
                .map(|(from, to)| from.connect_to(&to.address().unwrap(), ErrorMode::None));
            let other = Buffer::new(SIZE);
            [b.tag_recv(other.all(), 1, !0), there.tag_send(buffer.all(), 1)].into_iter().for_each(complete);
            protect(&buffer, libc::PROT_READ | libc::PROT_WRITE);
            other.write(0, &pattern(2, SIZE));
            [a.tag_recv(buffer.all(), 1, !0), back.tag_send(other.all(), 1)].into_iter().for_each(complete);
            expect_bytes(&buffer.to_vec(), &pattern(2, SIZE));
        });
    }
}

#[test]
fn a_put_or_get_into_a_read_only_region_fails_and_changes_nothing() {
    Setup::new().on_both_paths(|| {
        let (rig, [constant, _]) = (Rig::new(SIZE), read_only_buffers());
        assert!(rig.b.md().register_with(&constant, sys::UCT_MD_MEM_ACCESS_ALL, None).is_err());
        expect_log(&["efa_1", "writable"]);
        // As UCP's rendezvous asks.
        let flags = sys::UCT_MD_MEM_ACCESS_RMA | sys::UCT_MD_MEM_FLAG_HIDE_ERRORS;
        let [here, there] =
            [&rig.a, &rig.b].map(|node| Window(node.md().register_with(&constant, flags, None).unwrap()));
        let remote = there.key().unpack(&rig.a);
        rig.local.buffer().write(0, &pattern(3, SIZE));
        for (sender, operation, local, remote) in
            [(1, Rma::PutZcopy, &rig.local, &remote), (2, Rma::GetZcopy, &here, &rig.remote)]
        {
            let (ep, done) = (rig.a.connected(&rig.b, sender), Completion::default());
            let status = retry(|| operation.try_post(&ep, local, remote, 0..SIZE, Some(&done)));
            assert!(status.is_error() || finish(&done).is_error());
            settle();
            expect_log(&["efa_0", "regist"]);
        }
        post(|| Rma::GetZcopy.try_post(&rig.ep, &rig.local, &remote, 0..SIZE, None));
        flush(&rig.ep);
        [&constant, rig.local.buffer()].iter().for_each(|it| expect_bytes(&it.to_vec(), &pattern(1, SIZE)));
    });
}

#[test]
fn a_refused_invalidation_still_revokes_the_key() {
    Setup::new().run(|| {
        let (rig, revoked) = (Rig::new(4096), Completion::default());
        let regions = fabric().counters().regions;
        let mut twin = rig.b.md().register(rig.target.buffer()).unwrap();
        let stale = Key { address: rig.remote.address, packed: twin.pack().unwrap() }.unpack(&rig.a);
        assert_eq!(twin.invalidate(&revoked), Status::INVALID_PARAM, "its key was not packed for that");
        assert_eq!((fabric().counters().regions, revoked.calls()), (regions, 0));
        let done = Completion::default();
        post(|| Rma::PutZcopy.try_post(&rig.ep, &rig.local, &stale, 0..4096, Some(&done)));
        assert!(finish(&done).is_error());
        expect_log(&["key"]);
        expect_bytes(&rig.target.buffer().to_vec(), &pattern(2, 4096));
    });
}
