//! The devices' part: they carry requests in any order, read their memory late, and have faults.

use std::cell::{Cell, RefCell, RefMut};
use std::collections::VecDeque;
use std::rc::Rc;
use std::time::Duration;

use efa_io::cq::status;
use efa_io::wqe::{Data, Operation, Rdma, Remote, Wide, Wqe};

use super::memory::USER_KEY;
use super::model::{Life, Model};
use super::nic::Health;
use super::node::Node;
use super::scenario::{Scenario, WrongQkey};
use crate::proto::address::{Gid, Identity};
use crate::proto::request::Claim;
use crate::proto::{Core, Host};

const TICK: Duration = Duration::from_micros(20);

/// A request between its doorbell and its completion.
struct Flight {
    sender: Rc<Node>,
    to: Identity,
    slot: u16,
    entry: Wide,
    /// Its status, once only the completion remains.
    outcome: Option<u8>,
    /// The time before which it stays where it is.
    held_until: Duration,
}

/// A packet as its receiver sees it.
#[derive(Clone)]
pub struct Packet {
    pub from: (Gid, u16),
    pub immediate: u32,
    pub bytes: Vec<u8>,
}

/// A node can run it from within a call, as one that destroys an endpoint waits for the device.
pub struct Fabric {
    /// Nothing gets from the first device to the second.
    pub partition: Cell<Option<(Gid, Gid)>>,
    pub scenario: Scenario,
    pub clock: Rc<Cell<Duration>>,
    pub model: Rc<RefCell<Model>>,
    nodes: RefCell<Vec<Rc<Node>>>,
    flights: RefCell<Vec<Flight>>,
    /// The last packets delivered, and to whom.
    recent: RefCell<VecDeque<(Identity, Packet)>>,
    is_calm: Cell<bool>,
    lives: Cell<Life>,
}

impl Fabric {
    pub fn new(seed: u64, scenario: Scenario) -> Rc<Self> {
        let (partition, nodes, flights, recent, is_calm, lives) = Default::default();
        let (clock, model) =
            (Rc::new(Cell::new(Duration::from_secs(1))), Rc::new(RefCell::new(Model::new(seed))));
        let fabric =
            Rc::new(Self { partition, scenario, clock, model, nodes, flights, recent, is_calm, lives });
        fabric.nodes.replace(
            (0..fabric.scenario.nodes).map(|index| fabric.start_node(index, fabric.draw_qkey())).collect(),
        );
        fabric
    }

