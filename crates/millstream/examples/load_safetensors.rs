//! Loads a compressed safetensors file into device memory. One thread reads a piece while another
//! uploads the one before, and the device decodes the one before that.
//!
//! Make the file with `millstream gdeflate compress model.safetensors model.gdeflate`.

use std::error::Error;
use std::fs::File;
use std::sync::mpsc::sync_channel;
use std::time::Instant;

use millstream::gdeflate::file::Pieces;
use millstream::gdeflate::{Fault, Request, control};
use millstream::operators::{Decompression, DecompressionExecution, Prepared};
use millstream::{Array, Device, Stream, default_device};

fn main() -> Result<(), Box<dyn Error>> {
    let path = std::env::args().nth(1).ok_or("usage: load_safetensors FILE.gdeflate")?;
    let (device, start) = (default_device()?, Instant::now());
    let model = load(&device, File::open(path)?)?;
    let speed = model.len() as f64 / start.elapsed().as_secs_f64() / 1e9;
    println!("{} bytes on {}, at {speed:.2} GB/s", model.len(), device.info().name);

    // Only the header comes back to the host.
    let mut length = [0; 8];
    model.read(0, &mut length)?;
    let mut header = vec![0; usize::try_from(u64::from_le_bytes(length))?.min(model.len())];
    model.read(length.len(), &mut header)?;
    let data = (length.len() + header.len()) as u64;
    let tensors: serde_json::Map<_, _> = serde_json::from_slice(&header)?;
    for (name, tensor) in tensors {
        if let Some(offset) = tensor["data_offsets"][0].as_u64() {
            println!("{name}: {} {} at byte {}", tensor["dtype"], tensor["shape"], data + offset);
        }
    }
    Ok(())
}

fn load(device: &Device, file: File) -> Result<Array<u8>, Box<dyn Error>> {
    let (sender, pieces) = sync_channel(2);
    std::thread::spawn(move || Pieces::new(file).all(|piece| sender.send(piece).is_ok()));

    let (stream, mut model, mut statuses) = (Stream::new(device)?, None, Vec::new());
    for piece in pieces {
        let piece = piece?;
        let (input_bytes, output_bytes) = (piece.stream.len(), piece.stream_output_bytes);
        let output = match &model {
            None => model.insert(Array::<u8>::zeros(device, output_bytes)?),
            Some(_) if piece.output.start == 0 => Err("this example loads files below 4 GB")?,
            Some(model) => model,
        };
        let request = Request {
            input_offset: 0,
            input_bytes: input_bytes as u32,
            output_offset: piece.output.start as u32,
            output_bytes: piece.output.len() as u32,
        };
        // Neither an upload nor an execution waits for the device.
        let input = Array::from_slice(device, &piece.stream)?;
        let control = Array::from_slice(device, &control(&[request]))?;
        let status = Array::<u32>::zeros(device, 1)?;
        let given = DecompressionExecution {
            input: (&input).into(),
            control: (&control).into(),
            output: output.into(),
            status: (&status).into(),
            ..Default::default()
        };
        Prepared::new(device, &Decompression { input_bytes, output_bytes, streams: 1 })?
            .execute(&stream, &given)?;
        statuses.push(status);
    }
    for status in statuses {
        Fault::check(status.to_vec()?[0])?;
    }
    Ok(model.ok_or("the file is empty")?)
}
