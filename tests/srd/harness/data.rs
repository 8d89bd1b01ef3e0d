//! Bytes that can be checked.

use super::Buffer;

/// Bytes that depend on `key`, of which a shorter run is a prefix.
pub fn pattern(key: u64, len: usize) -> Vec<u8> {
    let mut bytes = vec![0; len.next_multiple_of(8)];
    fastrand::Rng::with_seed(key ^ super::seed() << 32).fill(&mut bytes);
    bytes.truncate(len);
    bytes
}

pub fn patterned(key: u64, len: usize) -> Buffer {
    Buffer::from_bytes(&pattern(key, len))
}

#[track_caller]
pub fn expect_bytes(actual: &[u8], expected: &[u8]) {
    assert_eq!(actual.len(), expected.len(), "wrong length");
    if actual != expected {
        let first = actual.iter().zip(expected).position(|(a, b)| a != b).unwrap();
        panic!("byte {first} of {} is {:#x}, not {:#x}", actual.len(), actual[first], expected[first]);
    }
}

/// Every length up to a little past the widest inline size, then those around each power of two.
pub fn lengths_up_to(max: usize) -> Vec<usize> {
    let powers = (7..31).flat_map(|bit| [(1 << bit) - 1, 1 << bit, (1 << bit) + 1]);
    (0..=96).chain(powers).filter(|&len| len + 1 < max).chain([max - 1, max]).collect()
}