    pub fn model(&self) -> RefMut<'_, Model> {
        self.model.borrow_mut()
    }

    pub fn node(&self, index: usize) -> Rc<Node> {
        self.nodes.borrow()[index].clone()
    }

    pub fn nodes(&self) -> Vec<Rc<Node>> {
        self.nodes.borrow().clone()
    }

    fn draw_qkey(&self) -> u32 {
        self.model().rng.u32(1..1 << 30)
    }

    /// Each life of a node has the same queue pair number.
    fn start_node(self: &Rc<Self>, index: usize, qkey: u32) -> Rc<Node> {
        let hosts = self.scenario.hosts;
        let identity =
            Identity { gid: Gid([1 + (index % hosts) as u8; 16]), qp: (index / hosts) as u16, qkey };
        self.lives.set(self.lives.get() + 1);
        Rc::new(Node::new(self.lives.get(), identity, self))
    }

    pub fn remove(&self, index: usize) {
        let node = self.nodes.borrow_mut().remove(index);
        node.die();
    }

    pub fn restart(self: &Rc<Self>, index: usize) {
        self.restart_with(index, self.draw_qkey());
    }

    pub fn restart_with(self: &Rc<Self>, index: usize, qkey: u32) {
        self.remove(index);
        let successor = self.start_node(index, qkey);
        self.nodes.borrow_mut().insert(index, successor);
    }

    /// Stops a node's queue pair. What it had in the device may or may not have arrived.
    pub fn stop(&self, index: usize, health: Health) {
        let node = self.node(index);
        self.model().stricken.insert(node.life);
        node.core(|core| {
            if core.nic().health == Health::Running {
                core.nic().health = health;
            }
            for flight in self.flights.borrow_mut().extract_if(.., |flight| flight.sender.life == node.life) {
                core.nic().rings.complete_send(flight.slot, status::FLUSHED);
            }
        });
    }

    /// Delivers a recent packet once more.
    pub fn replay_packet(&self) {
        let recent = self.recent.borrow();
        let Some((to, packet)) = self.model().rng.choice(&*recent) else { return };
        self.nodes()
            .iter()
            .filter(|node| node.address.identity == *to)
            .for_each(|node| _ = node.accept(packet));
    }

    /// Ends all faults and delays.
    pub fn calm_down(&self) {
        self.is_calm.set(true);
        self.partition.set(None);
        self.flights.borrow_mut().iter_mut().for_each(|flight| flight.held_until = Duration::ZERO);
    }

    /// Lets a little time pass, in which some requests move and some background threads run.
    pub fn tick(&self) {
        self.clock.set(self.clock.get() + TICK);
        let chosen = self.model().rng.usize(..4 * self.scenario.nodes);
        for (index, node) in self.nodes.borrow().iter().enumerate() {
            if index == chosen || node.alarm().is_some_and(|alarm| alarm <= self.clock.get()) {
                node.visit();
            }
        }
        self.collect_entries();
        let moves = self.model().rng.usize(..32);
        for _ in 0..moves {
            let Some(index) = self.model().rng.choice(0..self.flights.borrow().len()) else { break };
            self.advance(index);
        }
    }

    /// Runs until nothing is left or `limit` has passed, with applications that sleep until woken.
    pub fn run(&self, limit: Duration) {
        self.run_with(limit, Node::progress_if_woken);
    }

    /// The same with applications that make no call.
    pub fn run_unattended(&self, limit: Duration) {
        self.run_with(limit, Node::visit);
    }

    pub fn run_with(&self, limit: Duration, serve: impl Fn(&Node) -> bool) {
        let (end, nodes) = (self.clock.get() + limit, self.nodes());
        for _ in 0..1_000_000 {
            let mut busy = nodes.iter().filter(|node| serve(node)).count() > 0;
            busy |= self.collect_entries();
            let flights = self.flights.borrow().len();
            (0..flights).rev().for_each(|index| busy |= self.advance(index));
            if !busy {
                let deadlines = nodes.iter().filter_map(|node| node.core(|core| core.next_deadline()));
                let next = deadlines.filter(|&next| next > self.clock.get()).min();
                self.clock.set(next.map_or(end, |next| next.min(end)));
                if self.clock.get() == end {
                    return;
                }
            }
        }
        panic!("the nodes never come to rest");
    }

    /// Checks that each endpoint that no fault has touched has had all of its effect.
    pub fn assert_all_arrived(&self) {
        let (model, nodes) = (self.model(), self.nodes());
        for (name, endpoint) in model.endpoints.iter().enumerate().filter(|it| !model.is_disturbed(it.0)) {
            endpoint.assert_may_skip(endpoint.messages.len());
            let peer = nodes.iter().find(|node| node.life == endpoint.peer).unwrap();
            assert_eq!(peer.word(name), endpoint.additions, "an addition of endpoint {name} was lost");
        }
    }

    /// Takes the entries that have been rung. Returns whether anything has come of it.
    fn collect_entries(&self) -> bool {
        let mut busy = false;
        for node in self.nodes.borrow().iter() {
            node.assert_rung();
            let rung = node.core(|core| {
                let nic = core.nic();
                if nic.health != Health::Running {
                    busy |= !nic.rings.rung.is_empty() || !nic.rings.receives.is_empty();
                    nic.rings.flush();
                }
                std::mem::take(&mut nic.rings.rung)
            });
            for (slot, entry) in rung {
                let (ah, qp, qkey) = entry.decode().0.parts();
                let gid = node.core(|core| core.nic().handles.gid(ah)).expect("the address handle exists");
                let (to, held_until) = (Identity { gid, qp, qkey }, self.clock.get() + self.delay());
                self.flights.borrow_mut().push(Flight {
                    sender: node.clone(),
                    to,
                    slot,
                    entry,
                    outcome: None,
                    held_until,
                });
            }
        }
        busy
    }

    fn delay(&self) -> Duration {
        let Scenario { stragglers, churn, steps, .. } = self.scenario;
        let mut model = self.model();
        let straggles = stragglers && !self.is_calm.get() && model.one_in(if churn { 200 } else { 20_000 });
        if straggles { TICK * model.rng.u32(..steps as u32 / 10) } else { Duration::ZERO }
    }

    /// Moves a request a step on. Returns whether it did.
    fn advance(&self, index: usize) -> bool {
        if self.flights.borrow()[index].held_until > self.clock.get() {
            return false;
        }
        let mut flight = self.flights.borrow_mut().swap_remove(index);
        let (sender, (destination, operation, data)) = (&flight.sender, flight.entry.decode());
        if sender.is_alive() {
            let gid = sender.core(|core| core.nic().handles.gid(destination.parts().0));
            assert_eq!(gid, Some(flight.to.gid), "an address handle went before its request");
        }
        match flight.outcome {
            Some(status) => sender.core(|core| core.nic().rings.complete_send(flight.slot, status)),
            // A dead sender's inline packet may still be on the wire.
            None if sender.is_alive()
                || matches!((operation, data), (Operation::Send(_), Data::Inline(_))) =>
            {
                let status = self.carry(&flight).err().unwrap_or(status::OK);
                let retried = status == status::REMOTE_NOT_READY && !self.scenario.background;
                flight.outcome = Some(status).filter(|_| !retried);
                self.flights.borrow_mut().push(flight);
                return !retried;
            }
            None => {}
        }
        true
    }

    fn carry(&self, flight: &Flight) -> Result<(), u8> {
        let (from, to) = (flight.sender.address.identity.gid, flight.to);
        let owns =
            |node: &&Rc<Node>| node.address.identity == Identity { qkey: node.address.identity.qkey, ..to };
        let target = self.nodes.borrow().iter().find(owns).cloned();
        let target = target.filter(|node| node.core(|core| core.nic().health) == Health::Running);
        let target = target.ok_or(self.scenario.departed)?;
        if target.address.identity.qkey != to.qkey {
            match (self.scenario.wrong_qkey, flight.entry.decode().1) {
                (WrongQkey::Refused, _) => return Err(status::REMOTE_BAD_QP),
                (_, Operation::Rdma(..)) => return Err(status::REMOTE_BAD_KEY),
                (WrongQkey::Dropped, _) => return Ok(()),
                (WrongQkey::Delivered, _) => self.model().totals.count("packets for an earlier owner"),
            }
        }
        let mut model = self.model();
        let injected = (self.scenario.faults && !self.is_calm.get() && model.one_in(3000))
            .then(|| model.rng.choice([2, 3, 4, 11, 12, 13, 18, 99]).unwrap());
        let failure =
            if self.partition.get() == Some((from, to.gid)) { Some(status::UNREACHABLE) } else { injected };
        let unacknowledged = self.partition.get() == Some((to.gid, from));
        if failure.is_some() || unacknowledged {
            model.disturb(flight.sender.life, target.life);
            model.totals.count("requests failed by the device");
        }
        drop(model);
        failure.map_or(Ok(()), Err)?;

        let result = self.execute(flight, &target);
        if result == Err(status::LOCAL_BAD_KEY) {
            let claim =
                flight.sender.core(|core: &mut Core<_>| core.shared.slots.get(flight.slot).unwrap().0.claim);
            assert!(
                claim == Claim::Orphan && !self.scenario.background,
                "the device touched memory after its completion"
            );
        }
        if unacknowledged { Err(status::UNRESPONSIVE) } else { result }
    }

    fn execute(&self, flight: &Flight, target: &Node) -> Result<(), u8> {
        let (sender, Identity { gid, qp, .. }) = (&flight.sender, flight.sender.address.identity);
        let (direction, Remote { address, key }, data) = match flight.entry.decode() {
            (_, Operation::Rdma(direction, remote), data) => (direction, remote, data),
            (_, Operation::Send(immediate), data) => {
                let packet = Packet { from: (gid, qp), immediate, bytes: sender.gather(data)? };
                if !target.accept(&packet) {
                    return Err(status::REMOTE_NOT_READY);
                }
                self.recent.borrow_mut().truncate(7);
                self.recent.borrow_mut().push_front((flight.to, packet));
                return Ok(());
            }
        };
        if target.core(|core| core.nic().handles.find(gid)).is_none() {
            return Err(status::REMOTE_UNKNOWN_PEER);
        }
        if key != USER_KEY {
            return Err(status::REMOTE_BAD_KEY);
        }
        if let (Rdma::Read, Data::Buffers(&[range])) = (direction, data) {
            let bytes =
                self.model().memory.read(address, range.length as usize).expect("a read has a source");
            return sender.fill(range, &bytes);
        }
        let bytes = sender.gather(data)?;
        self.model().memory.write(address, &bytes).expect("a write landed after its completion");
        Ok(())
    }
}
