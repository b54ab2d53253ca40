//! The loop scheduler against the interpreter, for every vector width, with and without sizes as
//! arguments. The hand-written programs are large enough to reach each of its schedules.

use std::cell::Cell;

use itertools::Itertools;
use millstream_compiler::plan::Command;
use millstream_compiler::target::{Cpu, Machine};
use millstream_compiler::{Options, Plan, Target, compile};
use millstream_cpu::Isa;
use millstream_graph::{Graph, Literal, Op, Program};
use millstream_runtime::{Error, Result, Settings};
use millstream_testing::{Case, Profile, Tolerance, fuzz, generate};

const VARIANTS: u64 = 6;

fn run(variant: u64, program: &Program, arguments: &[Literal]) -> Result<Vec<Literal>> {
    let threads = [16, 1, 3][(variant / 2) as usize % 3];
    let cpu = Cpu { threads, ..Isa::ALL[variant as usize % 3].typical() };
    let settings = Settings { threads: 2, ..Settings::default() };
    let device = crate::plans::device_like(&settings, cpu);
    let (generic, always_shard) = (Some(variant % VARIANTS >= 4), variant % 2 == 1);
    let options = Options { verify: true, generic, always_shard, ..Options::default() };
    millstream_testing::run_with(&device, options, program, arguments)
}

fn case(body: &str) -> Case {
    let graph: Graph = format!("{{ {body} }}").parse().unwrap_or_else(|error| panic!("{error}"));
    Case::new(Program { name: "test".into(), graph, donated: Vec::new() })
}

fn check(body: &str) {
    let case = case(body);
    let first = run(0, &case.program, &case.arguments).unwrap();
    case.check(Tolerance::default(), |_, _| Ok::<_, Error>(first.clone()))
        .unwrap_or_else(|fault| panic!("{fault}"));
    for variant in 1..VARIANTS {
        // The interpreter is the slow part, and has nothing to add where the bits are the same.
        let results = run(variant, &case.program, &case.arguments).unwrap();
        if results != first {
            let checked = case.check(Tolerance::default(), |_, _| Ok::<_, Error>(results.clone()));
            checked.unwrap_or_else(|fault| panic!("variant {variant}: {fault}"));
        }
    }
}

#[test]
fn random_programs() {
    check_random(240, |_| true);
}

#[test]
fn random_loops() {
    check_random(60, |graph| graph.nodes().iter().any(|node| matches!(node.op, Op::While { .. })));
}

fn check_random(count: usize, is_wanted: fn(&Graph) -> bool) {
    let count = std::env::var("SEEDS").map_or(count, |count| count.parse().unwrap());
    let profile = Profile { composites: false, ..Profile::default() };
    let seeds = (1_000_000..).filter(|&seed| is_wanted(&generate(seed, &profile).program.graph));
    let current = Cell::new(0);
    let subject = |program: &Program, arguments: &[Literal]| run(current.get(), program, arguments);
    let seeds = seeds.take(count).inspect(|&seed| current.set(seed));
    let failures = fuzz(seeds, &profile, Tolerance::default(), subject)
        .map(|text| format!("// variant {}\n{text}", current.get() % VARIANTS));
    let failures = failures.take(5).join("\n");
    assert!(failures.is_empty(), "{failures}");
}

#[test]
fn sums_down_columns_in_chunks() {
    check(
        "%x = parameter i32[3,1501,37]  %zero = constant i32[]{0}
         %square = multiply(%x, %x)
         %all = reduce(%square, %zero) axes=[0,1] combiner=add:i32
         %each = reduce(%x, %zero) axes=[1] combiner=maximum:i32
         %total = reduce(%x, %zero) axes=[0,1,2] combiner=xor:i32
         %positive = compare(%x, %square) direction=lt  %false = constant bool[]{0}
         %any = reduce(%positive, %false) axes=[0,1] combiner=or:bool
         return(%square, %all, %each, %total, %any)",
    );
}

