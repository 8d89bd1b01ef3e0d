//! The send queue's credits. Each is a slot, whose index is the request id of its entry.

use efa_io::LKEY_MASK;

use super::request::Request;

/// Index of a slot.
pub(super) type Slot = u16;

/// What a slot is used for.
#[derive(Clone, Copy, Debug)]
enum Use {
    Free,
    /// A packet of the receiver, which knows the rest by the slot.
    Reply,
    Request(Request),
}

#[repr(C, align(16))]
struct Item<E> {
    /// The ring cannot be read, so a retry needs this copy.
    entry: E,
    usage: Use,
    /// The next free slot. While a request names the host's memory, [`LENT`] and the key of that.
    link: u32,
}

const LENT: u32 = 1 << 31;

/// Where the slots lie, for a thread that cannot borrow them but can have memory copied.
#[derive(Clone, Copy, Debug)]
pub(super) struct SlotView {
    depth: usize,
    /// The addresses of the count of free slots, and of the first slot's link.
    free: usize,
    first_link: usize,
    stride: usize,
}

impl SlotView {
    /// Whether a request names the host's memory by `key`. `copy` fills a buffer from an address, if it can.
    pub fn names(&self, key: u32, copy: impl Fn(usize, &mut [u8]) -> bool) -> bool {
        let mut free = [0; size_of::<usize>()];
        if !copy(self.free, &mut free) || usize::from_ne_bytes(free) == self.depth {
            return false;
        }
        let (mut bytes, wanted) = ([0; 16 << 10], LENT | key & LKEY_MASK);
        let per_copy = bytes.len() / self.stride;
        (0..self.depth).step_by(per_copy).any(|first| {
            let bytes = &mut bytes[..(per_copy.min(self.depth - first) - 1) * self.stride + size_of::<u32>()];
            copy(self.first_link + first * self.stride, bytes)
                && bytes
                    .chunks(self.stride)
                    .filter_map(<[u8]>::first_chunk)
                    .any(|link| u32::from_ne_bytes(*link) & (LENT | LKEY_MASK) == wanted)
        })
    }
}

/// What a completed entry was.
#[derive(Clone, Copy, Debug)]
pub(super) enum Owner {
    Receiver,
    Sender(Request),
}

pub(super) struct Slots<E> {
    items: Box<[Item<E>]>,
    first_free: Slot,
    free: usize,
    replies: usize,
}

impl<E: Default> Slots<E> {
    pub fn new(depth: u16) -> Self {
        let items =
            (1..=depth.into()).map(|link| Item { entry: E::default(), usage: Use::Free, link }).collect();
        Self { items, first_free: 0, free: depth.into(), replies: 0 }
    }

    #[inline(always)]
    pub fn depth(&self) -> usize {
        self.items.len()
    }

    #[inline(always)]
    pub fn free(&self) -> usize {
        self.free
    }

    /// Slots that hold a request of the sender.
    pub fn requests(&self) -> usize {
        self.depth() - self.free - self.replies
    }

    /// Fills a slot that the caller knows to be free, and returns it with the place for its entry.
    #[inline(always)]
    pub fn take(&mut self, request: Request) -> (Slot, &mut E) {
        let (slot, item) = self.take_for(Use::Request(request));
        (slot, &mut item.entry)
    }

    /// The same with [`Self::lend`], for a request whose entry is not kept.
    #[inline(always)]
    pub fn take_lent(&mut self, request: Request, key: u32) -> Slot {
        let (slot, item) = self.take_for(Use::Request(request));
        item.link = LENT | key;
        slot
    }

    /// The same for a reply, whose entry is not kept.
    pub fn take_for_reply(&mut self) -> Slot {
        self.replies += 1;
        self.take_for(Use::Reply).0
    }

