//! What must happen, kept as plainly as possible.

use std::collections::{BTreeMap, BTreeSet, VecDeque};

use fastrand::Rng;

use super::memory::{Memory, pattern};
use super::totals::Totals;
use crate::proto::{EndpointId, Error, Prior, Status, Token};

/// Names one life of a node.
pub type Life = usize;

/// What an application asks of an endpoint.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Operation {
    /// The endpoint's message with this index.
    Short(u32),
    Packed(u32),
    ZeroCopy(u32),
    Footed(u32),
    Split(u32),
    Put,
    PutPacked,
    PutZeroCopy,
    PutBadKey,
    Scatter,
    GetPacked,
    GetZeroCopy,
    /// Adds 1 to the word that the peer has for the endpoint.
    Add,
    FetchAdd,
    AddBadKey,
    Check,
    Flush,
    Cancel,
}

pub struct Endpoint {
    pub owner: Life,
    pub peer: Life,
    /// None once destroyed.
    pub id: Option<EndpointId>,
    /// For each message so far, whether it may go missing while later ones arrive.
    pub messages: Vec<Fate>,
    /// The index after the last one delivered.
    pub delivered: usize,
    pub pending: VecDeque<(Token, Operation)>,
    /// It has been cancelled or destroyed, so its zero-copy messages need not arrive.
    pub gave_up: bool,
    /// It has been given a reason to fail.
    pub doomed: bool,
    /// A zero-copy message is missing since its queue pair stopped, so it has to fail or be given up.
    pub owes_failure: bool,
    pub failed: bool,
    /// Its operations whose completion has not fired.
    pub open: BTreeSet<Token>,
    /// Those of them that a fence has been put behind.
    pub fenced: BTreeSet<Token>,
    /// Its pending requests that a fence has been put behind.
    pub fence_after: BTreeSet<Token>,
    /// The remote blocks of its puts since the last flush.
    pub unflushed: Vec<u64>,
    /// How many additions it has started.
    pub additions: u64,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Fate {
    Unsent,
    Copied,
    ZeroCopy,
}

/// An operation whose completion has not fired.
pub struct Open {
    pub endpoint: usize,
    pub operation: Operation,
    /// The host's blocks that the device may touch until then.
    pub local: Vec<u64>,
    /// Blocks that must hold their pattern if it succeeds.
    pub expected: Vec<u64>,
    /// Operations that must have ended before it.
    pub after: BTreeSet<Token>,
    /// The value that it has yet to fetch.
    pub prior: Option<u64>,
}

pub struct Model {
    pub rng: Rng,
    pub endpoints: Vec<Endpoint>,
    pub open: BTreeMap<Token, Open>,
    pub memory: Memory,
    /// Lives that a fault has come between, lower first.
    disturbed: BTreeSet<(Life, Life)>,
    /// Lives that have ended, or whose queue pair has stopped.
    pub stricken: BTreeSet<Life>,
    pub totals: Totals,
    next_name: usize,
}

/// A message names its endpoint and index, and has a length that follows from them.
pub fn message(endpoint: usize, index: u32) -> (u8, Vec<u8>) {
    let mut rng = Rng::with_seed((endpoint as u64) << 32 | u64::from(index));
    let length = if rng.bool() { rng.usize(0..=24) } else { rng.usize(0..=200) };
    (rng.u8(..32), [&(endpoint as u32).to_le_bytes()[..], &index.to_le_bytes(), &pattern(length)].concat())
}

impl Model {
    pub fn new(seed: u64) -> Self {
        Self {
            rng: Rng::with_seed(seed),
            endpoints: Vec::new(),
            open: BTreeMap::new(),
            memory: Memory::new(),
            disturbed: BTreeSet::new(),
            stricken: BTreeSet::new(),
            totals: Totals::default(),
            next_name: 0,
        }
    }

    pub fn token(&mut self) -> Token {
        self.next_name += 1;
        Token::new(self.next_name).unwrap()
    }

    /// The index of a new message of the endpoint.
    pub fn next_message(&mut self, name: usize) -> u32 {
        self.endpoints[name].messages.push(Fate::Unsent);
        self.endpoints[name].messages.len() as u32 - 1
    }

    pub fn one_in(&mut self, chances: u32) -> bool {
        self.rng.u32(..chances) == 0
    }

    pub fn disturb(&mut self, a: Life, b: Life) {
        self.disturbed.insert((a.min(b), a.max(b)));
    }

