//! Many cores on a seeded in-memory fabric with a simulated clock, checked against a simple model.
//!
//! A seed decides everything: sizes, traffic, delivery order and faults. `SRD_SEED=N` replays one,
//! and `SRD_SEEDS=N` runs that many.

mod attempt;
mod dma;
mod fabric;
mod memory;
mod model;
mod nic;
mod node;
mod scenario;
mod scripts;
mod totals;
mod traffic;
mod world;

use std::env;

use proptest::prelude::*;
use proptest::test_runner::{Config, RngSeed};

use self::{scenario::Scenario, totals::Totals, world::World};

/// Property tests draw the same cases on every run.
pub fn seeded(cases: u32) -> Config {
    Config { cases, rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Config::default() }
}

#[test]
fn every_fault_at_once() {
    let number = |name| env::var(name).ok().map(|value| value.parse::<u64>().expect("a whole number"));
    let seeds = number("SRD_SEED").map_or(0..number("SRD_SEEDS").unwrap_or(400), |seed| seed..seed + 1);
    let mut totals = Totals::default();
    for seed in seeds.clone() {
        let run = std::panic::catch_unwind(|| World::run(seed, Scenario::from_seed(seed)));
        totals.add(run.unwrap_or_else(|_| panic!("replay this with SRD_SEED={seed}")));
    }
    println!("{} seeds\n{totals}", seeds.end - seeds.start);
    if seeds.count() >= 100 {
        totals.assert_all_happened();
    }
}

#[test]
fn a_seed_replays_exactly() {
    assert_eq!(World::run(7, Scenario::from_seed(7)), World::run(7, Scenario::from_seed(7)));
}

/// One packet stays behind while the sequence numbers of the rest wrap several times.
#[test]
fn long_streams_keep_their_order_past_stragglers() {
    for seed in 0..3 {
        let calm = Scenario { steps: 120_000, churn: false, stragglers: true, ..Scenario::calm(256, 1024) };
        let totals = World::run(seed, calm);
        assert!(totals.get("messages delivered") > 100_000, "{totals}");
    }
}

#[test]
fn hundreds_of_cores_around_one_hub() {
    for seed in 0..4 {
        let crowd = Scenario {
            nodes: 300,
            hosts: 60,
            handles: 64,
            steps: 6000,
            hub: true,
            ..Scenario::from_seed(seed)
        };
        let totals = World::run(seed, crowd);
        assert!(
            totals.get("endpoints created") > 2000 && totals.get("messages delivered") > 2000,
            "{totals}"
        );
    }
}

proptest! {
    #![proptest_config(seeded(100))]

    #[test]
    fn reordering_loses_nothing_at_any_queue_size(seed: u64, send_depth in 1u16..40, receive_depth in 1u16..40) {
        let totals = World::run(seed, Scenario::calm(send_depth, receive_depth));
        prop_assert!(totals.get("messages delivered") > 0);
        prop_assert_eq!(totals.get("packets dropped"), 0);
        prop_assert_eq!(totals.get("endpoints failed"), 0);
    }
}
