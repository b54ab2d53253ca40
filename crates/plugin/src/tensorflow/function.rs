//! An op or a cluster, and the choice for each call between compiled code and TensorFlow's CPU.

use std::io::Write;
use std::sync::{Arc, LazyLock, OnceLock};

use itertools::Itertools;
use millstream_graph::TensorType;
use parking_lot::Mutex;
use prost::Message;
use rustc_hash::FxHashMap;

use super::api::{Failure, Result};
use super::body::{Bodies, Body};
use super::compiled::Compiled;
use super::device::client;
use super::host::HostFunction;
use super::lowering::{Lowering, is_compilable};
use super::ops::{Support, meaningful_results, support};
use super::proto::NodeDef;
use super::value::{Argument, Outcome, Value, on_host};

/// How many signatures are compiled as soon as they are seen, for an op and for a cluster.
const FIRST_OP_SIGNATURES: usize = 32;
const FIRST_CLUSTER_SIGNATURES: usize = 4;
/// A later one must have been seen this many times for each that has been compiled, so that
/// compiling takes a bounded share of the time when shapes keep changing.
const SIGHTINGS_PER_COMPILE: usize = 4;
/// The most signatures whose sightings are counted at once.
const MAX_COUNTED: usize = 4096;
/// An argument that shapes depend on is part of the signature, up to this size.
const MAX_BAKED_BYTES: usize = 4096;

pub struct Function {
    bodies: Bodies,
    is_cluster: bool,
    host: OnceLock<Result<HostFunction>>,
    /// Absent if it always runs on the host.
    cache: Option<Mutex<Cache>>,
}

#[derive(Default)]
struct Cache {
    lowering: Option<Lowering>,
    /// The positions of the arguments whose values have been found to matter to shapes.
    baked: Vec<usize>,
    /// Nothing, for a signature that could not be compiled.
    compiled: FxHashMap<Signature, Option<Arc<Compiled>>>,
    sightings: FxHashMap<Signature, usize>,
}

#[derive(Clone, PartialEq, Eq, Hash)]
struct Signature {
    types: Vec<TensorType>,
    baked: Vec<u8>,
}

impl Function {
    pub fn of_cluster(bodies: Bodies) -> Self {
        Self { bodies, is_cluster: true, host: OnceLock::new(), cache: Some(Mutex::default()) }
    }

    /// Nodes with the same op and attributes share a function, since kernels come and go.
    pub fn of_op(node: &NodeDef) -> Arc<Self> {
        static KNOWN: LazyLock<Mutex<FxHashMap<Vec<u8>, Arc<Function>>>> =
            LazyLock::new(Mutex::default);
        let mut bare = NodeDef::new("", &node.op, &[]);
        bare.attrs
            .extend(node.attrs.clone().into_iter().filter(|(name, _)| !name.starts_with('_')));
        let key = bare.encode_to_vec();
        let create = || {
            let is_compiled = support(&bare.op) == Some(Support::Compiled) && is_compilable(&bare);
            let bodies = Bodies { loops: Vec::new(), main: Body::of_op(bare) };
            let cache = is_compiled.then(Mutex::default);
            Arc::new(Self { bodies, is_cluster: false, host: OnceLock::new(), cache })
        };
        KNOWN.lock().entry(key).or_insert_with(create).clone()
    }

    pub fn call(&self, arguments: &[Argument]) -> Result<Outcome> {
        if let Some(compiled) = self.compiled_for(arguments)? {
            if let Some(outcome) = compiled.run(arguments)? {
                return Ok(outcome);
            }
            self.explain("an index is out of range, or an integer is divided by zero");
        }
        self.on_host(arguments)
    }

    fn on_host(&self, arguments: &[Argument]) -> Result<Outcome> {
        let host = self.host.get_or_init(|| HostFunction::new(&self.bodies));
        host.as_ref().map_err(Clone::clone)?.call(arguments)
    }

