//! What a simulated application does with its endpoints, in the way that UCP does it.

use std::collections::{BTreeSet, VecDeque};

use efa_io::sq;
use efa_io::wqe::{Rdma, Remote};

use super::model::{BAD_KEY, Endpoint, Fate, Model, Open, Operation, USER_KEY, message, pattern};
use super::nic::{SEGMENT, SimNic};
use super::node::Node;
use crate::proto::{Core, Dispatched, EndpointId, Fetch, Flushed, Host, Nic, Refusal, Token, Transfer};

const MAX_ENDPOINTS: usize = 5;
const MAX_PENDING: usize = 60;

impl Node {
    pub fn endpoints(&self) -> Vec<usize> {
        self.core(|core| core.sender.endpoint_ids().into_iter().map(|id| core.context(id)).collect())
    }

    fn id(&self, name: usize) -> EndpointId {
        self.model().endpoints[name].id.unwrap()
    }

    pub fn connect(&self, peer: &Node) {
        if self.endpoints().len() >= MAX_ENDPOINTS {
            return;
        }
        let Ok(handle) = self.core(|core| core.shared.nic.resolve(peer.address.identity.gid)) else {
            self.model().totals.count("address handles refused");
            return self.core(Core::probe_all);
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
            failed: false,
            open: BTreeSet::new(),
            fenced: BTreeSet::new(),
            fence_after: BTreeSet::new(),
            unflushed: Vec::new(),
        });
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
        for (token, status) in self.core(|core| core.destroy_endpoint(id)) {
            model.complete(token, status);
        }
        assert!(model.endpoints[name].open.is_empty(), "an operation outlived its endpoint");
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
        let disturbed = self.model().is_disturbed(name) && self.churn;
        match roll {
            0..5 if self.churn => self.destroy(name),
            5..8 if self.churn => {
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
            _ => {
                let operation = choose(&mut self.model(), name, roll);
                self.submit(name, operation);
            }
        }
    }

    fn expect_fence(&self, name: usize) {
        // A completion that is already queued is of an operation that has ended.
        if self.core(|core| core.shared.agenda.events().is_empty()) {
            let endpoint = &mut self.model().endpoints[name];
            endpoint.fenced.clone_from(&endpoint.open);
        }
    }

