//! The engine on rings in ordinary memory, with the test in the device's place.

use efa_io::wqe::{Destination, Narrow, Wide};

use super::*;

const DEPTH: usize = 4;
const COMPLETIONS: usize = 64;
const UNRUNG: u32 = u32::MAX;

struct Memory {
    send: [u64; 16 * DEPTH],
    receive: [u64; 2 * DEPTH],
    completions: [[u64; 4]; COMPLETIONS],
    /// Of the send, receive and completion queue.
    doorbells: [u32; 3],
}

struct Bench<E> {
    engine: Direct<E, ()>,
    memory: *mut Memory,
}

impl<E: Wqe> Bench<E> {
    fn new(max_batch: u32) -> Self {
        let memory = Box::into_raw(Box::new(Memory {
            send: [u64::MAX; 16 * DEPTH],
            receive: [0; 2 * DEPTH],
            completions: [[0; 4]; COMPLETIONS],
            doorbells: [UNRUNG; 3],
        }));
        // SAFETY: the memory lives until the bench is dropped, and is only reached through `memory`.
        let engine = unsafe {
            let doorbells = (&raw mut (*memory).doorbells).cast::<u32>();
            let doorbell = |index| doorbells.add(index);
            let queue = |buffer: *mut u64, entry_size: usize, index| efadv_wq_attr {
                buffer: buffer.cast(),
                entry_size: entry_size as u32,
                num_entries: DEPTH as u32,
                doorbell: doorbell(index),
                max_batch,
                ..Default::default()
            };
            let cq = efadv_cq_attr {
                buffer: (&raw mut (*memory).completions).cast(),
                entry_size: 32,
                num_entries: COMPLETIONS as u32,
                doorbell: doorbell(2),
                ..Default::default()
            };
            let send = queue((&raw mut (*memory).send).cast(), size_of::<E>(), 0);
            let receive = queue((&raw mut (*memory).receive).cast(), 16, 1);
            Direct::new(
                &Description { send, receive, completions: cq, hint_writes: false, reports_senders: false },
                (),
            )
        };
        Self { engine: engine.unwrap(), memory }
    }

    fn memory(&mut self) -> &mut Memory {
        // SAFETY: the engine is idle while the bench is borrowed.
        unsafe { &mut *self.memory }
    }
}

impl<E> Drop for Bench<E> {
    fn drop(&mut self) {
        // SAFETY: `new` made it from a box, and only this frees it.
        drop(unsafe { Box::from_raw(self.memory) });
    }
}

fn entry<E: Wqe>(fill: u8) -> E {
    let mut entry = E::default();
    entry.set_inline_send(Destination::new(1, 2, 3), 4, &[fill; 80][..E::INLINE]).unwrap();
    entry
}

fn posts_whole_entries_with_the_phase_of_the_lap<E: Wqe>() {
    let mut bench = Bench::<E>::new(1);
    for count in 0..70_000usize {
        let entry = entry::<E>(count as u8);
        bench.engine.post(&entry, count as u16);
        let words = entry.as_ref().len();
        let written = &bench.memory().send[count % DEPTH * words..][..words];
        let phase = (count / DEPTH % 2) as u64;
        assert_eq!(written[0], entry.as_ref()[0] | count as u64 & 0xffff | phase << 24);
        assert_eq!(written[1..], entry.as_ref()[1..]);
        assert_eq!(bench.memory().doorbells[0], (count as u32 + 1) & 0xffff);
    }
}

#[test]
fn posts_standard_entries() {
    posts_whole_entries_with_the_phase_of_the_lap::<Narrow>();
}

#[test]
fn posts_wide_entries() {
    posts_whole_entries_with_the_phase_of_the_lap::<Wide>();
}

#[test]
fn a_batch_rings_at_the_limit_and_at_its_end() {
    let mut bench = Bench::<Narrow>::new(3);
    let rung: Vec<_> =
        (0..4).map(|id| (bench.engine.post_batched(&entry(0), id), bench.memory().doorbells[0])).collect();
    assert_eq!(rung, [(false, UNRUNG), (false, UNRUNG), (true, 3), (false, 3)]);
    assert!(bench.engine.ring());
    assert_eq!(bench.memory().doorbells[0], 4);
    assert!(!bench.engine.ring());
}

#[test]
fn receives_wrap_and_share_a_doorbell() {
    let mut bench = Bench::<Narrow>::new(1);
    for id in 0..5 {
        bench.engine.post_receive(rq::Descriptor { address: id.into(), req_id: id, length: 9, lkey_ctrl: 7 });
    }
    assert_eq!(bench.memory().doorbells[1], UNRUNG);
    bench.engine.ring_receives();
    assert_eq!(bench.memory().receive[..3], [4, 7 << 32 | 9 << 16 | 4, 1]);
    assert_eq!(bench.memory().doorbells[1], 5);
}

#[test]
fn takes_a_completion_only_in_the_phase_of_its_lap() {
    let mut bench = Bench::<Narrow>::new(1);
    for count in 0..5 * COMPLETIONS {
        assert_eq!(bench.engine.poll(), None);
        let phase = u8::from((count / COMPLETIONS).is_multiple_of(2));
        let completion = cq::Entry {
            req_id: count as u16,
            flags: cq::QUEUE_SEND | phase,
            immediate: 5,
            ..Default::default()
        };
        let words: [u64; 2] = transmute!(completion);
        bench.memory().completions[count % COMPLETIONS][..2].copy_from_slice(&words);
        assert_eq!(bench.engine.poll(), Some(completion));
    }
    assert_eq!(bench.memory().doorbells[2], 5 * COMPLETIONS as u32);
}

#[test]
fn arming_counts_events_modulo_four() {
    let mut bench = Bench::<Narrow>::new(1);
    bench.memory().completions[0][0] = u64::from(cq::FLAG_PHASE) << 24;
    assert!(bench.engine.poll().is_some());
    for (events, sequence) in [(0, 0), (1, 1), (2, 3), (1, 0)] {
        bench.engine.completions.arm(events);
        assert_eq!(bench.memory().doorbells[2], cq::DOORBELL_ARM | sequence << 29 | 1);
    }
}
