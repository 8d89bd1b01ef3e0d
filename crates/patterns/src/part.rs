//! What one host does in a pattern.

use anyhow::{Result, ensure};
use ucx_client::Buffer;

use crate::{
    pattern::{Kind, Pattern, Role},
    port::{Port, Style, Transfer},
};

/// Most operations in one turn.
const TURN_CALLS: usize = 16;
/// Bytes in the answer to a window.
const ANSWER: usize = 4;

#[derive(Clone, Copy)]
enum Step {
    Send(Transfer, Style),
    Receive(Transfer),
    Put(Transfer),
    Get(Transfer),
    Flush(usize),
    /// Makes progress until every operation has ended.
    Wait,
}

/// One host's steps, and how far it has come.
pub struct Part {
    pattern: Pattern,
    role: Role,
    memory: Buffer,
    steps: Vec<Step>,
    next: usize,
    laps_left: usize,
}

impl Part {
    /// A part that has nothing to do yet.
    ///
    /// # Panics
    /// If `memory` is smaller than [`Pattern::memory`].
    pub fn new(pattern: Pattern, role: Role, memory: &Buffer) -> Self {
        assert!(memory.size() >= pattern.memory(role), "the memory is too small for the pattern");
        Self { pattern, role, memory: memory.clone(), steps: Vec::new(), next: 0, laps_left: 0 }
    }

    /// Begins laps to be timed. As in OSU's benchmarks, the messages to a peer share one buffer.
    pub fn begin(&mut self, laps: usize) {
        let shared = matches!(self.pattern.kind, Kind::Send(_));
        self.plan(&if shared { vec![0] } else { self.pattern.places() }, laps);
    }

    /// Begins one lap that moves fresh data, each operation its own. All hosts take the same seed,
    /// and make this call before any of them takes a turn.
    pub fn begin_check(&mut self, seed: u64) {
        for (partner, peer) in self.pattern.peers_of(self.role).enumerate() {
            let mut bytes = vec![0; self.pattern.area()];
            fastrand::Rng::with_seed(seed << 32 | peer as u64).fill(&mut bytes);
            self.memory.write(self.source(partner), &bytes);
            bytes.iter_mut().for_each(|byte| *byte = !*byte);
            self.memory.write(self.sink(partner), &bytes);
        }
        self.plan(&self.pattern.places(), 1);
    }

    /// Compares every byte that this host got, once all hosts have finished the lap of a check.
    pub fn verify(&self) -> Result<()> {
        let Pattern { kind, size, .. } = self.pattern;
        if kind != Kind::PingPong && (kind == Kind::Get) != (self.role == Role::Leader) {
            return Ok(());
        }
        for (partner, peer) in self.pattern.peers_of(self.role).enumerate() {
            for place in self.pattern.places() {
                let bytes = |area| self.memory.read(area + place..area + place + size);
                let same = bytes(self.source(partner)) == bytes(self.sink(partner));
                ensure!(same, "the {size} bytes at offset {place} of peer {peer} arrived wrong");
            }
        }
        Ok(())
    }

    fn source(&self, partner: usize) -> usize {
        partner * self.pattern.share()
    }

    fn sink(&self, partner: usize) -> usize {
        self.source(partner) + self.pattern.area()
    }

    fn plan(&mut self, places: &[usize], laps: usize) {
        let Pattern { kind, size, window, .. } = self.pattern;
        let (peers, area) = (self.pattern.peers_of(self.role), self.pattern.area());
        let transfer = |partner: usize, local: usize, remote, len| Transfer {
            partner,
            tag: (peers.start + partner) as u64,
            local: self.memory.as_ptr().wrapping_add(self.source(partner) + local),
            remote,
            len,
        };
        let outgoing = |(partner, place)| transfer(partner, place, area + place, size);
        let incoming = |(partner, place)| transfer(partner, area + place, place, size);
        let answer = |partner| transfer(partner, 2 * area, 0, ANSWER);
        let partners = || 0..peers.len();
        let operations =
            places.iter().cycle().take(window).flat_map(|&place| partners().map(move |to| (to, place)));

        let mut steps = Vec::new();
        match (kind, self.role) {
            (Kind::PingPong, role) => {
                for partner in partners() {
                    let ping = Step::Send(outgoing((partner, 0)), Style::Blocking);
                    let pong = Step::Receive(incoming((partner, 0)));
                    let [first, second] = if role == Role::Leader { [ping, pong] } else { [pong, ping] };
                    steps.extend([first, Step::Wait, second, Step::Wait]);
                }
            }
            (Kind::Send(style), Role::Leader) => {
                for operation in operations {
                    steps.push(Step::Send(outgoing(operation), style));
                    steps.extend((style == Style::Blocking).then_some(Step::Wait));
                }
                steps.push(Step::Wait);
                steps.extend(partners().map(answer).map(Step::Receive).chain([Step::Wait]));
            }
            (Kind::Send(_), Role::Peer(_)) => {
                steps.extend(operations.map(incoming).map(Step::Receive));
                steps.extend([Step::Wait, Step::Send(answer(0), Style::Blocking), Step::Wait]);
            }
            (Kind::Put | Kind::Get, Role::Leader) => {
                let put = kind == Kind::Put;
                steps.extend(
                    operations.map(|at| if put { Step::Put(outgoing(at)) } else { Step::Get(incoming(at)) }),
                );
                steps.extend(partners().map(Step::Flush).chain([Step::Wait]));
            }
            (Kind::Put | Kind::Get, Role::Peer(_)) => {}
        }
        self.laps_left = if steps.is_empty() { 0 } else { laps };
        (self.steps, self.next) = (steps, 0);
    }