    pub fn is_disturbed(&self, endpoint: usize) -> bool {
        let Endpoint { owner, peer, .. } = self.endpoints[endpoint];
        self.disturbed.contains(&(owner.min(peer), owner.max(peer)))
            || [owner, peer].iter().any(|life| self.stricken.contains(life))
    }

    /// A message has reached the handler of `receiver`.
    pub fn deliver(&mut self, receiver: Life, id: u8, bytes: &[u8]) {
        let word = |at: usize| u32::from_le_bytes(bytes[at..at + 4].try_into().unwrap());
        let (name, index) = (word(0) as usize, word(4));
        assert_eq!((id, bytes.to_vec()), message(name, index), "a message is corrupt");
        let endpoint = &mut self.endpoints[name];
        assert_eq!(endpoint.peer, receiver, "a message reached another owner of its queue pair number");
        assert!(
            index as usize >= endpoint.delivered,
            "message {index} of endpoint {name} came twice or late"
        );
        assert_ne!(endpoint.messages[index as usize], Fate::Unsent, "a refused message was sent");
        // The receiver may see that before the sender's host is told.
        endpoint.owes_failure |= self.stricken.contains(&endpoint.owner)
            && !endpoint.doomed
            && endpoint.messages[endpoint.delivered..index as usize].contains(&Fate::ZeroCopy);
        endpoint.assert_may_skip(index as usize);
        endpoint.delivered = index as usize + 1;
        self.totals.count("messages delivered");
    }

    /// An atomic operation's value has arrived. Its place is its token.
    pub fn store(&mut self, prior: Prior) {
        let open = self.open.get_mut(&prior.place).expect("a value was stored after its completion");
        assert_eq!(
            open.prior.take(),
            Some(prior.value),
            "an atomic operation was lost, repeated or overtaken"
        );
        self.totals.count("atomics fetched");
    }

    /// A completion has fired. Returns its endpoint.
    pub fn complete(&mut self, token: Token, status: Status) -> usize {
        let open = self.open.remove(&token).expect("a completion fired twice");
        assert!(
            open.after.iter().all(|earlier| !self.open.contains_key(earlier)),
            "a flush overtook an operation"
        );
        let disturbed = self.is_disturbed(open.endpoint);
        let endpoint = &mut self.endpoints[open.endpoint];
        endpoint.open.remove(&token);
        match status {
            Ok(()) => {
                assert_ne!(open.operation, Operation::PutBadKey);
                assert_eq!(open.prior, None, "an atomic operation completed before its value was stored");
                self.assert_landed(&open.expected);
            }
            Err(Error::Canceled) => assert!(endpoint.gave_up, "{:?} was cancelled unasked", open.operation),
            Err(error) => {
                assert!(disturbed || endpoint.doomed, "{:?} ended in {error:?} for no reason", open.operation)
            }
        }
        for block in open.local {
            self.memory.remove(block);
        }
        self.totals.count("completions fired");
        open.endpoint
    }

    /// Checks that RDMA has filled `blocks`, and frees them.
    pub fn assert_landed(&mut self, blocks: &[u64]) {
        for block in blocks {
            let bytes = self.memory.remove(*block).unwrap();
            assert_eq!(bytes, pattern(bytes.len()), "an RDMA completed before its data had landed");
            self.totals.count("RDMAs checked");
        }
    }

    pub fn fail(&mut self, name: usize) {
        assert!(
            self.is_disturbed(name) || self.endpoints[name].doomed,
            "endpoint {name} failed for no reason"
        );
        let endpoint = &mut self.endpoints[name];
        assert!(endpoint.id.is_some() && !endpoint.failed, "an error callback came twice or after destroy");
        (endpoint.failed, endpoint.gave_up) = (true, true);
        self.totals.count("endpoints failed");
    }
}

impl Endpoint {
    /// Checks that no message from the last delivered up to `end` had to arrive.
    pub fn assert_may_skip(&self, end: usize) {
        for (index, fate) in self.messages.iter().enumerate().take(end).skip(self.delivered) {
            let has_reason = self.gave_up || self.doomed || self.owes_failure;
            let excused = *fate == Fate::Unsent || (*fate == Fate::ZeroCopy && has_reason);
            assert!(
                excused,
                "message {index} from life {} to {} was lost or overtaken",
                self.owner, self.peer
            );
        }
    }
}
