//! Decodes the meshes and shardings of the Shardy dialect, which travels inside VHLO as it is.

use itertools::Itertools;
use millstream_graph::{Dims, Error, Groups, MeshAxis, Result, Sharding};
use rustc_hash::FxHashMap;

use super::attribute::Attribute;
use super::cursor::Cursor;
use super::properties::Properties;
use super::syntax::Block;
use super::tables::Tables;

const MANUAL_AXES: u64 = 0;
const MESH_AXIS: u64 = 1;
const MESH: u64 = 2;
const SUB_AXIS: u64 = 3;
const AXIS_REFERENCE: u64 = 4;
const AXIS_SHARDING: u64 = 5;
const SHARDING: u64 = 6;
const SHARDING_LIST: u64 = 7;
/// Later forms of the two before, which add axes along which a sum is still to be taken.
const UNREDUCED: std::ops::RangeInclusive<u64> = 15..=17;
/// Of the builtin dialect.
const SYMBOL: u64 = 4;

/// VHLO has meshes too, for replica groups.
mod vhlo {
    pub const STRING: u64 = 14;
    pub const SUB_AXIS: u64 = 21;
    pub const AXIS_REFERENCE: u64 = 22;
    pub const GROUPS: u64 = 23;
    pub const MESH_AXIS: u64 = 24;
    pub const MESH: u64 = 25;
}

#[derive(Clone, Default)]
pub struct Mesh<'a> {
    axes: Vec<(&'a [u8], MeshAxis)>,
    /// The rank at each position, unless that is the position itself. A mesh without axes may name one.
    pub ranks: Dims,
}

impl<'a> Mesh<'a> {
    /// The last axis is the fastest. A mesh with axes must have all the `devices`.
    fn new(sizes: Vec<(&'a [u8], i64)>, ranks: Dims, devices: usize) -> Result<Self> {
        let wrong =
            || Error::Invalid(format!("a mesh does not fit the program's {devices} devices"));
        let (mut axes, mut stride) = (Vec::new(), 1usize);
        for (name, size) in sizes.into_iter().rev() {
            let size = usize::try_from(size).map_err(|_| wrong())?;
            axes.push((name, MeshAxis { stride, size }));
            stride = stride.saturating_mul(size);
        }
        let is_order = ranks.len() == stride && ranks.iter().all_unique();
        let has_ranks = ranks.is_empty() || is_order && ranks.iter().all(|&rank| rank < devices);
        if has_ranks && (stride == devices || stride == 1) {
            Ok(Self { axes, ranks })
        } else {
            Err(wrong())
        }
    }

    pub fn has_axes(&self) -> bool {
        !self.axes.is_empty()
    }

    /// An axis, or the `part` of it that has this much before it and this size.
    fn axis(&self, name: &[u8], part: Option<[i64; 2]>) -> Result<MeshAxis> {
        let wrong =
            || Error::Invalid(format!("the mesh has no such axis as {}", name.escape_ascii()));
        let &(_, whole) = self.axes.iter().find(|axis| axis.0 == name).ok_or_else(wrong)?;
        let Some([before, size]) = part.map(|part| part.map(|it| it as usize)) else {
            return Ok(whole);
        };
        let reach = before.checked_mul(size).filter(|&it| whole.size.is_multiple_of(it));
        Ok(MeshAxis { stride: whole.stride * (whole.size / reach.ok_or_else(wrong)?), size })
    }
}

pub struct Meshes<'a> {
    tables: &'a Tables<'a>,
    devices: usize,
    named: FxHashMap<&'a [u8], Mesh<'a>>,
}

impl<'a> Meshes<'a> {
    pub fn read(tables: &'a Tables<'a>, module: &'a Block<'a>, devices: usize) -> Result<Self> {
        let mut meshes = Self { tables, devices, named: FxHashMap::default() };
        for operation in module.operations.iter().filter(|it| it.name.name == "mesh") {
            let properties = Properties { tables, operation };
            let name = meshes.string(properties.get("sym_name")?)?;
            let mesh = meshes.mesh(properties.get("mesh")?)?;
            meshes.named.insert(name, mesh);
        }
        Ok(meshes)
    }

