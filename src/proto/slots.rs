//! The send queue's credits. Each is a slot, whose index is the request id of its entry.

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
    next_free: Slot,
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
            (1..=depth).map(|next_free| Item { entry: E::default(), usage: Use::Free, next_free }).collect();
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
        self.take_for(Use::Request(request))
    }

    /// The same for a reply, whose entry is not kept.
    pub fn take_for_reply(&mut self) -> Slot {
        self.replies += 1;
        self.take_for(Use::Reply).0
    }

    #[inline(always)]
    fn take_for(&mut self, usage: Use) -> (Slot, &mut E) {
        // The last free slot leads past the end, so taking one too many fails here.
        let slot = self.first_free;
        let item = &mut self.items[usize::from(slot)];
        debug_assert!(matches!(item.usage, Use::Free));
        self.first_free = item.next_free;
        self.free -= 1;
        item.usage = usage;
        (slot, &mut item.entry)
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
        (item.usage, item.next_free) = (Use::Free, std::mem::replace(&mut self.first_free, slot));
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
        (item.usage, item.next_free) = (Use::Free, self.first_free);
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
        let next = |&slot: &Slot| self.items.get(usize::from(slot)).map(|item| item.next_free);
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
