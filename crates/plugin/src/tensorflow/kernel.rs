//! The device's kernels, which hand TensorFlow's tensors and variables to a `Function`.

use std::sync::Arc;

use itertools::Itertools;
use prost::Message;

use super::api::{
    Construction, Context, Failure, HandleKernel, KernelFunctions, Locks, Opaque, Result, Variable,
};
use super::body::Bodies;
use super::function::Function;
use super::generator::{self, Generator};
use super::node::DataType;
use super::proto::NodeDef;
use super::value::{Argument, Outcome};

/// The op that stands for a cluster of others.
pub const CLUSTER_OP: &str = "MillstreamCluster";

pub const FUNCTION: KernelFunctions = functions::<FunctionKernel>();
pub const GENERATOR: KernelFunctions = functions::<Generator>();
pub const HANDLE: KernelFunctions = functions::<HandleKernel>();

trait Kernel: Sized + Sync {
    fn create(construction: &Construction) -> Result<Self>;
    fn compute(&self, context: &Context) -> Result<()>;
}

const fn functions<K: Kernel>() -> KernelFunctions {
    unsafe extern "C" fn create<K: Kernel>(construction: Opaque) -> Opaque {
        // SAFETY: TensorFlow passes a construction.
        let construction = unsafe { Construction::new(construction) };
        let kernel = Failure::catch(|| K::create(&construction));
        let kernel = kernel.inspect_err(|failure| construction.fail(failure));
        kernel.map_or(std::ptr::null_mut(), |kernel| Box::into_raw(Box::new(kernel)).cast())
    }
    unsafe extern "C" fn compute<K: Kernel>(kernel: Opaque, context: Opaque) {
        // SAFETY: TensorFlow passes a context, and a kernel whose creation did not fail.
        let (kernel, context) = unsafe { (&*kernel.cast::<K>(), Context::new(context)) };
        if let Err(failure) = Failure::catch(|| kernel.compute(&context)) {
            context.fail(&failure);
        }
    }
    unsafe extern "C" fn delete<K: Kernel>(kernel: Opaque) {
        if !kernel.is_null() {
            // SAFETY: this is the box from `create`.
            drop(unsafe { Box::from_raw(kernel.cast::<K>()) });
        }
    }
    KernelFunctions { create: create::<K>, compute: compute::<K>, delete: delete::<K> }
}

impl Kernel for HandleKernel {
    fn create(construction: &Construction) -> Result<Self> {
        Ok(Self::new(construction))
    }

    fn compute(&self, context: &Context) -> Result<()> {
        self.run(context);
        Ok(())
    }
}

impl Kernel for Generator {
    fn create(construction: &Construction) -> Result<Self> {
        Ok(Self::new(&NodeDef::decode(&construction.serialized_node()?[..])?))
    }

    fn compute(&self, context: &Context) -> Result<()> {
        let state = self.advance(&context.input(0)?)?;
        state.iter().enumerate().try_for_each(|(output, tensor)| context.set_output(output, tensor))
    }
}

struct FunctionKernel {
    function: Arc<Function>,
    /// Gives the function its last arguments, if it draws random numbers.
    generator: Option<Generator>,
    /// For each input.
    is_variable: Vec<bool>,
    /// For each output.
    is_in_host_memory: Vec<bool>,
}

impl Kernel for FunctionKernel {
    fn create(construction: &Construction) -> Result<Self> {
        let node = NodeDef::decode(&construction.serialized_node()?[..])?;
        let (inputs, outputs) = (node.input_ports(), node.output_ports());
        let is_variable = inputs.iter().map(|port| port.data_type == DataType::RESOURCE).collect();
        let has_list =
            inputs.iter().chain(&outputs).any(|port| port.data_type == DataType::VARIANT);
        let is_in_host_memory = outputs.iter().map(|port| {
            has_list || port.argument.0 == "host_outputs" || port.data_type.is_in_host_memory()
        });
        let generator = generator::is_needed(&node).then(|| Generator::new(&node));
        let function = if generator.is_some() {
            Function::of_op(&generator::stateless(&node))
        } else if node.op == CLUSTER_OP {
            let bodies = node.attr("bodies").string.unwrap_or_default();
            Arc::new(Function::of_cluster(Bodies::decode(&bodies[..])?))
        } else {
            Function::of_op(&node)
        };
        Ok(Self {
            function,
            generator,
            is_variable,
            is_in_host_memory: is_in_host_memory.collect(),
        })
    }

    fn compute(&self, context: &Context) -> Result<()> {
        let positions = self.is_variable.iter().positions(|&is_variable| is_variable).collect_vec();
        // SAFETY: these inputs have the type of resource handles.
        let look_up = |&position: &usize| unsafe { Variable::of_input(context, position) };
        let variables: Vec<_> = positions.iter().map(look_up).try_collect()?;
        let locks = Locks::acquire(&variables);
        let variable_at = |position| positions.binary_search(&position);

        let argument = |position| {
            let Ok(variable) = variable_at(position) else {
                return context.input(position).map(Argument::Tensor);
            };
            let (value, is_unshared) = locks.read(variable)?;
            let first = positions[locks.first_position(variable)];
            Ok(Argument::Variable { value, is_unshared, first })
        };
        let mut arguments: Vec<_> = (0..self.is_variable.len()).map(argument).try_collect()?;
        if let Some(generator) = &self.generator {
            arguments.extend(generator.advance(arguments[0].tensor())?.map(Argument::Tensor));
        }
        let Outcome { results, updates } = self.function.call(&arguments)?;

        for (position, value) in updates {
            if let Ok(variable) = variable_at(position) {
                locks.write(variable, value.into_device_tensor(context)?);
            }
        }
        drop((arguments, locks));
        for (position, value) in results?.into_iter().enumerate() {
            let tensor = if self.is_in_host_memory[position] {
                value.into_host_tensor()?
            } else {
                value.into_device_tensor(context)?
            };
            context.set_output(position, &tensor)?;
        }
        Ok(())
    }
}