    fn string(&self, attribute: Attribute<'a>) -> Result<&'a [u8]> {
        self.tables.builtin_string(attribute.index)
    }

    fn open(&self, attribute: Attribute<'a>, code: u64) -> Result<Cursor<'a>> {
        match attribute.open()? {
            ("sdy", found, data) if found == code => Ok(data),
            ("sdy", found, _) if UNREDUCED.contains(&found) => {
                Err(Error::Unsupported("shardings with unreduced axes".into()))
            }
            (.., data) => Err(data.error("an attribute is not the one that Shardy has here")),
        }
    }

    /// Reads a list of attributes of one kind.
    fn each<T>(
        &self,
        data: &mut Cursor<'a>,
        code: u64,
        mut read: impl FnMut(Cursor<'a>) -> Result<T>,
    ) -> Result<Vec<T>> {
        data.list(|data| read(self.open(Attribute::read(self.tables, data)?, code)?))
    }

    /// A mesh, or the name of one.
    fn mesh(&self, attribute: Attribute<'a>) -> Result<Mesh<'a>> {
        let named = |name: &[u8], at: Cursor| {
            self.named.get(name).cloned().ok_or_else(|| at.error("a mesh is not defined"))
        };
        match attribute.open()? {
            ("builtin", SYMBOL, mut data) => {
                named(self.tables.builtin_string(data.index()?)?, data)
            }
            ("vhlo", vhlo::STRING, data) => named(attribute.string()?.as_bytes(), data),
            ("vhlo", vhlo::MESH, mut data) => {
                let sizes = attribute.next(&mut data)?.array()?.into_iter().map(|axis| {
                    let mut data = axis.contents(vhlo::MESH_AXIS, "a mesh axis")?;
                    Ok((axis.next(&mut data)?.string()?.as_bytes(), data.signed()?))
                });
                let ranks = match data.flagged()? {
                    (index, true) => Attribute::at(self.tables, index)?.dims()?,
                    _ => Dims::new(),
                };
                Mesh::new(sizes.collect::<Result<_>>()?, ranks, self.devices)
            }
            _ => {
                let mut data = self.open(attribute, MESH)?;
                let sizes = self.each(&mut data, MESH_AXIS, |mut axis| {
                    Ok((*axis.pick(&self.tables.strings)?, axis.signed()?))
                })?;
                Mesh::new(sizes, data.list(|data| Ok(data.signed()? as usize))?, self.devices)
            }
        }
    }

    /// A collective's groups, if they are given as axes of a mesh and not as a table.
    pub fn groups(&self, groups: Attribute<'a>) -> Result<Option<Groups>> {
        let ("vhlo", vhlo::GROUPS, mut data) = groups.open()? else { return Ok(None) };
        let mesh = self.mesh(groups.next(&mut data)?)?;
        let axes = groups.next(&mut data)?.array()?.into_iter().map(|axis| {
            let mut data = axis.contents(vhlo::AXIS_REFERENCE, "an axis")?;
            let name = axis.next(&mut data)?.string()?.as_bytes();
            if data.unsigned()? == 0 {
                return mesh.axis(name, None);
            }
            let mut part = axis.next(&mut data)?.contents(vhlo::SUB_AXIS, "a part of an axis")?;
            mesh.axis(name, Some([part.signed()?, part.signed()?]))
        });
        let axes: Vec<_> = axes.try_collect()?;
        if MeshAxis::places(&axes) > self.devices {
            return Err(data.error("replica groups use a mesh axis twice"));
        }
        let mut groups = MeshAxis::groups(&axes, self.devices);
        if mesh.ranks.len() == self.devices {
            groups
                .iter_mut()
                .flatten()
                .for_each(|at| *at = mesh.ranks.get(*at).copied().unwrap_or(*at));
        }
        Ok(Some(groups))
    }

    fn axis(&self, mesh: &Mesh, mut data: Cursor<'a>) -> Result<MeshAxis> {
        let name = data.pick(&self.tables.strings)?;
        let (index, true) = data.flagged()? else { return mesh.axis(name, None) };
        let mut part = self.open(Attribute::at(self.tables, index)?, SUB_AXIS)?;
        mesh.axis(name, Some([part.signed()?, part.signed()?]))
    }

    fn decode(&self, mut data: Cursor<'a>) -> Result<(Sharding, Mesh<'a>)> {
        let mesh = self.mesh(Attribute::read(self.tables, &mut data)?)?;
        let axes = self.each(&mut data, AXIS_SHARDING, |mut data| {
            let mut axes = self.each(&mut data, AXIS_REFERENCE, |axis| self.axis(&mesh, axis))?;
            axes.retain(|axis| axis.size > 1);
            Ok((axes, data.byte()? == 0))
        })?;
        let open = axes.iter().positions(|(_, is_open)| *is_open).collect();
        let split = axes.into_iter().map(|(axes, _)| axes).collect();
        let ranks = if mesh.ranks.len() == self.devices { mesh.ranks.clone() } else { Dims::new() };
        Ok((Sharding { split, open, ranks }, mesh))
    }

    pub fn sharding(&self, attribute: Attribute<'a>) -> Result<Sharding> {
        Ok(self.decode(self.open(attribute, SHARDING)?)?.0)
    }

    pub fn shardings(&self, attribute: Attribute<'a>) -> Result<Vec<(Sharding, Mesh<'a>)>> {
        self.each(&mut self.open(attribute, SHARDING_LIST)?, SHARDING, |data| self.decode(data))
    }

    pub fn manual_axes(&self, attribute: Attribute<'a>, mesh: &Mesh) -> Result<Vec<MeshAxis>> {
        let axis = |data: &mut Cursor| mesh.axis(self.tables.builtin_string(data.index()?)?, None);
        let mut axes: Vec<_> = self.open(attribute, MANUAL_AXES)?.list(axis)?;
        axes.retain(|axis| axis.size > 1);
        Ok(axes)
    }
}
