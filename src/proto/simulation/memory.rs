//! The registered memory of all hosts, in blocks that exist only while the device may touch them.

use std::collections::BTreeMap;

/// The key of memory that the host or its peer has registered.
pub const USER_KEY: u32 = 2;
pub const BAD_KEY: u32 = 3;

/// The blocks of one side are laid end to end, so that consecutive transfers continue each other.
#[derive(Clone, Copy)]
pub enum Side {
    Local,
    Remote,
}

/// What a block of this length holds once it has been filled.
pub fn pattern(length: usize) -> Vec<u8> {
    (0..length).map(|index| (index * 7 + length) as u8 | 1).collect()
}

pub struct Memory {
    blocks: BTreeMap<u64, Vec<u8>>,
    ends: [u64; 2],
}

impl Memory {
    pub fn new() -> Self {
        Self { blocks: BTreeMap::new(), ends: [1 << 40, 1 << 41] }
    }

    pub fn add(&mut self, side: Side, bytes: Vec<u8>) -> u64 {
        let address = self.ends[side as usize];
        self.ends[side as usize] += bytes.len() as u64;
        self.blocks.insert(address, bytes);
        address
    }

    pub fn remove(&mut self, address: u64) -> Option<Vec<u8>> {
        self.blocks.remove(&address)
    }

    pub fn mark(&self) -> [u64; 2] {
        self.ends
    }

    /// Removes the blocks added since `mark`.
    pub fn roll_back(&mut self, mark: [u64; 2]) {
        for (start, end) in mark.into_iter().zip(std::mem::replace(&mut self.ends, mark)) {
            while let Some((&address, _)) = self.blocks.range(start..end).next() {
                self.blocks.remove(&address);
            }
        }
    }

    /// The bytes of the whole blocks that make up a range, if all are there.
    pub fn read(&self, address: u64, length: usize) -> Option<Vec<u8>> {
        let blocks = self.blocks.range(address..address + length as u64);
        Some(blocks.flat_map(|(_, bytes)| bytes).copied().collect()).filter(|it: &Vec<_>| it.len() == length)
    }

    pub fn write(&mut self, address: u64, bytes: &[u8]) -> Option<()> {
        self.read(address, bytes.len())?;
        for (start, block) in self.blocks.range_mut(address..address + bytes.len() as u64) {
            let length = block.len();
            block.copy_from_slice(&bytes[(start - address) as usize..][..length]);
        }
        Some(())
    }
}