    /// Tries an operation, and queues it if it is refused.
    fn submit(&self, name: usize, operation: Operation) {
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
        let (token, first_block) = (model.token(), model.token().get() as u64);
        let open = Open {
            endpoint: name,
            operation,
            local: Vec::new(),
            expected: Vec::new(),
            after: BTreeSet::new(),
        };
        let mut attempt = Attempt { model: &mut model, id, token, open };
        let result = self.core(|core| attempt.run(core));
        let mut open = attempt.open;

        let Ok(flushed) = result else {
            drop(model.blocks.split_off(&first_block));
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
            Operation::ZeroCopy(index) => endpoint.messages[index as usize] = Fate::ZeroCopy,
            Operation::Put | Operation::PutPacked => endpoint.unflushed.append(&mut open.expected),
            Operation::PutBadKey => endpoint.doomed = true,
            Operation::Flush if !endpoint.gave_up => open.expected = std::mem::take(&mut endpoint.unflushed),
            _ => {}
        }
        if !matches!(operation, Operation::Flush | Operation::Cancel) && !endpoint.gave_up {
            let touches_memory = |token| {
                model
                    .open
                    .get(token)
                    .is_some_and(|open| !open.local.is_empty() && open.operation != Operation::Scatter)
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

fn choose(model: &mut Model, name: usize, roll: u32) -> Operation {
    use Operation::*;
    if roll < 300 {
        return model
            .rng
            .choice([Put, PutPacked, PutZeroCopy, Scatter, GetPacked, GetZeroCopy, Check, Flush])
            .unwrap();
    }
    let messages = &mut model.endpoints[name].messages;
    messages.push(Fate::Unsent);
    let index = messages.len() as u32 - 1;
    match roll {
        ..400 => Packed(index),
        400..500 => ZeroCopy(index),
        _ => Short(index),
    }
}

/// One try at an operation, which notes in `open` what its completion must show.
struct Attempt<'a> {
    model: &'a mut Model,
    id: EndpointId,
    token: Token,
    open: Open,
}

impl Attempt<'_> {
    fn local(&mut self, bytes: Vec<u8>) -> sq::Buffer {
        let (length, address) = (bytes.len() as u32, self.model.block(bytes));
        self.open.local.push(address);
        sq::Buffer { length, key: USER_KEY, address }
    }

    /// A block for a put to fill.
    fn target(&mut self, length: usize) -> Remote {
        let address = self.model.block(vec![0; length]);
        self.open.expected.push(address);
        Remote { address, key: USER_KEY }
    }

    fn write(&mut self, length: usize) -> Transfer {
        Transfer { local: self.local(pattern(length)), remote: self.target(length) }
    }

    fn read(&mut self, length: usize) -> Transfer {
        let local = self.local(vec![0; length]);
        self.open.expected.push(local.address);
        Transfer { local, remote: Remote { address: self.model.block(pattern(length)), key: USER_KEY } }
    }

    fn run(&mut self, core: &mut Core<SimNic>) -> Result<Flushed, Refusal> {
        let (id, token, name) = (self.id, Some(self.token), self.open.endpoint);
        let length = self.model.rng.usize(1..=SEGMENT.into());
        let (done, in_progress) = (|()| Flushed::Done, |()| Flushed::InProgress);
        match self.open.operation {
            Operation::Short(index) => {
                let (handler, bytes) = message(name, index);
                if core.try_send_inline(id, handler, &bytes[..]) {
                    Ok(())
                } else {
                    core.send(id, handler, &bytes[..])
                }
                .map(done)
            }
            Operation::Packed(index) => {
                let ((handler, bytes), reservation) = (message(name, index), core.reserve_message(id)?);
                core.reserved_bytes(reservation)[..bytes.len()].copy_from_slice(&bytes);
                core.commit_message(reservation, handler, bytes.len()).map(done)
            }
            Operation::ZeroCopy(index) => {
                let (handler, bytes) = message(name, index);
                let (header, data) = bytes.split_at(length % bytes.len());
                core.send_zero_copy(id, handler, header, self.local(data.to_vec()), token).map(in_progress)
            }
            Operation::Put => {
                let (remote, data) = (self.target(length), pattern(length));
                if core.try_put_inline(id, remote, &data) { Ok(()) } else { core.put(id, remote, &data) }
                    .map(done)
            }
            Operation::PutPacked => {
                let reservation = core.reserve_put(id)?;
                core.reserved_bytes(reservation)[..length].copy_from_slice(&pattern(length));
                core.commit_put(reservation, self.target(length), length).map(done)
            }
            Operation::PutZeroCopy => {
                core.transfer(id, Rdma::Write, self.write(length), token).map(in_progress)
            }
            Operation::PutBadKey => {
                let mut transfer = self.write(length);
                transfer.remote.key = BAD_KEY;
                core.transfer(id, Rdma::Write, transfer, token).map(in_progress)
            }
            Operation::Scatter => {
                let transfers: Vec<_> = (0..=length % 12).map(|_| self.write(length)).collect();
                core.scatter(id, Rdma::Write, &transfers, token).map(in_progress)
            }
            Operation::GetPacked => {
                let Transfer { local, remote } = self.read(length);
                core.fetch(id, remote, Fetch { unpack: [local.address as usize, 0], length }, token)
                    .map(in_progress)
            }
            Operation::GetZeroCopy => {
                core.transfer(id, Rdma::Read, self.read(length), token).map(in_progress)
            }
            Operation::Check => core.check(id, token),
            Operation::Flush => {
                self.open.after.clone_from(&self.model.endpoints[name].open);
                core.flush(id, token)
            }
            Operation::Cancel => {
                let endpoint = &mut self.model.endpoints[name];
                endpoint.gave_up = true;
                self.open.after.clone_from(&endpoint.open);
                let flushed = core.cancel(id, token);
                assert!(
                    flushed == Flushed::InProgress || endpoint.open.is_empty(),
                    "a cancel left an operation open"
                );
                self.model.totals.count("cancels");
                Ok(flushed)
            }
        }
    }
}
