//! Members that have checked in, but have not connected.

use std::collections::{BTreeMap, HashSet};

use super::Diagnosis;
use super::{INSPECTED, failure, locate_all, loopback_cause, timeout};
use crate::checkin::roster::Roster;
use crate::checkin::wire::Head;
use crate::checkin::{Failure, FailureKind};
use crate::{Rank, ranks};

impl Diagnosis<'_> {
    /// The deadline passed between *go* and *commit*, or this member has failed there.
    pub async fn stall(&self, head: &Head, all_had_time: bool) -> Result<Failure, Failure> {
        let roster = self.store.roster(head).await?;
        let (mut silent, connecting) = roster.unconnected();
        silent.retain(|&rank| rank != self.request.rank);
        if let Some(failure) = self.first_cause(&roster, if all_had_time { &silent } else { &[] }) {
            return Ok(failure);
        }
        let hosts = self.hosts(&roster).await;
        let (behind, limit) = (silent.len() + connecting.len(), self.pace.time_to_connect());
        let mut lines = vec![self.headline(behind, "connected", limit)];
        if !all_had_time || (silent.is_empty() && connecting.is_empty()) {
            let last = Vec::from_iter(roster.last_arrival);
            lines.push(format!(
                "{}: was the last to arrive. Nothing shows that any rank has failed.",
                locate_all(&roster, &last)
            ));
            lines.push("Raise startup_timeout.".into());
            return Ok(timeout(&last, &hosts, lines));
        }
        if !silent.is_empty() {
            lines.push(format!(
                "{}: checked in, then fell silent.",
                locate_all(&roster, &silent)
            ));
        }
        let stuck = blocked_steps(&roster, &connecting, &mut lines);
        let loopback = loopback_cause(&roster).filter(|_| silent.is_empty());
        let (culprits, advice) = match silent.is_empty() {
            false => (
                silent,
                "Look for a crash, a stopped process or a lost link there.",
            ),
            true => (
                stuck,
                "Nothing here shows why. Look at their logs, and check that these hosts can reach \
                 each other on any port.",
            ),
        };
        lines.push(loopback.unwrap_or(advice.into()));
        Ok(timeout(&culprits, &hosts, lines))
    }

    pub fn death(&self, roster: &Roster, dead: &[Rank]) -> Failure {
        let lines = vec![
            format!("{} died in {}.", locate_all(roster, dead), self.request.subject),
            "It checked in and then fell silent, and its host says that its ports are closed.".into(),
            "A rank whose store fails in the middle of a call looks the same.".into(),
            "Look at its log and at the kernel's out-of-memory killer, then try again on every member.".into(),
        ];
        failure(FailureKind::PeerFailed, lines)
    }
}

/// Says who is in which step, and returns the ranks whose step waits for no other.
fn blocked_steps(roster: &Roster, connecting: &[Rank], lines: &mut Vec<String>) -> Vec<Rank> {
    let positions = roster.positions();
    let unreached: HashSet<u64> = positions.values().flat_map(|p| p.ahead.clone()).collect();
    // The steps that hold the others up sort first.
    let mut steps: BTreeMap<(bool, Option<u64>), Vec<Rank>> = BTreeMap::new();
    for &rank in connecting {
        let step = positions.get(&rank).map(|position| position.step);
        let waits = step.is_some_and(|step| unreached.contains(&step));
        steps.entry((waits, step)).or_default().push(rank);
    }
    for (&(waits, step), inside) in steps.iter().take(INSPECTED) {
        let mut line = format!("{}: still connecting", locate_all(roster, inside));
        if let Some(position) = positions.get(&inside[0]) {
            line += &format!(", in {}", position.title);
        }
        if let Some(step) = step.filter(|_| waits) {
            let behind = positions.iter().filter(|(_, p)| p.ahead.contains(&step));
            let behind: Vec<Rank> = behind.map(|(&rank, _)| rank).collect();
            let verb = if behind.len() == 1 { "has" } else { "have" };
            line += &format!(", which {} {verb} not entered", ranks::phrase(&behind));
        }
        lines.push(line + ".");
    }
    if steps.len() > INSPECTED {
        lines.push(format!(
            "Other ranks are in {} further groups.",
            steps.len() - INSPECTED
        ));
    }
    let first = steps.into_iter().filter(|((waits, _), _)| !waits);
    first.flat_map(|(_, inside)| inside).collect()
}
