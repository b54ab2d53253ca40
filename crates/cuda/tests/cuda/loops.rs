//! Batched loops, of which each group takes a shard.

use millstream_compiler::Plan;
use millstream_compiler::plan::Command;
use millstream_graph::{Literal, Program, interpret};
use millstream_testing::run_on_device;

use crate::{compile, open_card, parse, simulator};

pub fn has_shards(plan: &Plan) -> bool {
    plan.commands.iter().any(|command| {
        matches!(command, Command::Launch(it) if it.summary.label.starts_with("loop") && it.groups > 1)
    })
}

/// Six trips of `step`, which makes `%y` from `%x` and the two matrices.
fn repeated(batch: usize, [width, hidden]: [usize; 2], step: &str) -> Program {
    let parameters = format!(
        "%x = parameter f32[{batch},{width}]
         %in = parameter f32[{width},{hidden}]  %out = parameter f32[{hidden},{width}]"
    );
    parse(&format!(
        "{parameters}  %zero = constant i32[]{{0}}
         %end, %end.1 = while(%zero, %x, %in, %out) condition={{
           %i = parameter i32[]  {parameters}
           %count = constant i32[]{{6}}  %more = compare(%i, %count) direction=lt  return(%more)
         }} body={{
           %i = parameter i32[]  {parameters}  {step}
           %one = constant i32[]{{1}}  %next = add(%i, %one)  return(%next, %y)
         }}
         return(%end, %end.1)"
    ))
}

#[test]
fn shards_agree_with_the_interpreter() {
    for batch in [11, 24] {
        // Each element takes the best of all in its row, twice, as in Viterbi's method.
        let step = format!(
            "%from = broadcast(%x) shape=[{batch},36,36] axes=[0,1]
             %cost = broadcast(%in) shape=[{batch},36,36] axes=[1,2]
             %score = add(%from, %cost)  %least = constant f32[]{{-inf}}
             %half = reduce(%score, %least) axes=[1] combiner=maximum:f32
             %via = broadcast(%half) shape=[{batch},36,36] axes=[0,1]
             %more = broadcast(%out) shape=[{batch},36,36] axes=[1,2]
             %total = add(%via, %more)
             %y = reduce(%total, %least) axes=[1] combiner=maximum:f32"
        );
        let (program, mut rng) = (repeated(batch, [36, 36], &step), fastrand::Rng::with_seed(1));
        let plan = compile(&program, 90, 132);
        assert!(has_shards(&plan));

        let types = program.graph.parameters().iter().map(|&it| program.graph.ty(it).clone());
        let arguments: Vec<_> =
            types.map(|ty| Literal::from_fn(ty, |_| rng.i64(-99..99))).collect();
        let actual = match open_card(false) {
            Some(card) => run_on_device(&card, &program, &arguments).unwrap(),
            None => simulator::run(&plan, &arguments),
        };
        assert!(actual == interpret(&program.graph, &arguments).unwrap());
    }
}

#[test]
fn products_fused_as_attention_keep_their_launch() {
    let step = "%scores = dot(%x, %in) with={ lhs_contract=[1] rhs_contract=[0] dtype=f32 }
        %weights = tanh(%scores)
        %y = dot(%weights, %out) with={ lhs_contract=[1] rhs_contract=[0] dtype=f32 }";
    let plan = compile(&repeated(4096, [8, 64], step), 90, 132);
    assert!(plan.commands.iter().any(|it| matches!(it, Command::Repeat { .. })));
}
