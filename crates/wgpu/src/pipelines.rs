//! Compiles kernels into pipelines, each once for a device.

use std::num::NonZeroU64;
use std::sync::OnceLock;
use std::sync::atomic::{AtomicUsize, Ordering};

use millstream_kernel::Kernel;
use millstream_runtime::cache::Key;
use millstream_runtime::{Error, Result};
use parking_lot::Mutex;
use rustc_hash::FxHashMap;

use crate::connection::Connection;
use crate::{translate, wgsl};

/// Programs keep their own pipelines, so forgetting these costs at most a compile.
const MOST_KNOWN: usize = 2048;
/// Drivers recurse over long chains of instructions.
const STACK_BYTES: usize = 64 << 20;

/// A kernel, and how many bindings each of its buffers takes.
#[derive(Clone, PartialEq, Eq, Hash)]
pub struct Shader<'a> {
    pub kernel: &'a Kernel,
    pub pieces: Vec<u32>,
}

#[derive(Clone)]
pub struct Pipeline {
    pub pipeline: wgpu::ComputePipeline,
    layout: wgpu::BindGroupLayout,
}

impl Pipeline {
    /// Each of `bindings` is a buffer's type, and whether its offset is given with each dispatch.
    pub fn new(
        device: &wgpu::Device,
        module: &wgpu::ShaderModule,
        entry_point: &str,
        bindings: impl Iterator<Item = (wgpu::BufferBindingType, bool)>,
        zero_initialize_workgroup_memory: bool,
    ) -> Self {
        let entries = (0..).zip(bindings).map(|(binding, (ty, has_dynamic_offset))| {
            let ty = wgpu::BindingType::Buffer { ty, has_dynamic_offset, min_binding_size: None };
            let visibility = wgpu::ShaderStages::COMPUTE;
            wgpu::BindGroupLayoutEntry { binding, visibility, ty, count: None }
        });
        let layout = device.create_bind_group_layout(&wgpu::BindGroupLayoutDescriptor {
            label: None,
            entries: &entries.collect::<Vec<_>>(),
        });
        let layouts = wgpu::PipelineLayoutDescriptor {
            bind_group_layouts: &[Some(&layout)],
            ..Default::default()
        };
        let pipeline = device.create_compute_pipeline(&wgpu::ComputePipelineDescriptor {
            label: Some(entry_point),
            layout: Some(&device.create_pipeline_layout(&layouts)),
            module,
            entry_point: Some(entry_point),
            compilation_options: wgpu::PipelineCompilationOptions {
                zero_initialize_workgroup_memory,
                ..Default::default()
            },
            cache: None,
        });
        Self { pipeline, layout }
    }

    /// Each range is a buffer and an offset, and then a size.
    pub fn bind<'a>(
        &self,
        connection: &Connection,
        ranges: impl Iterator<Item = ((&'a wgpu::Buffer, u64), usize)>,
    ) -> wgpu::BindGroup {
        let entries = (0..).zip(ranges).map(|(binding, ((buffer, offset), bytes))| {
            let range = wgpu::BufferBinding { buffer, offset, size: NonZeroU64::new(bytes as u64) };
            wgpu::BindGroupEntry { binding, resource: wgpu::BindingResource::Buffer(range) }
        });
        connection.device.create_bind_group(&wgpu::BindGroupDescriptor {
            label: None,
            layout: &self.layout,
            entries: &entries.collect::<Vec<_>>(),
        })
    }
}

pub struct Pipelines {
    threads: usize,
    known: Mutex<FxHashMap<Key, Pipeline>>,
}

impl Pipelines {
    pub fn new(threads: usize) -> Self {
        Self { threads, known: Mutex::default() }
    }

