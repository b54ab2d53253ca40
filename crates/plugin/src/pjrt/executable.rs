//! Compiles programs, and answers questions about them.

use std::collections::HashSet;
use std::sync::Arc;

use itertools::Itertools;
use millstream::{Error, Result};
use millstream_compiler::passes::rewrite_like_xla;
use millstream_graph::{Graph, Op, Program, Value};
use millstream_import::{Module, Ranks, Storage};
use millstream_partition::{Partitioned, partition};
use parking_lot::Mutex;

use super::abi::{Counted, List, Owned, Text, Versioned, hand_over, text};
use super::assignment::Assignment;
use super::client::Client;
use super::device::LogicalDevice;
use super::ffi::{Kernel, has_kernel};
use super::layouts::{self, Layout};
use super::memory::{KindList, Kinds};
use super::named::{Attributes, NamedValue, Value::Float};
use super::shape::Shape;
use super::shardings::Serialized;

/// Stands for both PJRT's executables and its loaded executables.
pub type Handle = Arc<Executable>;

/// With several devices, all that it says of tensors is of one device's blocks.
pub struct Executable {
    pub client: &'static Client,
    pub assignment: Assignment,
    /// For each of the assignment's places, until the caller deletes it.
    loaded: Mutex<Option<Arc<[Loaded]>>>,
    parameters: Vec<Shape>,
    pub outputs: Vec<Arc<Shape>>,
    parameter_memories: Kinds,
    pub output_memories: Kinds,
    pub parameter_shardings: Serialized,
    pub output_shardings: Serialized,
    /// The caller counts on these being deleted, whether or not their memory is reused.
    pub donated: Vec<usize>,
    pub calls_host: bool,
    /// Other libraries' kernels, which serve some of the host calls.
    pub kernels: Arc<[Kernel]>,
    pub exchanges: bool,
    name: String,
    source: Source,
    answers: Answers,
}

/// The program on one device.
#[derive(Clone)]
pub struct Loaded {
    pub place: &'static LogicalDevice,
    pub compiled: millstream::Executable,
    /// With several devices, the argument that follows the caller's.
    pub rank: Option<millstream::Buffer>,
}

impl Executable {
    pub fn loaded(&self) -> Result<Arc<[Loaded]>> {
        self.loaded
            .lock()
            .clone()
            .ok_or_else(|| Error::Invalid("the executable has been deleted".into()))
    }

    pub fn delete(&self) -> Result<()> {
        self.loaded.lock().take();
        Ok(())
    }

    /// A program for one device, on that one or on another that the caller asks for.
    pub fn on(&self, place: Option<&'static LogicalDevice>) -> Result<Loaded> {
        let foreign = || Error::Invalid("the program's device belongs to another process".into());
        let own = self.loaded()?.first().cloned().ok_or_else(foreign)?;
        match place.filter(|place| place.id != own.place.id) {
            None => Ok(own),
            Some(place) if place.shares_device(own.place) => Ok(Loaded { place, ..own }),
            Some(place) => {
                Err(Error::Invalid(format!("the program was not compiled for {}", place.name)))
            }
        }
    }
}

/// What was compiled. This is also the serialized form, which the kernel cache makes quick to load.
struct Source {
    format: Vec<u8>,
    options: Vec<u8>,
    code: Vec<u8>,
}

/// Lists that must live as long as the executable.
#[expect(clippy::vec_box, reason = "the caller wants lists of pointers")]
struct Answers {
    codes: Vec<i32>,
    dims: Vec<i64>,
    ranks: Vec<usize>,
    cost: Attributes,
    parameter_layouts: Vec<Box<Layout>>,
    output_layouts: Vec<Box<Layout>>,
}

