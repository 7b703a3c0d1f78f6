//! What the members of a call must agree on before they connect.

use std::collections::HashSet;

use serde::{Deserialize, Serialize};
use sha2::{Digest, Sha256};

use crate::Layout;
use crate::name::leading_bits;

/// How much of its terms a dissenter publishes.
const EXCERPT_BYTES: usize = 64 << 10;
const SHOWN_LINES: usize = 4;
const SHOWN_CHARS: usize = 160;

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
    pub description: String,
    /// Stands for the numbers that torch would have given the calls over these ranks so far.
    pub counts: i64,
    /// Whether another group has these ranks, this description and this backend.
    pub repeats: bool,
}

impl RoutedCall {
    /// Whether torch would not have paired the two, and nothing shows that they are one group.
    pub(super) fn may_cross(&self, other: &Self) -> bool {
        let is_ambiguous = self.repeats || other.repeats || self.description != other.description;
        self.counts != other.counts && is_ambiguous
    }
}

impl Origin {
    /// Whether there is nothing to refuse or to log between the two.
    pub(super) fn agrees_with(&self, other: &Self) -> bool {
        let calls_agree = match (&self.routed, &other.routed) {
            (Some(ours), Some(theirs)) => {
                ours.description == theirs.description && !ours.may_cross(theirs)
            }
            (ours, theirs) => ours == theirs,
        };
        self.job == other.job && self.launch_ids == other.launch_ids && calls_agree
    }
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

fn clip(line: &str) -> String {
    match line.char_indices().nth(SHOWN_CHARS) {
        Some((end, _)) => format!("{}...", &line[..end]),
        None => line.to_owned(),
    }
}