    /// The pipeline of each shader, compiled in parallel.
    pub fn get_all(&self, connection: &Connection, shaders: &[Shader]) -> Result<Vec<Pipeline>> {
        let (next, results) = (AtomicUsize::new(0), vec![OnceLock::new(); shaders.len()]);
        let work = || {
            let claims = std::iter::repeat_with(|| next.fetch_add(1, Ordering::Relaxed));
            for position in claims.take_while(|&position| position < shaders.len()) {
                results[position].get_or_init(|| self.get(connection, &shaders[position]));
            }
        };
        std::thread::scope(|scope| {
            (0..self.threads.min(shaders.len())).try_for_each(|_| {
                let builder = std::thread::Builder::new().name("mill-compile".into());
                builder.stack_size(STACK_BYTES).spawn_scoped(scope, work).map(drop)
            })
        })
        .map_err(|why| Error::Device(format!("cannot start a thread: {why}")))?;
        results.into_iter().filter_map(OnceLock::into_inner).collect()
    }

    fn get(&self, connection: &Connection, shader: &Shader) -> Result<Pipeline> {
        let key = Key::of(shader);
        if let Some(pipeline) = self.known.lock().get(&key) {
            return Ok(pipeline.clone());
        }
        let pipeline = connection.checked(|| compile(connection, shader))?;
        let mut known = self.known.lock();
        if known.len() >= MOST_KNOWN {
            known.clear();
        }
        known.insert(key, pipeline.clone());
        Ok(pipeline)
    }
}

fn compile(connection: &Connection, shader: &Shader) -> Result<Pipeline> {
    let (device, capabilities) = (&connection.device, &connection.capabilities);
    if capabilities.dialect.lacks_a_type_of(shader.kernel) {
        return Err(Error::Unsupported("f64 on a GPU that lacks that type".into()));
    }
    let bindings: u32 = shader.pieces.iter().sum();
    if bindings as usize > capabilities.bindings {
        return Err(Error::Unsupported(format!(
            "a kernel whose tensors take {bindings} bindings, on a GPU that has {}",
            capabilities.bindings
        )));
    }
    let module = create_module(connection, shader)?;
    let kinds = (0..=bindings).map(|binding| match binding {
        0 => (wgpu::BufferBindingType::Uniform, true),
        _ => (wgpu::BufferBindingType::Storage { read_only: false }, false),
    });
    Ok(Pipeline::new(device, &module, wgsl::ENTRY_POINT, kinds, false))
}

fn create_module(connection: &Connection, shader: &Shader) -> Result<wgpu::ShaderModule> {
    let (device, capabilities) = (&connection.device, &connection.capabilities);
    let source = wgsl::emit(shader.kernel, &shader.pieces, capabilities.dialect);
    if let Some(driver) = capabilities.dialect.spirv {
        let entry_point = wgpu::PassthroughShaderEntryPoint {
            name: wgsl::ENTRY_POINT.into(),
            workgroup_size: (shader.kernel.threads, 1, 1),
        };
        let descriptor = wgpu::ShaderModuleDescriptorPassthrough {
            entry_points: vec![entry_point].into(),
            spirv: Some(translate::to_spirv(&source, driver, capabilities.checked)?.into()),
            ..Default::default()
        };
        // SAFETY: naga has validated the shader, which uses only what the device was opened with,
        // and whose bindings are those of its layout. It is in range for the reasons below.
        return Ok(unsafe { device.create_shader_module_passthrough(descriptor) });
    }
    let descriptor = wgpu::ShaderModuleDescriptor {
        label: None,
        source: wgpu::ShaderSource::Wgsl(source.text.into()),
    };
    let checks = wgpu::ShaderRuntimeChecks {
        bounds_checks: capabilities.checked,
        ..wgpu::ShaderRuntimeChecks::unchecked()
    };
    // SAFETY: a kernel's indices are in range wherever its masks are on, its loops end, and its
    // divisors are not zero. The compiler clamps every index that comes from data.
    Ok(unsafe { device.create_shader_module_trusted(descriptor, checks) })
}
