//! What the members of a call must agree on before they connect.

use std::collections::HashSet;

use serde::{Deserialize, Serialize};
use sha2::{Digest, Sha256};

use crate::Layout;
use crate::layout::clip;
use crate::name::leading_bits;

/// How much of its terms a dissenter publishes.
const EXCERPT_BYTES: usize = 64 << 10;
const SHOWN_LINES: usize = 4;

/// Lines of text, so that a difference can be shown as well as detected.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct Terms {
    lines: Vec<String>,
    digest: u128,
}

impl Terms {
    pub fn new(settings: &[(String, String)], layout: &Layout) -> Self {
        let settings = settings.iter().map(|(key, value)| format!("{key}={value}"));
        let lines: Vec<String> = settings.chain(layout.canonical()).collect();
        let mut hasher = Sha256::new();
        for line in &lines {
            hasher.update((line.len() as u64).to_le_bytes());
            hasher.update(line);
        }
        let digest = leading_bits(hasher);
        Self { lines, digest }
    }

    pub(super) fn digest(&self) -> u128 {
        self.digest
    }

    pub(super) fn excerpt(&self) -> Vec<String> {
        let mut room = EXCERPT_BYTES;
        let lines = self.lines.iter().map_while(|line| {
            let line: String = line.chars().take(room).collect();
            room = room.saturating_sub(line.len());
            (!line.is_empty()).then_some(line)
        });
        lines.collect()
    }
}

/// Which job a member belongs to, and which of that job's calls it is making.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Origin {
    /// `RANKGROUPS_JOB_ID`. A difference is refused.
    pub job: Option<String>,
    /// The launchers' variables that name the job. Without `job`, a difference is refused.
    pub launch_ids: Vec<(String, String)>,
    /// Only for a call that was routed from torch's.
    pub routed: Option<RoutedCall>,
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct RoutedCall {
    /// Its `group_desc`. torch lets members differ in it, so a difference alone is only logged.
    pub(super) description: String,
    /// Only for an ordinary `new_group`: how many calls came before it, by each of [`COUNTS`] that
    /// applies. A new process that joins survivors cannot know, and gives an empty list.
    counts: Option<Vec<u64>>,
}

/// The ways to count the calls before an ordinary `new_group`. torch pairs calls by the first, or
/// by the last where it splits the world. The second leaves out the calls that only some ranks make.
pub(super) const COUNTS: [&str; 3] = [
    "torch's count of groups",
    "ordinary new_group calls",
    "NCCL groups of the bound world",
];

impl RoutedCall {
    pub fn new(description: &str, counts: Option<Vec<u64>>) -> Self {
        let description = clip(description);
        Self {
            description,
            counts,
        }
    }
}

impl Origin {
    /// Whether there is nothing to refuse or to log between the two, apart from their counts.
    pub(super) fn agrees_with(&self, other: &Self) -> bool {
        let [ours, theirs] = [self, other].map(|o| o.routed.as_ref().map(|call| &call.description));
        self.job == other.job && self.launch_ids == other.launch_ids && ours == theirs
    }

    pub(super) fn counts(&self) -> Option<&[u64]> {
        self.routed.as_ref()?.counts.as_deref()
    }
}

/// The indices of members that may mean different groups, or none. If one member makes an ordinary
/// `new_group`, all must, and one of the counts must be the same on all.
pub(super) fn out_of_step(origins: &[&Origin]) -> Vec<usize> {
    let known = (0..origins.len()).filter(|&index| origins[index].counts() != Some(&[]));
    let Some(first) = known.clone().find(|&i| origins[i].counts().is_some()) else {
        return Vec::new();
    };
    let mut shown = vec![first];
    for (way, count) in origins[first].counts().into_iter().flatten().enumerate() {
        let differs = |&i: &usize| origins[i].counts().and_then(|own| own.get(way)) != Some(count);
        match known.clone().find(differs) {
            Some(index) => shown.push(index),
            None => return Vec::new(),
        }
    }
    shown.sort_unstable();
    shown.dedup();
    shown
}

/// What `ours` says and `theirs` does not.
pub(super) fn only_in(ours: &[String], theirs: &[String]) -> String {
    let shared: HashSet<&String> = theirs.iter().collect();
    let own: Vec<&String> = ours.iter().filter(|line| !shared.contains(line)).collect();
    let mut shown: Vec<String> = own
        .iter()
        .take(SHOWN_LINES)
        .map(|line| clip(line))
        .collect();
    if own.len() > SHOWN_LINES {
        shown.push(format!("and {} more", own.len() - SHOWN_LINES));
    }
    match (shown.is_empty(), ours == theirs) {
        (false, _) => shown.join("; "),
        (true, false) => "nothing in its place".into(),
        (true, true) => format!("a layout that differs after its first {} lines", ours.len()),
    }
}
