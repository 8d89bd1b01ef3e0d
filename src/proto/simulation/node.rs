//! One life of a simulated process: a core, and the host that it calls back.

use std::cell::{Cell, RefCell, RefMut};
use std::num::NonZeroU16;
use std::rc::{Rc, Weak};
use std::time::Duration;

use srd_counters::Cargo;

use super::fabric::Fabric;
use super::memory::pattern;
use super::model::{Life, Model};
use super::nic::{SEGMENT, SimNic};
use super::scenario::Scenario;
use crate::proto::address::{Address, Capabilities, Features, Identity};
use crate::proto::{
    self, Cause, Core, Dispatched, Failure, Fetched, Flushed, Growth, Host, Message, Prior, RxBuffer,
    Settings, Status, Token, wire,
};

pub struct Node {
    pub life: Life,
    pub address: Address,
    /// The cell also checks that no borrow of the core spans a callback.
    core: RefCell<Core<SimNic>>,
    model: Rc<RefCell<Model>>,
    /// Buffers that the handler has kept, with what they held.
    kept: RefCell<Vec<(RxBuffer, Vec<u8>)>>,
    /// Whether callbacks call back in.
    lively: Cell<bool>,
    is_alive: Cell<bool>,
    /// It is in a call, which keeps its background thread out.
    is_inside: Cell<bool>,
    pub scenario: Scenario,
    fabric: Weak<Fabric>,
    /// The endpoint whose pending request is running.
    pub dispatching: Cell<Option<usize>>,
}

impl Node {
    pub fn new(life: Life, identity: Identity, fabric: &Rc<Fabric>) -> Self {
        let scenario = fabric.scenario.clone();
        let address = Address {
            identity,
            segment: SEGMENT,
            capabilities: Capabilities::all(),
            served: Capabilities::all(),
            series: 2,
            features: Features::all(),
            attended_depth: NonZeroU16::new(scenario.receive_depth).filter(|_| scenario.background),
        };
        let budget = usize::from(scenario.receive_depth) + 4 + scenario.spare_buffers;
        let nic = SimNic::new(scenario.handles, budget, fabric.clock.clone());
        let settings = Settings {
            address,
            segment: SEGMENT,
            send_depth: scenario.send_depth,
            receive_depth: scenario.receive_depth,
            inline_size: scenario.inline_size,
            send_poll: 16,
            receive_poll: 16,
            send_buffers: Growth { step: 4, limit: usize::MAX },
            receive_limit: scenario.receive_limit,
            finite_retry: scenario.background,
            join: scenario.join,
            connect_timeout: Duration::MAX,
        };
        Self {
            life,
            address,
            core: RefCell::new(Core::new(nic, settings).unwrap()),
            model: fabric.model.clone(),
            kept: RefCell::default(),
            lively: Cell::new(true),
            is_alive: Cell::new(true),
            is_inside: Cell::new(false),
            scenario,
            fabric: Rc::downgrade(fabric),
            dispatching: Cell::new(None),
        }
    }

