//! A compiled operator of any kind, and the binding of resources to its two stages.

use std::sync::Arc;

use itertools::Itertools;
use smallvec::SmallVec;

use super::block::{Resource, Words};
use super::catalogue::Resources;
use super::{Block, Description};
use crate::array::Slot;
use crate::stream::{Stage, Use};
use crate::{Array, Error, Executable, HostCallback, Result, Stream, require};

/// An operator that [`Description::create`] has made.
pub struct AnyPrepared {
    description: &'static Description,
    initialization: Option<Program>,
    execution: Program,
    /// For a caller that supplies none.
    persistent: Option<Array<u8>>,
}

pub(super) struct Program {
    block: &'static Block,
    stage: Stage,
    /// For each of the executable's parameters, its position in the block.
    positions: Vec<usize>,
}

impl AnyPrepared {
    pub(super) fn new(
        description: &'static Description,
        initialization: Option<Program>,
        execution: Program,
    ) -> Self {
        Self { description, initialization, execution, persistent: None }
    }

    pub fn description(&self) -> &'static Description {
        self.description
    }

    /// The size of what initialisation writes and every execution reads.
    pub fn persistent_bytes(&self) -> usize {
        let last =
            self.initialization.as_ref().and_then(|it| it.stage.executable().parameters().last());
        last.map_or(0, |persistent| persistent.bytes())
    }

    /// The working memory that either stage needs while it runs.
    pub fn temporary_bytes(&self) -> usize {
        self.initialization.as_ref().unwrap_or(&self.execution).stage.executable().arena_bytes()
    }

    /// Takes a block that is laid out as [`Description::initialization`] says.
    pub fn initialize(
        &mut self,
        stream: &Stream,
        block: &[u8],
        resources: &[Resource],
    ) -> Result<()> {
        self.initialize_with(
            stream,
            &self.pick(&self.description.initialization, block, resources)?,
        )
    }

    /// Takes a block that is laid out as [`Description::execution`] says.
    pub fn execute(&self, stream: &Stream, block: &[u8], resources: &[Resource]) -> Result<()> {
        self.execute_with(stream, &self.pick(&self.description.execution, block, resources)?)
    }

    fn pick<'a>(
        &self,
        layout: &Block,
        block: &[u8],
        all: &[Resource<'a>],
    ) -> Result<Resources<'a>> {
        let call = self.description.name;
        let mut words = Words::new(call, block, layout.bytes)?;
        let picked = layout.parameters.iter().map(|parameter| match words.next() {
            0 => Ok(Resource::default()),
            number => all.get((number as usize).wrapping_sub(1)).copied().ok_or_else(|| {
                Error::Invalid(format!(
                    "{call}: {} is resource {number} of {}",
                    parameter.name,
                    all.len()
                ))
            }),
        });
        picked.collect()
    }

    pub(super) fn initialize_with(&mut self, stream: &Stream, given: &[Resource]) -> Result<()> {
        let Some(program) = &self.initialization else { return Ok(()) };
        let is_supplied = given[given.len() - 2].array.is_some();
        let device = program.stage.executable().device();
        let own =
            (!is_supplied).then(|| Array::zeros(device, self.persistent_bytes())).transpose()?;
        program.start(stream, given, own.as_ref())?;
        self.persistent = own.or(self.persistent.take());
        Ok(())
    }

    pub(super) fn execute_with(&self, stream: &Stream, given: &[Resource]) -> Result<()> {
        self.execution.start(stream, given, self.persistent.as_ref())
    }
}

impl Program {
    /// `uses` names the executable's parameters.
    pub fn new(
        block: &'static Block,
        executable: Executable,
        uses: &[(&str, Use)],
        host: Option<HostCallback>,
    ) -> Self {
        let position = |(name, _): &(&str, Use)| {
            block.parameters.iter().position(|it| it.name == *name).expect("the block has it")
        };
        let stage = Stage::new(executable, &uses.iter().map(|it| it.1).collect_vec(), host);
        Self { block, stage, positions: uses.iter().map(position).collect() }
    }

    /// `given` has a resource for each parameter of the block, which ends with the two memories.
    fn start(&self, stream: &Stream, given: &[Resource], own: Option<&Array<u8>>) -> Result<()> {
        let executable = self.stage.executable();
        let (call, [persistent, temporary]) =
            (executable.name(), [2, 1].map(|back| given.len() - back));
        for (position, (resource, parameter)) in
            given.iter().zip(&self.block.parameters).enumerate()
        {
            let name = parameter.name;
            require!(
                resource.scratch.is_none() || position == temporary,
                "{call}: {name} needs an array"
            );
            require!(
                resource.array.is_none()
                    || position == persistent
                    || self.positions.contains(&position),
                "{call}: {name} takes no array at this stage"
            );
        }
        let mut arrays: SmallVec<[&Arc<Slot>; 8]> = SmallVec::new();
        for (&position, ty) in self.positions.iter().zip(executable.parameters()) {
            let (name, own) =
                (self.block.parameters[position].name, own.filter(|_| position == persistent));
            let Some(array) = given[position].array.or(own.map(|own| &own.slot)) else {
                require!(position != persistent, "{call}: it has not been initialised");
                return Err(Error::Invalid(format!("{call}: {name} has no array")));
            };
            require!(array.device == *executable.device(), "{call}: {name} is on another device");
            require!(
                (array.dtype, array.len) == (ty.dtype, ty.elements()),
                "{call}: {name} is an array of {}[{}], and needs {ty}",
                array.dtype,
                array.len
            );
            arrays.push(array);
        }
        self.stage.start(stream, &arrays, given[temporary].scratch)
    }
}
