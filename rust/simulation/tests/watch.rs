//! Watches and confirmations on a simulated network, with members that die, freeze and come late.

use std::cmp::Reverse;
use std::collections::{BinaryHeap, VecDeque};
use std::time::Duration;

use fastrand::Rng;
use rankgroups_core::Timing;
use rankgroups_core::watch::{Cause, Message, Process, Watcher, dialled};

const TIMEOUT: Duration = Duration::from_secs(3);
const SECOND: Duration = Duration::from_secs(1);

struct Member {
    watcher: Watcher,
    /// By link. `None` is the end of the connection.
    inbox: VecDeque<(usize, Option<Message>)>,
    is_running: bool,
    is_closed: bool,
    next_tick: Duration,
}

/// All that a member sends at once arrives together, after a random delay and in order.
struct Network {
    members: Vec<Member>,
    wakeups: BinaryHeap<Reverse<(Duration, usize)>>,
    now: Duration,
    rng: Rng,
    messages: usize,
}

impl Network {
    fn new(size: usize, timeout: Option<Duration>, seed: u64) -> Self {
        let process = |index: usize| Process {
            rank: index as u32,
            ..Process::default()
        };
        let member = |index| {
            let peers = Vec::from_iter(dialled(index, size).into_iter().map(process));
            let mut watcher = Watcher::new(process(index), peers, Timing::DEFAULT);
            for round in 0..watcher.rounds() {
                let peer = process((index + size - (1 << round)) % size);
                watcher.accept(watcher.rounds() + round, peer, Duration::ZERO);
            }
            watcher.timeout = timeout;
            Member {
                watcher,
                inbox: VecDeque::new(),
                is_running: true,
                is_closed: false,
                next_tick: Duration::MAX,
            }
        };
        Self {
            members: (0..size).map(member).collect(),
            wakeups: (0..size)
                .map(|own| Reverse((Duration::ZERO, own)))
                .collect(),
            now: Duration::ZERO,
            rng: Rng::with_seed(seed),
            messages: 0,
        }
    }

    fn post(&mut self, from: usize, link: usize, message: Option<Message>) {
        let (size, rounds) = (self.members.len(), self.members[from].watcher.rounds());
        let (to, its_link) = match link.checked_sub(rounds) {
            None => ((from + (1 << link)) % size, rounds + link),
            Some(round) => ((from + size - (1 << round)) % size, round),
        };
        self.messages += 1;
        if self.members[to].inbox.is_empty() {
            let delay = Duration::from_micros(self.rng.u64(50..2_000));
            self.wakeups.push(Reverse((self.now + delay, to)));
        }
        self.members[to].inbox.push_back((its_link, message));
    }

    fn close(&mut self, index: usize) {
        if !std::mem::replace(&mut self.members[index].is_closed, true) {
            (0..2 * self.members[index].watcher.rounds())
                .for_each(|link| self.post(index, link, None));
        }
    }

    fn act(&mut self, index: usize, step: impl FnOnce(&mut Watcher, Duration)) {
        step(&mut self.members[index].watcher, self.now);
        for (link, message) in std::mem::take(&mut self.members[index].watcher.outbox) {
            self.post(index, link, Some(message));
        }
        if self.members[index].watcher.is_over() {
            self.close(index);
        }
    }

    fn confirm(&mut self, index: usize) {
        self.act(index, |own, _| (own.begin(), own.be_ready()).0);
    }

    fn thaw(&mut self, index: usize) {
        self.members[index].is_running = true;
        self.wakeups.push(Reverse((self.now, index)));
    }

    fn run(&mut self, time: Duration) {
        let end = self.now + time;
        while let Some(&Reverse((now, index))) = self.wakeups.peek().filter(|own| own.0.0 <= end) {
            self.wakeups.pop();
            self.now = now;
            let member = &mut self.members[index];
            if !member.is_running || member.is_closed {
                continue;
            }
            for (link, message) in std::mem::take(&mut member.inbox) {
                match message {
                    Some(message) => member.watcher.receive(link, message, now),
                    None => member.watcher.lose(link),
                }
            }
            let next = member.watcher.tick(now);
            if std::mem::replace(&mut member.next_tick, next) != next {
                self.wakeups.push(Reverse((next, index)));
            }
            self.act(index, |_, _| ());
        }
        self.now = end;
    }