    pub fn model(&self) -> RefMut<'_, Model> {
        self.model.borrow_mut()
    }

    /// Calls progress as a sleeping worker would: only when something would have woken it.
    pub fn progress_if_woken(&self) -> bool {
        let woken = self.core(Core::is_ready);
        if woken {
            assert!(self.core(Core::wants_progress), "a polling worker would miss this work");
            proto::progress(self);
        }
        woken
    }

    /// A step of its background thread, if it has one. Returns whether that did anything.
    pub fn visit(&self) -> bool {
        let worked = self.scenario.background && !self.is_inside.get() && self.core(Core::visit);
        self.model().totals.add_to("background steps", worked.into());
        worked
    }

    pub fn alarm(&self) -> Option<Duration> {
        self.core(|core| core.nic().alarm)
    }

    /// What the additions of an endpoint to this node come to.
    pub fn word(&self, endpoint: usize) -> u64 {
        self.core(|core| core.nic().words.get(&(endpoint as u64)).copied().unwrap_or(0))
    }

    pub fn is_flushed(&self) -> bool {
        self.core(Core::flush_all) == Flushed::Done
    }

    pub fn is_alive(&self) -> bool {
        self.is_alive.get()
    }

    pub fn die(&self) {
        self.is_alive.set(false);
        self.model().stricken.insert(self.life);
        self.record_counters();
    }

    /// From now on its callbacks start nothing and keep nothing.
    pub fn calm_down(&self) {
        self.lively.set(false);
        self.release_kept();
    }

    pub fn record_counters(&self) {
        let totals = &mut self.model().totals;
        self.core(|core| {
            let counters = core.counters();
            totals.add_to("packets reordered", counters.reordered.get());
            totals.add_to("packets retried", counters.retries.get());
            totals.add_to("packets dropped", counters.dropped.get());
            totals.add_to("messages joined", counters.traffic(Cargo::Message).joined.get());
            totals.add_to(
                "RDMAs joined",
                counters.traffic(Cargo::Put).joined.get() + counters.traffic(Cargo::Get).joined.get(),
            );
        });
    }

    pub fn release_kept(&self) {
        for (buffer, bytes) in self.kept.take() {
            self.core(|core| {
                assert_eq!(
                    core.receiver.packet_bytes(Some(buffer))[..bytes.len()],
                    bytes,
                    "a kept buffer was reused"
                );
                core.release(buffer);
            });
        }
    }

    pub fn assert_rung(&self) {
        assert!(self.core(|core| core.shared.nic.rings.unrung.is_empty()), "an entry waits for a doorbell");
    }

    /// Checks that a node with no endpoints and no peers holds nothing.
    pub fn assert_empty(&self) {
        self.assert_consistent();
        self.core(|core| {
            let (counters, slots) = (core.counters(), &core.shared.slots);
            assert_eq!(
                [&counters.connections, &counters.streams, &counters.backlog].map(|it| it.get()),
                [0; 3]
            );
            assert_eq!((slots.free(), core.shared.nic.handles.live().len()), (slots.depth(), 0));
            assert!(core.flush_all() == Flushed::Done && core.next_deadline().is_none());
        });
    }

    /// Recomputes all that the core caches.
    pub fn assert_consistent(&self) {
        self.core(|core| {
            core.shared.agenda.assert_consistent();
            assert!(
                !core.sender.has_open_entries() || core.nic().alarm.is_some(),
                "an entry could wait for ever"
            );
            core.sender.assert_consistent(&mut core.shared);
            core.receiver.assert_consistent(&core.shared, self.kept.borrow().len());
        });
    }

    fn maybe_call_back_in(&self) {
        if self.lively.get() && self.model().one_in(12) {
            self.act();
        }
    }
}

impl Host for Node {
    type Nic = SimNic;

    fn core<T>(&self, action: impl FnOnce(&mut Core<SimNic>) -> T) -> T {
        action(&mut self.core.borrow_mut())
    }

    fn deliver(&self, message: Message) -> bool {
        let bytes = self.core(|core| core.message_bytes(&message).to_vec());
        self.model().deliver(self.life, message.id, &bytes);
        self.maybe_call_back_in();
        let loan = message.loan().filter(|_| self.lively.get() && self.model().one_in(8));
        self.kept.borrow_mut().extend(loan.map(|buffer| (buffer, bytes)));
        loan.is_some()
    }

    fn deliver_bundle(&self, bundle: Message) -> bool {
        let bytes = self.core(|core| core.message_bytes(&bundle).to_vec());
        wire::parts(
            bytes.len(),
            |offset| wire::parse_part(&bytes, offset),
            |id, place| {
                self.model().deliver(self.life, id, &bytes[place]);
                self.maybe_call_back_in();
            },
        )
    }

    fn store(&self, prior: Prior) {
        self.model().store(prior);
    }

    fn pause(&self) {
        self.is_inside.set(true);
        self.fabric.upgrade().unwrap().tick();
        self.is_inside.set(false);
    }

    fn unpack(&self, fetched: Fetched) {
        let bytes = self.core(|core| core.fetched_bytes(fetched).to_vec());
        assert_eq!(bytes, pattern(bytes.len()));
        let block = fetched.fetch.unpack[0] as u64;
        self.model().memory.write(block, &bytes).expect("data was unpacked after its completion");
    }

    fn complete(&self, completion: Token, status: Status) {
        let name = self.model().complete(completion, status);
        if self.model().endpoints[name].id.is_some() {
            self.maybe_call_back_in();
        }
    }

    fn dispatch(&self, request: Token) -> Dispatched {
        let answer = self.run_pending(request);
        if answer == Dispatched::Done {
            self.maybe_call_back_in();
        }
        self.dispatching.set(None);
        answer
    }

    fn fail(&self, failure: Failure) {
        let name = self.core(|core| core.context(failure.endpoint));
        if failure.cause == Cause::Unheard && self.scenario.handles < self.scenario.hosts {
            // A peer with no address handle to spare cannot answer.
            let peer = self.model().endpoints[name].peer;
            self.model().disturb(self.life, peer);
        }
        self.model().fail(name);
        self.purge(name);
        if self.scenario.churn && self.model().one_in(2) {
            self.destroy(name);
        }
    }
}
