//! Compiles kernels into pipelines, each once for a device.

use std::sync::OnceLock;
use std::sync::atomic::{AtomicUsize, Ordering};

use millstream_kernel::Kernel;
use millstream_runtime::cache::Key;
use millstream_runtime::{Error, Result};
use parking_lot::Mutex;
use rustc_hash::FxHashMap;

use crate::device::Connection;
use crate::wgsl;

/// A kernel, and how many bindings each of its buffers takes.
#[derive(Clone, PartialEq, Eq, Hash)]
pub struct Shader<'a> {
    pub kernel: &'a Kernel,
    pub pieces: Vec<u32>,
}

#[derive(Clone)]
pub struct Pipeline {
    pub pipeline: wgpu::ComputePipeline,
    pub layout: wgpu::BindGroupLayout,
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
            (1..self.threads.min(shaders.len())).for_each(|_| drop(scope.spawn(work)));
            work();
        });
        results.into_iter().filter_map(OnceLock::into_inner).collect()
    }

    fn get(&self, connection: &Connection, shader: &Shader) -> Result<Pipeline> {
        let key = Key::of(shader);
        if let Some(pipeline) = self.known.lock().get(&key) {
            return Ok(pipeline.clone());
        }
        let pipeline = connection.checked(|| compile(connection, shader))?;
        self.known.lock().insert(key, pipeline.clone());
        Ok(pipeline)
    }
}

fn compile(connection: &Connection, shader: &Shader) -> Result<Pipeline> {
    let (device, capabilities) = (&connection.device, &connection.capabilities);
    if let Some(scalar) = capabilities.dialect.missing_type(shader.kernel) {
        return Err(Error::Unsupported(format!("{scalar} on a GPU that lacks that type")));
    }
    let bindings: u32 = shader.pieces.iter().sum();
    if bindings as usize > capabilities.bindings {
        return Err(Error::Unsupported(format!(
            "a kernel whose tensors take {bindings} bindings, on a GPU that has {}",
            capabilities.bindings
        )));
    }
    let source = wgsl::emit(shader.kernel, &shader.pieces, capabilities.dialect);
    let descriptor = wgpu::ShaderModuleDescriptor {
        label: None,
        source: wgpu::ShaderSource::Wgsl(source.into()),
    };
    let checks = wgpu::ShaderRuntimeChecks {
        bounds_checks: capabilities.checked,
        ..wgpu::ShaderRuntimeChecks::unchecked()
    };
    // SAFETY: a kernel's indices are in range wherever its masks are on, its loops end, and its
    // divisors are not zero. The compiler clamps every index that comes from data.
    let module = unsafe { device.create_shader_module_trusted(descriptor, checks) };

    let messages = pollster::block_on(module.get_compilation_info()).messages;
    if let Some(error) =
        messages.iter().find(|it| it.message_type == wgpu::CompilationMessageType::Error)
    {
        return Err(Error::Internal(format!("a shader is not valid: {}", error.message)));
    }

    let entry = |binding| {
        let ty = match binding {
            0 => wgpu::BufferBindingType::Uniform,
            _ => wgpu::BufferBindingType::Storage { read_only: false },
        };
        let ty = wgpu::BindingType::Buffer {
            ty,
            has_dynamic_offset: binding == 0,
            min_binding_size: None,
        };
        wgpu::BindGroupLayoutEntry {
            binding,
            visibility: wgpu::ShaderStages::COMPUTE,
            ty,
            count: None,
        }
    };
    let entries: Vec<_> = (0..=bindings).map(entry).collect();
    let layout = device.create_bind_group_layout(&wgpu::BindGroupLayoutDescriptor {
        label: None,
        entries: &entries,
    });
    let layouts = wgpu::PipelineLayoutDescriptor {
        bind_group_layouts: &[Some(&layout)],
        ..Default::default()
    };
    let pipeline = device.create_compute_pipeline(&wgpu::ComputePipelineDescriptor {
        label: None,
        layout: Some(&device.create_pipeline_layout(&layouts)),
        module: &module,
        entry_point: None,
        compilation_options: wgpu::PipelineCompilationOptions {
            zero_initialize_workgroup_memory: false,
            ..Default::default()
        },
        cache: None,
    });
    Ok(Pipeline { pipeline, layout })
}
