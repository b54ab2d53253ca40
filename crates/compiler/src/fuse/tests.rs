//! What fusion and memory planning must achieve. That they keep results right is tested on devices.

use itertools::Itertools;
use millstream_graph::Program;

use crate::plan::Command;
use crate::target::{Cpu, Machine};
use crate::{Options, Plan, Target, compile};

fn plan(donated: &[(usize, Option<usize>)], body: &str) -> Plan {
    let cpu = Cpu {
        vector_bytes: 32,
        vector_registers: 16,
        cheap_masks: false,
        byte_products: crate::target::ByteProducts::None,
        threads: 4,
        l1_bytes: 32 << 10,
        l2_bytes: 1 << 20,
        figures: crate::target::CpuFigures::TYPICAL,
    };
    let graph = format!("{{ {body} }}").parse().unwrap_or_else(|error| panic!("{error}"));
    let program = Program { name: "test".into(), graph, donated: donated.to_vec() };
    let target = Target { machine: Machine::Cpu(cpu), libraries: None };
    compile(&program, &target, &Options { verify: true, ..Options::default() }).unwrap()
}

fn copied_bytes(commands: &[Command]) -> usize {
    let bytes = commands.iter().map(|command| match command {
        Command::Copy { from, .. } => from.bytes,
        other => other.blocks().into_iter().map(copied_bytes).sum(),
    });
    bytes.sum()
}

#[test]
fn a_softmax_is_one_kernel_with_no_working_memory() {
    let plan = plan(
        &[],
        "%x = parameter f32[64,500]  %lowest = constant f32[]{-inf}  %zero = constant f32[]{0}
         %top = reduce(%x, %lowest) axes=[1] combiner=maximum:f32
         %tops = broadcast(%top) shape=[64,500] axes=[0]
         %below = subtract(%x, %tops)  %weight = exp(%below)
         %sum = reduce(%weight, %zero) axes=[1] combiner=add:f32
         %sums = broadcast(%sum) shape=[64,500] axes=[0]
         %share = divide(%weight, %sums)
         return(%share)",
    );
    assert_eq!((plan.commands.len(), plan.arena_bytes), (1, 0));
}

#[test]
fn an_optimizer_step_is_one_kernel_that_writes_over_its_donations() {
    let plan = plan(
        &[(0, Some(0)), (1, None)],
        "%weight = parameter f32[300,200]  %speed = parameter f32[300,200]  %slope = parameter f32[300,200]
         %faster = add(%speed, %slope)  %moved = subtract(%weight, %faster)
         return(%moved, %faster)",
    );
    assert_eq!(plan.commands.len(), 1);
    assert_eq!(plan.results.iter().map(|result| result.reuses).collect_vec(), [Some(0), Some(1)]);
}

#[test]
fn pairwise_terms_are_computed_twice_and_never_stored() {
    let plan = plan(
        &[],
        "%x = parameter f32[2000]  %zero = constant f32[]{0}
         %across = broadcast(%x) shape=[2000,2000] axes=[1]  %down = broadcast(%x) shape=[2000,2000] axes=[0]
         %gap = subtract(%across, %down)  %square = multiply(%gap, %gap)
         %rows = reduce(%square, %zero) axes=[1] combiner=add:f32
         %columns = reduce(%square, %zero) axes=[0] combiner=maximum:f32
         return(%rows, %columns)",
    );
    assert!(plan.arena_bytes < 1 << 20, "{} bytes", plan.arena_bytes);
}

#[test]
fn a_stored_matrix_is_not_summed_along_and_across_in_one_loop() {
    let plan = plan(
        &[],
        "%x = parameter f32[300,300]  %zero = constant f32[]{0}
         %rows = reduce(%x, %zero) axes=[1] combiner=add:f32
         %columns = reduce(%x, %zero) axes=[0] combiner=add:f32
         %both = add(%rows, %columns)
         return(%both)",
    );
    assert!(plan.arena_bytes > 0, "one sum should wait in memory for the other");
}

#[test]
fn a_loop_that_swaps_two_elements_copies_nothing() {
    let plan = plan(
        &[(0, Some(0))],
        "%x = parameter f32[5000]  %zero = constant i32[]{0}
         %out, %out.1 = while(%x, %zero) condition={
           %v = parameter f32[5000]  %i = parameter i32[]  %end = constant i32[]{100}
           %more = compare(%i, %end) direction=lt  return(%more)
         } body={
           %v = parameter f32[5000]  %i = parameter i32[]  %one = constant i32[]{1}
           %j = multiply(%i, %i)  %next = add(%i, %one)
           %a = dynamic_slice(%v, %i) shape=[1]  %b = dynamic_slice(%v, %j) shape=[1]
           %half = dynamic_update_slice(%v, %b, %i)  %whole = dynamic_update_slice(%half, %a, %j)
           return(%whole, %next)
         }
         return(%out)",
    );
    assert!(copied_bytes(&plan.commands) < 100, "{:#?}", plan.commands);
}

#[test]
fn a_very_deep_chain_compiles_into_few_distinct_kernels() {
    let steps = (1..=20_000)
        .map(|step| format!("%v{step} = {}(%v{})", ["floor", "sqrt"][step % 2], step - 1))
        .join("\n");
    let plan = plan(&[], &format!("%v0 = parameter f32[64]\n{steps}\nreturn(%v20000)"));
    assert!(plan.kernels.len() <= 4, "{} kernels", plan.kernels.len());
}

#[test]
fn a_relu_keeps_only_its_result_for_its_gradient() {
    let product = "with={ lhs_contract=[1] rhs_contract=[0] dtype=f32 }";
    let first_stores = |direction: &str| {
        let body = format!(
            "%x = parameter f32[256,256]  %zero = constant f32[256,256]{{0}}
             %sum = dot(%x, %x) {product}  %part = maximum(%sum, %zero)
             %next = dot(%part, %x) {product}  %back = dot(%next, %x) {product}
             %passes = compare(%sum, %zero) direction={direction}
             %slope = select(%passes, %back, %zero)
             return(%slope, %part, %next)"
        );
        let plan = plan(&[], &body);
        let Command::Launch(launch) = &plan.commands[0] else { panic!("it starts with a copy") };
        plan.kernels[launch.kernel].buffers.iter().filter(|buffer| buffer.written).count()
    };
    assert_eq!(["gt", "ge"].map(first_stores), [1, 2]);
}

#[test]
fn reshapes_that_cut_across_axes_keep_their_indices_small() {
    let shapes = ["6,35,11", "10,21,11", "14,15,11", "22,15,7"];
    let steps = (0..12).map(|step| {
        format!(
            "%r{step} = reshape(%v{step}) shape=[{}]  %t{step} = transpose(%r{step}) permutation=[2,0,1]
             %v{} = exp(%t{step})",
            shapes[step % 4],
            step + 1
        )
    });
    let plan =
        plan(&[], &format!("%v0 = parameter f32[2310]\n{}\nreturn(%v12)", steps.format("\n")));
    let largest = plan.kernels.iter().map(|kernel| kernel.types.len()).max().unwrap();
    assert!(largest < 1000, "a kernel has {largest} values");
}