#[test]
fn a_sum_has_the_same_bits_with_any_number_of_threads() {
    let case = case(
        "%x = parameter f32[4001,50]  %zero = constant f32[]{0}
         %columns = reduce(%x, %zero) axes=[0] combiner=add:f32
         %total = reduce(%x, %zero) axes=[0,1] combiner=add:f32
         return(%columns, %total)",
    );
    // These two variants differ only in their threads.
    assert_eq!(
        run(0, &case.program, &case.arguments).unwrap(),
        run(3, &case.program, &case.arguments).unwrap()
    );
}

#[test]
fn rows_with_several_passes() {
    check(
        "%x = parameter f32[19,301]  %lowest = constant f32[]{-inf}  %zero = constant f32[]{0}
         %top = reduce(%x, %lowest) axes=[1] combiner=maximum:f32
         %tops = broadcast(%top) shape=[19,301] axes=[0]
         %below = subtract(%x, %tops)  %weight = exp(%below)
         %sum = reduce(%weight, %zero) axes=[1] combiner=add:f32
         %sums = broadcast(%sum) shape=[19,301] axes=[0]
         %share = divide(%weight, %sums)
         return(%share, %sum)",
    );
}

#[test]
fn transposes_strides_and_interleaving() {
    check(
        "%x = parameter i32[3,45,70]  %y = parameter i8[50,33]  %z = parameter f32[101,1]
         %turned = transpose(%x) permutation=[0,2,1]  %doubled = add(%turned, %turned)
         %bytes = transpose(%y) permutation=[1,0]
         %minus = negate(%z)  %size = abs(%z)
         %woven = concatenate(%z, %minus, %size) axis=1
         %backward = reverse(%x) axes=[2]
         %columns = reshape(%x) shape=[3150,3]  %rows = transpose(%columns) permutation=[1,0]
         return(%doubled, %bytes, %woven, %backward, %rows)",
    );
}

#[test]
fn loads_of_neighbouring_components_share_their_vectors() {
    for (width, [first, second]) in [(2, [0, 1]), (3, [1, 2]), (4, [0, 2]), (7, [2, 5])] {
        let column = |at| format!("slice(%x) ranges=[0:203:1,{at}:{}:1]", at + 1);
        check(&format!(
            "%x = parameter i32[203,{width}]  %a = {}  %b = {}
             %difference = subtract(%a, %b)  return(%difference)",
            column(first),
            column(second)
        ));
    }
}

#[test]
fn scans_along_and_across_rows() {
    check(
        "%x = parameter i32[70,150]  %zero = constant i32[]{0}  %one = constant i32[]{1}
         %down = scan(%x, %zero) axis=0 reverse=true combiner=add:i32
         %ones = broadcast(%one) shape=[70,150]  %odd = or(%x, %ones)
         %composed, %composed.1 = scan(%odd, %x, %one, %zero) axis=1 combiner={
           %a = parameter i32[]  %b = parameter i32[]  %c = parameter i32[]  %d = parameter i32[]
           %scale = multiply(%a, %c)  %moved = multiply(%b, %c)  %shift = add(%moved, %d)
           return(%scale, %shift)
         }
         return(%down, %composed, %composed.1)",
    );
}

#[test]
fn combiners_that_do_not_commute_keep_their_order() {
    check(
        "%x = parameter f32[2,30001]  %whole = floor(%x)  %lowest = constant f32[]{-inf}
         %zero = constant i32[]{0}  %one = constant i32[]{1}  %place = iota() ty=i32[2,30001] axis=1
         %top, %top.1 = reduce(%whole, %place, %lowest, %zero) axes=[1] combiner={
           %a = parameter f32[]  %p = parameter i32[]  %b = parameter f32[]  %q = parameter i32[]
           %keep = compare(%a, %b) direction=ge
           %value = select(%keep, %a, %b)  %first = select(%keep, %p, %q)
           return(%value, %first)
         }
         %y = parameter i32[40,50]  %turned = transpose(%y) permutation=[1,0]
         %ones = broadcast(%one) shape=[50,40]  %odd = or(%turned, %ones)
         %composed, %composed.1 = reduce(%odd, %turned, %one, %zero) axes=[0,1] combiner={
           %a = parameter i32[]  %b = parameter i32[]  %c = parameter i32[]  %d = parameter i32[]
           %scale = multiply(%a, %c)  %moved = multiply(%b, %c)  %shift = add(%moved, %d)
           return(%scale, %shift)
         }
         return(%top.1, %composed.1)",
    );
}