/// A program of JAX's, with the meaning that XLA would give it.
fn read_stablehlo(code: &[u8], ranks: Ranks, passes_for_cuda: bool) -> Result<Module> {
    let mut module = millstream_import::read_vhlo_for(code, ranks, has_kernel)?;
    // Such a program counts on the room that this leaves on the card.
    if passes_for_cuda && module.offloads {
        return Err(Error::Unsupported("a program that keeps arrays in the host's memory".into()));
    }
    module.program.graph = rewrite_like_xla(module.program.graph)?;
    Ok(module)
}

/// Fails where `load` would refuse the program for one device.
pub fn read_to_explain(code: &[u8], passes_for_cuda: bool) -> Result<Program> {
    let module = read_stablehlo(code, Ranks::ONE, passes_for_cuda)?;
    module.foreign_calls.into_iter().try_for_each(|call| Kernel::find(call).map(drop))?;
    Ok(module.program)
}

fn read(client: &Client, source: &Source, ranks: Ranks) -> Result<Module> {
    match &source.format[..] {
        b"mlir" => read_stablehlo(&source.code, ranks, client.place().passes_for_cuda()),
        b"hlo" if ranks == Ranks::ONE => Ok(millstream_import::read_hlo(&source.code)?.into()),
        other => {
            Err(Error::Unsupported(format!("this program in the format {}", other.escape_ascii())))
        }
    }
}

fn has_op(graph: &Graph, is_it: fn(&Op) -> bool) -> bool {
    let in_regions = |op: &Op| op.regions().iter().any(|region| has_op(region, is_it));
    graph.nodes().iter().any(|node| is_it(&node.op) || in_regions(&node.op))
}

fn load_on_each(assignment: &Assignment, program: &Program) -> Result<Vec<Loaded>> {
    let mut all: Vec<Loaded> = Vec::new();
    for (&place, rank) in assignment.places.iter().zip(assignment.local_ranks()) {
        let device = place.device()?;
        let compiled = match all.iter().find(|other| other.place.shares_device(place)) {
            Some(other) => other.compiled.clone(),
            None => millstream::Executable::compile(device, program)?,
        };
        let rank = (assignment.ids.len() > 1).then(|| device.upload(&rank.to_le_bytes()));
        all.push(Loaded { place, compiled, rank: rank.transpose()? });
    }
    Ok(all)
}

fn shapes(graph: &Graph, values: &[Value], storage: &[Storage]) -> Result<Vec<Shape>> {
    let shape = |(position, &value): (usize, &Value)| {
        let (ty, asked) = (graph.ty(value), storage.get(position));
        let layout = Layout::parse(asked.and_then(|it| it.layout.as_deref()), ty.rank())?;
        Ok(Shape { layout, ..Shape::of(ty) })
    };
    values.iter().enumerate().map(shape).collect()
}

/// As in XLA, a donation that names no output is taken only if one of its size is free. A program may
/// go on using the others.
fn decline_useless_donations(Program { graph, donated, .. }: &mut Program) {
    let bytes = |value: Value| graph.ty(value).bytes();
    let named: HashSet<_> = donated.iter().filter_map(|&(_, output)| output).collect();
    let free = (0..graph.outputs.len()).filter(|output| !named.contains(output));
    let mut free = free.counts_by(|output| bytes(graph.outputs[output]));
    donated.retain(|&(parameter, output)| {
        let left = free.get_mut(&bytes(graph.parameters()[parameter])).filter(|left| **left > 0);
        output.is_some() || left.map(|left| *left -= 1).is_some()
    });
}

