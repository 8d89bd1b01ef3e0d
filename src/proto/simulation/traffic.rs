//! What a simulated application does with its endpoints, in the way that UCP does it.

use std::collections::{BTreeSet, VecDeque};

use super::attempt::Attempt;
use super::model::{Endpoint, Fate, Model, Open, Operation};
use super::node::Node;
use crate::proto::{self, Core, Dispatched, EndpointId, Flushed, Host, Nic, Refusal, Token};

const MAX_ENDPOINTS: usize = 5;
const MAX_PENDING: usize = 60;

impl Node {
    pub fn endpoints(&self) -> Vec<usize> {
        self.core(|core| core.sender.endpoint_ids().into_iter().map(|id| core.context(id)).collect())
    }

    pub fn id(&self, name: usize) -> EndpointId {
        self.model().endpoints[name].id.unwrap()
    }

    /// Returns the new endpoint's name.
    pub fn connect(&self, peer: &Node) -> Option<usize> {
        if self.endpoints().len() >= MAX_ENDPOINTS.max(self.scenario.nodes) {
            return None;
        }
        let Ok(handle) = self.core(|core| core.shared.nic.resolve(peer.address.identity.gid)) else {
            self.model().totals.count("address handles refused");
            self.core(Core::probe_all);
            return None;
        };
        let mut model = self.model();
        let id = self.core(|core| core.create_endpoint(&peer.address, handle, model.endpoints.len()));
        model.totals.count("endpoints created");
        model.endpoints.push(Endpoint {
            owner: self.life,
            peer: peer.life,
            id: Some(id),
            messages: Vec::new(),
            delivered: 0,
            pending: VecDeque::new(),
            gave_up: false,
            doomed: false,
            owes_failure: false,
            failed: false,
            open: BTreeSet::new(),
            fenced: BTreeSet::new(),
            fence_after: BTreeSet::new(),
            unflushed: Vec::new(),
            additions: 0,
        });
        Some(model.endpoints.len() - 1)
    }

    pub fn purge(&self, name: usize) {
        let purged = self.core(|core| core.take_pending(self.id(name)));
        let expected = std::mem::take(&mut self.model().endpoints[name].pending);
        assert!(
            purged.iter().eq(expected.iter().map(|(token, _)| token)),
            "a purge lost or reordered requests"
        );
    }

    pub fn destroy(&self, name: usize) {
        let id = self.id(name);
        let mut model = self.model();
        let endpoint = &mut model.endpoints[name];
        (endpoint.id, endpoint.gave_up) = (None, true);
        endpoint.pending.clear();
        drop(model);
        proto::destroy_endpoint(self, id);
        assert!(self.model().endpoints[name].open.is_empty(), "an operation outlived its endpoint");
    }

    /// Does one random thing on one random endpoint.
    pub fn act(&self) {
        let endpoints = self.endpoints();
        let Some(name) = self.model().rng.choice(endpoints) else { return };
        let (id, roll) = (self.id(name), self.model().rng.u32(..1000));
        // Until the running request has started an operation, the next one is taken to be its own.
        let spent = self.core(|core| core.sender.turn() == Some((id, true)));
        if self.dispatching.get() == Some(name) && roll >= 5 && !spent {
            return;
        }
        let disturbed = self.model().is_disturbed(name) && self.scenario.churn;
        match roll {
            0..5 if self.scenario.churn => self.destroy(name),
            5..8 if self.scenario.churn => {
                self.purge(name);
                self.submit(name, Operation::Cancel);
            }
            8 if disturbed => self.submit(name, Operation::PutBadKey),
            9 if disturbed => self.core(|core| core.invalidate(id)),
            10..25 => {
                self.core(|core| core.fence(id));
                self.expect_fence(name);
                let endpoint = &mut self.model().endpoints[name];
                endpoint.fence_after.extend(endpoint.pending.back().map(|&(token, _)| token));
            }
            25 => self.core(Core::fence_all),
            26 => self.core(|core| core.sender.check_all(&mut core.shared)),
            27..32 => _ = self.core(|core| core.check(id, None)),
            32 if disturbed && self.scenario.background => self.submit(name, Operation::AddBadKey),
            _ => {
                let kind = self.model().rng.usize(..);
                let is_burst = self.model().one_in(16);
                for _ in 0..if is_burst { 2 + roll % 24 } else { 1 } {
                    let operation = choose(&mut self.model(), name, roll, kind, self.scenario.background);
                    self.submit(name, operation);
                }
            }
        }
    }