#[test]
fn many_updates_to_few_places() {
    check(
        "%table = parameter i32[5,3]  %rows = parameter i32[13001,3]  %noise = parameter i32[13001]
         %seven = constant i32[]{7}  %sevens = broadcast(%seven) shape=[13001]
         %places = remainder(%noise, %sevens)
         %sums = scatter(%table, %places, %rows)
           axes={ window=[1] collapsed=[0] index_map=[0] index_vector=1 } combiner=add:i32
         return(%sums)",
    );
}

#[test]
fn sorted_runs_of_updates_with_some_dropped() {
    check(
        "%table = parameter f32[90]  %values = parameter f32[20011]  %noise = parameter i32[20011]
         %at = iota() ty=i32[20011] axis=0  %run = constant i32[]{203}  %rare = constant i32[]{31}
         %runs = broadcast(%run) shape=[20011]  %sorted = divide(%at, %runs)
         %rares = broadcast(%rare) shape=[20011]  %chance = and(%noise, %rares)
         %strays = compare(%chance, %rares) direction=eq  %places = select(%strays, %noise, %sorted)
         %sums = scatter(%table, %places, %values)
           axes={ collapsed=[0] index_map=[0] index_vector=1 } combiner=add:f32
         return(%sums)",
    );
}

#[test]
fn runs_of_any_length_are_joined_by_any_monoid() {
    for (dtype, combiner, run) in [
        ("f32", "add", 3),
        ("i32", "add", 33),
        ("f64", "maximum", 5),
        ("i64", "minimum", 700),
        ("f16", "minimum", 9),
    ] {
        // The places go round, so one has many runs, and the last few of each round are dropped.
        let body = format!(
            "%table = parameter {dtype}[2,40]  %values = parameter {dtype}[2,1501]
             %flat = iota() ty=i32[3002] axis=0  %at = reshape(%flat) shape=[2,1501]
             %run = constant i32[2,1501]{{{run}}}
             %round = constant i32[2,1501]{{43}}
             %sorted = divide(%at, %run)  %places = remainder(%sorted, %round)
             %joined = scatter(%table, %places, %values) axes={{
               collapsed=[1] operand_batch=[0] indices_batch=[0] index_map=[1] index_vector=2
             }} combiner={combiner}:{dtype}
             return(%joined)"
        );
        check(&body);
        let kernels = plan_of(&body, Isa::Avx512).kernels;
        assert!(kernels.iter().any(|kernel| kernel.locals.len() == 2), "{dtype} has no scan");
    }
}

#[test]
fn short_rows_fill_whole_vectors() {
    for (dtype, columns, rows) in [("f32", 7, 9409), ("u8", 6, 11010), ("f64", 3, 22001)] {
        let (padded_rows, padded_columns) = (rows + 3, columns + 3);
        let body = format!(
            "%x = parameter {dtype}[{rows},{columns}]  %y = parameter {dtype}[{rows}]
             %z = parameter {dtype}[{columns}]
             %by_row = broadcast(%y) shape=[{rows},{columns}] axes=[0]
             %by_column = broadcast(%z) shape=[{rows},{columns}] axes=[1]
             %moved = subtract(%x, %by_row)  %result = maximum(%moved, %by_column)
             return(%result)"
        );
        check(&body);
        let is_filled = |plan: Plan| plan.commands.len() == 2;
        assert!(is_filled(plan_of(&body, Isa::Avx512)), "{dtype} has no nest for its last rows");
        check(&format!(
            "%x = parameter {dtype}[{rows},{columns}]  %seven = constant {dtype}[]{{7}}
             %backward = reverse(%x) axes=[1]
             %padded = pad(%backward, %seven) padding=[2:1:0,1:2:0]
             %row = iota() ty=i32[{padded_rows},{padded_columns}] axis=0
             %column = iota() ty=i32[{padded_rows},{padded_columns}] axis=1
             %below = compare(%row, %column) direction=ge  %square = multiply(%padded, %padded)
             %result = select(%below, %padded, %square)  return(%result)"
        ));
    }
}

