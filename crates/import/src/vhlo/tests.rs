//! Reads a file that jaxlib wrote, whole and damaged.

use millstream_graph::{Literal, interpret};

use super::read_vhlo;

const FILE: &[u8] = include_bytes!("../../tests/programs/doubling.mlirbc");

#[test]
fn a_loop_with_a_call_and_captured_values() {
    let program = read_vhlo(FILE).unwrap();
    assert_eq!((&program.name[..], &program.donated[..]), ("doubling", &[(0, Some(0))][..]));

    let literals = |texts: [&str; 2]| texts.map(|text| text.parse::<Literal>().unwrap());
    let results = interpret(&program.graph, &literals(["f32[3]{1, 2, 3}", "f32[]{20}"])).unwrap();
    assert_eq!(results, literals(["f32[3]{4, 8, 12}", "bool[3]{1, 0, 1}"]));

    let origin = &program.graph.node(program.graph.outputs[0].node).origin;
    assert_eq!(origin.name.as_deref(), Some("grow"));
    assert_eq!(origin.source, Some(("model.py".into(), 7)));
}

#[test]
fn every_truncation_names_a_byte() {
    for length in 0..FILE.len() {
        let message = read_vhlo(&FILE[..length]).unwrap_err().to_string();
        assert!(message.contains("at byte"), "{length}: {message}");
    }
}

#[test]
fn a_damaged_file_is_refused_or_gives_a_valid_program() {
    for position in 0..FILE.len() {
        for change in [1, 2, 4, 6, 8, 0x10, 0x20, 0x80, 0xff, FILE[position]] {
            let mut damaged = FILE.to_vec();
            damaged[position] ^= change;
            if let Ok(program) = read_vhlo(&damaged) {
                assert_eq!(program.verify(), Ok(()), "{change:#x} at byte {position}");
            }
        }
    }
}