    #[inline(always)]
    fn take_for(&mut self, usage: Use) -> (Slot, &mut Item<E>) {
        // The last free slot leads past the end, so taking one too many fails here.
        let slot = self.first_free;
        let item = &mut self.items[usize::from(slot)];
        debug_assert!(matches!(item.usage, Use::Free));
        self.first_free = item.link as Slot;
        self.free -= 1;
        item.usage = usage;
        (slot, item)
    }

    /// Notes that the request in `slot` names the host's memory by `key`.
    #[inline(always)]
    pub fn lend(&mut self, slot: Slot, key: u32) {
        self.items[usize::from(slot)].link = LENT | key;
    }

    /// It holds while the slots stay where they are.
    pub fn view(&self) -> SlotView {
        SlotView {
            depth: self.depth(),
            free: std::ptr::from_ref(&self.free).expose_provenance(),
            first_link: self.items.as_ptr().expose_provenance() + std::mem::offset_of!(Item<E>, link),
            stride: size_of::<Item<E>>(),
        }
    }

    /// The sender's request in `slot`, if there is one, and its entry.
    #[inline(always)]
    pub fn get(&mut self, slot: Slot) -> Option<(&mut Request, &mut E)> {
        match self.items.get_mut(usize::from(slot))? {
            Item { usage: Use::Request(request), entry, .. } => Some((request, entry)),
            _ => None,
        }
    }

    /// Frees the slot of a request, if `end` does all else that the request's end takes.
    #[inline(always)]
    pub fn release_if<T>(&mut self, slot: Slot, end: impl FnOnce(&Request) -> Option<T>) -> Option<T> {
        let item = self.items.get_mut(usize::from(slot))?;
        let Use::Request(request) = &item.usage else { return None };
        let result = end(request)?;
        (item.usage, item.link) = (Use::Free, std::mem::replace(&mut self.first_free, slot).into());
        self.free += 1;
        Some(result)
    }

    /// Frees a slot, unless it is free or does not exist. Its entry stays until it is taken again.
    #[inline(always)]
    pub fn release(&mut self, slot: Slot) -> Option<Owner> {
        let item = self.items.get_mut(usize::from(slot))?;
        let owner = match item.usage {
            Use::Free => return None,
            Use::Request(request) => Owner::Sender(request),
            Use::Reply => {
                self.replies -= 1;
                Owner::Receiver
            }
        };
        (item.usage, item.link) = (Use::Free, self.first_free.into());
        self.first_free = slot;
        self.free += 1;
        Some(owner)
    }

    pub fn in_use(&self) -> Vec<Slot> {
        (0..self.depth() as Slot)
            .filter(|&slot| !matches!(self.items[usize::from(slot)].usage, Use::Free))
            .collect()
    }

    #[inline(always)]
    pub fn entry(&self, slot: Slot) -> &E {
        &self.items[usize::from(slot)].entry
    }

    /// The sender's requests, after checking the counts.
    #[cfg(test)]
    pub fn checked_requests(&self) -> Vec<Request> {
        let next = |&slot: &Slot| self.items.get(usize::from(slot)).map(|item| item.link as Slot);
        assert_eq!(std::iter::successors(Some(self.first_free), next).count(), self.free + 1);
        let request =
            |item: &Item<E>| if let Use::Request(request) = item.usage { Some(request) } else { None };
        let requests: Vec<_> = self.items.iter().filter_map(request).collect();
        assert_eq!(requests.len(), self.requests());
        requests
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_slot_comes_back_once_and_is_the_next_to_be_taken() {
        let mut slots = Slots::<u8>::new(3);
        let taken = [slots.take_for_reply(), slots.take_for_reply()];
        assert_eq!((taken, slots.free(), slots.requests()), ([0, 1], 1, 0));
        assert!(matches!(slots.release(0), Some(Owner::Receiver)));
        assert!(slots.release(0).is_none() && slots.release(2).is_none() && slots.release(3).is_none());
        assert_eq!(slots.take_for_reply(), 0);
        assert!(slots.checked_requests().is_empty());
    }
}
