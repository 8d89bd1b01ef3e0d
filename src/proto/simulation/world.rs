//! One run: a phase of random traffic and faults, then a calm one in which all must come to rest.

use std::cell::{Cell, RefCell};
use std::collections::BTreeMap;
use std::fmt;
use std::rc::Rc;
use std::time::Duration;

use fastrand::Rng;

use super::fabric::{Fabric, Packet};
use super::model::Model;
use super::node::Node;
use crate::proto::address::{Gid, Identity};
use crate::proto::{Core, Host};

/// The sizes and faults of a run.
#[derive(Clone, Debug)]
pub struct Scenario {
    pub nodes: usize,
    pub hosts: usize,
    pub steps: usize,
    pub send_depth: u16,
    pub receive_depth: u16,
    pub receive_limit: Option<usize>,
    pub inline_size: usize,
    pub finite_retry: bool,
    pub handles: usize,
    /// Buffers that can be pinned after the first ones.
    pub spare_buffers: usize,
    /// Endpoints are cancelled, destroyed and created again.
    pub churn: bool,
    /// A few requests are held for a long time.
    pub stragglers: bool,
    /// Deaths, partitions, error statuses and hostile packets.
    pub faults: bool,
}

impl Scenario {
    /// Two nodes, and no fault but reordering and receivers that are not ready.
    pub fn calm(send_depth: u16, receive_depth: u16) -> Self {
        Self {
            nodes: 2,
            hosts: 2,
            steps: 1000,
            send_depth,
            receive_depth,
            receive_limit: None,
            inline_size: 32,
            finite_retry: true,
            handles: 8,
            spare_buffers: 1 << 20,
            churn: true,
            stragglers: false,
            faults: false,
        }
    }

    pub fn from_seed(seed: u64) -> Self {
        let mut rng = Rng::with_seed(!seed);
        let (send_depth, receive_depth) =
            (rng.choice([1, 2, 5, 16, 64, 256]).unwrap(), rng.choice([1, 3, 8, 64]).unwrap());
        Self {
            nodes: rng.usize(2..=8),
            hosts: rng.usize(1..=5),
            steps: 3000,
            receive_limit: (rng.u8(..5) == 0).then_some(receive_depth.into()),
            inline_size: rng.choice([0, 32, 80]).unwrap(),
            finite_retry: rng.u8(..4) > 0,
            handles: rng.choice([2, 8, 8, 8]).unwrap(),
            spare_buffers: rng.choice([0, 40, 1 << 20]).unwrap(),
            stragglers: rng.bool(),
            faults: rng.u8(..4) > 0,
            ..Self::calm(send_depth, receive_depth)
        }
    }
}

/// How often each thing happened.
#[derive(Debug, Default, PartialEq, Eq)]
pub struct Totals(BTreeMap<&'static str, u64>);

impl Totals {
    const KINDS: usize = 16;

    pub fn count(&mut self, what: &'static str) {
        self.add_to(what, 1);
    }

    fn add_to(&mut self, what: &'static str, amount: u64) {
        *self.0.entry(what).or_default() += amount;
    }

    pub fn add(&mut self, other: Self) {
        other.0.into_iter().for_each(|(what, amount)| self.add_to(what, amount));
    }

    pub fn get(&self, what: &str) -> u64 {
        self.0.get(what).copied().unwrap_or(0)
    }

    pub fn assert_all_happened(&self) {
        assert_eq!(self.0.values().filter(|&&amount| amount > 0).count(), Self::KINDS, "{self}");
    }
}

impl fmt::Display for Totals {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.iter().try_for_each(|(what, amount)| writeln!(f, "{amount:>12} {what}"))
    }
}

pub struct World {
    pub scenario: Scenario,
    pub model: Rc<RefCell<Model>>,
    pub nodes: Vec<Node>,
    pub fabric: Fabric,
    pub step: usize,
    /// Faults are being injected.
    pub faulty: bool,
    clock: Rc<Cell<Duration>>,
    /// The step until which each node does not call progress.
    stalled_until: Vec<usize>,
    lives: usize,
}

impl World {
    pub fn run(seed: u64, scenario: Scenario) -> Totals {
        let mut world = Self {
            model: Rc::new(RefCell::new(Model::new(seed))),
            nodes: Vec::new(),
            fabric: Fabric::default(),
            step: 0,
            faulty: scenario.faults,
            clock: Rc::new(Cell::new(Duration::from_secs(1))),
            stalled_until: vec![0; scenario.nodes],
            lives: 0,
            scenario,
        };
        world.nodes = (0..world.scenario.nodes).map(|index| world.start_node(index)).collect();
        while world.step < world.scenario.steps {
            world.take_step();
        }
        world.come_to_rest();
        world.nodes.iter().for_each(record_counters);
        std::mem::take(&mut world.model.borrow_mut().totals)
    }

    fn below(&self, end: usize) -> usize {
        self.model.borrow_mut().rng.usize(..end)
    }

    /// Each life of a node has the same queue pair number.
    fn start_node(&mut self, index: usize) -> Node {
        let gid = Gid([1 + (index % self.scenario.hosts) as u8; 16]);
        let identity =
            Identity { gid, qp: (index / self.scenario.hosts) as u16, qkey: 1 + self.below(1 << 30) as u32 };
        self.lives += 1;
        Node::new(self.lives, identity, &self.scenario, &self.model, &self.clock)
    }

