//! The cache, with the test in the firmware's place.

use std::io;
use std::sync::Barrier;
use std::thread;

use super::*;

#[derive(Default)]
struct Firmware {
    /// The peers that have a handle, whose numbers are their own.
    live: Mutex<BTreeSet<u8>>,
    limit: usize,
    created: AtomicU64,
    /// Commands for this peer meet the test at the barrier twice.
    slow: Option<(u8, Barrier)>,
}

struct Handle<'a>(&'a Firmware, u8);

impl Firmware {
    fn with_room_for(limit: usize) -> Self {
        Self { limit, ..Self::default() }
    }

    fn linger(&self, peer: u8) {
        if let Some((_, barrier)) = self.slow.as_ref().filter(|slow| slow.0 == peer) {
            (0..2).for_each(|_| _ = barrier.wait());
        }
    }

    fn create(&self, peer: u8) -> Result<(u16, Handle<'_>), Problem> {
        self.linger(peer);
        let mut live = self.live.lock().unwrap();
        if live.len() == self.limit {
            return Err(Problem::Call("create", io::Error::from_raw_os_error(libc::ENOMEM)));
        }
        assert!(live.insert(peer), "a duplicate");
        self.created.fetch_add(1, Relaxed);
        Ok((peer.into(), Handle(self, peer)))
    }

    fn live(&self) -> Vec<u8> {
        self.live.lock().unwrap().iter().copied().collect()
    }
}

impl Drop for Handle<'_> {
    fn drop(&mut self) {
        self.0.linger(self.1);
        self.0.live.lock().unwrap().remove(&self.1);
    }
}

struct Domain<'a>(&'a Firmware, HandleCache<Handle<'a>>);

fn at(millis: u64) -> Duration {
    Duration::from_millis(millis)
}

impl<'a> Domain<'a> {
    /// It keeps up to `unused` handles.
    fn new(firmware: &'a Firmware, unused: u32) -> Self {
        let cache = HandleCache::new(unused * UNUSED_SHARE);
        cache.add_keeper();
        Self(firmware, cache)
    }

    fn acquire(&self, peer: u8, millis: u64) -> bool {
        let number = self.1.acquire(Gid([peer; 16]), || at(millis), || self.0.create(peer));
        number.map(|number| assert_eq!(number, peer.into())).is_ok()
    }

    fn release(&self, peer: u8, millis: u64) {
        self.1.release(Gid([peer; 16]), || at(millis));
    }

    fn visit(&self, peer: u8, millis: u64) {
        assert!(self.acquire(peer, millis));
        self.release(peer, millis);
    }
}

#[test]
fn a_peer_that_comes_back_in_time_costs_no_command() {
    let firmware = Firmware::with_room_for(100);
    let domain = Domain::new(&firmware, 4);
    (0..100).for_each(|round| domain.visit(1, round * 1000));
    assert_eq!((firmware.created.load(Relaxed), domain.1.used()), (1, 0));
    let expiry = at(99_000) + KEEP_TIME;
    assert_eq!((domain.1.expire(|| expiry - at(1)), firmware.live()), (Some(at(1)), vec![1]));
    assert_eq!((domain.1.expire(|| expiry), firmware.live()), (None, vec![]));
}

#[test]
fn a_domain_keeps_only_its_share_and_only_while_it_has_a_keeper() {
    let firmware = Firmware::with_room_for(100);
    let domain = Domain::new(&firmware, 2);
    assert!(domain.acquire(9, 0));
    [1, 2, 1, 3].into_iter().zip(0..).for_each(|(peer, millis)| domain.visit(peer, millis));
    assert_eq!(firmware.live(), [1, 3, 9]);
    domain.1.remove_keeper(at(5));
    domain.visit(4, 6);
    assert_eq!(firmware.live(), [9]);
}

#[test]
fn a_shortage_takes_unused_handles_only_and_ends_the_keeping_for_a_while() {
    let firmware = Firmware::with_room_for(3);
    let domain = Domain::new(&firmware, 4);
    assert!(domain.acquire(1, 0));
    domain.visit(3, 1);
    domain.visit(2, 2);
    assert!(domain.acquire(4, 3));
    assert_eq!(firmware.live(), [1, 2, 4]);
    assert!(domain.acquire(5, 4) && !domain.acquire(6, 5));
    domain.release(4, 6);
    assert_eq!(firmware.live(), [1, 5]);
    domain.visit(6, 5 + KEEP_TIME.as_millis() as u64);
    assert_eq!(firmware.live(), [1, 5, 6]);
}

#[test]
fn a_slow_command_holds_up_no_other_handle() {
    let firmware = Firmware { slow: Some((7, Barrier::new(2))), ..Firmware::with_room_for(100) };
    let (domain, barrier) = (Domain::new(&firmware, 0), &firmware.slow.as_ref().unwrap().1);
    assert!(domain.acquire(1, 0));
    thread::scope(|scope| {
        scope.spawn(|| domain.visit(7, 0));
        // First while it is created, then while it is destroyed.
        for _ in 0..2 {
            barrier.wait();
            domain.visit(1, 0);
            domain.visit(2, 0);
            assert_eq!(domain.1.inspect(1, |handle| handle.1), Some(1));
            barrier.wait();
        }
    });
    assert_eq!(firmware.live(), [1]);
}

#[test]
fn threads_never_make_a_duplicate_or_lose_a_handle_in_use() {
    let firmware = Firmware::with_room_for(5);
    let domain = Domain::new(&firmware, 2);
    thread::scope(|scope| {
        for seed in 0..4 {
            let (domain, mut rng) = (&domain, fastrand::Rng::with_seed(seed));
            scope.spawn(move || {
                for round in 0..5000 {
                    // Four threads use at most four handles, so there is always room.
                    let peer = rng.u8(..8);
                    assert!(domain.acquire(peer, round * 100));
                    assert!(domain.0.live().contains(&peer));
                    domain.release(peer, round * 100);
                }
            });
        }
    });
    while domain.1.expire(|| Duration::MAX).is_some() {}
    assert_eq!(firmware.live(), []);
}
