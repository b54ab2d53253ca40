//! Builds graphs from blocks: follows values, inlines calls, and closes regions over what they use.

use std::ops::Range;
use std::sync::Arc;

use millstream_graph::{
    DType, Error, Graph, Op, Program, Region, Result, Shardings, TensorType, Value,
};
use rustc_hash::FxHashMap;

use super::attribute::Attribute;
use super::cursor::malformed;
use super::devices::{self, Devices, Ranks};
use super::foreign::{self, ForeignCall};
use super::location::Locations;
use super::ops::{self, Site};
use super::properties::Properties;
use super::shardy::Meshes;
use super::syntax::{Block, Operation, Syntax, ValueId};
use super::tables::Tables;
use super::{Module, Storage, lapack, types};
use crate::tree::Tree;
use crate::{MAX_NESTING, MAX_OPS, calls, expand};

/// Each op of a function gets a copy of its call's name, unless that is longer than this.
const MAX_SCOPE_BYTES: usize = 512;
const PINNED: &str = "pinned_host";

pub fn program<'a>(
    tables: &'a Tables<'a>,
    syntax: &'a Syntax<'a>,
    ranks: Ranks,
    is_served: fn(&str) -> bool,
) -> Result<Module> {
    let [module] = &syntax.top.operations[..] else {
        return Err(tables.operations.error("a file must hold one module"));
    };
    let mut functions = FxHashMap::default();
    for operation in &region(module, 0)?.operations {
        if operation.name.name == "func_v1" {
            let function = Properties { tables, operation };
            functions.insert(function.get("sym_name")?.string()?, function);
        }
    }
    let meshes =
        (ranks != Ranks::ONE).then(|| Meshes::read(tables, region(module, 0)?, ranks.count()));
    let mut converter = Converter {
        tables,
        top: &syntax.top,
        value_types: &syntax.value_types,
        functions,
        devices: meshes.transpose()?.map(|meshes| Devices { ranks, meshes, manual_depth: 0 }),
        locations: Locations::new(tables),
        types: vec![None; tables.types.len()],
        values: vec![None; syntax.value_types.len()],
        depth: 0,
        operations: 0,
        error_is_located: false,
        scope: None,
        is_served,
        foreign_calls: Vec::new(),
        offloads: false,
    };
    let main = converter.function("main")?;
    calls::check_size("main", &|name| {
        let mut body = (0, Vec::new());
        converter.measure(converter.body(name)?, &mut body).map(|()| body)
    })?;
    let graph = converter.graph(region(main.operation, 0)?, &[], &Graph::new())?;
    let donated = converter.donated(main, &graph)?;
    let mut shardings = Shardings::default();
    if let Some(devices) = converter.devices.as_ref().filter(|_| ranks.partitions > 1) {
        let declared = |key| -> Result<_> {
            main.get(key)?.array()?.into_iter().map(|each| devices.declared(each)).collect()
        };
        shardings =
            Shardings { parameters: declared("arg_attrs")?, results: declared("res_attrs")? };
    }
    let storage = |attributes: Attribute| {
        let text = |key| attributes.field(key)?.map(|it| it.string().map(Into::into)).transpose();
        Ok(Storage { memory: text("mhlo.memory_kind")?, layout: text("mhlo.layout_mode")? })
    };
    let each_storage =
        |key| main.get(key)?.array()?.into_iter().map(storage).collect::<Result<Vec<_>>>();
    let (parameter_storage, result_storage) =
        (each_storage("arg_attrs")?, each_storage("res_attrs")?);
    let mut kinds = parameter_storage.iter().chain(&result_storage).flat_map(|it| &it.memory);
    Ok(Module {
        program: Program { name: converter.module_name(module)?, graph, donated },
        shardings,
        foreign_calls: converter.foreign_calls,
        offloads: converter.offloads || kinds.any(|kind| kind == PINNED),
        parameter_storage,
        result_storage,
    })
}

fn region<'a>(operation: &'a Operation<'a>, index: usize) -> Result<&'a Block<'a>> {
    operation.regions.get(index).ok_or_else(|| malformed(operation.offset, "a region is missing"))
}

struct Converter<'a> {
    tables: &'a Tables<'a>,
    top: &'a Block<'a>,
    value_types: &'a [usize],
    functions: FxHashMap<&'a str, Properties<'a>>,
    /// Present if there are several.
    devices: Option<Devices<'a>>,
    locations: Locations<'a>,
    /// The entries of the type table that have been decoded.
    types: Vec<Option<Tree<TensorType>>>,
    /// What each value stands for in the graph being built. One table serves all functions,
    /// since none is inlined into itself.
    values: Vec<Option<Tree<Value>>>,
    depth: usize,
    operations: usize,
    error_is_located: bool,
    /// The name of the call whose function is being read.
    scope: Option<std::sync::Arc<str>>,
    is_served: fn(&str) -> bool,
    foreign_calls: Vec<ForeignCall>,
    offloads: bool,
}

