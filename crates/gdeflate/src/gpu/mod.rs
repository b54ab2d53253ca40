//! The decoder for GPUs, in the kernel IR.
//!
//! Three launches decode a batch. The first checks each stream's header, the second numbers the
//! tiles of all streams, and the third gives each tile to a group of 32 threads: one for each of
//! the format's interleaved bit streams. No input makes them leave their buffers, or loop for ever.

mod bits;
mod blocks;
mod codes;
mod lanes;
mod streams;
mod window;

use std::sync::{Arc, OnceLock};

use millstream_compiler::plan::{Command, Launch, Summary};
use millstream_compiler::target::Gpu;
use millstream_kernel::{Kernel, script};

use crate::batch::Spans;
use crate::{Capacity, TILE_BYTES};
use lanes::LANES;

/// About what a byte of output costs, which tells a back end how to stay under a watchdog.
const OPERATIONS_PER_BYTE: u64 = 64;

fn kernels(gpu: &Gpu) -> Vec<Kernel> {
    static KERNELS: [OnceLock<Vec<Kernel>>; 2] = [const { OnceLock::new() }; 2];
    let is_one_subgroup = gpu.subgroup.is_some_and(|size| size >= LANES as usize);
    let write = || {
        vec![
            script::write(LANES as u32, streams::check_headers),
            script::write(LANES as u32, |s| streams::number_tiles(s, is_one_subgroup)),
            script::write(LANES as u32, |s| streams::decode_tiles(s, is_one_subgroup)),
        ]
    };
    KERNELS[usize::from(is_one_subgroup)].get_or_init(write).clone()
}

pub fn launches(gpu: &Gpu, capacity: Capacity, spans: &Spans) -> (Vec<Kernel>, Vec<Command>) {
    let Capacity { input_bytes, output_bytes, streams } = capacity;
    let Spans { input, control, output, status, scratch } = *spans;
    let most_tiles = output_bytes / TILE_BYTES + streams;
    let launch =
        |kernel, label: &str, buffers: &[_], arguments: &[usize], groups: usize, bytes: usize| {
            let (label, bytes) = (format!("gdeflate {label}"), bytes as u64);
            let summary =
                Summary { label, flops: bytes * OPERATIONS_PER_BYTE, bytes, ..Summary::default() };
            Command::Launch(Launch {
                kernel,
                buffers: buffers.into(),
                arguments: arguments.iter().map(|&argument| argument as i64).collect(),
                groups: groups as u64,
                summary: Arc::new(summary),
            })
        };
    let (sizes, groups) = ([streams, input_bytes, output_bytes], streams.div_ceil(LANES as usize));
    let commands = vec![
        launch(0, "headers", &[input, control, status, scratch], &sizes, groups, control.bytes),
        launch(1, "numbering", &[status, scratch], &[streams, most_tiles], 1, scratch.bytes),
        launch(
            2,
            "tiles",
            &[input, control, scratch, output, status],
            &[streams],
            most_tiles,
            output_bytes,
        ),
    ];
    (kernels(gpu), commands)
}