fn load(client: &'static Client, source: Source) -> Result<*mut Handle> {
    let assignment = Assignment::read(client, &source.options)?;
    let (ranks, module) = (assignment.ids.len(), read(client, &source, assignment.ranks)?);
    let Module { mut program, shardings: given, foreign_calls, .. } = module;
    let kernels = foreign_calls.into_iter().map(Kernel::find).collect::<Result<_>>()?;
    let parameter_count = program.graph.parameters().len();
    let mut shardings = [Serialized::default(), Serialized::default()];
    if ranks > 1 {
        let (parameters, results);
        Partitioned { program, parameters, results } = partition(&program, &given, ranks)?;
        if assignment.ranks.partitions > 1 {
            shardings = [parameters, results].map(|all| Serialized::new(&all, ranks));
        }
    }
    decline_useless_donations(&mut program);
    let graph = &program.graph;
    let parameters =
        shapes(graph, &graph.parameters()[..parameter_count], &module.parameter_storage)?;
    let outputs = shapes(graph, &graph.outputs, &module.result_storage)?;
    program.graph = layouts::apply(program.graph, &parameters, &outputs)?;
    let graph = &program.graph;
    let loaded = load_on_each(&assignment, &program)?;
    let cost = loaded.first().map(|loaded| loaded.compiled.cost()).unwrap_or_default();
    let answers = Answers {
        codes: outputs.iter().map(|shape| shape.code).collect(),
        dims: outputs.iter().flat_map(|shape| &shape.dims).copied().collect(),
        ranks: outputs.iter().map(|shape| shape.dims.len()).collect(),
        cost: Attributes::new(&[
            ("flops", Float(cost.flops as f32)),
            ("bytes accessed", Float(cost.bytes as f32)),
        ]),
        parameter_layouts: parameters.iter().map(|shape| shape.layout.clone().into()).collect(),
        output_layouts: outputs.iter().map(|shape| shape.layout.clone().into()).collect(),
    };
    let [parameter_shardings, output_shardings] = shardings;
    Ok(hand_over(Arc::new(Executable {
        client,
        loaded: Mutex::new(Some(loaded.into())),
        assignment,
        parameter_memories: Kinds::new(&module.parameter_storage, parameters.len())?,
        output_memories: Kinds::new(&module.result_storage, outputs.len())?,
        kernels,
        parameters,
        outputs: outputs.into_iter().map(Arc::new).collect(),
        parameter_shardings,
        output_shardings,
        donated: program.donated.iter().map(|&(parameter, _)| parameter).collect(),
        calls_host: has_op(graph, |op| matches!(op, Op::HostCall { .. })),
        exchanges: has_op(graph, |op| matches!(op, Op::Exchange { .. })),
        name: program.name,
        source,
        answers,
    })))
}

#[repr(C)]
pub struct Code {
    code: List<u8>,
    format: Text,
}

#[repr(C)]
pub struct Compile<'a> {
    client: &'static Client,
    program: &'a Versioned<Code>,
    options: List<u8>,
    executable: *mut Handle,
}

/// # Safety
/// The arguments' lists must be valid.
pub unsafe fn compile(arguments: &mut Compile) -> Result<()> {
    let Code { code, format } = &arguments.program.fields;
    // SAFETY: the caller's promise.
    let [format, options, code] =
        [format, &arguments.options, code].map(|list| unsafe { list.get() }.to_vec());
    arguments.executable = load(arguments.client, Source { format, options, code })?;
    Ok(())
}

#[repr(C)]
pub struct Describe<'a> {
    executable: &'a Handle,
    program: &'a mut Versioned<Code>,
}

/// Gives the program as it arrived, since no later form of it is HLO. A first call asks for its size.
///
/// # Safety
/// The code must be null, or have the room that is stated.
pub unsafe fn program(arguments: &mut Describe) -> Result<()> {
    let (source, Code { code, format }) =
        (&arguments.executable.source, &mut arguments.program.fields);
    if !code.start.is_null() {
        if code.length < source.code.len() {
            return Err(Error::Invalid(format!("{} bytes cannot hold the program", code.length)));
        }
        // SAFETY: the caller's promise.
        unsafe { code.start.cast_mut().copy_from(source.code.as_ptr(), source.code.len()) };
    }
    (code.length, *format) = (source.code.len(), List::of(&source.format));
    Ok(())
}

const SERIALIZED_MAGIC: &[u8] = b"millstream executable\0";