impl<'a> Converter<'a> {
    /// Adds a block's operations and plain calls to `body`.
    fn measure(&self, block: &'a Block<'a>, body: &mut calls::Body<&'a str>) -> Result<()> {
        body.0 += block.operations.len();
        for operation in &block.operations {
            if operation.name.name == "call_v1" {
                body.1.push(Properties { tables: self.tables, operation }.get("callee")?.string()?);
            }
            operation.regions.iter().try_for_each(|region| self.measure(region, body))?;
        }
        Ok(())
    }

    fn module_name(&self, module: &Operation) -> Result<String> {
        if let Some(mut properties) = module.properties
            && let (name, true) = properties.flagged()?
        {
            return Ok(String::from_utf8_lossy(self.tables.builtin_string(name)?).into());
        }
        Ok("main".into())
    }

    fn donated(&mut self, main: Properties, graph: &Graph) -> Result<Vec<(usize, Option<usize>)>> {
        let arguments = region(main.operation, 0)?.arguments.clone();
        let mut donated = Vec::new();
        let mut position = 0;
        for (argument, attributes) in arguments.zip(main.get("arg_attrs")?.array()?) {
            let parameters = position..position + self.flat_types(argument..argument + 1)?.len();
            position = parameters.end;
            let output =
                attributes.field("tf.aliasing_output")?.map(Attribute::size).transpose()?;
            let is_donor =
                attributes.field("jax.buffer_donor")?.map(Attribute::flag).transpose()?;
            if output.is_some() || is_donor == Some(true) {
                // The output is only a suggestion.
                let output = output.filter(|&output| output < graph.outputs.len());
                donated.extend(parameters.map(|parameter| (parameter, output)));
            }
        }
        Ok(donated)
    }

