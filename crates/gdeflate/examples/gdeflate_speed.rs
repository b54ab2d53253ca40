//! Times decoding on every device, for `bench/gdeflate.py`.
//!
//! `gdeflate_speed COPIES FILE...` writes each `FILE.gdeflate`, and decodes that many copies of it
//! in one call. It prints the file, the device and the bytes of output in a second.

use std::error::Error;
use std::time::Instant;

use millstream_gdeflate::{Batch, Capacity, Decompressor, Request, control, file};
use millstream_runtime::{Device, Settings};

const LEVEL: u8 = 6;
const RUNS: usize = 4;

fn main() -> Result<(), Box<dyn Error>> {
    let mut arguments = std::env::args().skip(1);
    let copies = arguments.next().ok_or("usage: gdeflate_speed COPIES FILE...")?.parse()?;
    let settings = Settings::from_env()?;
    let devices = [
        millstream_cpu::open(&settings),
        millstream_cuda::open(&settings, 0),
        millstream_wgpu::open_hardware(&settings),
    ];
    for path in arguments {
        let data = std::fs::read(&path)?;
        let stream = file::compress_to_vec(&data, LEVEL, settings.threads)?;
        std::fs::write(format!("{path}.gdeflate"), &stream)?;
        for device in devices.iter().flatten() {
            let seconds = time(device, &stream, &data, copies)?;
            println!(
                "{path}\t{}\t{}",
                device.info().name,
                data.len() as f64 * f64::from(copies) / seconds
            );
        }
    }
    Ok(())
}

fn time(device: &Device, stream: &[u8], data: &[u8], copies: u32) -> Result<f64, Box<dyn Error>> {
    let (input_bytes, output_bytes) = (stream.len() as u32, data.len() as u32);
    let request = |copy| Request {
        input_offset: copy * input_bytes,
        input_bytes,
        output_offset: copy * output_bytes,
        output_bytes,
    };
    let requests: Vec<_> = (0..copies).map(request).collect();
    let streams = requests.len();
    let capacity = Capacity {
        input_bytes: streams * stream.len(),
        output_bytes: streams * data.len(),
        streams,
    };
    let (decompressor, queue) = (Decompressor::new(device, capacity)?, device.new_stream()?);
    let mut batch = Batch {
        input: device.upload(&stream.repeat(streams))?,
        control: device.upload(bytemuck::cast_slice(&control(&requests)))?,
        output: device.upload_with(capacity.output_bytes, |_| {})?,
        status: device.upload(&vec![0xff; 4 * streams])?,
    };
    let mut fastest = f64::INFINITY;
    for _ in 0..RUNS {
        let start = Instant::now();
        batch = decompressor.run(&queue, batch)?;
        queue.synchronize()?;
        fastest = fastest.min(start.elapsed().as_secs_f64());
    }
    let mut last = vec![0; data.len()];
    batch.output.read(capacity.output_bytes - data.len(), &mut last)?;
    let is_right = last == data && batch.status.to_vec()?.iter().all(|&byte| byte == 0);
    if is_right {
        Ok(fastest)
    } else {
        Err(format!("{} decoded wrongly", device.info().name).into())
    }
}
