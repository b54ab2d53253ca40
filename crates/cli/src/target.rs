//! What to compile for: the device, or a kind of device that need not be present.

use clap::ValueEnum;
use millstream::{Device, Error, Result, Settings};
use millstream_compiler::{Options, Plan, Target};
use millstream_cpu::Isa;
use millstream_graph::Program;
use millstream_kernel::Kernel;
use millstream_runtime::backend::Listing;
use millstream_runtime::inspect::Report;

#[derive(Clone, Copy, ValueEnum)]
pub enum Kind {
    Avx2,
    Avx512,
    Neon,
    #[value(name = "sm_90")]
    Sm90,
    #[cfg(feature = "wgpu")]
    Wgsl,
}

pub enum Destination {
    Device(Device),
    Cpu(Isa, Settings),
    Cuda,
    #[cfg(feature = "wgpu")]
    Portable(millstream_wgpu::Capabilities),
}

impl Destination {
    pub fn new(kind: Option<Kind>, settings: &Settings) -> Result<Self> {
        let cpu = |isa| Self::Cpu(isa, settings.clone());
        Ok(match kind {
            None => Self::Device(millstream::open_device(settings)?),
            Some(Kind::Avx2) => cpu(Isa::Avx2),
            Some(Kind::Avx512) => cpu(Isa::Avx512),
            Some(Kind::Neon) => cpu(Isa::Neon),
            Some(Kind::Sm90) => Self::Cuda,
            #[cfg(feature = "wgpu")]
            Some(Kind::Wgsl) => Self::Portable(millstream_wgpu::Capabilities::portable()),
        })
    }

    pub fn description(&self) -> &str {
        match self {
            Self::Device(device) => &device.info().description,
            Self::Cpu(isa, _) => isa.name(),
            Self::Cuda => "sm_90",
            #[cfg(feature = "wgpu")]
            Self::Portable(_) => "wgsl",
        }
    }

    fn target(&self) -> Target {
        match self {
            Self::Device(device) => device.target().clone(),
            Self::Cpu(isa, _) => millstream_cpu::target(isa.typical()),
            Self::Cuda => millstream_cuda::example_target(),
            #[cfg(feature = "wgpu")]
            Self::Portable(capabilities) => capabilities.target(),
        }
    }

    pub fn listings(&self, kernel: &Kernel) -> Result<Vec<Listing>> {
        match self {
            Self::Device(device) => device.listings(kernel),
            Self::Cpu(isa, settings) => millstream_cpu::listings(settings, *isa, kernel),
            Self::Cuda => Ok(millstream_cuda::listings(kernel)),
            #[cfg(feature = "wgpu")]
            Self::Portable(capabilities) => millstream_wgpu::listings(kernel, capabilities.dialect),
        }
    }

    pub fn report(
        &self,
        program: &Program,
        options: Options<'_>,
        with_code: bool,
    ) -> Result<(Plan, Report)> {
        let tune = match self {
            Self::Device(device) => Some(device.tuned_schedules(program, options)),
            _ => None,
        };
        let options = Options { tune: tune.as_ref().map(|it| it as _), ..options };
        let compile = || Report::compile(program, &self.target(), self.description(), options);
        let (plan, mut report) = Error::catch(compile)?;
        if with_code {
            report.add_code(&plan, |kernel| self.listings(kernel))?;
        }
        Ok((plan, report))
    }
}
