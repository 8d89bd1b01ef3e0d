//! A row's name, which spells out its work.

use std::{fmt, str::FromStr};

use anyhow::{Context, Result, bail, ensure};
use srd_patterns::{Kind, Style};

use super::{Answer, Call, Case, Conduct, Direction, Exchange, LEAST_PIECE, Life, Protocol, Verb, Work};
use crate::model::Assumptions;

/// The grammar of a row's name.
pub const GRAMMAR: &str = "\
A row is WORK[-SIZE][-xBURST][-OPTION]..., such as osu-isend-1k-x64-hint-400gbps or uct-am-64-x16-wide.
  WORK    osu-{pingpong,send,isend,put,get}     end to end, on the model of a NIC; send blocks
          uct-{am,put,get}  ucp-{tag,am,stream,put,get,atomic}  mpi-{pingpong,window,alltoall}
                                                host time
          peers-{incast,fanout}                 host time and memory of one interface among many
          life-{open,connect,first,idle,heap,pinned}
          thread-{polling,sending,sleeping}     the background thread's share of a core, in percent
          thread-{first,later}                  time until a target that makes no calls answers
          thread-tail                           time until the end of a burst leaves with no further call
  OPTION  wide            128-byte entries
          verbs           the plugin's verbs data path
          nothread        the plugin's background thread is off
          pN              osu, peers: N peers in turn. An osu row has BURST operations for each
          Nus, Nmps, Ngbps   osu: the trip [10], millions of entries a second [2], the link [100]
          hint            osu-isend, ucp-tag: the hint that Open MPI's MPI_Isend gives
          scatter         osu: scattered places. UCP: scattered pieces of 4 KiB up to SIZE
          sgl             ucp-put: those pieces as one list
          mute            atomics: the target has never sent anything, so UCP does not poll its interface
          peer            UCP: peer error handling
          drain           poll both sides until they are idle, not only until the work is in
          reorder         the device reorders
          bcopy, zcopy    UCT: this call, not the first of short, bcopy and zcopy that fits
          eN              UCT: take turns among N endpoints
          nN              thread: N NICs";

const WORKS: &[(&str, Work)] = &[
    ("osu-pingpong", Work::Osu(Kind::PingPong)),
    ("osu-send", Work::Osu(Kind::Send(Style::Blocking))),
    ("osu-isend", Work::Osu(Kind::Send(Style::NonBlocking))),
    ("osu-put", Work::Osu(Kind::Put)),
    ("osu-get", Work::Osu(Kind::Get)),
    ("uct-am", Work::Uct(Verb::Send)),
    ("uct-put", Work::Uct(Verb::Put)),
    ("uct-get", Work::Uct(Verb::Get)),
    ("ucp-tag", Work::Ucp(Protocol::Tag)),
    ("ucp-am", Work::Ucp(Protocol::Am)),
    ("ucp-stream", Work::Ucp(Protocol::Stream)),
    ("ucp-put", Work::Ucp(Protocol::Put)),
    ("ucp-get", Work::Ucp(Protocol::Get)),
    ("ucp-atomic", Work::Ucp(Protocol::Atomic)),
    ("mpi-pingpong", Work::Mpi(Exchange::PingPong)),
    ("mpi-window", Work::Mpi(Exchange::Window)),
    ("mpi-alltoall", Work::Mpi(Exchange::AllToAll)),
    ("peers-incast", Work::Crowd(Direction::Incast)),
    ("peers-fanout", Work::Crowd(Direction::FanOut)),
    ("life-open", Work::Life(Life::Open)),
    ("life-connect", Work::Life(Life::Connect)),
    ("life-first", Work::Life(Life::FirstMessage)),
    ("life-idle", Work::Life(Life::IdleProgress)),
    ("life-heap", Work::Life(Life::HeapPerEndpoint)),
    ("life-pinned", Work::Life(Life::PinnedPerInterface)),
    ("thread-polling", Work::ThreadShare(Conduct::Polling)),
    ("thread-sending", Work::ThreadShare(Conduct::Sending)),
    ("thread-sleeping", Work::ThreadShare(Conduct::Sleeping)),
    ("thread-first", Work::ThreadAnswer(Answer::First)),
    ("thread-later", Work::ThreadAnswer(Answer::Later)),
    ("thread-tail", Work::ThreadTail),
];