#[repr(C)]
pub struct Deserialize {
    client: &'static Client,
    serialized: List<u8>,
    executable: *mut Handle,
    /// Unless they are empty, these replace the serialized ones.
    options: List<u8>,
}

/// # Safety
/// The arguments' lists must be valid.
pub unsafe fn deserialize(arguments: &mut Deserialize) -> Result<()> {
    // SAFETY: the caller's promise.
    let (serialized, options) = unsafe { (arguments.serialized.get(), arguments.options.get()) };
    let foreign = || Error::Invalid("not a millstream executable".into());
    let mut source = Source::parse(serialized).ok_or_else(foreign)?;
    if !options.is_empty() {
        source.options = options.into();
    }
    arguments.executable = load(arguments.client, source)?;
    Ok(())
}

impl Source {
    fn serialize(&self) -> Vec<u8> {
        let mut bytes = SERIALIZED_MAGIC.to_vec();
        for part in [&self.format, &self.options, &self.code] {
            bytes.extend((part.len() as u64).to_le_bytes());
            bytes.extend(part);
        }
        bytes
    }

    fn parse(bytes: &[u8]) -> Option<Self> {
        let mut rest = bytes.strip_prefix(SERIALIZED_MAGIC)?;
        let mut part = || {
            let length = u64::from_le_bytes(rest.split_off(..8)?.try_into().ok()?);
            Some(rest.split_off(..length.try_into().ok()?)?.to_vec())
        };
        Some(Self { format: part()?, options: part()?, code: part()? })
    }
}

#[repr(C)]
pub struct Dimensions(Counted<i64>, *const usize);

#[repr(C)]
pub struct MemoryStats {
    code: i64,
    arguments: i64,
    outputs: i64,
    aliased: i64,
    temporary: i64,
}

pub fn name(this: &Handle) -> Result<Text> {
    Ok(text(&this.name))
}

pub fn serialize(this: &Handle) -> Result<Owned<u8>> {
    Ok(this.source.serialize().into())
}

pub fn options(this: &Handle) -> Result<Owned<u8>> {
    Ok(this.source.options.clone().into())
}

pub fn output_types(this: &Handle) -> Result<List<i32>> {
    Ok(List::of(&this.answers.codes))
}

/// The count is that of the outputs, whose sizes follow one another in one list.
pub fn output_dimensions(this: &Handle) -> Result<Dimensions> {
    let Answers { dims, ranks, .. } = &this.answers;
    Ok(Dimensions(Counted { length: ranks.len(), start: dims.as_ptr() }, ranks.as_ptr()))
}

pub fn parameter_memory_kinds(this: &Handle) -> Result<KindList> {
    Ok(this.parameter_memories.list())
}

pub fn output_memory_kinds(this: &Handle) -> Result<KindList> {
    Ok(this.output_memories.list())
}

pub fn cost(this: &Handle) -> Result<Counted<NamedValue>> {
    Ok(this.answers.cost.list())
}

pub fn parameter_layouts(this: &Handle) -> Result<Counted<Box<Layout>>> {
    Ok(Counted::of(&this.answers.parameter_layouts))
}

pub fn output_layouts(this: &Handle) -> Result<Counted<Box<Layout>>> {
    Ok(Counted::of(&this.answers.output_layouts))
}

pub fn memory_stats(this: &Handle) -> Result<MemoryStats> {
    let compiled = &this.on(None)?.compiled;
    let (parameters, results) = (&this.parameters, compiled.results());
    let reusing = results.iter().filter(|result| result.reuses.is_some());
    Ok(MemoryStats {
        code: 0,
        arguments: parameters.iter().map(|shape| shape.ty.bytes() as i64).sum(),
        outputs: results.iter().map(|result| result.ty.bytes() as i64).sum(),
        aliased: reusing.map(|result| result.ty.bytes() as i64).sum(),
        temporary: compiled.arena_bytes() as i64,
    })
}