    /// Laps that are not finished. The target of puts and gets has none.
    #[inline]
    pub fn laps_left(&self) -> usize {
        self.laps_left
    }

    /// Starts a few operations, or else polls once. Returns whether anything happened. A turn ends
    /// with its lap. A host that has finished goes on taking turns while others have not.
    #[inline]
    pub fn turn(&mut self, port: &mut impl Port) -> bool {
        let (first, mut calls) = (self.next, 0);
        while self.laps_left > 0 && calls < TURN_CALLS {
            let step = &self.steps[self.next];
            let done = match step {
                Step::Send(transfer, style) => port.send(transfer, *style),
                Step::Receive(transfer) => port.receive(transfer),
                Step::Put(transfer) => port.put(transfer),
                Step::Get(transfer) => port.get(transfer),
                Step::Flush(partner) => {
                    port.flush(*partner);
                    true
                }
                Step::Wait => port.is_idle(),
            };
            if !done {
                break;
            }
            calls += usize::from(!matches!(step, Step::Wait));
            self.next += 1;
            if self.next == self.steps.len() {
                (self.next, self.laps_left) = (0, self.laps_left - 1);
                return true;
            }
        }
        self.next != first || port.progress() > 0
    }
}

#[cfg(test)]
mod tests {
    use std::{cell::RefCell, collections::VecDeque, ptr};

    use super::*;

    /// Hosts that copy at once. A message waits, by value, for its receive.
    struct Wire {
        memories: Vec<Buffer>,
        mail: RefCell<Vec<Mailbox>>,
    }

    /// The tag and bytes of each message to one host.
    type Mailbox = VecDeque<(u64, Vec<u8>)>;

    struct Fake<'a> {
        wire: &'a Wire,
        host: usize,
        /// Moves this many bytes too few.
        loss: usize,
    }

    impl Fake<'_> {
        fn other(&self, transfer: &Transfer) -> usize {
            if self.host == 0 { transfer.partner + 1 } else { 0 }
        }

        fn read(&self, transfer: &Transfer) -> Vec<u8> {
            let start = transfer.local as usize - self.wire.memories[self.host].as_ptr() as usize;
            self.wire.memories[self.host].read(start..start + transfer.len)
        }

        fn write(&self, transfer: &Transfer, bytes: &[u8]) {
            // SAFETY: a part's transfers lie in its memory, and `bytes` has the transfer's length.
            unsafe { ptr::copy(bytes.as_ptr(), transfer.local, transfer.len - self.loss) };
        }
    }

    impl Port for Fake<'_> {
        fn send(&mut self, transfer: &Transfer, _: Style) -> bool {
            self.wire.mail.borrow_mut()[self.other(transfer)].push_back((transfer.tag, self.read(transfer)));
            true
        }

        fn receive(&mut self, transfer: &Transfer) -> bool {
            let mail = &mut self.wire.mail.borrow_mut()[self.host];
            let found = mail.iter().position(|(tag, _)| *tag == transfer.tag).and_then(|at| mail.remove(at));
            found.map(|(_, bytes)| self.write(transfer, &bytes)).is_some()
        }

        fn put(&mut self, transfer: &Transfer) -> bool {
            self.wire.memories[self.other(transfer)]
                .write(transfer.remote, &self.read(transfer)[self.loss..]);
            true
        }

        fn get(&mut self, transfer: &Transfer) -> bool {
            let remote = transfer.remote..transfer.remote + transfer.len;
            self.write(transfer, &self.wire.memories[self.other(transfer)].read(remote));
            true
        }

        fn flush(&mut self, _: usize) {}

        fn progress(&mut self) -> usize {
            0
        }

        fn is_idle(&self) -> bool {
            true
        }

        fn health(&self) -> Result<()> {
            Ok(())
        }
    }

    fn check(pattern: Pattern, loss: usize) -> Result<()> {
        let roles = Vec::from_iter([Role::Leader].into_iter().chain((0..pattern.peers).map(Role::Peer)));
        let memories = Vec::from_iter(roles.iter().map(|&role| Buffer::new(pattern.memory(role))));
        let mut parts = Vec::from_iter(roles.iter().zip(&memories).map(|(&r, m)| Part::new(pattern, r, m)));
        let wire = Wire { memories, mail: RefCell::new(vec![VecDeque::new(); roles.len()]) };
        parts.iter_mut().for_each(|part| part.begin_check(7));
        while parts.iter().any(|part| part.laps_left() > 0) {
            let turns = parts.iter_mut().enumerate();
            let moved = turns.map(|(host, part)| part.turn(&mut Fake { wire: &wire, host, loss }));
            assert!(moved.filter(|&moved| moved).count() > 0, "{pattern} is stuck");
        }
        assert!(wire.mail.borrow().iter().all(VecDeque::is_empty), "{pattern} left a message");
        parts.iter().try_for_each(Part::verify)
    }

    #[test]
    fn every_pattern_ends_and_its_check_sees_one_lost_byte() {
        let sends = [Style::Blocking, Style::Hinted].map(Kind::Send);
        for kind in [Kind::PingPong, Kind::Put, Kind::Get].into_iter().chain(sends) {
            for (peers, scattered) in [(1, false), (3, matches!(kind, Kind::Put | Kind::Get))] {
                let pattern = Pattern { kind, size: 100, window: 37, peers, scattered };
                check(pattern, 0).unwrap();
                assert!(check(pattern, 1).is_err(), "{pattern}");
            }
        }
    }

    #[test]
    fn scattered_places_never_touch() {
        let mut places = Pattern { scattered: true, ..Pattern::new(Kind::Put, 8, 64) }.places();
        assert!(!places.is_sorted());
        places.sort_unstable();
        assert!(places.windows(2).all(|pair| pair[1] - pair[0] > 8));
    }
}
