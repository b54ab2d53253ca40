//! Users' kernels, in WGSL or in the native interface's own language.

use std::any::Any;
use std::num::NonZeroU64;
use std::sync::Arc;

use itertools::Itertools;
use millstream_runtime::backend::Queue;
use millstream_runtime::custom::{Bound, LoadedKernel, LoadedModule, Parameter, Signature, Source};
use millstream_runtime::{Error, Result};
use wgpu::{Backend, BufferBindingType, BufferUsages, ShaderModuleDescriptorPassthrough as Native};

use crate::connection::Connection;
use crate::memory::Allocation;
use crate::queue::WgpuQueue;

/// Every device accepts a binding that starts at a multiple of this.
const SCALAR_PITCH: usize = 256;

struct Module(Arc<Connection>, Code);

enum Code {
    Compiled(wgpu::ShaderModule),
    /// It can be compiled only once its entry point is known.
    Native(Native<'static>),
}

struct Kernel {
    connection: Arc<Connection>,
    pipeline: wgpu::ComputePipeline,
    layout: wgpu::BindGroupLayout,
}

/// Runs `work`, and blames what wgpu reports on the user's code.
fn of_user<T>(connection: &Connection, work: impl FnOnce() -> T) -> Result<T> {
    match connection.capture(work) {
        (value, None) => Ok(value),
        (_, Some(error)) => Err(Error::Invalid(error.to_string())),
    }
}

pub fn compile(connection: &Arc<Connection>, source: Source) -> Result<Box<dyn LoadedModule>> {
    let device = &connection.device;
    let backend = device.adapter_info().backend;
    let native = device.features().contains(wgpu::Features::PASSTHROUGH_SHADERS).then_some(backend);
    let code = match (source, native) {
        (Source::Wgsl(text), _) => {
            let descriptor = wgpu::ShaderModuleDescriptor {
                label: None,
                source: wgpu::ShaderSource::Wgsl(text.into()),
            };
            let (module, error) = connection.capture(|| device.create_shader_module(descriptor));
            if let Some(error) = error {
                // Only these show the place.
                let messages = pollster::block_on(module.get_compilation_info()).messages;
                let shown = messages.iter().map(|message| &message.message).join("\n");
                return Err(Error::Invalid(if shown.is_empty() {
                    error.to_string()
                } else {
                    shown
                }));
            }
            Code::Compiled(module)
        }
        (Source::SpirV(words), Some(Backend::Vulkan)) => {
            Code::Native(Native { spirv: Some(words.to_vec().into()), ..Native::default() })
        }
        (Source::Msl(text), Some(Backend::Metal)) => {
            Code::Native(Native { msl: Some(text.to_owned().into()), ..Native::default() })
        }
        (Source::Hlsl(text), Some(Backend::Dx12)) => {
            Code::Native(Native { hlsl: Some(text.to_owned().into()), ..Native::default() })
        }
        _ => return Err(source.refused(&backend.to_string())),
    };
    Ok(Box::new(Module(connection.clone(), code)))
}

impl LoadedModule for Module {
    fn kernel(
        &self,
        &Signature { name, parameters, threads, .. }: &Signature,
    ) -> Result<Arc<dyn LoadedKernel>> {
        let device = &self.0.device;
        let entries = (0..).zip(parameters).map(|(binding, parameter)| {
            let ty = match parameter {
                Parameter::Read(_) => BufferBindingType::Storage { read_only: true },
                Parameter::Write(_) => BufferBindingType::Storage { read_only: false },
                Parameter::Scalar(_) => BufferBindingType::Uniform,
            };
            let ty =
                wgpu::BindingType::Buffer { ty, has_dynamic_offset: false, min_binding_size: None };
            wgpu::BindGroupLayoutEntry {
                binding,
                visibility: wgpu::ShaderStages::COMPUTE,
                ty,
                count: None,
            }
        });
        let entries = &entries.collect_vec();
        let module = match &self.1 {
            Code::Compiled(module) => module.clone(),
            Code::Native(code) => {
                let entry_points = vec![wgpu::PassthroughShaderEntryPoint {
                    name: name.into(),
                    workgroup_size: threads.into(),
                }]
                .into();
                // SAFETY: the user has vouched for the code.
                of_user(&self.0, || unsafe {
                    device.create_shader_module_passthrough(Native { entry_points, ..code.clone() })
                })?
            }
        };
        of_user(&self.0, || {
            let layout = device.create_bind_group_layout(&wgpu::BindGroupLayoutDescriptor {
                label: None,
                entries,
            });
            let layouts = wgpu::PipelineLayoutDescriptor {
                bind_group_layouts: &[Some(&layout)],
                ..Default::default()
            };
            let pipeline = device.create_compute_pipeline(&wgpu::ComputePipelineDescriptor {
                label: Some(name),
                layout: Some(&device.create_pipeline_layout(&layouts)),
                module: &module,
                entry_point: Some(name),
                compilation_options: Default::default(),
                cache: None,
            });
            Arc::new(Kernel { connection: self.0.clone(), pipeline, layout }) as _
        })
    }
}

impl LoadedKernel for Kernel {
    fn most_groups(&self) -> [u32; 3] {
        [self.connection.device.limits().max_compute_workgroups_per_dimension; 3]
    }

    fn returns_quickly(&self) -> bool {
        true
    }

    fn dispatch(
        &self,
        own: &mut dyn Queue,
        [x, y, z]: [u32; 3],
        arguments: &[Bound],
    ) -> Result<()> {
        let own: &mut WgpuQueue =
            (own as &mut dyn Any).downcast_mut().expect("the queue belongs to this back end");
        let Connection { device, queue, .. } = &*self.connection;
        let mut scalars = vec![0; arguments.len().max(1) * SCALAR_PITCH];
        for (argument, place) in arguments.iter().zip(scalars.chunks_mut(SCALAR_PITCH)) {
            if let Bound::Scalar(bits) = argument {
                place[..8].copy_from_slice(&bits.to_le_bytes());
            }
        }
        let usage = BufferUsages::UNIFORM | BufferUsages::COPY_DST;
        let uniforms = self
            .connection
            .checked(|| Ok(self.connection.create_buffer(scalars.len() as u64, usage)))?;
        self.connection.write(&uniforms, 0, &scalars)?;
        let entries = arguments.iter().enumerate().map(|(position, argument)| {
            let (buffer, offset, bytes) = match *argument {
                Bound::Array { memory, bytes } => (
                    memory.downcast::<Allocation>().locate(0).0,
                    0,
                    bytes.max(1).next_multiple_of(4),
                ),
                Bound::Scalar(_) => (&uniforms, position * SCALAR_PITCH, 16),
            };
            let range = wgpu::BufferBinding {
                buffer,
                offset: offset as u64,
                size: NonZeroU64::new(bytes as u64),
            };
            wgpu::BindGroupEntry {
                binding: position as u32,
                resource: wgpu::BindingResource::Buffer(range),
            }
        });
        let descriptor = wgpu::BindGroupDescriptor {
            label: None,
            layout: &self.layout,
            entries: &entries.collect_vec(),
        };
        self.connection.checked(|| {
            let mut encoder = self.connection.encoder();
            let mut pass = encoder.begin_compute_pass(&Default::default());
            pass.set_pipeline(&self.pipeline);
            pass.set_bind_group(0, &device.create_bind_group(&descriptor), &[]);
            pass.dispatch_workgroups(x, y, z);
            drop(pass);
            own.last = queue.submit([encoder.finish()]);
            Ok(())
        })
    }
}
