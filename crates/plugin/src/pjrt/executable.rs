//! Compiles programs, and answers questions about them.

use std::sync::Arc;

use millstream::{Error, Result};
use millstream_graph::{Op, Program};

use super::abi::{Counted, List, Owned, Text, Versioned, hand_over, text};
use super::client::{Client, MEMORY_KIND};
use super::layouts::Layout;
use super::shape::Shape;

/// A serialized `DeviceAssignmentProto`: one replica of one partition, on device 0.
pub const ASSIGNMENT: [u8; 9] = [0x08, 1, 0x10, 1, 0x1a, 3, 0x0a, 1, 0];

/// Stands for both PJRT's executables and its loaded executables.
pub type Handle = Arc<Executable>;

pub struct Executable {
    pub client: &'static Client,
    pub compiled: millstream::Executable,
    pub outputs: Vec<Arc<Shape>>,
    /// The caller counts on these being deleted, whether or not their memory is reused.
    pub donated: Vec<usize>,
    pub calls_host: bool,
    source: Source,
    answers: Answers,
}

/// What was compiled. This is also the serialized form, which the kernel cache makes quick to load.
struct Source {
    format: Vec<u8>,
    options: Vec<u8>,
    code: Vec<u8>,
}

/// Lists that must live as long as the executable.
struct Answers {
    codes: Vec<i32>,
    dims: Vec<i64>,
    ranks: Vec<usize>,
    memory_kinds: Vec<&'static u8>,
    memory_kind_lengths: Vec<usize>,
    parameter_layouts: Vec<&'static Layout>,
    output_layouts: Vec<&'static Layout>,
}

fn read(source: &Source) -> Result<Program> {
    match &source.format[..] {
        b"mlir" => Ok(millstream_import::read_vhlo(&source.code)?),
        b"hlo" => Ok(millstream_import::read_hlo(&source.code)?),
        other => {
            Err(Error::Unsupported(format!("programs in the format {}", other.escape_ascii())))
        }
    }
}

fn load(client: &'static Client, source: Source) -> Result<*mut Handle> {
    let program = read(&source)?;
    let compiled = millstream::Executable::compile(&client.device, &program)?;
    let outputs: Vec<_> =
        compiled.results().iter().map(|result| Arc::new(Shape::of(&result.ty))).collect();
    let kinds = outputs.len().max(compiled.parameters().len());
    let answers = Answers {
        codes: outputs.iter().map(|shape| shape.code).collect(),
        dims: outputs.iter().flat_map(|shape| &shape.dims).copied().collect(),
        ranks: outputs.iter().map(|shape| shape.dims.len()).collect(),
        memory_kinds: vec![&MEMORY_KIND.as_bytes()[0]; kinds],
        memory_kind_lengths: vec![MEMORY_KIND.len(); kinds],
        parameter_layouts: compiled.parameters().iter().map(|ty| Layout::of(ty.rank())).collect(),
        output_layouts: outputs.iter().map(|shape| Layout::of(shape.dims.len())).collect(),
    };
    let donated = program.donated.iter().map(|&(parameter, _)| parameter).collect();
    let calls_host = program.graph.nodes().iter().map(|node| &node.op).any(Op::has_effects);
    Ok(hand_over(Arc::new(Executable {
        client,
        compiled,
        outputs,
        donated,
        calls_host,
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

const SERIALIZED_MAGIC: &[u8] = b"millstream executable\0";

#[repr(C)]
pub struct Deserialize {
    client: &'static Client,
    serialized: List<u8>,
    executable: *mut Handle,
}

/// # Safety
/// The arguments' list must be valid.
pub unsafe fn deserialize(arguments: &mut Deserialize) -> Result<()> {
    // SAFETY: the caller's promise.
    let source = Source::parse(unsafe { arguments.serialized.get() });
    let source = source.ok_or_else(|| Error::Invalid("not a millstream executable".into()))?;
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
pub struct MemoryKinds(Counted<&'static u8>, *const usize);

#[repr(C)]
pub struct MemoryStats {
    code: i64,
    arguments: i64,
    outputs: i64,
    aliased: i64,
    temporary: i64,
}

pub fn name(this: &Handle) -> Result<Text> {
    Ok(text(this.compiled.name()))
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

fn memory_kinds(this: &Handle, count: usize) -> MemoryKinds {
    let Answers { memory_kinds, memory_kind_lengths, .. } = &this.answers;
    MemoryKinds(Counted::of(&memory_kinds[..count]), memory_kind_lengths.as_ptr())
}

pub fn parameter_memory_kinds(this: &Handle) -> Result<MemoryKinds> {
    Ok(memory_kinds(this, this.compiled.parameters().len()))
}

pub fn output_memory_kinds(this: &Handle) -> Result<MemoryKinds> {
    Ok(memory_kinds(this, this.outputs.len()))
}

pub fn parameter_layouts(this: &Handle) -> Result<Counted<&'static Layout>> {
    Ok(Counted::of(&this.answers.parameter_layouts))
}

pub fn output_layouts(this: &Handle) -> Result<Counted<&'static Layout>> {
    Ok(Counted::of(&this.answers.output_layouts))
}

pub fn memory_stats(this: &Handle) -> Result<MemoryStats> {
    let (parameters, results) = (this.compiled.parameters(), this.compiled.results());
    let reusing = results.iter().filter(|result| result.reuses.is_some());
    Ok(MemoryStats {
        code: 0,
        arguments: parameters.iter().map(|ty| ty.bytes() as i64).sum(),
        outputs: results.iter().map(|result| result.ty.bytes() as i64).sum(),
        aliased: reusing.map(|result| result.ty.bytes() as i64).sum(),
        temporary: this.compiled.arena_bytes() as i64,
    })
}
