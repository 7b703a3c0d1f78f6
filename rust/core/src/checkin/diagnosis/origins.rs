//! Members that belong to different jobs, or that are making different calls of one job.

use std::collections::HashMap;

use super::Diagnosis;
use super::locate;
use crate::Rank;
use crate::checkin::Origin;
use crate::checkin::roster::Roster;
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
        for (index, record) in roster.records.iter().enumerate() {
            let origin = record.origin.as_ref().unwrap_or(&head.origin);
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
            if let Some(lines) = self.crossed(pair) {
                return Some(lines);
            }
        }
        None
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

    fn crossed(&self, [(ours, we), (theirs, they)]: [Known; 2]) -> Option<Vec<String>> {
        let (ours, theirs) = (ours.routed.as_ref()?, theirs.routed.as_ref()?);
        let evidence = match ours.description == theirs.description {
            true => "several groups have these ranks, this backend and this group_desc".into(),
            false => format!(
                "they describe this one as {:?} and as {:?}",
                ours.description, theirs.description
            ),
        };
        ours.may_cross(theirs).then(|| {
            vec![
                format!("{} and {} may mean different groups in {}.", we(), they(), self.request.subject),
                format!("They have made different calls to new_group before it, and {evidence}."),
                "Make every call on every rank in one order. Or have the members alone call, in one \
                 order, with use_local_synchronization=True or a distinct group_desc for each group."
                    .into(),
            ]
        })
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
