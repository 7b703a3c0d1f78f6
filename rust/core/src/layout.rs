//! All the groups of one call: meshes and listed tuples, whose order of entry does not matter.

use std::fmt;

use serde::{Deserialize, Serialize};

use crate::ranks::{self, Rank};
use crate::{LayoutError, Mesh};

/// One group. Its identity is its label and its tuple.
///
/// The derived order (label, then tuple) is the order in which occurrences are handed out.
#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Entry {
    pub label: Option<String>,
    /// Global ranks in group-rank order.
    pub ranks: Vec<Rank>,
    pub host_only: bool,
}

impl Entry {
    /// `"tp" (0, 1)`, for messages.
    pub fn title(label: Option<&str>, ranks: &[Rank]) -> String {
        labelled(label.map(clip).as_deref(), ranks::short_tuple(ranks))
    }
}

/// Shortens a user's text for a message, which may also have to fit into the store.
pub(crate) fn clip(text: &str) -> String {
    const SHOWN_CHARS: usize = 160;
    match text.char_indices().nth(SHOWN_CHARS) {
        Some((end, _)) => format!("{}...", &text[..end]),
        None => text.to_owned(),
    }
}

fn labelled(label: Option<&str>, tuple: String) -> String {
    match label {
        Some(label) => format!("{label:?} {tuple}"),
        None => tuple,
    }
}

impl fmt::Display for Entry {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&Self::title(self.label.as_deref(), &self.ranks))
    }
}

#[derive(Debug, Clone, Default, Serialize, Deserialize)]
pub struct Layout {
    /// Each with whether it is host-only.
    meshes: Vec<(Mesh, bool)>,
    tuples: Vec<Entry>,
}

impl Layout {
    /// For passing it between the modules of one release.
    pub fn to_bytes(&self) -> Vec<u8> {
        postcard::to_allocvec(self).expect("a layout is plain data")
    }

    pub fn from_bytes(bytes: &[u8]) -> Option<Self> {
        postcard::from_bytes(bytes).ok()
    }

    pub fn add_mesh(&mut self, mesh: Mesh, host_only: bool) {
        self.meshes.push((mesh, host_only));
    }

    pub fn add_tuple(
        &mut self,
        label: Option<String>,
        ranks: &[i64],
        host_only: bool,
    ) -> Result<(), LayoutError> {
        if label.as_deref() == Some("") {
            return Err(LayoutError::EmptyLabel);
        }
        self.tuples.push(Entry {
            label,
            ranks: ranks::checked_tuple(ranks)?,
            host_only,
        });
        Ok(())
    }

    /// Checks that every group fits a world of this size.
    pub fn check(&self, world_size: u32) -> Result<(), LayoutError> {
        for (mesh, _) in &self.meshes {
            mesh.check(world_size)?;
        }
        for entry in &self.tuples {
            if let Some(&rank) = entry.ranks.iter().find(|&&rank| rank >= world_size) {
                return Err(LayoutError::RankOutsideWorld {
                    rank,
                    group: entry.to_string(),
                    world_size,
                });
            }
        }
        Ok(())
    }

    /// The size of the smallest world that holds every rank named here.
    pub fn smallest_world(&self) -> u32 {
        let meshes = self.meshes.iter().map(|(mesh, _)| mesh.highest_rank());
        let listed = self.tuples.iter().flat_map(|entry| &entry.ranks).copied();
        meshes.chain(listed).max().unwrap_or(0) + 1
    }

    /// Those of listed tuples, and the meshes' axes.
    pub fn labels(&self) -> impl Iterator<Item = &str> {
        let axes = self.meshes.iter().flat_map(|(mesh, _)| mesh.axes());
        let listed = self.tuples.iter().filter_map(|e| e.label.as_deref());
        axes.map(|(axis, _)| axis.as_str()).chain(listed)
    }

    /// The distinct groups that hold `rank`, in occurrence order.
    pub fn groups_of(&self, rank: Rank) -> Vec<Entry> {
        let listed = self.tuples.iter().filter(|e| e.ranks.contains(&rank));
        let lines = self.mesh_entries(|mesh| mesh.lines_of(rank));
        merged(lines.chain(listed.cloned()))
    }

    /// The distinct groups of all ranks, in occurrence order.
    pub fn groups(&self) -> Vec<Entry> {
        let lines = self.mesh_entries(Mesh::lines);
        merged(lines.chain(self.tuples.iter().cloned()))
    }

    /// One line per mesh and listed tuple, in an order that depends on the content alone.
    pub fn canonical(&self) -> Vec<String> {
        let mark = |text: String, host_only| match host_only {
            true => format!("host-only {text}"),
            false => text,
        };
        let meshes = self.meshes.iter();
        let meshes = meshes.map(|(mesh, host_only)| mark(mesh.canonical(), *host_only));
        let tuples = merged(self.tuples.iter().cloned())
            .into_iter()
            .map(|entry| {
                let text = labelled(entry.label.as_deref(), ranks::full_tuple(&entry.ranks));
                mark(format!("group {text}"), entry.host_only)
            });
        let mut lines: Vec<String> = meshes.collect();
        lines.sort_unstable();
        lines.dedup();
        lines.extend(tuples);
        lines
    }

    fn mesh_entries<'a, Lines: Iterator<Item = (&'a str, Vec<Rank>)>>(
        &'a self,
        lines: impl Fn(&'a Mesh) -> Lines,
    ) -> impl Iterator<Item = Entry> {
        self.meshes.iter().flat_map(move |(mesh, host_only)| {
            lines(mesh).map(|(axis, ranks)| Entry {
                label: Some(axis.to_owned()),
                ranks,
                host_only: *host_only,
            })
        })
    }
}

/// Sorts entries and merges repeats. A full group sorts first, and so absorbs a host-only repeat.
fn merged(entries: impl Iterator<Item = Entry>) -> Vec<Entry> {
    let mut entries: Vec<Entry> = entries.collect();
    entries.sort_unstable();
    entries.dedup_by(|a, b| a.label == b.label && a.ranks == b.ranks);
    entries
}
