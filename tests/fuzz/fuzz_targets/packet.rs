//! Any immediate and payload is refused, or parses to what its sender could have written.
#![no_main]

use libfuzzer_sys::fuzz_target;
use uct_srd::proto::atomic::{Answer, Atomic, MAX_UNANSWERED};
use uct_srd::proto::wire::{self, Header, INTRODUCTION_LEN, Introduction, MESSAGE_IDS, PART_HEADER_LEN};

fuzz_target!(|bytes: &[u8]| {
    let Some((immediate, mut payload)) = bytes.split_first_chunk() else { return };
    let header = Header(u32::from_le_bytes(*immediate));
    if let Some(kind) = header.kind() {
        // The later kinds have no message id, and use its bits.
        let id = if (kind as u8) < wire::Kind::Bundle as u8 { header.id() } else { 0 };
        assert_eq!(header.with(kind, id).with_generation(header.generation()), header);
    }
    assert_eq!(header.next().distance_from(header), 1);
    assert!(header.named_generation().is_none_or(|generation| Header::GENERATIONS.contains(&generation)));

    if let Some((introduction, rest)) = Introduction::parse(payload) {
        assert_eq!(introduction.emit(), payload[..INTRODUCTION_LEN]);
        payload = rest;
    }
    check_atomics(payload);
    check_parts(payload);
    check_footer(payload, header.id().into());
});

fn check_atomics(payload: &[u8]) {
    if let Some((atomic, fetches)) = Atomic::parse(payload) {
        // The last byte is reserved.
        assert_eq!(atomic.emit(fetches)[..payload.len() - 1], payload[..payload.len() - 1]);
    }
    if let Some((answer, to)) = Answer::parse(payload) {
        assert!((1..=MAX_UNANSWERED).contains(&answer.count.into()));
        assert_eq!(Answer::parse(&answer.emit(to)), Some((answer, to)));
    }
}

/// The parts follow each other without overlap, and those of a whole bundle fill it.
fn check_parts(bundle: &[u8]) {
    let mut end = 0;
    let is_whole = wire::parts(
        bundle.len(),
        |offset| wire::parse_part(bundle, offset),
        |id, place| {
            assert!(id < MESSAGE_IDS && place.start == end + PART_HEADER_LEN && place.end <= bundle.len());
            end = place.end.next_multiple_of(8);
        },
    );
    assert_eq!(is_whole, end >= bundle.len());
}

/// The message is the rest and then the footer, however much `room` the buffer has after the packet.
fn check_footer(packet: &[u8], room: usize) {
    let expected = packet.split_first_chunk().and_then(|(size, after)| {
        let footer = after.get(..u16::from_le_bytes(*size).into())?;
        Some([packet.get(wire::footer_len(footer.len())..)?, footer].concat())
    });
    let mut buffer = [packet, &vec![0xa5; room]].concat();
    let message = wire::restore_footer(&mut buffer, packet.len());
    assert_eq!(message.map(|place| &buffer[place]), expected.as_deref());
}
