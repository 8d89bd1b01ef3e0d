//! UCP's lanes and protocols under the plugin, beside those under the built-in srd.
//!
//! `SRD_TEST_EVERY_JOB` asks for the long form, which `tests/releases/compat.sh` runs on each UCX.

mod differences;
mod observe;

use crate::harness::*;
use differences::{Endpoint, LANES, Lanes, PROTOCOLS, Protocols};
use observe::*;
use std::collections::BTreeSet;

/// Unset, and the lists that the docs give.
const TRANSPORTS: [Option<&str>; 6] =
    [None, Some("srd"), Some("srd,self"), Some("srd,sm,self"), Some("srd,tcp"), Some("^tcp")];
const SENDS: [&str; 3] = ["tag_send", "tag_send(fast-completion)", "tag_send(multi)"];

fn job(transports: Option<&str>, profile: Profile, nics: usize, between_hosts: bool, ranks: &[u32]) -> Job {
    let endpoints = ranks.iter().flat_map(|&ranks| [(ranks, false), (ranks, true)]).collect();
    Job { transports: transports.map(String::from), profile, nics, between_hosts, endpoints }
}

/// Checks a few jobs, or in the long form every combination.
fn check_jobs(between_hosts: bool, few: &[(Option<&str>, Profile, usize, &[u32])]) {
    let mut jobs = few.to_vec();
    if std::env::var_os("SRD_TEST_EVERY_JOB").is_some() {
        use Profile as P;
        let hosts = [(P::V2, 1), (P::V3, 1), (P::V4, 1), (P::V2, 4), (P::V4, 8), (P::V2, 32)];
        let ranks = |nics| if nics < 32 { &[1, 2, 4, 16, 96, 192][..] } else { &[1, 8, 192] };
        jobs = TRANSPORTS
            .iter()
            .flat_map(|&list| hosts.map(|(profile, nics)| (list, profile, nics, ranks(nics))))
            .collect();
    }
    // The built-in is complete from 1.20, and the only package of 1.21 was built without it.
    let release = ucx_release();
    let has_built_in = release == 20 || release >= 22;
    let mut unexplained = Vec::new();
    for job in
        jobs.into_iter().map(|(list, profile, nics, ranks)| job(list, profile, nics, between_hosts, ranks))
    {
        let (ours, theirs) = (observe(&job, true), has_built_in.then(|| observe(&job, false)));
        for (index, &(ranks, handles_errors)) in job.endpoints.iter().enumerate() {
            let endpoint = Endpoint { job: &job, ranks, handles_errors };
            expect_right(endpoint, &ours[index], release);
            let found = theirs.iter().flat_map(|theirs| compare(endpoint, &theirs[index], &ours[index]));
            unexplained.extend(found.map(|difference| format!("{endpoint}: {difference}")));
        }
    }
    assert!(unexplained.is_empty(), "differences that nobody chose:\n{}", unexplained.join("\n"));
}

/// What holds under the plugin, whatever the built-in does.
fn expect_right(endpoint: Endpoint<'_>, choices: &Choices, release: u32) {
    let expect = |holds: bool, what: &str| assert!(holds, "{endpoint}: expected {what}: {choices:#?}");
    let may_have_none = endpoint.maps_memory() && choices.providers.is_empty();
    expect(may_have_none || choices.providers.iter().eq(["srd"]), "the plugin's lanes");
    if endpoint.maps_memory() {
        let put = choices.protocol("put", 8);
        return expect(
            put.method == Method::Short && put.transports != ["srd"],
            "small puts in shared memory",
        );
    }
    // UCX 1.18 has no get that handles errors.
    let may_offload =
        |operation: &str| release > 18 || !endpoint.handles_errors || !operation.starts_with("get");
    let mut tables = choices.tables.iter().filter(|(operation, _)| may_offload(operation));
    expect(tables.all(|(_, table)| table.values().all(|it| it.method != Method::Emulation)), "RDMA");
    if endpoint.job.between_hosts {
        expect(choices.lanes.values().flatten().all(|transport| transport == "srd"), "srd in every lane");
        for send in SENDS {
            expect(choices.rendezvous(send) <= 512 << 10, "rendezvous by 512 KiB");
            expect(choices.protocol(send, 8192).method == Method::Short, "sends that can share a packet");
        }
    }
}

/// The differences for which no reason is listed.
fn compare(endpoint: Endpoint<'_>, built_in: &Choices, plugin: &Choices) -> Vec<String> {
    assert!(built_in.providers.iter().all(|component| component == "ib"), "{endpoint}: {built_in:#?}");
    let mut found = Vec::new();
    for role in built_in.lanes.keys().chain(plugin.lanes.keys()).collect::<BTreeSet<_>>() {
        let [built_in, plugin] =
            [built_in, plugin].map(|it| it.lanes.get(role).map_or(&[][..], Vec::as_slice));
        let lanes = Lanes { endpoint, role, built_in, plugin };
        if built_in != plugin && !LANES.iter().any(|(_, covers)| covers(&lanes)) {
            found.push(format!("{role} lanes: {built_in:?} became {plugin:?}"));
        }
    }
    for operation in built_in.tables.keys() {
        for size in (0..=24).flat_map(|power| [1 << power, 3 << power >> 1]) {
            let thresholds = [built_in, plugin].map(|it| it.rendezvous(operation));
            let [built_in, plugin] = [built_in, plugin].map(|it| it.protocol(operation, size));
            let protocols = Protocols { endpoint, operation, size, built_in, plugin, thresholds };
            if built_in != plugin && !PROTOCOLS.iter().any(|(_, covers)| covers(&protocols)) {
                found.push(format!("{operation} of {size}: {built_in:?} became {plugin:?}"));
            }
        }
    }
    found
}

#[test]
fn between_hosts_every_difference_is_chosen() {
    check_jobs(
        true,
        &[
            (None, Profile::V2, 1, &[1, 4, 96]),
            (Some("srd"), Profile::V4, 4, &[1]),
            (Some("^tcp"), Profile::V2, 4, &[1]),
        ],
    );
}

#[test]
fn within_a_host_every_difference_is_chosen() {
    check_jobs(false, &[(Some("srd,sm,self"), Profile::V3, 1, &[2])]);
}

#[test]
fn srd_keeps_its_lanes_beside_datagrams() {
    let choices = &observe(&job(Some("srd,ud"), Profile::V3, 1, true, &[1]), true)[0];
    assert!(choices.lanes["am"] == ["srd"] && choices.providers.iter().eq(["srd"]), "{choices:#?}");
}

#[test]
fn puts_are_short_where_no_shared_memory_can_lose_by_it() {
    let choices = &observe(&job(Some("srd"), Profile::V3, 1, true, &[1]), true)[0];
    assert_eq!(
        *choices.protocol("put", 8),
        Protocol { method: Method::Short, transports: vec!["srd".into()] }
    );
}
