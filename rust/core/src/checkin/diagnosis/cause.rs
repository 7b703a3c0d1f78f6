//! Members whose attempt to connect has failed, and which of them failed first.
//!
//! A member that fails closes its connections, and its peers may report that before it has said
//! why. So a failure that only tells of a lost peer never leads while another cause is known.

use super::Diagnosis;
use super::{INSPECTED, failure, locate, locate_all, loopback_cause};
use crate::checkin::roster::Roster;
use crate::checkin::wire::ConnectError;
use crate::checkin::{Failure, FailureKind};
use crate::{Rank, ranks};

/// How gloo, NCCL and the kernel say that the other end has gone, in lower case.
const LOST_PEER: [&str; 6] = [
    "connection closed",
    "connection reset",
    "connection refused",
    "broken pipe",
    "socket closed",
    "remote process exited",
];

impl ConnectError {
    pub fn is_lost_peer(&self) -> bool {
        let reason = self.reason.to_lowercase();
        LOST_PEER.iter().any(|phrase| reason.contains(phrase))
    }
}

impl Diagnosis<'_> {
    /// `None` if no member has failed. `silent` are those that should have spoken by now.
    pub(super) fn first_cause(&self, roster: &Roster, silent: &[Rank]) -> Option<Failure> {
        let subject = &self.request.subject;
        let (effects, causes): (Vec<_>, Vec<_>) =
            (roster.errors.iter()).partition(|(_, error)| error.is_lost_peer());
        let (rank, error) = causes.first().or(effects.first())?;
        let mut lines = vec![format!(
            "{} failed in {subject}: {}",
            locate_one(roster, *rank),
            error.reason
        )];
        lines.extend(error.step.iter().map(|step| format!("It was in {step}.")));
        lines.extend(others(roster, causes.get(1..).unwrap_or_default()));
        if !silent.is_empty() {
            let who = locate_all(roster, silent);
            let line = format!("{who}: checked in, then fell silent, which may be the cause.");
            lines.insert(if causes.is_empty() { 0 } else { lines.len() }, line);
        }
        let later = &effects[usize::from(causes.is_empty())..];
        if !later.is_empty() {
            let who = ranks::sorted(&Vec::from_iter(later.iter().map(|(rank, _)| *rank)));
            lines.push(format!("Then {} lost a peer.", ranks::phrase(&who)));
        }
        let advice = match (causes.is_empty(), silent.is_empty()) {
            (false, _) => "Mend the cause there, then try again on every member.",
            (true, false) => "Look for a crash, a stopped process or a lost link there.",
            (true, true) => {
                "No member has reported a cause. Check that these hosts can reach each other on \
                 any port."
            }
        };
        let loopback = loopback_cause(roster).filter(|_| causes.is_empty() && silent.is_empty());
        lines.push(loopback.unwrap_or(advice.into()));
        Some(failure(FailureKind::PeerFailed, lines))
    }
}

fn locate_one(roster: &Roster, rank: Rank) -> String {
    match roster.record(rank) {
        Some(record) => locate(rank, &record.identity),
        None => ranks::phrase(&[rank]),
    }
}

/// A line for each of the first few reasons, with all the ranks that gave it.
fn others(roster: &Roster, errors: &[&(Rank, ConnectError)]) -> Vec<String> {
    let (mut reasons, mut rest) = (Vec::<(&str, Vec<Rank>)>::new(), Vec::new());
    for (rank, error) in errors {
        match reasons.iter().position(|(text, _)| *text == error.reason) {
            Some(index) => reasons[index].1.push(*rank),
            None if reasons.len() < INSPECTED => reasons.push((&error.reason, vec![*rank])),
            None => rest.push(*rank),
        }
    }
    let who = |ranks: &[Rank]| locate_all(roster, &ranks::sorted(ranks));
    let lines = (reasons.iter()).map(|(text, ranks)| format!("{} failed too: {text}", who(ranks)));
    let last = (!rest.is_empty()).then(|| format!("{} failed in other ways.", who(&rest)));
    lines.chain(last).collect()
}
