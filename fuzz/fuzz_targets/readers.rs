//! Feeds bytes to the reader that `READER` names.

#![no_main]

use std::sync::LazyLock;

use millstream_gdeflate::file::Pieces;
use millstream_gdeflate::{Request, TILE_BYTES, control, decode_on_host, decompressed_bytes};
use millstream_import::{read_hlo, read_vhlo};
use millstream_testing::check_accepted;

static READER: LazyLock<String> = LazyLock::new(|| std::env::var("READER").unwrap_or_default());

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    match READER.as_str() {
        "vhlo" => _ = check_accepted(read_vhlo(bytes)),
        "hlo" => _ = check_accepted(read_hlo(bytes)),
        "text" => _ = check_accepted(String::from_utf8_lossy(bytes).parse()),
        "gdeflate" => gdeflate(bytes),
        _ => panic!("READER must be vhlo, hlo, text or gdeflate"),
    }
});

fn gdeflate(bytes: &[u8]) {
    Pieces::new(bytes).for_each(drop);
    let size = decompressed_bytes(bytes).unwrap_or(0).min(3 * TILE_BYTES);
    let request = Request {
        input_offset: 0,
        input_bytes: bytes.len() as u32,
        output_offset: 4,
        output_bytes: size as u32,
    };
    let mut output = vec![0xa5; size + 8];
    decode_on_host(1, bytes, &control(&[request]), &mut output, &mut [0]);
    assert_eq!([&output[..4], &output[size + 4..]], [[0xa5; 4]; 2]);
}
