//! Any immediate and payload is refused, or parses to parts that lie inside it.
#![no_main]

use libfuzzer_sys::fuzz_target;
use uct_srd::proto::wire::{self, Header, INTRODUCTION_LEN, Introduction, MESSAGE_IDS};

fuzz_target!(|bytes: &[u8]| {
    let Some((immediate, mut payload)) = bytes.split_first_chunk() else { return };
    let header = Header(u32::from_le_bytes(*immediate));
    if let Some(kind) = header.kind() {
        assert_eq!(header.with(kind, header.id()).with_generation(header.generation()), header);
    }
    assert_eq!(header.next().distance_from(header), 1);
    assert!(header.accepted_generation().is_none_or(|generation| Header::GENERATIONS.contains(&generation)));

    if let Some((introduction, rest)) = Introduction::parse(payload) {
        assert_eq!(introduction.emit(), payload[..INTRODUCTION_LEN]);
        payload = rest;
    }
    let mut offset = 0;
    while let Some((id, place)) = wire::parse_part(payload, offset) {
        assert!(id < MESSAGE_IDS && place.start > offset && place.end <= payload.len());
        offset += wire::part_len(place.len());
    }
});
