//! A grid of ranks with named axes. Its groups are found by arithmetic, never listed.

use std::fmt;

use serde::{Deserialize, Serialize};

use crate::LayoutError;
use crate::ranks::{self, MAX_WORLD_SIZE, Rank};

#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Mesh {
    /// The last axis varies fastest.
    axes: Vec<(String, u32)>,
    /// The rank at each place, row-major. `None` puts rank `i` at place `i` of the whole world.
    ranks: Option<Vec<Rank>>,
}

impl Mesh {
    pub fn new(axes: &[(String, i64)], ranks: Option<&[i64]>) -> Result<Self, LayoutError> {
        if axes.is_empty() {
            return Err(LayoutError::NoAxis);
        }
        let mut mesh = Self {
            axes: Vec::new(),
            ranks: None,
        };
        for (axis, size) in axes.iter().cloned() {
            if axis.is_empty() {
                return Err(LayoutError::EmptyLabel);
            }
            if mesh.axes.iter().any(|(name, _)| *name == axis) {
                return Err(LayoutError::RepeatedAxis(axis));
            }
            if size < 1 {
                return Err(LayoutError::AxisSize { axis, size });
            }
            if size.saturating_mul(mesh.size().into()) > MAX_WORLD_SIZE.into() {
                return Err(LayoutError::HugeMesh { axis, size });
            }
            mesh.axes.push((axis, size as u32));
        }
        if let Some(listed) = ranks {
            if listed.len() != mesh.size() as usize {
                return Err(LayoutError::MeshRanks {
                    mesh: mesh.to_string(),
                    size: mesh.size(),
                    listed: listed.len(),
                });
            }
            mesh.ranks = Some(ranks::checked_tuple(listed)?);
        }
        Ok(mesh)
    }

    pub fn axes(&self) -> &[(String, u32)] {
        &self.axes
    }

    pub fn size(&self) -> u32 {
        self.axes.iter().map(|(_, size)| size).product()
    }

    pub fn highest_rank(&self) -> Rank {
        let listed = self.ranks.iter().flatten().copied().max();
        listed.unwrap_or(self.size() - 1)
    }

    pub(crate) fn check(&self, world_size: u32) -> Result<(), LayoutError> {
        if self.ranks.is_none() && self.size() != world_size {
            return Err(LayoutError::MeshDoesNotFit {
                mesh: self.to_string(),
                size: self.size(),
                world_size,
            });
        }
        if self.highest_rank() >= world_size {
            return Err(LayoutError::RankOutsideWorld {
                rank: self.highest_rank(),
                group: self.to_string(),
                world_size,
            });
        }
        Ok(())
    }

    /// The line through `rank` along each axis; none if the rank is not on the mesh.
    pub(crate) fn lines_of(&self, rank: Rank) -> impl Iterator<Item = (&str, Vec<Rank>)> {
        let place = match &self.ranks {
            None => (rank < self.size()).then_some(rank),
            Some(ranks) => ranks.iter().position(|&r| r == rank).map(|i| i as u32),
        };
        place.into_iter().flat_map(move |place| {
            self.strides().map(move |(axis, size, stride)| {
                let start = place - place / stride % size * stride;
                (axis, self.line(start, size, stride))
            })
        })
    }

    /// Every line of every axis.
    pub(crate) fn lines(&self) -> impl Iterator<Item = (&str, Vec<Rank>)> {
        self.strides().flat_map(move |(axis, size, stride)| {
            (0..self.size())
                .filter(move |place| place / stride % size == 0)
                .map(move |start| (axis, self.line(start, size, stride)))
        })
    }

    /// Text that two meshes share exactly when they have the same axes over the same ranks.
    pub(crate) fn canonical(&self) -> String {
        let axes = self.axes.iter();
        let axes: Vec<String> = axes
            .map(|(axis, size)| format!("{axis:?}={size}"))
            .collect();
        match &self.ranks {
            Some(ranks) if !ranks.iter().copied().eq(0..self.size()) => {
                format!("mesh {} on {}", axes.join(" "), ranks::full_tuple(ranks))
            }
            _ => format!("mesh {}", axes.join(" ")),
        }
    }

    fn strides(&self) -> impl Iterator<Item = (&str, u32, u32)> {
        self.axes.iter().scan(self.size(), |stride, (axis, size)| {
            *stride /= size;
            Some((axis.as_str(), *size, *stride))
        })
    }

    fn line(&self, start: u32, size: u32, stride: u32) -> Vec<Rank> {
        let places = (0..size).map(|step| start + step * stride);
        match &self.ranks {
            None => places.collect(),
            Some(ranks) => places.map(|place| ranks[place as usize]).collect(),
        }
    }
}

impl fmt::Display for Mesh {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let listed = self.ranks.iter();
        let listed = listed.map(|ranks| format!("ranks={}", ranks::short_tuple(ranks)));
        let axes = self
            .axes
            .iter()
            .map(|(axis, size)| format!("{}={size}", axis.escape_debug()));
        write!(
            f,
            "Mesh({})",
            listed.chain(axes).collect::<Vec<_>>().join(", ")
        )
    }
}
