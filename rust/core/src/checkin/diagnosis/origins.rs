//! Members that belong to different jobs, or that are making different calls of one job.

use std::collections::HashMap;

use super::Diagnosis;
use super::locate;
use crate::Rank;
use crate::checkin::Origin;
use crate::checkin::roster::Roster;
use crate::checkin::terms::{COUNTS, out_of_step};
use crate::checkin::wire::Head;

/// A member's origin, and how to say where it is.
type Known<'a> = (&'a Origin, &'a dyn Fn() -> String);

impl Diagnosis<'_> {
    /// Why the members on the roster are not meant for each other, if they are not.
    pub(super) fn origins_differ(&self, head: &Head, roster: &Roster) -> Option<Vec<String>> {
        let leader = || locate(self.request.members.lowest(), &head.leader);
        let who =
            |index: usize| locate(roster.records[index].rank, &roster.records[index].identity);
        let mut first_with = HashMap::new();
        let origins = roster.origins(head);
        for (index, &origin) in origins.iter().enumerate() {
            let pair: [Known; 2] = [(&head.origin, &leader), (origin, &|| who(index))];
            if origin.job != head.origin.job {
                return Some(self.two_jobs(pair.map(|(origin, who)| match &origin.job {
                    Some(job) => format!("{} has RANKGROUPS_JOB_ID={job:?}.", who()),
                    None => format!("{} has no RANKGROUPS_JOB_ID.", who()),
                })));
            }
            // The leader may have been started by hand, so others are compared with each other.
            for (name, id) in origin.launch_ids.iter().filter(|_| origin.job.is_none()) {
                let first = *first_with.entry(name).or_insert((index, id));
                if first.1 != id {
                    let has = |(index, id)| format!("{} has {name}={id:?}.", who(index));
                    return Some(self.two_jobs([first, (index, id)].map(has)));
                }
            }
        }
        let at_odds = out_of_step(&origins).into_iter();
        let lines = Vec::from_iter(at_odds.map(|index| counts_of(who(index), origins[index])));
        (!lines.is_empty()).then(|| self.different_groups(lines))
    }

    fn two_jobs(&self, [first, second]: [String; 2]) -> Vec<String> {
        let (subject, store) = (&self.request.subject, &self.attempt.store_name);
        vec![
            format!("ranks of two jobs have met in {subject}."),
            first,
            second,
            format!("Give each job a store of its own in place of {store}."),
            "If they are meant to be one job, set one RANKGROUPS_JOB_ID on all its ranks.".into(),
        ]
    }

    fn different_groups(&self, counts: Vec<String>) -> Vec<String> {
        let subject = &self.request.subject;
        let cause =
            format!("ranks that have made different calls may mean different groups in {subject}.");
        let cure = "Make every call to new_group on every rank, in one order. For a group that only \
                    its members ask for, pass use_local_synchronization=True on all of them, or \
                    call rankgroups.new_group.";
        [vec![cause], counts, vec![cure.into()]].concat()
    }

    /// A warning, if `rank` describes the group unlike the leader.
    pub fn odd_origin(&self, head: &Head, rank: Rank, origin: &Origin) -> Option<String> {
        let theirs = &origin.routed.as_ref()?.description;
        let leaders = &head.origin.routed.as_ref()?.description;
        let (leader, subject) = (self.request.members.lowest(), &self.request.subject);
        (theirs != leaders).then(|| {
            format!(
                "in {subject}, rank {rank} has group_desc={theirs:?} but rank {leader} has \
                 {leaders:?}. If these are different groups, the ranks create them in different orders."
            )
        })
    }
}

fn counts_of(who: String, origin: &Origin) -> String {
    let Some(counts) = origin.counts() else {
        return format!("{who} makes a members-only call or a split, and no ordinary new_group.");
    };
    let named = COUNTS.iter().zip(counts);
    let named = Vec::from_iter(named.map(|(name, count)| format!("{name}: {count}")));
    format!("{who}, before this new_group: {}.", named.join("; "))
}
