//! The sizes, faults and kind of device of a run.

use efa_io::cq::status;
use fastrand::Rng;

/// What a device does with a packet whose qkey is wrong.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum WrongQkey {
    Refused,
    Delivered,
    /// It reports success.
    Dropped,
}

#[derive(Clone, Debug)]
pub struct Scenario {
    pub nodes: usize,
    pub hosts: usize,
    pub steps: usize,
    pub send_depth: u16,
    pub receive_depth: u16,
    pub receive_limit: Option<usize>,
    pub inline_size: usize,
    /// A background thread runs, and with it come finite retries and atomics.
    pub background: bool,
    pub join: bool,
    pub handles: usize,
    /// Buffers that can be pinned after the first ones.
    pub spare_buffers: usize,
    /// Endpoints are cancelled, destroyed and created again.
    pub churn: bool,
    /// A few requests are held for a long time.
    pub stragglers: bool,
    /// Deaths, partitions, error statuses and hostile packets.
    pub faults: bool,
    /// Half of all endpoints have the first node at one end.
    pub hub: bool,
    pub wrong_qkey: WrongQkey,
    /// How a request to a queue pair that has gone ends.
    pub departed: u8,
    /// A completion names the device of a sender that has no address handle.
    pub names_senders: bool,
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
            background: true,
            join: true,
            handles: 8,
            spare_buffers: 1 << 20,
            churn: true,
            stragglers: false,
            faults: false,
            hub: false,
            wrong_qkey: WrongQkey::Refused,
            departed: status::REMOTE_BAD_QP,
            names_senders: false,
        }
    }

    pub fn from_seed(seed: u64) -> Self {
        let mut rng = Rng::with_seed(!seed);
        let (send_depth, receive_depth) =
            (rng.choice([1, 2, 5, 16, 64, 256]).unwrap(), rng.choice([1, 3, 8, 64]).unwrap());
        let background = rng.u8(..4) > 0;
        // Only a peer with a background thread can be told from a device that drops its packets.
        let ways = [WrongQkey::Refused, WrongQkey::Delivered, WrongQkey::Dropped];
        let mut scenario = Self {
            nodes: rng.usize(2..=8),
            hosts: rng.usize(1..=5),
            steps: 3000,
            receive_limit: (rng.u8(..5) == 0).then_some(receive_depth.into()),
            inline_size: rng.choice([0, 32, 80]).unwrap(),
            background,
            join: background && rng.u8(..4) > 0,
            handles: rng.choice([2, 8, 8, 8]).unwrap(),
            spare_buffers: rng.choice([0, 40, 1 << 20]).unwrap(),
            stragglers: rng.bool(),
            faults: rng.u8(..4) > 0,
            wrong_qkey: *rng.choice(&ways[..2 + usize::from(background)]).unwrap(),
            departed: rng
                .choice([
                    status::REMOTE_RESET,
                    status::REMOTE_BAD_QP,
                    status::UNRESPONSIVE,
                    status::UNREACHABLE,
                ])
                .unwrap(),
            names_senders: rng.bool(),
            ..Self::calm(send_depth, receive_depth)
        };
        // With neither a qkey nor a sender, a stale packet passes for another host's once in a thousand.
        scenario.names_senders |= scenario.wrong_qkey == WrongQkey::Delivered;
        scenario
    }
}
