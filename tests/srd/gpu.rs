//! Memory that the CPU cannot touch. Any access to it kills the test.

use crate::harness::mock_gpu::{self, GpuMemory};
use crate::harness::*;

const SIZE: usize = 1 << 20;

fn register(node: &Node, gpu: &GpuMemory, range: std::ops::Range<usize>) -> ucx_client::Result<Window> {
    let dmabuf = (!fabric().config().gpu_by_address).then(|| (gpu.dmabuf(), range.start));
    node.md().register_with(&gpu.buffer.part(range), sys::UCT_MD_MEM_ACCESS_RMA, dmabuf).map(Window)
}

/// Sends, puts and gets between GPU ranges at odd offsets, before and after the handshake.
fn move_gpu_memory() {
    for (offset, len) in [(0, 8), (1, 1), (4099, 70), (65_536, 5000), (70_001, 300_000)] {
        let (a, b) = (Node::new(0), Node::new(1));
        let (ours, theirs) = (GpuMemory::new(0, &pattern(1, SIZE)), GpuMemory::new(0, &pattern(2, SIZE)));
        let range = offset..offset + 2 * len;
        let (local, target) =
            (register(&a, &ours, range.clone()).unwrap(), register(&b, &theirs, range).unwrap());
        let (ep, remote, sent) = (a.connect(&b.address()).unwrap(), target.key().unpack(&a), len.min(8000));
        let send = || post(|| ep.am_zcopy(PLAIN, &[], &[local.iov(0..sent)], None));
        send();
        post(|| Rma::PutZcopy.try_post(&ep, &local, &remote, 0..len, None));
        post(|| Rma::GetZcopy.try_post(&ep, &local, &remote, len..2 * len, None));
        send();
        flush(&ep);
        b.receive(2).iter().for_each(|message| expect_bytes(message, &pattern(1, offset + sent)[offset..]));
        let (mut expected_ours, mut expected_theirs) = (pattern(1, SIZE), pattern(2, SIZE));
        let (put, got) = (offset..offset + len, offset + len..offset + 2 * len);
        expected_theirs[put.clone()].copy_from_slice(&expected_ours[put]);
        expected_ours[got.clone()].copy_from_slice(&expected_theirs[got]);
        expect_bytes(&ours.to_vec(), &expected_ours);
        expect_bytes(&theirs.to_vec(), &expected_theirs);
    }
    assert_eq!(
        fabric().counters().dmabuf_registrations,
        if fabric().config().gpu_by_address { 0 } else { 10 }
    );
}

#[test]
fn a_dmabuf_moves_at_any_offset_and_page_size() {
    Setup::new().wide().on_both_paths(move_gpu_memory);
    Setup::new().fabric(|config| config.page_size = 64 << 10).run(move_gpu_memory);
}

#[test]
fn a_gpu_address_moves_where_the_driver_takes_it() {
    Setup::new().wide().fabric(|config| config.gpu_by_address = true).run(move_gpu_memory);
}

#[test]
fn a_refusal_is_explained() {
    Setup::new().fabric(|config| config.page_size = 64 << 10).run(|| {
        let (md, gpu) = (device(0).md, GpuMemory::new(0, &pattern(1, SIZE)));
        assert_ne!(md.attr().cap.flags & u64::from(sys::UCT_MD_FLAG_REG_DMABUF), 0);
        assert_eq!(md.attr().cap.reg_mem_types, 1 << sys::UCS_MEMORY_TYPE_HOST);
        assert!(md.register(&gpu.buffer).is_err());
        expect_log(&["efa_0", "GPU", "dmabuf"]);
        // An offset that is out of step with the address, and one past the end.
        for (offset, cause) in [(4096, "page"), (2 * SIZE, "inside")] {
            assert!(
                md.register_with(&gpu.buffer, sys::UCT_MD_MEM_ACCESS_RMA, Some((gpu.dmabuf(), offset)))
                    .is_err()
            );
            expect_log(&["efa_0", "dmabuf", "offset", cause]);
        }
        assert_eq!(fabric().counters().regions, 0);
    });
}

