//! Selections give the bits of the sorts that they replace.

use fastrand::Rng;
use itertools::{Itertools, iproduct};
use millstream_graph::{Graph, Literal, Program, interpret};

use super::{SPECIAL, choose, named};
use crate::passes::selections::{Limits, select_within};
use crate::passes::simplify;

/// Sorts `%x` along its middle axis into `%s`, with the two zeros equal and all NaNs last, and checks
/// `%r` as `readers` define it. They may use a position `%k` and some positions `%p`.
fn is_selected(dtype: &str, readers: &str) -> bool {
    let key = |x: &str| {
        format!(
            "%{x}0 = compare(%{x}, %zero) direction=eq  %{x}1 = select(%{x}0, %zero, %{x})
             %{x}2 = compare(%{x}, %{x}) direction=ne  %{x}3 = select(%{x}2, %nan, %{x}1)"
        )
    };
    let text = format!(
        "mill 1 program \"ranks\" {{
           %x = parameter {dtype}[2,37,3]  %k = parameter i32[]  %p = parameter i32[2,3,1]
           %s = sort(%x) axis=1 comparator={{
             %a = parameter {dtype}[]  %b = parameter {dtype}[]
             %zero = constant {dtype}[]{{0}}  %nan = constant {dtype}[]{{NaN}}  {}  {}
             %less = compare(%a3, %b3) direction=lt total_order=true  return(%less)
           }}
           {readers}  return(%r) }}",
        key("a"),
        key("b")
    );
    let graph: Graph = text.parse::<Program>().unwrap().graph;
    let limits = Limits { least_elements: 1, least_lengths: &[1; 4] };
    let new = select_within(simplify(graph.clone()).unwrap(), &limits).unwrap();
    let (mut rng, numbers) = (Rng::with_seed(4), [SPECIAL, &[-f64::NAN, 0.1, -0.3]].concat());
    for _ in 0..3 {
        let arguments = graph.parameters().iter().map(|&it| graph.ty(it).clone()).map(|ty| {
            let is_float = ty.dtype.is_float();
            Literal::from_fn(ty, |_| {
                if is_float { *choose(&mut rng, &numbers) } else { rng.i32(-2..40).into() }
            })
        });
        let arguments = arguments.collect_vec();
        let [expected, actual] =
            [&graph, &new].map(|it| interpret(it, &arguments).unwrap().remove(0));
        assert_eq!(actual.dense_bytes(), expected.dense_bytes(), "{readers}");
    }
    named(&new, "sort").is_empty()
}

/// Gathers with explicit positions along every axis, as `nanquantile` does.
fn by_coordinates(first_axis: usize) -> String {
    format!(
        "%nan = compare(%s, %s) direction=ne  %ones = convert(%nan) dtype=i32  %none = constant i32[]{{0}}
         %count = reduce(%ones, %none) axes=[1] combiner=add:i32  %ranks = reshape(%count) shape=[2,3,1]
         %i = iota() ty=i32[2,3,1] axis={first_axis}  %j = iota() ty=i32[2,3,1] axis=1
         %at = concatenate(%i, %ranks, %j) axis=2
         %u = gather(%s, %at) axes={{ collapsed=[0,1,2] index_map=[0,1,2] index_vector=2 }} slice_sizes=[1,1,1]
         %later = concatenate(%i, %p, %j) axis=2
         %v = gather(%s, %later) axes={{ collapsed=[0,1,2] index_map=[0,1,2] index_vector=2 }} slice_sizes=[1,1,1]
         %r = concatenate(%u, %v) axis=0"
    )
}

#[test]
fn a_few_ranks_are_selected() {
    let readers = [
        "%r = slice(%s) ranges=[0:2:1,0:37:12,0:3:1]",
        "%o = constant i32[]{0}  %r = dynamic_slice(%s, %o, %k, %k) shape=[2,2,3]",
        "%r = gather(%s, %p) axes={ collapsed=[1] operand_batch=[0,2] indices_batch=[0,1] index_map=[1] index_vector=2 }
           slice_sizes=[1,1,1]",
        "%q = slice(%p) ranges=[0:1:1,0:3:1,0:1:1]
         %r = gather(%s, %q) axes={ window=[2,3] collapsed=[1] index_map=[1] index_vector=2 } slice_sizes=[2,1,3]",
        &by_coordinates(0),
    ];
    for (dtype, readers) in iproduct!(["f32", "f64", "bf16"], readers) {
        assert!(is_selected(dtype, readers), "{readers}");
    }
}

#[test]
fn other_uses_keep_the_sort() {
    for readers in [
        "%r = slice(%s) ranges=[0:2:1,3:9:1,0:3:1]",
        "%r = negate(%s)",
        "%d = subtract(%s, %x)  %r = slice(%d) ranges=[0:2:1,3:4:1,0:3:1]",
        &by_coordinates(1),
    ] {
        assert!(!is_selected("f32", readers), "{readers}");
    }
}
