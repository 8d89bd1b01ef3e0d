//! One life of a simulated process: a core, and the host that it calls back.

use std::cell::{Cell, RefCell, RefMut};
use std::rc::Rc;
use std::time::Duration;

use super::model::{self, Life, Model};
use super::nic::{Handles, Rings, SEGMENT, SimNic};
use super::world::Scenario;
use crate::proto::address::{Address, Capabilities, Identity};
use crate::proto::{
    self, Core, Dispatched, Failure, Fetched, Growth, Host, Message, RxBuffer, Settings, Status, Token,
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
    pub lively: Cell<bool>,
    pub churn: bool,
    /// The endpoint whose pending request is running.
    pub dispatching: Cell<Option<usize>>,
}

impl Node {
    pub fn new(
        life: Life,
        identity: Identity,
        scenario: &Scenario,
        model: &Rc<RefCell<Model>>,
        clock: &Rc<Cell<Duration>>,
    ) -> Self {
        let address = Address {
            identity,
            segment: SEGMENT,
            capabilities: Capabilities::all(),
            served: Capabilities::all(),
            series: 2,
            features: crate::proto::address::Features::all(),
        };
        let nic = SimNic {
            rings: Rings::default(),
            handles: Handles::new(scenario.handles),
            clock: clock.clone(),
            allocated: [0; 2],
            budget: usize::from(scenario.receive_depth) + 4 + scenario.spare_buffers,
        };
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
            finite_retry: scenario.finite_retry,
            connect_timeout: Duration::MAX,
        };
        Self {
            life,
            address,
            core: RefCell::new(Core::new(nic, settings).unwrap()),
            model: model.clone(),
            kept: RefCell::default(),
            lively: Cell::new(true),
            churn: scenario.churn,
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
            assert!(core.is_flushed() && !core.wants_progress() && core.next_deadline().is_none());
        });
    }

    /// Recomputes all that the core caches.
    pub fn assert_consistent(&self) {
        self.core(|core| {
            core.shared.agenda.assert_consistent();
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

    fn unpack(&self, fetched: Fetched) {
        let bytes = self.core(|core| core.fetched_bytes(fetched).to_vec());
        assert_eq!(bytes, model::pattern(bytes.len()));
        let block = fetched.fetch.unpack[0] as u64;
        *self.model().blocks.get_mut(&block).expect("data was unpacked after its completion") = bytes;
    }

    fn complete(&self, completion: Token, status: Status) {
        self.model().complete(completion, status);
        self.maybe_call_back_in();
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
        self.model().fail(name);
        self.purge(name);
        if self.model().one_in(2) {
            self.destroy(name);
        }
    }
}