impl Case {
    fn set_flag(&mut self, word: &str) -> bool {
        let (uct, ucp) = (matches!(self.work, Work::Uct(_)), matches!(self.work, Work::Ucp(_)));
        let rma =
            matches!(self.work, Work::Ucp(Protocol::Put | Protocol::Get) | Work::Osu(Kind::Put | Kind::Get));
        match (word, self.work) {
            ("wide", _) => self.wide = true,
            ("verbs", _) => self.verbs = true,
            ("nothread", _) if !self.is_in_real_time() => self.no_thread = true,
            ("drain", _) if uct || ucp => self.drain = true,
            ("reorder", Work::Uct(Verb::Send) | Work::Ucp(_)) => self.reorder = true,
            ("bcopy", _) if uct => self.call = Some(Call::Bcopy),
            ("zcopy", _) if uct => self.call = Some(Call::Zcopy),
            ("peer", _) if ucp => self.peer_errors = true,
            ("hint", Work::Ucp(Protocol::Tag)) => self.hint = true,
            ("hint", Work::Osu(Kind::Send(Style::NonBlocking))) => {
                self.work = Work::Osu(Kind::Send(Style::Hinted));
            }
            ("mute", Work::Ucp(Protocol::Atomic) | Work::ThreadAnswer(_)) => self.mute = true,
            ("scatter", _) if rma => self.scatter = true,
            ("sgl", Work::Ucp(Protocol::Put)) => (self.scatter, self.sgl) = (true, true),
            _ => return false,
        }
        true
    }

    /// A word is letters, a number, and letters again.
    fn set_number(&mut self, word: &str) -> Result<()> {
        let rest = word.trim_start_matches(char::is_alphabetic);
        let prefix = &word[..word.len() - rest.len()];
        let digits = rest.trim_end_matches(char::is_alphabetic);
        let sized = match self.work {
            Work::Ucp(protocol) => protocol != Protocol::Atomic,
            work => matches!(work, Work::Osu(_) | Work::Uct(_) | Work::Mpi(_)),
        };
        let bursts = match self.work {
            Work::Osu(kind) => kind != Kind::PingPong,
            Work::Mpi(exchange) => exchange == Exchange::Window,
            work => matches!(work, Work::Uct(_) | Work::Ucp(_) | Work::Crowd(_)),
        };
        match (prefix, &rest[digits.len()..], self.work) {
            ("", "us", Work::Osu(_)) => self.assumptions.trip_us = fraction(digits)?,
            ("", "mps", Work::Osu(_)) => self.assumptions.entries_per_us = fraction(digits)?,
            ("", "gbps", Work::Osu(_)) => self.assumptions.gbps = number(digits, 400)? as u32,
            ("", _, _) if sized => self.size = number(rest, 64 << 20)?,
            ("x", _, _) if bursts => self.burst = number(rest, 100_000)?,
            ("e", _, Work::Uct(_)) => self.endpoints = number(rest, 100_000)?,
            ("p", _, Work::Osu(_)) => self.peers = number(rest, 256)?,
            ("p", _, Work::Crowd(_)) => self.peers = number(rest, 4096)?,
            ("n", _, Work::ThreadShare(_)) if digits == rest && !rest.is_empty() => {
                self.open_nics = number(rest, 32)?;
            }
            _ => bail!("`{word}` is no option of this work"),
        }
        Ok(())
    }

