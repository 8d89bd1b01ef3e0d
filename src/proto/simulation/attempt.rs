//! Turns an operation of the model into calls of the core.

use efa_io::sq;
use efa_io::wqe::{Rdma, Remote};

use super::memory::{BAD_KEY, Side, USER_KEY, pattern};
use super::model::{Model, Open, Operation, message};
use super::nic::{SEGMENT, SimNic};
use crate::proto::atomic::{Atomic, Operator, Width};
use crate::proto::{Core, EndpointId, Fetch, Flushed, Framed, Refusal, Token, Transfer};

/// One try at an operation, which notes in `open` what its completion must show.
pub struct Attempt<'a> {
    pub model: &'a mut Model,
    pub id: EndpointId,
    pub token: Token,
    pub open: Open,
}

impl Attempt<'_> {
    fn local(&mut self, bytes: Vec<u8>) -> sq::Buffer {
        let (length, address) = (bytes.len() as u32, self.model.memory.add(Side::Local, bytes));
        self.open.local.push(address);
        sq::Buffer { length, key: USER_KEY, address }
    }

    /// A block for a put to fill.
    fn target(&mut self, length: usize) -> Remote {
        let address = self.model.memory.add(Side::Remote, vec![0; length]);
        self.open.expected.push(address);
        Remote { address, key: USER_KEY }
    }

    fn write(&mut self, length: usize) -> Transfer {
        Transfer { local: self.local(pattern(length)), remote: self.target(length) }
    }

    fn read(&mut self, length: usize) -> Transfer {
        let local = self.local(vec![0; length]);
        self.open.expected.push(local.address);
        Transfer {
            local,
            remote: Remote { address: self.model.memory.add(Side::Remote, pattern(length)), key: USER_KEY },
        }
    }

    fn add(&mut self, core: &mut Core<SimNic>, key: u32, result: Option<Token>) -> Result<(), Refusal> {
        let (remote, width) = (Remote { address: self.open.endpoint as u64, key }, Width::Bits64);
        self.open.prior = result.map(|_| self.model.endpoints[self.open.endpoint].additions);
        core.atomic(
            self.id,
            &Atomic { remote, width, operator: Operator::Add, operand: 1, compare: 0 },
            result,
            result,
        )
    }

    pub fn run(&mut self, core: &mut Core<SimNic>) -> Result<Flushed, Refusal> {
        let (id, token, name) = (self.id, Some(self.token), self.open.endpoint);
        let length = self.model.rng.usize(1..=SEGMENT.into());
        let (done, in_progress) = (|()| Flushed::Done, |()| Flushed::InProgress);
        match self.open.operation {
            Operation::Short(index) => {
                let (handler, bytes) = message(name, index);
                if core.try_join_message(id, handler, &bytes[..])
                    || core.try_send_inline(id, handler, &bytes[..])
                {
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
            Operation::ZeroCopy(index) | Operation::Footed(index) => {
                let (handler, bytes) = message(name, index);
                let footer = if self.open.operation == Operation::Footed(index) { 1 + length % 7 } else { 0 };
                let (rest, footer) = bytes.split_at(bytes.len() - footer);
                let (header, data) = rest.split_at(length % rest.len());
                let message = Framed { header, data: self.local(data.to_vec()), footer };
                core.send_zero_copy(id, handler, message, token).map(in_progress)
            }
            Operation::Split(index) => {
                let (handler, bytes) = message(name, index);
                let (header, data) = bytes.split_at(length % 3);
                let pieces = data.chunks(data.len().div_ceil(2 + length % 2));
                let pieces: Vec<_> = pieces.map(|piece| self.local(piece.to_vec())).collect();
                core.send_split(id, handler, header, &pieces, token).map(in_progress)
            }
            Operation::Add => self.add(core, USER_KEY, None).map(done),
            Operation::AddBadKey => self.add(core, BAD_KEY, None).map(done),
            Operation::FetchAdd => self.add(core, USER_KEY, token).map(in_progress),
            Operation::Put => {
                let (remote, data) = (self.target(length), pattern(length));
                if core.try_join_put(id, remote, &data) || core.try_put_inline(id, remote, &data) {
                    Ok(())
                } else {
                    core.put(id, remote, &data)
                }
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