    fn function(&self, name: &str) -> Result<Properties<'a>> {
        let function = self.functions.get(name).copied();
        function.ok_or_else(|| Error::Invalid(format!("the module has no function {name}")))
    }

    fn ty(&mut self, value: ValueId) -> Result<&Tree<TensorType>> {
        let index = self.value_types[value];
        match &mut self.types[index] {
            Some(known) => Ok(known),
            unknown => Ok(unknown.insert(types::value(self.tables, &self.tables.types[index])?)),
        }
    }

    fn flat_types(&mut self, values: Range<ValueId>) -> Result<Vec<TensorType>> {
        let mut types = Vec::new();
        for value in values {
            self.ty(value)?.flatten_into(&mut types);
        }
        Ok(types)
    }

    fn value(&self, value: ValueId) -> Result<&Tree<Value>> {
        let known = self.values[value].as_ref();
        known.ok_or_else(|| Error::Invalid("a value is used where it is not defined".into()))
    }

    fn trees(&self, values: &[ValueId]) -> Result<Vec<Tree<Value>>> {
        values.iter().map(|&value| self.value(value).cloned()).collect()
    }

    fn flat(&self, values: &[ValueId]) -> Result<Vec<Value>> {
        let mut flat = Vec::with_capacity(values.len());
        for &value in values {
            self.value(value)?.flatten_into(&mut flat);
        }
        Ok(flat)
    }

    fn bind(&mut self, values: Range<ValueId>, trees: Vec<Tree<Value>>) -> Result<()> {
        if values.len() != trees.len() {
            return Err(Error::Invalid(format!("{} values for {}", trees.len(), values.len())));
        }
        values.zip(trees).for_each(|(value, tree)| self.values[value] = Some(tree));
        Ok(())
    }

    /// Binds an operation's results, after checking them against the types that it declares.
    fn bind_flat(&mut self, graph: &Graph, results: Range<ValueId>, flat: &[Value]) -> Result<()> {
        let mut flat = flat.iter().copied();
        for result in results {
            let tree = self.ty(result)?.fill(graph, &mut flat)?;
            self.values[result] = Some(tree);
        }
        Ok(())
    }

    /// Adds a block's operations to `graph`, and returns what the block returns.
    fn inline(
        &mut self,
        graph: &mut Graph,
        block: &'a Block<'a>,
        arguments: Vec<Tree<Value>>,
    ) -> Result<Vec<Tree<Value>>> {
        if self.depth == MAX_NESTING {
            return Err(crate::too_deep());
        }
        let (last, body) = (block.operations.split_last())
            .filter(|(last, _)| matches!(last.name.name, "return_v1" | "return"))
            .ok_or_else(|| Error::Invalid("a region does not end by returning".into()))?;
        self.bind(block.arguments.clone(), arguments)?;
        let caller = graph.origin.clone();
        self.depth += 1;
        for operation in body {
            graph.origin =
                self.locations.origin(operation.location, &caller, self.scope.as_deref())?;
            self.operation(graph, block, operation)
                .map_err(|error| self.locate(error, graph, operation))?;
        }
        self.depth -= 1;
        graph.origin = caller;
        self.trees(&last.operands)
    }

    /// Names the innermost operation that failed.
    fn locate(&mut self, error: Error, graph: &Graph, operation: &Operation) -> Error {
        if std::mem::replace(&mut self.error_is_located, true) {
            return error;
        }
        let source = graph.origin.source.as_ref();
        let source = source.map(|(file, line)| format!(", from {file}:{line}")).unwrap_or_default();
        let place = format!("{} at byte {}{source}", operation.name.name, operation.offset);
        crate::located(error, &place)
    }

    /// A graph whose parameters are the block's arguments and then `passed`, which are values of
    /// `outer`. All else that the block captures is constant, and is copied.
    fn graph(&mut self, block: &'a Block<'a>, passed: &[Value], outer: &Graph) -> Result<Graph> {
        let mut graph = Graph::new();
        graph.origin = outer.origin.clone();
        let arguments = (block.arguments.clone())
            .map(|argument| self.ty(argument)?.try_map(&mut |ty| Ok(graph.parameter(ty.clone()))))
            .collect::<Result<_>>()?;
        let parameters: FxHashMap<_, _> =
            passed.iter().map(|&value| (value, graph.parameter(outer.ty(value).clone()))).collect();

        let outside = self.trees(&block.captures)?;
        for (&capture, tree) in block.captures.iter().zip(&outside) {
            let inside = tree.try_map(&mut |value| match &outer.node(value.node).op {
                _ if parameters.contains_key(value) => Ok(parameters[value]),
                constant @ Op::Constant(_) => graph.add(constant.clone(), &[]),
                _ => Err(Error::Unsupported("a combiner that uses a value from outside it".into())),
            })?;
            self.values[capture] = Some(inside);
        }
        for output in self.inline(&mut graph, block, arguments)? {
            output.flatten_into(&mut graph.outputs);
        }
        for (&capture, tree) in block.captures.iter().zip(outside) {
            self.values[capture] = Some(tree);
        }
        Ok(graph)
    }

    /// Closes the regions of a loop or a branch, and returns the values that they all take last.
    fn close(
        &mut self,
        graph: &Graph,
        blocks: &'a [Block<'a>],
    ) -> Result<(Vec<Region>, Vec<Value>)> {
        let mut passed = Vec::new();
        for block in blocks {
            passed.extend(self.flat(&block.captures)?);
        }
        passed
            .retain(|value| !matches!(&graph.node(value.node).op, Op::Constant(c) if c.is_splat()));
        passed.sort_unstable();
        passed.dedup();
        Ok((self.regions(graph, blocks, &passed)?, passed))
    }

    fn regions(
        &mut self,
        graph: &Graph,
        blocks: &'a [Block<'a>],
        passed: &[Value],
    ) -> Result<Vec<Region>> {
        blocks.iter().map(|block| self.graph(block, passed, graph).map(Arc::new)).collect()
    }

    fn operation(
        &mut self,
        graph: &mut Graph,
        block: &Block,
        operation: &'a Operation<'a>,
    ) -> Result<()> {
        self.operations += 1;
        if self.operations > MAX_OPS {
            return Err(Error::Unsupported(format!("programs of over {MAX_OPS} ops")));
        }
        let Operation { name, operands, results, regions, .. } = operation;
        let properties = Properties { tables: self.tables, operation };
        let kind = name.name.rsplit_once("_v").map_or(name.name, |(kind, _version)| kind);
        let trees = match (name.dialect, kind) {
            ("sdy", "manual_computation") if self.devices.is_some() => {
                self.manual(graph, properties)?
            }
            ("sdy", "sharding_constraint" | "reshard") if self.devices.is_some() => {
                let sharding = self.several().meshes.sharding(properties.get("sharding")?)?;
                let [input] = expand::exactly(&self.flat(operands)?)?;
                vec![Tree::Leaf(devices::constrain(graph, input, sharding)?)]
            }
            // On one device, sharding changes nothing.
            ("sdy", _) if !regions.is_empty() => {
                self.inline(graph, &regions[0], self.trees(operands)?)?
            }
            ("sdy", _) if results.is_empty() => return Ok(()),
            ("sdy" | "builtin", _) => self.trees(operands)?,
            ("vhlo", "call") => self.call(graph, properties, "callee")?,
            ("vhlo", "composite") if !expand::has_op(properties.get("name")?.string()?) => {
                self.call(graph, properties, "decomposition")?
            }
            ("vhlo", _) => {
                let flat = self.tensor_operation(graph, block, kind, properties)?;
                return self.bind_flat(graph, results.clone(), &flat);
            }
            (dialect, _) => {
                return Err(Error::Unsupported(format!("the op {dialect}.{}", name.name)));
            }
        };
        self.bind(results.clone(), trees)
    }

    fn several(&mut self) -> &mut Devices<'a> {
        self.devices.as_mut().expect("there are several devices")
    }

    /// A region in which each device works on its own blocks.
    fn manual(&mut self, graph: &mut Graph, manual: Properties<'a>) -> Result<Vec<Tree<Value>>> {
        let leaves = |values: Vec<Value>| values.into_iter().map(Tree::Leaf).collect();
        let inputs = self.flat(&manual.operation.operands)?;
        let blocks = self.several().cross(graph, manual, &inputs, true)?;
        self.several().manual_depth += 1;
        let outputs = self.inline(graph, region(manual.operation, 0)?, leaves(blocks))?;
        self.several().manual_depth -= 1;
        let outputs =
            outputs.iter().map(|tree| tree.leaf().copied()).collect::<Result<Vec<_>>>()?;
        self.several().cross(graph, manual, &outputs, false).map(leaves)
    }

    fn call(
        &mut self,
        graph: &mut Graph,
        call: Properties<'a>,
        key: &str,
    ) -> Result<Vec<Tree<Value>>> {
        let body = self.body(call.get(key)?.string()?)?;
        let scope = graph.origin.name.clone().filter(|name| name.len() <= MAX_SCOPE_BYTES);
        let outer = std::mem::replace(&mut self.scope, scope);
        let results = self.inline(graph, body, self.trees(&call.operation.operands)?);
        self.scope = outer;
        results
    }

    fn body(&self, name: &str) -> Result<&'a Block<'a>> {
        let body = region(self.function(name)?.operation, 0)?;
        if !body.captures.is_empty() {
            return Err(Error::Invalid(format!("function {name} uses a value from outside it")));
        }
        Ok(body)
    }

    fn tensor_operation(
        &mut self,
        graph: &mut Graph,
        block: &Block,
        kind: &str,
        properties: Properties<'a>,
    ) -> Result<Vec<Value>> {
        let Operation { operands, results, regions: blocks, .. } = properties.operation;
        let mut inputs = self.flat(operands)?;
        let mut regions;
        match (kind, &operands[..]) {
            ("tuple", _) => return Ok(inputs),
            ("get_tuple_element", &[tuple]) => {
                inputs.clear();
                self.value(tuple)?.element(properties.size("index")?)?.flatten_into(&mut inputs);
                return Ok(inputs);
            }
            ("while" | "case" | "if", _) => {
                let passed;
                (regions, passed) = self.close(graph, blocks)?;
                if kind == "if"
                    && let Some(condition) = inputs.first_mut()
                {
                    *condition = graph.add(Op::Convert(DType::I32), &[*condition])?;
                    regions.reverse();
                }
                inputs.extend(passed);
            }
            ("custom_call", _) => {
                regions = Vec::new();
                for name in properties.get("called_computations")?.array()? {
                    regions.push(Arc::new(self.graph(self.body(name.string()?)?, &[], graph)?));
                }
            }
            _ => regions = self.regions(graph, blocks, &[])?,
        }
        let results = &self.flat_types(results.clone())?;
        let site = Site { kind, properties, inputs: &inputs, regions: &regions, results };
        if kind == "custom_call" {
            let target = properties.get("call_target_name")?.string()?;
            if target == "annotate_device_placement"
                && let Some(hints) = properties.hint("mhlo.frontend_attributes")?
                && let Some(kind) = hints.field("_xla_buffer_placement")?
            {
                self.offloads |= kind.string()? == PINNED;
            }
            let has_kernel = || (self.is_served)(target);
            if let Some(results) = lapack::add(graph, &site, [block, self.top], has_kernel)? {
                return Ok(results);
            }
            if !ops::knows_target(target) && has_kernel() {
                return foreign::add(graph, &site, &mut self.foreign_calls);
            }
        }
        let Some(devices) = &self.devices else { return ops::add(graph, &site) };
        if let Some(results) = devices.add(graph, &site)? {
            return Ok(results);
        }
        let first = graph.nodes().len();
        let results = ops::add(graph, &site)?;
        match kind {
            "send" | "recv" | "rng" => devices.call_once(graph, properties, first, results),
            _ => Ok(results),
        }
    }
}
