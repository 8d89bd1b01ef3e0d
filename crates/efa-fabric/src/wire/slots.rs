//! A table whose lowest free row is taken first, which keeps most of its pages untouched.

use std::sync::atomic::{Ordering::SeqCst, compiler_fence};

use zerocopy::FromBytes;

/// A process's slot plus one. Zero marks a free row.
pub type Owner = u32;

pub trait Row: Copy + FromBytes {
    fn owner(&self) -> Owner;
    fn disown(&mut self);
}

#[derive(FromBytes)]
#[repr(C)]
pub struct Marks {
    /// No row from here on is in use.
    end: u32,
    /// No row before this is free.
    first_free: u32,
}

pub struct Slots<'a, T> {
    pub(super) marks: &'a mut Marks,
    pub(super) rows: &'a mut [T],
}

impl<'a, T: Row> Slots<'a, T> {
    pub fn get(self, slot: usize) -> Option<&'a mut T> {
        self.rows.get_mut(slot).filter(|row| row.owner() != 0)
    }

    pub fn live(self) -> impl Iterator<Item = (usize, &'a mut T)> {
        self.rows[..self.marks.end as usize].iter_mut().enumerate().filter(|(_, row)| row.owner() != 0)
    }

    pub fn first_free(&mut self) -> Option<usize> {
        let slot =
            (self.marks.first_free as usize..self.rows.len()).find(|&slot| self.rows[slot].owner() == 0)?;
        self.marks.first_free = slot as u32;
        Some(slot)
    }

    pub fn put(&mut self, slot: usize, row: T) {
        self.marks.end = self.marks.end.max(slot as u32 + 1);
        // If this process is killed here, the row must already be within reach of `remove_owner`.
        compiler_fence(SeqCst);
        self.rows[slot] = row;
    }

    pub fn insert(&mut self, row: T) -> Option<usize> {
        self.first_free().inspect(|&slot| self.put(slot, row))
    }

    pub fn remove(&mut self, slot: usize) {
        self.marks.first_free = self.marks.first_free.min(slot as u32);
        self.rows[slot].disown();
    }

    /// Returns the number of rows that remain.
    pub(super) fn remove_owner(self, owner: Owner) -> u64 {
        self.marks.first_free = 0;
        let mut remaining = 0;
        for (_, row) in self.live() {
            if row.owner() == owner { row.disown() } else { remaining += 1 }
        }
        remaining
    }
}