    fn compiled_for(&self, arguments: &[Argument]) -> Result<Option<Arc<Compiled>>> {
        let Some(mut cache) = self.cache.as_ref().map(Mutex::lock) else { return Ok(None) };
        let Some(signature) = Signature::new(arguments, &cache.baked)? else { return Ok(None) };
        if let Some(known) = cache.compiled.get(&signature) {
            return Ok(known.clone());
        }
        let first = if self.is_cluster { FIRST_CLUSTER_SIGNATURES } else { FIRST_OP_SIGNATURES };
        if cache.compiled.len() >= first && !cache.has_recurred(&signature) {
            return Ok(None);
        }
        // XLA accepts some arguments that the CPU kernel refuses. Tracing has checked a cluster's.
        let expected = if self.is_cluster { None } else { Some(self.on_host(arguments)?.results?) };
        let compiled = Failure::catch(|| {
            let compiled = self.compile(&mut cache, arguments, &signature.types)?;
            let count = meaningful_results(&self.bodies.main.nodes[0].op);
            let types = compiled.result_types().take(count).cloned().map(Some);
            if expected.is_some_and(|all| !types.eq(all.iter().take(count).map(Value::ty))) {
                return Err(Failure::internal("XLA gives its results other shapes"));
            }
            Ok(Arc::new(compiled))
        });
        let compiled = compiled.inspect_err(|failure| self.explain(&failure.message)).ok();
        let Some(signature) = Signature::new(arguments, &cache.baked)? else { return Ok(None) };
        cache.compiled.insert(signature, compiled.clone());
        Ok(compiled)
    }

    fn compile(
        &self,
        cache: &mut Cache,
        arguments: &[Argument],
        types: &[TensorType],
    ) -> Result<Compiled> {
        let lowering = match &mut cache.lowering {
            Some(lowering) => lowering,
            absent => absent.insert(Lowering::new(&self.bodies, types)?),
        };
        let lowered = lowering.lower(arguments)?;
        // An empty tensor is always a constant, but its type says all about it.
        let has_contents = |position: &&usize| types[**position].elements() > 0;
        let baked = lowered.baked.iter().filter(has_contents).merge(&cache.baked).dedup();
        let baked = baked.copied().collect_vec();
        if baked != cache.baked {
            cache.baked = baked;
            cache.compiled.clear();
        }
        Compiled::new(lowered)
    }

    /// Notes in the dump folder, if there is one, why a call went to the host.
    fn explain(&self, reason: &str) {
        let Some(folder) = &client().device.settings().dump else { return };
        let line = format!("{}: {}\n", self.bodies.main.name, reason.lines().join(" "));
        // The note only helps to tune a program, and must not stop it.
        let _ = std::fs::create_dir_all(folder).and_then(|()| {
            let mut file = std::fs::File::options();
            file.create(true)
                .append(true)
                .open(folder.join("tensorflow-host.txt"))?
                .write_all(line.as_bytes())
        });
    }
}

impl Cache {
    /// Counts a sighting, and says whether the signature is now worth compiling.
    fn has_recurred(&mut self, signature: &Signature) -> bool {
        if self.sightings.len() == MAX_COUNTED {
            self.sightings.clear();
        }
        let sightings = self.sightings.entry(signature.clone()).or_default();
        *sightings += 1;
        *sightings >= SIGHTINGS_PER_COMPILE * self.compiled.len()
    }
}

impl Signature {
    /// Nothing, if no compiled code could take these arguments.
    fn new(arguments: &[Argument], baked_positions: &[usize]) -> Result<Option<Self>> {
        let ty = |(position, argument): (usize, &Argument)| match argument {
            Argument::Variable { first, .. } if *first != position => None,
            _ => argument.tensor().ty(),
        };
        let types: Option<Vec<_>> = arguments.iter().enumerate().map(ty).collect();
        let is_small = |types: &Vec<TensorType>| {
            baked_positions.iter().all(|&position| types[position].bytes() <= MAX_BAKED_BYTES)
        };
        let Some(types) = types.filter(is_small) else { return Ok(None) };
        let mut baked = Vec::new();
        for &position in baked_positions {
            baked.extend(on_host(arguments[position].tensor())?.host_bytes().unwrap_or_default());
        }
        Ok(Some(Self { types, baked }))
    }
}