#[test]
fn wide_rows_are_scattered_alike_by_any_number_of_owners() {
    let body = "%table = parameter f32[300,70]  %rows = parameter f32[5001,70]
         %noise = parameter i32[5001]  %limit = constant i32[]{310}
         %limits = broadcast(%limit) shape=[5001]  %places = remainder(%noise, %limits)
         %sums = scatter(%table, %places, %rows)
           axes={ window=[1] collapsed=[0] index_map=[0] index_vector=1 } combiner=add:f32
         %tops = scatter(%table, %places, %rows)
           axes={ window=[1] collapsed=[0] index_map=[0] index_vector=1 } combiner=maximum:f32
         return(%sums, %tops)";
    check(body);
    let case = case(body);
    let [many, one] = [0, 3].map(|variant| run(variant, &case.program, &case.arguments).unwrap());
    assert!(many == one);
    let is_shared_out =
        |command: &Command| matches!(command, Command::Launch(it) if it.groups == 5);
    assert!(plan_of(body, Isa::Avx512).commands.iter().any(is_shared_out));
}

#[test]
fn short_rows_are_reduced_in_lanes_without_gathers() {
    for (dtype, columns) in [("f32", 10), ("i32", 8), ("u8", 8), ("f64", 5), ("f32", 21)] {
        let shape = format!("{dtype}[14001,{columns}]");
        let body = format!(
            "%x = parameter {shape}  %y = parameter {shape}
             %least = constant {dtype}[]{{0}}  %zero = constant i32[]{{0}}
             %floor = broadcast(%least) shape=[14001,{columns}]
             %less = compare(%x, %y) direction=lt  %size = multiply(%y, %y)
             %counts = compare(%size, %floor) direction=gt  %kept = and(%less, %counts)
             %both = select(%kept, %size, %floor)
             %place = iota() ty=i32[14001,{columns}] axis=1
             %top, %top.1 = reduce(%both, %place, %least, %zero) axes=[1] combiner={{
               %a = parameter {dtype}[]  %p = parameter i32[]
               %b = parameter {dtype}[]  %q = parameter i32[]
               %keep = compare(%a, %b) direction=ge
               %value = select(%keep, %a, %b)  %first = select(%keep, %p, %q)
               return(%value, %first)
             }}
             return(%top, %top.1)"
        );
        check(&body);
        let kernels = plan_of(&body, Isa::Avx512).kernels;
        assert!(kernels.iter().any(|kernel| !kernel.locals.is_empty()), "{shape} is not turned");
    }
}

#[test]
fn padding_of_short_rows_and_of_computed_ones() {
    let joined = "%x = parameter u8[20001,5]  %zero = constant u8[]{7}
         %padded = pad(%x, %zero) padding=[2:1:0,0:0:0]  return(%padded)";
    check(joined);
    let computed = "%a = parameter i32[1500]  %b = parameter i32[1499]  %zero = constant i32[]{0}
         %rows = broadcast(%a) shape=[1500,1499] axes=[0]
         %columns = broadcast(%b) shape=[1500,1499] axes=[1]  %outer = multiply(%rows, %columns)
         %early = pad(%outer, %zero) padding=[0:0:0,0:1:0]
         %late = pad(%outer, %zero) padding=[0:0:0,1:0:0]
         %difference = subtract(%early, %late)  return(%difference)";
    check(&computed.replace("1500", "150").replace("1499", "149"));
    assert_eq!(plan_of(computed, Isa::Avx2).commands.len(), 1);
}

#[test]
fn rolls_by_a_long_way_and_quarter_turns() {
    check(
        "%x = parameter u8[3,2301]  %y = parameter i32[45,70]
         %head = slice(%x) ranges=[0:3:1,0:1001:1]  %tail = slice(%x) ranges=[0:3:1,1001:2301:1]
         %rolled = concatenate(%tail, %head) axis=1
         %flipped = reverse(%y) axes=[1]  %turned = transpose(%flipped) permutation=[1,0]
         return(%rolled, %turned)",
    );
}

fn plan_of(body: &str, isa: Isa) -> Plan {
    let target = Target { machine: Machine::Cpu(isa.typical()), libraries: None };
    compile(&case(body).program, &target, &Options::default()).unwrap()
}

