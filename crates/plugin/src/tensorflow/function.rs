//! An op or a cluster, and the choice for each call between compiled code and TensorFlow's CPU.

use std::sync::{Arc, LazyLock, OnceLock};

use itertools::Itertools;
use millstream_graph::{Literal, TensorType};
use parking_lot::Mutex;
use prost::Message;
use rustc_hash::FxHashMap;

use super::api::{Code, Failure, Result, Tensor};
use super::body::{Bodies, Body};
use super::compiled::Compiled;
use super::device::client;
use super::host::HostFunction;
use super::lowering::{Formula, Lowering};
use super::notes;
use super::obstacles::{OTHER_DRAWS, obstacle};
use super::ops::{Support, elementwise, meaningful_results, support};
use super::proto::NodeDef;
use super::signatures::{Patience, Signatures};
use super::value::{Argument, Outcome, Value};

const CLUSTER_PATIENCE: Patience = Patience { first: 4, sightings: 0, growth: 4 };
const OP_PATIENCE: Patience = Patience { first: 64, sightings: 4, growth: 0 };
/// On a GPU, copying this much to the host and back takes about as long as compiling an op.
const LARGE_OP_BYTES: usize = 4 << 20;

pub struct Function {
    bodies: Bodies,
    is_cluster: bool,
    host: OnceLock<Result<HostFunction>>,
    lowering: OnceLock<Result<Lowering>>,
    formula: OnceLock<Option<Formula>>,
    /// Absent if it always runs on the host.
    signatures: Option<Mutex<Signatures>>,
}

impl Function {
    fn new(bodies: Bodies, is_cluster: bool, is_compiled: bool) -> Self {
        let (host, lowering, formula) = Default::default();
        let signatures = is_compiled.then(Mutex::default);
        Self { bodies, is_cluster, host, lowering, formula, signatures }
    }

    pub fn of_cluster(bodies: Bodies) -> Self {
        Self::new(bodies, true, true)
    }

    /// Nodes with the same op and attributes share a function, since kernels come and go.
    pub fn of_op(node: &NodeDef) -> Arc<Self> {
        const MAX_OPS: usize = 4096;
        static KNOWN: LazyLock<Mutex<FxHashMap<Vec<u8>, Arc<Function>>>> =
            LazyLock::new(Mutex::default);
        let mut bare = NodeDef::new("", &node.op, &[]);
        bare.attrs
            .extend(node.attrs.clone().into_iter().filter(|(name, _)| !name.starts_with('_')));
        let key = bare.encode_to_vec();
        let create = || {
            let reason = match support(&bare.op) {
                Some(Support::List) => Some("its list is not in a cluster"),
                Some(Support::Draw) => Some(OTHER_DRAWS),
                _ => obstacle(&bare),
            };
            let label = bare.op.clone();
            let bodies = Bodies { loops: Vec::new(), main: Body::of_op(bare), label };
            let function = Self::new(bodies, false, reason.is_none());
            reason.inspect(|reason| function.note(reason));
            Arc::new(function)
        };
        let mut known = KNOWN.lock();
        let unused = (known.len() >= MAX_OPS && !known.contains_key(&key))
            .then(|| std::mem::take(&mut *known));
        let function = known.entry(key).or_insert_with(create).clone();
        // Dropping a function calls TensorFlow, which may come back here.
        drop(known);
        drop(unused);
        function
    }

    pub fn call(&self, arguments: &[Argument]) -> Result<Outcome> {
        if let Some(compiled) = self.compiled_for(arguments)? {
            if let Some(outcome) = compiled.run(arguments)? {
                return Ok(outcome);
            }
            self.note("an index, an integer divisor or an assertion failed its check");
        }
        self.on_host(arguments)
    }

    fn on_host(&self, arguments: &[Argument]) -> Result<Outcome> {
        let host = self.host.get_or_init(|| HostFunction::new(&self.bodies));
        host.as_ref().map_err(Clone::clone)?.call(arguments)
    }

