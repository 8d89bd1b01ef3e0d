//! The fabric's objects, while its lock is held.

use std::{fs::File, io, sync::atomic::Ordering::Relaxed};

use efa_io::sq::Buffer;

use super::{
    Cq, Domain, Effect, End, Handle, Owner, Qp, Region, Shared, Slots, access, backing,
    handles::Handles,
    qp_state,
    records::{FAULTS, Nic, Process, State},
};
use crate::{Counters, Error, Fault, FaultId, NicId, Operation, QueuePair, config::REGIONS};

/// The start of a range of registered memory.
#[derive(Clone, Copy, Debug)]
pub struct Place {
    pub owner: Owner,
    pub backing: i32,
    pub position: u64,
}

impl Place {
    pub fn after(self, bytes: usize) -> Self {
        Self { position: self.position + bytes as u64, ..self }
    }

    /// The address, if this is ordinary memory of the calling process.
    pub fn local(&self, tables: &Tables<'_>) -> Option<*mut u8> {
        (self.owner == tables.me && self.backing == backing::HOST).then_some(self.position as *mut u8)
    }
}

pub struct Tables<'a> {
    pub shared: &'a Shared,
    /// This process, or 0 if it has not joined.
    pub me: Owner,
    pub state: &'a mut State,
    pub(super) nics: &'a mut [Nic],
    pub(super) processes: &'a mut [Process],
    pub(super) qps: &'a mut [Qp],
    pub(super) cqs: &'a mut [Cq],
    pub(super) domains: &'a mut [Domain],
    pub(super) handles: &'a mut [Handle],
    pub(super) regions: &'a mut [Region],
}

impl Drop for Tables<'_> {
    fn drop(&mut self) {
        self.state.holder = 0;
        // SAFETY: `lock` made this value on this thread, and it is not used again.
        unsafe { self.shared.unlock() };
    }
}

macro_rules! per_nic_tables {
    ($($name:ident: $row:ty),*) => {$(
        pub fn $name(&mut self, nic: NicId) -> Slots<'_, $row> {
            let (position, rows) = (self.shared.position(nic), self.shared.capacity.$name);
            Slots { marks: &mut self.nics[position].$name, rows: &mut self.$name[position * rows..][..rows] }
        }
    )*};
}

impl<'a> Tables<'a> {
    /// Takes the fabric's lock for `me`, and clears up after a process that died with it.
    pub fn lock(shared: &'a Shared, me: Option<Owner>) -> Self {
        let abandoned = shared.lock();
        // SAFETY: the lock is held until this value is dropped, and the order is that of the layout.
        let mut tables = unsafe {
            Self {
                shared,
                me: me.unwrap_or(0),
                state: &mut shared.table(0)[0],
                nics: shared.table(1),
                processes: shared.table(2),
                qps: shared.table(3),
                cqs: shared.table(4),
                domains: shared.table(5),
                handles: shared.table(6),
                regions: shared.table(7),
            }
        };
        if abandoned {
            tables.remove_process(tables.state.holder);
        }
        tables.state.holder = tables.me;
        tables
    }

    per_nic_tables!(qps: Qp, cqs: Cq, domains: Domain, handles: Handle);

    pub fn counters(&mut self, nic: NicId) -> &mut Counters {
        &mut self.nics[self.shared.position(nic)].counters
    }

    pub fn next_serial(&mut self) -> u64 {
        self.state.last_serial += 1;
        self.state.last_serial
    }

    /// Draws from the fabric's seed.
    pub fn draw<T>(&mut self, draw: impl FnOnce(&mut fastrand::Rng) -> T) -> T {
        let mut dice = fastrand::Rng::with_seed(self.state.dice);
        let drawn = draw(&mut dice);
        self.state.dice = dice.get_seed();
        drawn
    }

    /// Never true for 0.
    pub fn one_in(&mut self, times: u32) -> bool {
        times != 0 && self.draw(|dice| dice.u32(..times) == 0)
    }

