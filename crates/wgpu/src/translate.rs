//! Translates shaders with naga: for Vulkan's drivers, and for people to read.

use millstream_kernel::Kernel;
use millstream_runtime::backend::Listing;
use millstream_runtime::{Error, Result};
use naga::back::{hlsl, msl, spv};
use naga::proc::{BoundsCheckPolicies, BoundsCheckPolicy};
use naga::valid::{ModuleInfo, ValidationFlags, Validator};
use rspirv::binary::Disassemble;

use crate::spirv::{self, Spirv};
use crate::wgsl::{self, Dialect, Source};

fn invalid(why: impl std::fmt::Display) -> Error {
    Error::Internal(format!("a shader is not valid: {why}"))
}

fn parse(text: &str) -> Result<(naga::Module, ModuleInfo)> {
    let module =
        naga::front::wgsl::parse_str(text).map_err(|it| invalid(it.emit_to_string(text)))?;
    let mut validator = Validator::new(ValidationFlags::all(), naga::valid::Capabilities::all());
    let info = validator.validate(&module).map_err(|it| invalid(it.emit_to_string(text)))?;
    Ok((module, info))
}

/// With `checked`, the shader keeps its indices in range.
pub fn to_spirv(source: &Source, driver: Spirv, checked: bool) -> Result<Vec<u32>> {
    let (module, info) = parse(&source.text)?;
    let policy = if checked { BoundsCheckPolicy::Restrict } else { BoundsCheckPolicy::Unchecked };
    let options = spv::Options {
        lang_version: (1, driver.minor_version),
        flags: spv::WriterFlags::empty(),
        bounds_check_policies: BoundsCheckPolicies {
            index: policy,
            buffer: policy,
            ..Default::default()
        },
        zero_initialize_workgroup_memory: spv::ZeroInitializeWorkgroupMemoryMode::None,
        force_loop_bounding: false,
        emit_int_div_checks: false,
        use_storage_input_output_16: false,
        ..Default::default()
    };
    let words = spv::write_vec(&module, &info, &options, None).map_err(invalid)?;
    Ok(spirv::finish(&words, driver, source.operands))
}

/// A kernel's WGSL, then its MSL and HLSL unless it needs what only Vulkan has, then its SPIR-V.
pub fn listings(kernel: &Kernel, dialect: Dialect) -> Result<Vec<Listing>> {
    let pieces = vec![1; kernel.buffers.len()];
    let dialect =
        Dialect { float64: dialect.float64 || dialect.lacks_a_type_of(kernel), ..dialect };
    let source = wgsl::emit(kernel, &pieces, dialect);
    let plain = Spirv { minor_version: 5, keeps_special_values: false, float16: false };
    let words = to_spirv(&source, dialect.spirv.unwrap_or(plain), false)?;
    let assembly = rspirv::dr::load_words(words).map_err(invalid)?.disassemble();

    let mut listings = vec![Listing { extension: "wgsl", text: source.text }];
    let elsewhere = Dialect { float64: false, spirv: None, ..dialect };
    if source.operands.is_none() && !elsewhere.lacks_a_type_of(kernel) {
        let (module, info) = parse(&wgsl::emit(kernel, &pieces, elsewhere).text)?;
        listings.push(Listing { extension: "msl", text: to_msl(&module, &info)? });
        listings.push(Listing { extension: "hlsl", text: to_hlsl(&module, &info)? });
    }
    listings.push(Listing { extension: "spvasm", text: assembly + "\n" });
    Ok(listings)
}

fn to_msl(module: &naga::Module, info: &ModuleInfo) -> Result<String> {
    let options = msl::Options {
        lang_version: (2, 4),
        force_loop_bounding: false,
        zero_initialize_workgroup_memory: false,
        ..Default::default()
    };
    let (text, about) =
        msl::write_string(module, info, &options, &Default::default()).map_err(invalid)?;
    about.entry_point_names.into_iter().try_for_each(|name| name.map(drop)).map_err(invalid)?;
    Ok(text)
}

fn to_hlsl(module: &naga::Module, info: &ModuleInfo) -> Result<String> {
    let options = hlsl::Options {
        shader_model: hlsl::ShaderModel::V6_6,
        force_loop_bounding: false,
        zero_initialize_workgroup_memory: false,
        restrict_indexing: false,
        ..Default::default()
    };
    let (mut text, pipeline) = (String::new(), hlsl::PipelineOptions::default());
    let about = hlsl::Writer::new(&mut text, &options, &pipeline).write(module, info, None);
    let names = about.map_err(invalid)?.entry_point_names;
    names.into_iter().try_for_each(|name| name.map(drop)).map_err(invalid)?;
    Ok(text)
}