    fn compiled_for(&self, arguments: &[Argument]) -> Result<Option<Arc<Compiled>>> {
        let Some(mut known) = self.signatures.as_ref().map(Mutex::lock) else { return Ok(None) };
        let Some(signature) = known.of(arguments)? else {
            self.note("it was given one variable twice, or its shapes depend on a large tensor");
            return Ok(None);
        };
        if let Some(compiled) = known.get(&signature) {
            return Ok(compiled.clone());
        }
        let types = &signature.types;
        let formula = self.formula.get_or_init(|| self.find_formula(types)).as_ref();
        let is_due = if self.is_cluster {
            known.is_due(&signature, CLUSTER_PATIENCE)
        } else {
            is_always_compiled(types, formula.is_some()) || known.is_due(&signature, OP_PATIENCE)
        };
        if !is_due {
            self.note("its shapes keep changing");
            return Ok(None);
        }
        let lowered = formula.and_then(|formula| formula.applied_to(types));
        // XLA accepts some arguments that the CPU kernel refuses. Tracing has checked a cluster's.
        let is_checked = self.is_cluster || lowered.is_some();
        let expected = if is_checked { None } else { self.expected_types(arguments)? };
        let compiled = Failure::catch(|| {
            let lowered = lowered.map_or_else(|| self.lowering(types)?.lower(arguments), Ok)?;
            // An empty tensor is always a constant, but its type says all about it.
            known.bake(lowered.baked.iter().copied().filter(|&at| types[at].elements() > 0));
            let compiled = Compiled::new(lowered, self.is_cluster)?;
            let count = meaningful_results(&self.bodies.main.nodes[0].op);
            let given = compiled.result_types().take(count).cloned().map(Some);
            if expected.is_some_and(|all| !given.eq(all.into_iter().take(count))) {
                return Err(Failure::internal("XLA gives its results other shapes"));
            }
            Ok(Arc::new(compiled))
        });
        let compiled = match compiled {
            // There may be room the next time.
            Err(failure) if failure.code == Code::RESOURCE_EXHAUSTED => return Err(failure),
            outcome => outcome.inspect_err(|failure| self.note(&failure.message)).ok(),
        };
        known.insert(arguments, compiled.clone())?;
        Ok(compiled)
    }

    /// The types of the CPU kernel's results. Nothing, if the call is valid but it lacks the code,
    /// as it does for high ranks and for channels before rows.
    fn expected_types(&self, arguments: &[Argument]) -> Result<Option<Vec<Option<TensorType>>>> {
        match self.on_host(arguments)?.results {
            Ok(results) => Ok(Some(results.iter().map(Value::ty).collect())),
            Err(failure) if failure.code == Code::UNIMPLEMENTED => Ok(None),
            Err(failure) => Err(failure),
        }
    }

    fn lowering(&self, types: &[TensorType]) -> Result<&Lowering> {
        let lowering = self.lowering.get_or_init(|| Lowering::new(&self.bodies, types));
        lowering.as_ref().map_err(Clone::clone)
    }

    /// Nothing, unless this is an elementwise op that both XLA and the CPU have for these types.
    fn find_formula(&self, types: &[TensorType]) -> Option<Formula> {
        let kind = elementwise(&self.bodies.main.nodes[0].op).filter(|_| !self.is_cluster)?;
        let one = |ty: &TensorType| Tensor::of(&Literal::scalar(ty.dtype, 1)).map(Argument::Tensor);
        let scalars: Vec<_> = types.iter().map(one).try_collect().ok()?;
        self.expected_types(&scalars).ok()??;
        Formula::new(self.lowering(types).ok()?.lower(&scalars).ok()?, kind).ok()
    }

    fn note(&self, reason: &str) {
        let Bodies { label, main, .. } = &self.bodies;
        if self.is_cluster {
            notes::record(label, &format!("a cluster of {} ops", main.nodes.len()), reason);
        } else {
            notes::record("(a single op)", label, reason);
        }
    }
}

/// Whether compiling an op for a new shape costs less than leaving it to the host. A CPU's kernels
/// take their sizes as arguments, so there a formula needs no new code.
fn is_always_compiled(types: &[TensorType], has_formula: bool) -> bool {
    if client().device.uses_host_memory() {
        has_formula
    } else {
        types.iter().map(TensorType::bytes).sum::<usize>() >= LARGE_OP_BYTES
    }
}