    fn validate(&self) -> Result<()> {
        ensure!([100, 200, 400].contains(&self.assumptions.gbps), "a link carries 100, 200 or 400 Gb/s");
        match self.work {
            Work::Ucp(_) if self.scatter => {
                ensure!((LEAST_PIECE..=1 << 20).contains(&self.size), "scattered pieces are 4k to 1m");
            }
            Work::Crowd(_) => {
                ensure!(self.burst <= self.peers.min(256), "a burst has at most 256 messages, one a peer");
            }
            _ => {
                ensure!(self.size * self.burst * self.peers <= 1 << 30, "a burst is at most 1 GiB");
                ensure!(self.burst * self.peers <= 1 << 20, "a burst is at most a million operations");
            }
        }
        Ok(())
    }
}

/// A count from 1 to `most`, with an optional binary `k` or `m`.
fn number(text: &str, most: usize) -> Result<usize> {
    let (digits, unit) = match (text.strip_suffix('k'), text.strip_suffix('m')) {
        (Some(digits), _) => (digits, 1 << 10),
        (_, Some(digits)) => (digits, 1 << 20),
        _ => (text, 1),
    };
    let value = digits.parse::<usize>().ok().and_then(|count| count.checked_mul(unit));
    value.filter(|value| (1..=most).contains(value)).with_context(|| format!("`{text}` is not 1 to {most}"))
}

fn fraction(text: &str) -> Result<f64> {
    let value = text.parse().ok().filter(|value| (0.1..=1000.0).contains(value));
    value.with_context(|| format!("`{text}` is not 0.1 to 1000"))
}

/// A size as a name spells it.
pub struct Size(pub usize);

impl fmt::Display for Size {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.0.trailing_zeros() {
            20.. => write!(f, "{}m", self.0 >> 20),
            10.. => write!(f, "{}k", self.0 >> 10),
            _ => write!(f, "{}", self.0),
        }
    }
}

impl FromStr for Case {
    type Err = anyhow::Error;

    fn from_str(name: &str) -> Result<Self> {
        let name = name.to_ascii_lowercase();
        let words: Vec<&str> = name.split('-').collect();
        let (head, options) = words.split_at(words.len().min(2));
        let &(_, work) = WORKS.iter().find(|(known, _)| *known == head.join("-")).context("no such work")?;
        let mut case = Self {
            name: name.clone(),
            work,
            size: 8,
            burst: 1,
            endpoints: 1,
            peers: 1,
            open_nics: 1,
            call: None,
            assumptions: Assumptions::default(),
            wide: false,
            verbs: false,
            no_thread: false,
            // The target of an atomic operation has nothing to wait for, and polls all the same.
            drain: work == Work::Ucp(Protocol::Atomic),
            reorder: false,
            peer_errors: false,
            hint: false,
            mute: false,
            scatter: false,
            sgl: false,
        };
        for word in options {
            if !case.set_flag(word) {
                case.set_number(word)?;
            }
        }
        case.validate().map(|()| case)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_name_sets_the_fields_in_any_letter_case() {
        let case: Case = "UCT-put-4K-x64-zcopy-wide-e10".parse().unwrap();
        assert_eq!((case.work, case.size, case.burst, case.endpoints), (Work::Uct(Verb::Put), 4096, 64, 10));
        assert_eq!((case.call, case.wide), (Some(Call::Zcopy), true));

        let case: Case = "osu-isend-1M-x4-hint-p16-7.5us-5Mps-400Gbps".parse().unwrap();
        assert_eq!(case.pattern().unwrap().to_string(), "4 hinted sends of 1 MiB for each of 16 peers");
        assert_eq!(case.assumptions, Assumptions { trip_us: 7.5, entries_per_us: 5.0, gbps: 400 });
    }

    #[test]
    fn a_name_that_cannot_run_is_refused() {
        let names = "uct uct-tag uct-am-0 uct-am-x0 uct-am-peer uct-am-5us ucp-put-8-scatter ucp-am-64m-x64 \
            ucp-atomic-16 osu-send-hint osu-pingpong-x2 osu-put-0us osu-put-300gbps osu-put-p257 osu-put- \
            peers-incast-x11-p10 thread-first-nothread osu-put-é";
        for name in names.split(' ').chain([""]) {
            assert!(name.parse::<Case>().is_err(), "{name}");
        }
    }
}