/// Puts and gets 1 MiB of host memory and of GPU memory, between two processes.
fn transfer_like_nixl(link: &Link) {
    mock_gpu::load();
    let app = App::with(
        sys::UCP_FEATURE_RMA
            | sys::UCP_FEATURE_AMO32
            | sys::UCP_FEATURE_AMO64
            | sys::UCP_FEATURE_AM
            | sys::UCP_FEATURE_WAKEUP,
    );
    let ep = app.pair(link, ErrorMode::Peer);
    let content = |host: usize, put: bool| pattern((2 * host + usize::from(put)) as u64, SIZE);
    // Each side puts its first part to the other's second, and gets the other's third into its fourth.
    let layout =
        |own, arrived: Vec<u8>, fetched| [content(own, true), arrived, content(own, false), fetched].concat();
    let (here, there) = (this_host(), 1 - this_host());
    let initial = layout(here, vec![0; SIZE], vec![0; SIZE]);
    let (host, gpu) = (Buffer::from_bytes(&initial), GpuMemory::new(0, &initial));
    for buffer in [&host, &gpu.buffer] {
        let memory = app.map(buffer);
        let (address, rkey) = swap_keys(link, &ep, &memory);
        let before = fabric().host_counters(here);
        complete(ep.put(memory.span(0..SIZE), address + SIZE as u64, &rkey));
        complete(ep.get(memory.span(3 * SIZE..4 * SIZE), address + 2 * SIZE as u64, &rkey));
        complete(ep.flush());
        let counted = fabric().host_counters(here) - before;
        assert!(
            (counted.write_bytes, counted.read_bytes) == (SIZE as u64, SIZE as u64)
                && counted.send_bytes < 4096,
            "{counted:?}"
        );
        link.meet();
    }
    for bytes in [host.to_vec(), gpu.to_vec()] {
        expect_bytes(&bytes, &layout(here, content(there, true), content(there, false)));
    }
    assert_eq!(fabric().host_counters(here).dmabuf_registrations > 0, !fabric().config().gpu_by_address);
    part(link, ep);
}

#[test]
fn nixls_settings_stay_zero_copy_for_host_and_gpu_memory() {
    let settings = [
        ("UCX_RNDV_THRESH", "inf"),
        ("UCX_ADDRESS_VERSION", "v2"),
        ("UCX_MAX_RMA_RAILS", "2"),
        ("UCX_PROTO_INFO", "y"),
    ];
    let setup = settings
        .into_iter()
        .fold(mock_gpu::enable(Setup::new().free_running()), |setup, (name, value)| setup.set(name, value));
    for by_address in [false, true] {
        let setup = setup.clone().fabric(|config| config.gpu_by_address = by_address);
        let output = setup.output(|| both_sides(Process::on(1), transfer_like_nixl));
        for heading in ["remote memory write", "remote memory read"] {
            for memory in ["host memory", "cuda"] {
                let tables = output
                    .split("ucp_context")
                    .filter(|table| table.contains(heading) && table.contains(memory));
                let zero_copy =
                    |line: &str| ["..inf", "zero-copy", "srd/efa_"].iter().all(|word| line.contains(word));
                assert!(
                    tables.flat_map(str::lines).any(zero_copy),
                    "no zero-copy {heading} of {memory}:\n{output}"
                );
            }
        }
    }
}

#[test]
fn memory_that_cannot_be_registered_is_staged_through_the_host() {
    // The mock copies with the CPU only, which those pipelines cannot work with.
    mock_gpu::enable(Setup::hosts(2)).set("UCX_PROTOS", "^*mtype*").run(|| {
        both_sides(Process::on(1), |link| {
            mock_gpu::load();
            let [source, sink] =
                [this_host() as u64, 2].map(|seed| mock_gpu::unregistrable(&pattern(seed, SIZE)));
            let app = App::new();
            let ep = app.pair(link, ErrorMode::None);
            [app.tag_recv(sink.all(), 1, !0), ep.tag_send(source.all(), 1)].into_iter().for_each(complete);
            expect_bytes(&sink.to_vec(), &pattern(1 - this_host() as u64, SIZE));
            part(link, ep);
            let counted = fabric().host_counters(this_host());
            assert!(counted.rdma_bytes() == 0 && counted.send_bytes >= SIZE as u64, "{counted:?}");
        });
    });
}
