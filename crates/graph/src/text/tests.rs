use crate::{DType, Graph, Literal, MAX_NESTING, Program, TensorType};

const EXAMPLE: &str = r#"mill 1
program "a \"quoted\"\nname" donated=[0:0] {
  %0 = parameter f32[2,3] name="x\u{200b}" source="C:\\model.py":7
  %1 = constant f32[]{-inf}
  %2 = reduce(%0, %1) axes=[1] combiner=maximum:f32 -> f32[2]
  %3, %3.1 = top_k(%0) k=2 -> f32[2,2], i32[2,2]
  %4 = slice(%3.1) ranges=[0:2:1,1:2:1] -> i32[2,1]
  host_call(%4) channel=-3
  return(%0, %2)
}
"#;

#[test]
fn text_survives_a_round_trip() {
    let program: Program = EXAMPLE.parse().unwrap();
    assert_eq!(program.name, "a \"quoted\"\nname");
    assert_eq!(program.to_string(), EXAMPLE);
    for line_end in ["\r\n", "\r"] {
        let saved = format!("\u{feff}// A comment.\n{EXAMPLE}").replace('\n', line_end);
        assert_eq!(saved.parse().as_ref(), Ok(&program));
        let fault = "mill 1\n\n  ?".replace('\n', line_end).parse::<Program>().unwrap_err();
        assert!(fault.to_string().contains("line 3, column 3"), "{fault}");
    }
}

#[test]
fn literals_keep_every_bit() {
    for dtype in <DType as strum::IntoEnumIterator>::iter() {
        let scrambled = |at| (at as u128).wrapping_mul(0x9e37_79b9_7f4a_7c15_f39c_c060_5ced_c835);
        let literal = Literal::from_bits(TensorType::new(dtype, &[2000]), scrambled);
        assert!(literal.to_string().parse() == Ok(literal), "{dtype}");
    }
}

#[test]
fn faults_say_where_and_what() {
    for (from, to, expected) in [
        ("mill 1", "mill 2", "line 1, column 6: expected version 1"),
        ("[0:0]", "[4]", "line 2, column 30: donated parameter 4 does not exist"),
        ("f32[2,3]", "f32[4294967296,4294967296]", "line 3, column 18: a f32[4294967296,"),
        ("f32[]{-inf}", "u8[]{256}", "line 4, column 22: expected a number that fits u8"),
        ("f32[]{-inf}", "f32[3]{1, 2}", "line 4, column 17: 2 elements do not make a f32[3]"),
        ("(%0, %1)", "(%0, %9)", "line 5, column 19: %9 is not defined"),
        ("axes=[1]", "axes=[2]", "line 5, column 8: reduce(f32[2,3], f32[]): the axes: 2 is out"),
        ("-> f32[2]", "-> f32[3]", "line 5, column 53: the results are (f32[2])"),
        ("top_k", "top_j", "line 6, column 14: there is no op named"),
        ("k=2", "k=2 j=1", "line 6, column 28: the attribute `j` is unknown"),
        ("%4 =", "%2 =", "line 7, column 3: %2 is defined twice"),
    ] {
        let error = EXAMPLE.replace(from, to).parse::<Program>().unwrap_err().to_string();
        assert!(error.starts_with(expected), "{error}");
    }
}

#[test]
fn a_blas_call_stays_inside_its_tensors() {
    let inputs =
        "%x = parameter f32[3] %s = parameter f32[2] %w = parameter u32[0] %a = parameter f32[6]";
    let text = format!(
        "{{ {inputs} %y = blas(%x, %s, %w, %a) with={{ call={{ routine=multiply
           result={{ rows=3 columns=1 column_stride=3 below=2 above=0 }}
           factors=[{{ rows=3 columns=3 below=2 above=0 structure=triangular }}] }}
           body={{ {inputs} return(%x) }} }} return(%y) }}"
    );
    let graph: Graph = text.parse().unwrap();
    assert_eq!(graph.to_string().parse(), Ok(graph));
    for (from, to, expected) in [
        ("columns=3 below", "columns=3 offset=1 below", "reaches outside"),
        ("columns=3 below", "columns=3 column_stride=3 below", "reaches outside"),
        ("columns=1", "columns=1 row_stride=-1", "reaches outside"),
        ("columns=1", "columns=1 origin=0", "has no word"),
        ("routine=multiply", "routine=multiply_", "a routine"),
        ("structure=triangular", "structure=symmetric", "do not suit"),
    ] {
        let error = text.replace(from, to).parse::<Graph>().unwrap_err().to_string();
        assert!(error.contains(expected), "{error}");
    }
}

#[test]
fn no_prefix_of_a_program_is_a_program() {
    for (end, _) in EXAMPLE.trim_end().char_indices() {
        assert!(EXAMPLE[..end].parse::<Program>().is_err());
    }
}

#[test]
fn nesting_is_limited() {
    let nested = |depth: usize| {
        let open = "{ %i = constant i32[]{0} case(%i) branches=[".repeat(depth);
        format!("{open}{{ return() }}{}", "] return() }".repeat(depth)).parse::<Graph>()
    };
    assert!(nested(MAX_NESTING).is_ok());
    assert!(nested(100_000).unwrap_err().message.contains("nested more than"));
}
