//! Where torch's members-only `new_group` would hang.

use rankgroups_core::{Layout, Rank};

/// Replays torch's members-only `new_group` over the tuples in ascending order. Its names are
/// salted with how many groups the process has made, so a tuple whose members have made different
/// numbers never forms. Returns the first such tuple, and the ranks that end up waiting for ever.
pub fn members_only_hang(layout: &Layout, world_size: u32) -> Option<(Vec<Rank>, Vec<Rank>)> {
    let mut tuples: Vec<Vec<Rank>> = layout.groups().into_iter().map(|g| g.ranks).collect();
    tuples.sort_unstable();
    // `None` once a rank is stuck.
    let mut made = vec![Some(0u32); world_size as usize];
    let mut first = None;
    for ranks in tuples {
        let salt = made[ranks[0] as usize];
        let agreed = salt.filter(|_| ranks.iter().all(|&rank| made[rank as usize] == salt));
        for &rank in &ranks {
            made[rank as usize] = agreed.map(|salt| salt + 1);
        }
        if agreed.is_none() {
            first.get_or_insert(ranks);
        }
    }
    let stuck = (0..).zip(made).filter(|(_, made)| made.is_none());
    Some((first?, stuck.map(|(rank, _)| rank).collect()))
}
