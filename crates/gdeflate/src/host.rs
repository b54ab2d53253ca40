//! Decodes a batch on the CPU's cores.

use std::sync::atomic::{AtomicU32, Ordering};

use crate::codec::{Decoder, on_threads};
use crate::container::{self, Fault, TILE_BYTES};
use crate::{Request, batch};

/// Does for slices of host memory what a [`crate::Decompressor`] does for buffers.
pub fn decode(
    threads: usize,
    input: &[u8],
    control: &[u32],
    output: &mut [u8],
    status: &mut [u32],
) {
    let Some(requests) = batch::requests(control) else {
        return status.fill(Fault::BadRequest as u32);
    };
    let faults: Vec<AtomicU32> = requests.iter().map(|_| AtomicU32::new(0)).collect();
    let mut in_order: Vec<_> = requests.iter().zip(&faults).collect();
    in_order.sort_by_key(|(request, _)| request.output_offset);

    let (mut rest, mut passed, mut jobs) = (output, 0, Vec::new());
    for (request, fault) in in_order {
        let mut open = |request: &Request| {
            let [from, packed, to, bytes] = request.words().map(|word| word as usize);
            // An output that overlaps an earlier one is refused, since threads would race on it.
            let gap =
                if bytes == 0 { Some(to.saturating_sub(passed)) } else { to.checked_sub(passed) };
            let gap = gap.filter(|gap| gap + bytes <= rest.len() && (from | to).is_multiple_of(4));
            let (gap, stream) = gap.zip(input.get(from..from + packed)).ok_or(Fault::BadRequest)?;
            let tiles = container::open(stream, bytes)?;
            let own = &mut rest.split_off_mut(..gap + bytes).ok_or(Fault::BadRequest)?[gap..];
            passed += gap + bytes;
            let tiles = tiles.into_iter().map(|tile| &stream[tile]);
            jobs.extend(tiles.zip(own.chunks_mut(TILE_BYTES)).map(|(tile, to)| (tile, to, fault)));
            Ok(())
        };
        note(fault, open(request));
    }
    on_threads(threads, jobs, Decoder::new, |decoder, (tile, to, fault)| {
        note(fault, decoder.decode(tile, to));
    });
    status.iter_mut().zip(faults).for_each(|(status, fault)| *status = fault.into_inner());
}

fn note(status: &AtomicU32, outcome: Result<(), Fault>) {
    if let Err(fault) = outcome {
        status.fetch_max(fault as u32, Ordering::Relaxed);
    }
}