/// A recurrence over a batch: a product, a row sum, a stack, a padded state and a common factor.
/// `mixed` is what each row adds to itself.
fn recurrence(mixed: &str) -> String {
    format!(
        "%w = parameter f32[48,48]  %xs = parameter f32[20,24,48]  %h = parameter f32[24,48]
         %ys = parameter f32[20,24,48]  %rate = parameter f32[]  %first = constant i32[]{{0}}
         %i, %last, %all, %decay = while(%first, %h, %ys, %rate, %w, %xs) condition={{
           %i = parameter i32[]  %h = parameter f32[24,48]  %ys = parameter f32[20,24,48]
           %rate = parameter f32[]  %w = parameter f32[48,48]  %xs = parameter f32[20,24,48]
           %end = constant i32[]{{20}}  %more = compare(%i, %end) direction=lt  return(%more)
         }} body={{
           %i = parameter i32[]  %h = parameter f32[24,48]  %ys = parameter f32[20,24,48]
           %rate = parameter f32[]  %w = parameter f32[48,48]  %xs = parameter f32[20,24,48]
           %origin = constant i32[]{{0}}  %one = constant i32[]{{1}}  %zero = constant f32[]{{0}}
           %slice = dynamic_slice(%xs, %i, %origin, %origin) shape=[1,24,48]
           %x = reshape(%slice) shape=[24,48]
           %product = dot(%h, %w) with={{ lhs_contract=[1] rhs_contract=[0] dtype=f32 }}
           %sum = add(%product, %x)  %mixed = {mixed}  %both = add(%sum, %mixed)
           %squashed = tanh(%both)  %square = multiply(%squashed, %squashed)
           %norm = reduce(%square, %zero) axes=[1] combiner=add:f32
           %norms = broadcast(%norm) shape=[24,48] axes=[0]
           %rates = broadcast(%rate) shape=[24,48]
           %scaled = multiply(%squashed, %rates)  %next = divide(%scaled, %norms)
           %row = reshape(%next) shape=[1,24,48]
           %stack = dynamic_update_slice(%ys, %row, %i, %origin, %origin)
           %later = add(%i, %one)  %decayed = cos(%rate)
           return(%later, %next, %stack, %decayed)
         }}
         return(%i, %last, %all, %decay)"
    )
}

#[test]
fn a_loop_is_one_launch_only_if_its_rows_are_independent() {
    for (mixed, is_independent) in [
        ("reverse(%h) axes=[1]", true),
        ("pad(%h, %zero) padding=[0:0:0,5:-5:0]", true),
        ("reverse(%h) axes=[0]", false),
        ("pad(%h, %zero) padding=[1:-1:0,0:0:0]", false),
    ] {
        let body = recurrence(mixed);
        let plan = plan_of(&body, Isa::Avx2);
        let repeats = plan.commands.iter().any(|it| matches!(it, Command::Repeat { .. }));
        assert_eq!(!repeats, is_independent, "{mixed}");
        check(&body);
    }
}

#[test]
fn costly_work_before_and_after_each_row() {
    check(
        "%x = parameter f32[301,48]  %angle = parameter f32[301]  %zero = constant f32[]{0}
         %sine = sin(%angle)  %early = tanh(%sine)
         %factors = broadcast(%early) shape=[301,48] axes=[0]
         %scaled = multiply(%x, %factors)
         %sum = reduce(%scaled, %zero) axes=[1] combiner=add:f32
         %cosine = cos(%sum)  %power = exp(%cosine)  %late = add(%power, %sine)
         return(%scaled, %late, %early)",
    );
}

#[test]
fn arrays_that_disagree_on_the_order_of_memory() {
    check(
        "%x = parameter i32[131,131]  %planes = parameter i32[3,6001]  %rows = parameter i32[701,7]
         %turned = transpose(%x) permutation=[1,0]  %both = multiply(%x, %turned)
         %zero = constant i32[]{0}  %sums = reduce(%both, %zero) axes=[1] combiner=add:i32
         %pixels = transpose(%planes) permutation=[1,0]  %negated = negate(%pixels)
         %tops = reduce(%rows, %zero) axes=[1] combiner=maximum:i32
         return(%sums, %negated, %tops)",
    );
}