    fn take_step(&mut self) {
        self.step += 1;
        self.clock.set(self.clock.get() + Duration::from_micros(20));
        let (index, other) = (self.below(self.nodes.len()), self.below(self.nodes.len()));
        let node = &self.nodes[index];
        if self.below(10) == 0 {
            node.connect(&self.nodes[other]);
        }
        if self.stalled_until[index] <= self.step {
            (0..self.below(8)).for_each(|_| node.act());
            node.progress_if_woken();
            if self.below(20) == 0 {
                node.release_kept();
            }
        }
        if self.scenario.churn && self.below(300) == 0 {
            self.stalled_until[index] = self.step + self.below(400);
            node.model().totals.count("stalls");
        }
        if self.faulty {
            self.inject_fault(index, other);
        }
        self.nodes[index].assert_consistent();
        self.collect_entries();
        for _ in 0..self.below(32) {
            if !self.fabric.flights.is_empty() {
                self.advance_flight(self.below(self.fabric.flights.len()));
            }
        }
    }

    fn inject_fault(&mut self, index: usize, other: usize) {
        let gid = |index: usize| self.nodes[index].address.identity.gid;
        let what = match self.below(1000) {
            0..2 => {
                let successor = self.start_node(index);
                let dead = std::mem::replace(&mut self.nodes[index], successor);
                record_counters(&dead);
                let mut model = self.model.borrow_mut();
                (1..self.lives).for_each(|life| model.disturb(dead.life, life));
                "deaths with reuse of the queue pair number"
            }
            2 => {
                self.fabric.partition = Some((gid(index), gid(other)));
                "one-way partitions"
            }
            3..13 => {
                let mut rng = self.model.borrow_mut().rng.fork();
                let bytes = (0..rng.usize(..64)).map(|_| rng.u8(..)).collect();
                let immediate = rng.u32(..) & if rng.bool() { u32::MAX } else { 0xfffc_00ff };
                self.nodes[index].accept(&Packet { from: (gid(other), 999), immediate, bytes });
                "hostile packets"
            }
            13..23 if !self.fabric.recent.is_empty() => {
                let (to, packet) = &self.fabric.recent[self.below(self.fabric.recent.len())];
                self.nodes
                    .iter()
                    .filter(|node| node.address.identity == *to)
                    .for_each(|node| _ = node.accept(packet));
                "hostile packets"
            }
            23..33 => return self.fabric.partition = None,
            _ => return,
        };
        self.model.borrow_mut().totals.count(what);
    }

    /// Runs the fabric and the woken nodes, jumping to each deadline, until nothing is left or
    /// `limit` has passed.
    fn run_calmly(&mut self, limit: Duration) {
        let end = self.clock.get() + limit;
        for _ in 0..1_000_000 {
            let mut busy = self.nodes.iter().filter(|node| node.progress_if_woken()).count() > 0;
            self.collect_entries();
            for index in (0..self.fabric.flights.len()).rev() {
                busy |= self.advance_flight(index);
            }
            if !busy {
                let deadlines = self.nodes.iter().filter_map(|node| node.core(|core| core.next_deadline()));
                let Some(next) = deadlines.min().filter(|&next| next < end) else {
                    return self.clock.set(end);
                };
                self.clock.set(next);
            }
        }
        panic!("the nodes never come to rest");
    }

    fn come_to_rest(&mut self) {
        (self.faulty, self.fabric.partition, self.step, self.scenario.stragglers) =
            (false, None, usize::MAX / 2, false);
        for node in &self.nodes {
            node.lively.set(false);
            node.release_kept();
        }
        self.run_calmly(Duration::from_secs(30));

        // RDMA rightly waits for as long as its target has no address handle to spare.
        let handles_suffice = self.scenario.handles >= self.scenario.hosts;
        for node in &self.nodes {
            assert!(!handles_suffice || node.core(|core| core.is_flushed()), "life {} is stuck", node.life);
            for name in node.endpoints() {
                let model = node.model();
                let endpoint = &model.endpoints[name];
                assert!(endpoint.open.is_empty() && (!handles_suffice || endpoint.pending.is_empty()));
                drop(model);
                node.destroy(name);
            }
        }
        self.run_calmly(Duration::from_secs(30));
        let model = self.model.borrow();
        for (name, endpoint) in model.endpoints.iter().enumerate() {
            if !model.is_disturbed(name) {
                endpoint.assert_may_skip(endpoint.messages.len());
            }
        }
        drop(model);

        // A sender whose connection failed has sent no close, so its peers find out when it dies.
        if self.scenario.faults {
            let survivor = self.nodes.swap_remove(0);
            std::mem::replace(&mut self.nodes, vec![survivor]).iter().for_each(record_counters);
            let node = &self.nodes[0];
            node.connect(node);
            self.run_calmly(Duration::from_secs(1));
            self.nodes[0].core(Core::probe_all);
            self.run_calmly(Duration::from_secs(30));
            self.nodes[0].connect(&self.nodes[0]);
            self.run_calmly(Duration::from_secs(1));
            self.nodes[0].endpoints().into_iter().for_each(|name| self.nodes[0].destroy(name));
            self.run_calmly(Duration::from_secs(30));
        }
        self.nodes.iter().for_each(Node::assert_empty);
    }
}

fn record_counters(node: &Node) {
    let [reordered, retries, dropped] = node.core(|core| {
        [&core.shared.counters.reordered, &core.shared.counters.retries, &core.shared.counters.dropped]
            .map(|it| it.get())
    });
    let totals = &mut node.model().totals;
    totals.add_to("packets reordered", reordered);
    totals.add_to("packets retried", retries);
    totals.add_to("packets dropped", dropped);
}