    fn processes(&mut self) -> Slots<'_, Process> {
        Slots { marks: &mut self.state.processes, rows: self.processes }
    }

    pub(super) fn process(&self, owner: Owner) -> Process {
        self.processes[owner as usize - 1]
    }

    /// Adds this process, which counts as alive while the returned file is open.
    pub fn join(&mut self) -> io::Result<(Owner, File)> {
        self.reap();
        let serial = self.next_serial();
        let alive = self.shared.hold_alive(serial)?;
        let slot = self.processes().first_free().ok_or(io::Error::from_raw_os_error(libc::ENOMEM))?;
        let owner = slot as Owner + 1;
        self.processes().put(slot, Process { owner, pid: std::process::id(), serial });
        self.shared.process_count().fetch_add(1, Relaxed);
        Ok((owner, alive))
    }

    /// Frees what dead processes held.
    pub fn reap(&mut self) {
        let owners: Vec<_> = self.processes().live().map(|(_, process)| process.owner).collect();
        for owner in owners {
            self.check_alive(owner);
        }
    }

    /// Whether a process lives. If not, frees what it held.
    pub(super) fn check_alive(&mut self, owner: Owner) -> bool {
        let alive = owner == self.me || self.shared.is_alive(self.process(owner).serial);
        if !alive {
            self.remove_process(owner);
        }
        alive
    }

    /// Counts afresh, since the process may have died half way through a change.
    pub(super) fn remove_process(&mut self, owner: Owner) {
        for nic in self.shared.config.nics() {
            self.domains(nic).remove_owner(owner);
            *self.counters(nic) = Counters {
                queue_pairs: self.qps(nic).remove_owner(owner),
                completion_queues: self.cqs(nic).remove_owner(owner),
                address_handles: self.handles(nic).remove_owner(owner),
                regions: 0,
                pinned_bytes: 0,
                ..*self.counters(nic)
            };
            self.handle_index(nic).relink();
        }
        self.regions().remove_owner(owner);
        for (_, region) in (Slots { marks: &mut self.state.regions, rows: self.regions }).live() {
            let counters = &mut self.nics[region.nic as usize].counters;
            counters.regions += 1;
            counters.pinned_bytes += region.pinned_bytes;
        }
        let remaining = self.processes().remove_owner(owner);
        self.shared.process_count().store(remaining as u32, Relaxed);
    }

    pub fn qp(&mut self, end: End) -> Option<&mut Qp> {
        if !self.shared.exists(end.nic) {
            return None;
        }
        let slot = self.qp_slot(end.qp);
        self.qps(end.nic).get(slot).filter(|qp| qp.number == end.qp)
    }

    pub(super) fn qp_slot(&self, number: u16) -> usize {
        usize::from(number) & (self.shared.capacity.qps - 1)
    }

    /// Gives the queue pair a number. `None` at the limit.
    pub fn add_qp(&mut self, nic: NicId, qp: Qp) -> Option<u16> {
        let limit = self.state.limits.queue_pairs.min(self.shared.config.limits.queue_pairs);
        if self.counters(nic).queue_pairs >= limit {
            return None;
        }
        let position = self.shared.position(nic);
        let first = if self.shared.config.reuse_qp_numbers {
            self.qps(nic).first_free()? as u16
        } else {
            self.nics[position].next_qp_number
        };
        let number = (first..u16::MAX).chain(0..first).find(|&number| {
            let slot = self.qp_slot(number);
            self.qps(nic).get(slot).is_none()
        })?;
        self.nics[position].next_qp_number = number + 1;
        let slot = self.qp_slot(number);
        self.qps(nic).put(slot, Qp { number, ..qp });
        self.counters(nic).queue_pairs += 1;
        Some(number)
    }

    pub fn remove_qp(&mut self, end: End) {
        let slot = self.qp_slot(end.qp);
        self.qps(end.nic).remove(slot);
        self.counters(end.nic).queue_pairs -= 1;
    }

    /// Moves a working queue pair to the error state or to SQE, and has its owner's device look.
    pub fn stop(&mut self, end: End, state: u8) {
        let Some(qp) = self.qp(end).filter(|qp| (qp_state::RTR..state).contains(&qp.state)) else { return };
        qp.state = state;
        let owner = qp.owner;
        self.counters(end.nic).stops += 1;
        self.shared.stops().fetch_add(1, Relaxed);
        self.shared.alarm(owner).ring();
    }

    pub(crate) fn queue_pairs(&mut self) -> Vec<QueuePair> {
        let mut all = Vec::new();
        for nic in self.shared.config.nics() {
            all.extend(self.qps(nic).live().map(|(_, qp)| (nic, *qp)));
        }
        all.sort_by_key(|(_, qp)| qp.rings.serial);
        let describe = |(nic, qp): (NicId, Qp)| QueuePair {
            nic,
            number: qp.number,
            qkey: qp.qkey,
            pid: self.process(qp.owner).pid,
            service_level: qp.service_level,
            vector: self
                .cqs(nic)
                .get(qp.recv_cq.slot as usize)
                .filter(|cq| cq.channel >= 0)
                .map(|cq| cq.vector),
            stopped: qp.state >= qp_state::SQE,
        };
        all.into_iter().map(describe).collect()
    }

    fn handle_index(&mut self, nic: NicId) -> Handles<'_> {
        let (position, rows) = (self.shared.position(nic), self.shared.capacity.handles);
        Handles { nic: &mut self.nics[position], rows: &mut self.handles[position * rows..][..rows] }
    }

    /// The number of the handle for `peer` in a protection domain of `nic`.
    pub fn handle_for(&mut self, nic: NicId, domain: u32, peer: NicId) -> Option<usize> {
        self.handle_index(nic).find(domain, &peer.gid())
    }

    /// Takes a reference to the one handle for `peer` in a domain. `None` at the limit.
    pub fn hold_handle(&mut self, nic: NicId, domain: u32, peer: NicId) -> Option<usize> {
        let slot = self.handle_for(nic, domain, peer).or_else(|| {
            let (owner, serial) = (self.me, self.next_serial());
            let fresh = Handle { owner, domain, gid: peer.gid(), references: 0, next: 0, serial };
            let has_room = self.counters(nic).address_handles < self.state.limits.address_handles;
            has_room.then(|| self.handle_index(nic).insert(fresh))?
        })?;
        self.handles(nic).get(slot)?.references += 1;
        self.counters(nic).handle_commands += 1;
        Some(slot)
    }

    /// Gives a reference back, which aborts the requests in flight through any of them.
    pub fn release_handle(&mut self, nic: NicId, slot: usize) {
        let serial = self.next_serial();
        let Some(handle) = self.handles(nic).get(slot) else { return };
        (handle.serial, handle.references) = (serial, handle.references - 1);
        if handle.references == 0 {
            self.handle_index(nic).remove(slot);
        }
        self.counters(nic).handle_commands += 1;
    }

    fn regions(&mut self) -> Slots<'_, Region> {
        Slots { marks: &mut self.state.regions, rows: self.regions }
    }

    /// Returns the slot and the region with its keys. `None` at a limit.
    pub fn add_region(&mut self, region: Region) -> Option<(usize, Region)> {
        let slot = self.regions().first_free()?;
        let (limits, counters) = (self.state.limits, &mut self.nics[region.nic as usize].counters);
        let pinned = counters.pinned_bytes + region.pinned_bytes;
        let pages = pinned / self.shared.config.page_size;
        if counters.regions >= limits.regions || pinned > limits.pinned_bytes || pages > limits.pinned_pages {
            return None;
        }
        counters.regions += 1;
        counters.pinned_bytes = pinned;
        let region = Region { generation: self.regions[slot].generation.wrapping_add(1), ..region };
        self.regions().put(slot, region);
        Some((slot, region))
    }

    pub fn remove_region(&mut self, slot: usize) {
        let region = &self.regions[slot];
        let counters = &mut self.nics[region.nic as usize].counters;
        counters.regions -= 1;
        counters.pinned_bytes -= region.pinned_bytes;
        self.regions().remove(slot);
    }

    /// Where a buffer's bytes are, if its key allows `wanted` in a protection domain of `nic`.
    pub fn resolve(
        &self,
        nic: NicId,
        domain: u32,
        buffer: &Buffer,
        wanted: u32,
    ) -> Result<Place, &'static str> {
        let slot = buffer.key as usize % REGIONS;
        let region = &self.regions[slot];
        let remote = wanted & (access::REMOTE_READ | access::REMOTE_WRITE) != 0;
        if region.owner == 0 || buffer.key != if remote { region.rkey(slot) } else { region.lkey(slot) } {
            return Err("no region has this key");
        }
        if region.nic as usize != self.shared.position(nic) || region.domain != domain {
            return Err("the key belongs to another protection domain");
        }
        if region.access & wanted != wanted {
            return Err("the region is not writable");
        }
        let offset = buffer.address.checked_sub(region.start);
        match offset.filter(|offset| offset.saturating_add(buffer.length.into()) <= region.length) {
            Some(offset) => {
                Ok(Place { owner: region.owner, backing: region.backing, position: region.position + offset })
            }
            None => Err("the range is outside the key's region"),
        }
    }

    pub fn faults(&mut self) -> &mut [Fault] {
        &mut self.state.faults[..self.state.fault_count as usize]
    }

    pub(crate) fn add_fault(&mut self, mut fault: Fault) -> Result<FaultId, Error> {
        fault.id = FaultId(self.next_serial());
        let full = || Error::Invalid(format!("a fabric holds at most {FAULTS} faults; remove one first"));
        *self.state.faults.get_mut(self.state.fault_count as usize).ok_or_else(full)? = fault;
        self.state.fault_count += 1;
        Ok(fault.id)
    }

    pub(crate) fn remove_fault(&mut self, id: FaultId) {
        if let Some(index) = self.faults().iter().position(|fault| fault.id == id) {
            self.faults()[index..].rotate_left(1);
            self.state.fault_count -= 1;
        }
    }

    pub fn has_fault(&mut self, id: FaultId) -> bool {
        self.faults().binary_search_by_key(&id.0, |fault| fault.id.0).is_ok()
    }

    /// What the oldest fault that strikes a request does to it, or else the sending NIC's choices.
    pub fn strike(
        &mut self,
        from: End,
        to: End,
        operation: Operation,
        dice: &mut fastrand::Rng,
    ) -> Option<Effect> {
        self.faults().iter_mut().find_map(|fault| fault.strike(from, to, operation, dice)).or_else(|| {
            let choices = &self.shared.profile(from.nic).choices;
            if self.one_in(choices.timeout_one_in) {
                return self.draw(|dice| dice.choice([Effect::Lose, Effect::LoseAnswer]));
            }
            self.one_in(choices.stop_one_in).then_some(Effect::Stop)
        })
    }

    pub fn refuses_handle(&mut self, from: NicId, to: NicId, dice: &mut fastrand::Rng) -> bool {
        self.faults().iter_mut().any(|fault| fault.refuses(from, to, dice))
    }
}