    /// A completion that is queued is of an operation that has ended, which the model cannot know.
    fn has_calls(&self) -> bool {
        self.core(|core| !core.shared.agenda.callers().is_empty())
    }

    fn expect_fence(&self, name: usize) {
        if !self.has_calls() {
            let endpoint = &mut self.model().endpoints[name];
            endpoint.fenced.clone_from(&endpoint.open);
        }
    }

    /// Tries an operation, and queues it if it is refused.
    pub fn submit(&self, name: usize, operation: Operation) {
        if self.model().endpoints[name].pending.len() >= MAX_PENDING || self.start(name, operation) {
            return;
        }
        let token = self.model().token();
        assert!(
            self.core(|core| core.add_pending(self.id(name), token)),
            "pending_add is busy after a refusal"
        );
        let mut model = self.model();
        model.endpoints[name].pending.push_back((token, operation));
        model.totals.count("requests queued");
    }

    pub fn run_pending(&self, request: Token) -> Dispatched {
        let name = self.core(|core| core.context(core.sender.turn().unwrap().0));
        let (token, operation) = self.model().endpoints[name].pending.pop_front().unwrap();
        assert_eq!(token, request, "pending requests ran out of order");
        self.dispatching.set(Some(name));
        if self.start(name, operation) {
            if self.model().endpoints[name].fence_after.remove(&token) {
                self.expect_fence(name);
            }
            return Dispatched::Done;
        }
        self.model().endpoints[name].pending.push_front((token, operation));
        Dispatched::Blocked
    }

    /// Returns false if there is no resource.
    fn start(&self, name: usize, operation: Operation) -> bool {
        let (id, mut model) = (self.id(name), self.model());
        let (token, mark) = (model.token(), model.memory.mark());
        let open = Open {
            endpoint: name,
            operation,
            local: Vec::new(),
            expected: Vec::new(),
            after: BTreeSet::new(),
            prior: None,
        };
        let mut attempt = Attempt { model: &mut model, id, token, open };
        let result = self.core(|core| attempt.run(core));
        let mut open = attempt.open;

        let Ok(flushed) = result else {
            model.memory.roll_back(mark);
            let endpoint = &model.endpoints[name];
            assert!(
                result == Err(Refusal::NoResource) || endpoint.failed,
                "{result:?} before the error callback"
            );
            return result != Err(Refusal::NoResource);
        };
        let endpoint = &mut model.endpoints[name];
        match operation {
            Operation::Short(index) | Operation::Packed(index) => {
                endpoint.messages[index as usize] = Fate::Copied
            }
            Operation::ZeroCopy(index) | Operation::Footed(index) | Operation::Split(index) => {
                endpoint.messages[index as usize] = Fate::ZeroCopy
            }
            Operation::Put | Operation::PutPacked => endpoint.unflushed.append(&mut open.expected),
            Operation::PutBadKey | Operation::AddBadKey => endpoint.doomed = true,
            Operation::Add | Operation::FetchAdd => endpoint.additions += 1,
            Operation::Flush if !endpoint.gave_up => open.expected = std::mem::take(&mut endpoint.unflushed),
            _ => {}
        }
        if !matches!(operation, Operation::Flush | Operation::Cancel)
            && !endpoint.gave_up
            && !self.has_calls()
        {
            use Operation::*;
            let touches_memory = |token| {
                model.open.get(token).is_some_and(|open| match open.operation {
                    Scatter => false,
                    ZeroCopy(_) | Footed(_) | Split(_) => !matches!(operation, Add | FetchAdd | AddBadKey),
                    _ => !open.local.is_empty(),
                })
            };
            assert!(!model.endpoints[name].fenced.iter().any(touches_memory), "{operation:?} passed a fence");
        }
        if flushed == Flushed::Done {
            model.assert_landed(&open.expected);
        } else {
            model.endpoints[name].open.insert(token);
            model.open.insert(token, open);
        }
        true
    }
}

/// `roll` decides between a message and the rest, and `kind` among the rest.
fn choose(model: &mut Model, name: usize, roll: u32, kind: usize, atomics: bool) -> Operation {
    use Operation::*;
    let others = [Put, PutPacked, PutZeroCopy, Scatter, GetPacked, GetZeroCopy, Check, Flush, Add, FetchAdd];
    match roll {
        ..300 => others[kind % (others.len() - if atomics { 0 } else { 2 })],
        300..400 => Packed(model.next_message(name)),
        400..500 => [ZeroCopy, Footed, Split][kind % 3](model.next_message(name)),
        _ => Short(model.next_message(name)),
    }
}
