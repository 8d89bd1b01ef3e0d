//! A connection's packet numbers, and its counts of requests that have not ended.

use crate::proto::request::Track;
use crate::proto::wire::{HALF_WINDOW, Header};

#[derive(Default)]
pub struct Window {
    /// The header of the next packet. Its generation is 0 until the peer has accepted.
    next: Header,
    /// Requests in the device or in the backlog, by track.
    outstanding: [u16; 3],
}

impl Window {
    #[inline(always)]
    pub fn starts_half(&self) -> bool {
        self.next.sequence().is_multiple_of(HALF_WINDOW)
    }

    /// Entering a half of the window needs the one before last to have completed.
    pub fn is_open(&self) -> bool {
        !self.starts_half() || self.count(self.next_track()) == 0
    }

    #[inline(always)]
    fn next_track(&self) -> Track {
        if self.next.sequence() & HALF_WINDOW == 0 { Track::Even } else { Track::Odd }
    }

    /// Takes the next packet number. That packet must be delivered, or a `Noop` in its place.
    #[inline(always)]
    pub fn number(&mut self) -> (Header, Track) {
        let (header, track) = (self.next, self.next_track());
        self.next = header.next();
        self.start(track);
        (header, track)
    }

    /// Takes back the number of `header`, which must be the last one taken.
    pub fn unnumber(&mut self, header: Header) {
        debug_assert!(self.is_last(header));
        self.next = header;
    }

    pub fn is_last(&self, header: Header) -> bool {
        header.next() == self.next
    }

    /// Whether the packet after the next one would start a half.
    pub fn is_at_end_of_half(&self) -> bool {
        self.next.next().sequence().is_multiple_of(HALF_WINDOW)
    }

    /// Whether some packet has completed.
    pub fn has_moved(&self) -> bool {
        self.next.sequence() as usize != self.packets()
    }

    pub fn generation(&self) -> u16 {
        self.next.generation()
    }

    pub fn set_generation(&mut self, generation: u16) {
        self.next = self.next.with_generation(generation);
    }

    #[inline(always)]
    pub fn start(&mut self, track: Track) {
        self.outstanding[track as usize] += 1;
    }

    #[inline(always)]
    pub fn end(&mut self, track: Track) {
        self.outstanding[track as usize] -= 1;
    }

    pub fn count(&self, track: Track) -> usize {
        self.outstanding[track as usize].into()
    }

    pub fn packets(&self) -> usize {
        self.count(Track::Even) + self.count(Track::Odd)
    }

    pub fn requests(&self) -> usize {
        self.packets() + self.count(Track::Rdma)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn one_straggler_stops_the_window_a_half_after_its_own() {
        let mut window = Window::default();
        let (_, straggler) = window.number();
        let sent =
            std::iter::from_fn(|| window.is_open().then(|| window.number()).map(|it| window.end(it.1)));
        assert_eq!(sent.take(5000).count(), 2 * HALF_WINDOW as usize - 1);
        window.end(straggler);
        assert!(window.is_open());
    }
}