    /// All the others blame one of the `culprits`.
    fn assert_blamed(&self, culprits: &[usize], cause: &Cause) {
        for (index, member) in self.members.iter().enumerate() {
            if !culprits.contains(&index) {
                let failure = member.watcher.failure().expect("it has not heard");
                assert!(
                    culprits.contains(&(failure.process.rank as usize)),
                    "{failure}"
                );
                assert_eq!(&failure.cause, cause);
            }
        }
    }

    fn is_calm(&self) -> bool {
        self.members
            .iter()
            .all(|own| own.watcher.failure().is_none())
    }
}

#[test]
fn news_of_rank_0s_host_reaches_16_384_ranks() {
    let host = Vec::from_iter(0..8);
    let mut killed = Network::new(16_384, Some(TIMEOUT), 0);
    killed.run(SECOND / 10);
    let before = killed.messages;
    (0..16_384).for_each(|index| killed.confirm(index));
    killed.run(SECOND / 10);
    assert!(killed.members.iter().all(|own| own.watcher.is_confirmed()));
    assert_eq!(killed.messages - before, 14 * 16_384);
    host.iter().for_each(|&index| killed.close(index));
    killed.run(SECOND / 10);
    killed.assert_blamed(&host, &Cause::Died);

    let mut vanished = Network::new(16_384, Some(TIMEOUT), 0);
    host.iter()
        .for_each(|&index| vanished.members[index].is_running = false);
    vanished.run(TIMEOUT + SECOND);
    vanished.assert_blamed(&host, &Cause::Silent(TIMEOUT));
}

#[test]
fn only_a_member_at_fault_is_blamed_and_no_confirmation_ends_without_it() {
    for seed in 0..1_500 {
        let mut rng = Rng::with_seed(seed);
        let (size, fault) = (rng.usize(2..24), seed % 6);
        let odd = rng.usize(..size);
        let others = Vec::from_iter((0..size).filter(|&index| index != odd));
        let mut network = Network::new(size, rng.bool().then_some(TIMEOUT), seed);
        for _ in 0..rng.u8(..3) {
            (0..size).for_each(|index| network.confirm(index));
            network.run(Duration::from_millis(rng.u64(100..900)));
            assert!(network.members.iter().all(|own| own.watcher.is_confirmed()));
        }
        let cause = match fault {
            0 => (network.close(odd), Cause::Died).1,
            1 => {
                (
                    network.members[odd].is_running = false,
                    Cause::Silent(2 * SECOND),
                )
                    .1
            }
            2 => (network.act(odd, |own, _| own.leave()), Cause::Left).1,
            3 => Cause::Absent,
            4 => {
                (
                    network.act(odd, |own, now| own.report(None, "fails", now)),
                    Cause::Reported("fails".into()),
                )
                    .1
            }
            _ => {
                // Its death is first felt as another member's error.
                network.act(others[0], |own, now| own.report(None, "fails", now));
                network.run(SECOND / 10);
                (network.close(odd), Cause::Died).1
            }
        };
        others.iter().for_each(|&index| network.confirm(index));
        network.run(SECOND);
        network.act(others[rng.usize(..others.len())], Watcher::give_up);
        network.run(3 * SECOND);
        network.assert_blamed(&[odd], &cause);
        assert!(
            others
                .iter()
                .all(|&own| !network.members[own].watcher.is_confirmed())
        );
    }
}

#[test]
fn pauses_and_goodbyes_are_no_deaths_and_the_dead_learn_their_fate() {
    for seed in 0..200 {
        let mut network = Network::new(2 + seed as usize % 20, Some(TIMEOUT), seed);
        let size = network.members.len();
        network.run(SECOND);
        // The whole job is stopped for long, and then one member for a moment.
        (0..size).for_each(|index| network.members[index].is_running = false);
        network.run(60 * SECOND);
        (1..size).for_each(|index| network.thaw(index));
        network.run(SECOND);
        network.thaw(0);
        network.run(10 * SECOND);
        assert!(network.is_calm(), "seed {seed}");
        if seed % 2 == 0 {
            for index in 0..size {
                network.act(index, |own, _| own.leave());
                network.run(2 * TIMEOUT);
            }
            assert!(network.is_calm(), "seed {seed}");
        } else {
            network.members[0].is_running = false;
            network.run(2 * TIMEOUT);
            network.thaw(0);
            network.run(SECOND);
            network.assert_blamed(&[0], &Cause::Silent(TIMEOUT));
            assert_eq!(
                network.members[0].watcher.failure().unwrap().process.rank,
                0
            );
        }
    }
}
