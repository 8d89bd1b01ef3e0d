//! One run: a phase of random traffic and faults, then a calm one in which all must come to rest.

use std::rc::Rc;
use std::time::Duration;

use super::fabric::{Fabric, Packet};
use super::nic::Health;
use super::scenario::Scenario;
use super::totals::Totals;
use crate::proto::{Core, Host};

const LONG: Duration = Duration::from_secs(30);

pub struct World {
    fabric: Rc<Fabric>,
    scenario: Scenario,
    /// The step until which each node's application makes no call.
    stalled_until: Vec<usize>,
}

impl World {
    pub fn run(seed: u64, scenario: Scenario) -> Totals {
        let fabric = Fabric::new(seed, scenario.clone());
        let mut world = Self { fabric, stalled_until: vec![0; scenario.nodes], scenario };
        (0..world.scenario.steps).for_each(|step| world.take_step(step));
        world.come_to_rest();
        world.fabric.nodes().iter().for_each(|node| node.record_counters());
        std::mem::take(&mut world.fabric.model().totals)
    }

    fn below(&self, end: usize) -> usize {
        self.fabric.model().rng.usize(..end)
    }

    fn take_step(&mut self, step: usize) {
        let [mut index, mut other] = [(); 2].map(|()| self.below(self.scenario.nodes));
        match self.below(4) {
            0 if self.scenario.hub => index = 0,
            1 if self.scenario.hub => other = 0,
            _ => {}
        }
        let node = self.fabric.node(index);
        if self.below(if self.scenario.hub { 2 } else { 10 }) == 0 {
            node.connect(&self.fabric.node(other));
        }
        if self.stalled_until[index] <= step {
            (0..self.below(8)).for_each(|_| node.act());
            if self.below(4) > 0 {
                node.progress_if_woken();
            }
            if self.below(20) == 0 {
                node.release_kept();
            }
        }
        if self.scenario.churn && self.below(300) == 0 {
            self.stalled_until[index] = step + self.below(400);
            node.model().totals.count("stalls");
        }
        if self.scenario.faults {
            self.inject_fault(index, other);
        }
        self.fabric.node(index).assert_consistent();
        self.fabric.tick();
    }

    fn inject_fault(&self, index: usize, other: usize) {
        let (fabric, gid) = (&self.fabric, |index| self.fabric.node(index).address.identity.gid);
        let what = match self.below(1000) {
            0..2 => {
                fabric.restart(index);
                "deaths with reuse of the queue pair number"
            }
            2 => {
                fabric.partition.set(Some((gid(index), gid(other))));
                "one-way partitions"
            }
            3..13 => {
                let mut rng = fabric.model().rng.fork();
                let bytes = (0..rng.usize(..64)).map(|_| rng.u8(..)).collect();
                let immediate = rng.u32(..) & if rng.bool() { u32::MAX } else { 0xfffc_00ff };
                fabric.node(index).accept(&Packet { from: (gid(other), 999), immediate, bytes });
                "hostile packets"
            }
            13..23 => {
                fabric.replay_packet();
                "hostile packets"
            }
            23..33 => return fabric.partition.set(None),
            33 if self.below(2) == 0 => {
                fabric.stop(index, if self.below(4) == 0 { Health::Broken } else { Health::Stopped });
                "queue pairs stopped"
            }
            _ => return,
        };
        fabric.model().totals.count(what);
    }

    fn come_to_rest(&self) {
        let fabric = &self.fabric;
        fabric.calm_down();
        fabric.nodes().iter().for_each(|node| node.calm_down());
        fabric.run_unattended(Duration::from_millis(50));
        fabric.run(LONG);

        // RDMA rightly waits for as long as its target has no address handle to spare.
        let handles_suffice = self.scenario.handles >= self.scenario.hosts;
        for node in fabric.nodes() {
            assert!(!handles_suffice || node.is_flushed(), "life {} is stuck", node.life);
            for name in node.endpoints() {
                let model = node.model();
                let endpoint = &model.endpoints[name];
                assert!(!handles_suffice || (endpoint.open.is_empty() && endpoint.pending.is_empty()));
                assert!(
                    endpoint.gave_up || !endpoint.owes_failure,
                    "endpoint {name} lost a message silently"
                );
                drop(model);
                node.destroy(name);
            }
        }
        fabric.run(LONG);
        fabric.assert_all_arrived();

        // A sender whose connection failed has sent no close, so its peers find out when it dies.
        if self.scenario.faults {
            (1..self.scenario.nodes).for_each(|_| fabric.remove(1));
            let node = fabric.node(0);
            for _ in 0..4 {
                node.connect(&node);
                fabric.run(Duration::from_secs(1));
                node.core(Core::probe_all);
                fabric.run(LONG);
            }
            node.endpoints().into_iter().for_each(|name| node.destroy(name));
            fabric.run(LONG);
        }
        fabric.nodes().iter().for_each(|node| node.assert_empty());
    }
}
