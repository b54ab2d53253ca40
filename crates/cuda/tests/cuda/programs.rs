//! Programs that reach each part of the tensor-core schedules.

use itertools::iproduct;

pub fn product(dtype: &str, [m, n, k]: [usize; 3], [left, right]: [usize; 2]) -> String {
    let (lhs, rhs) = ([[k, m], [m, k]][left], [[k, n], [n, k]][right]);
    format!(
        "%a = parameter {dtype}{lhs:?}  %b = parameter {dtype}{rhs:?}
         %c = dot(%a, %b) with={{ lhs_contract=[{left}] rhs_contract=[{right}] dtype={dtype} }}
         return(%c)"
    )
}

/// A product with int8 weights, which have a scale for each position along one of their axes.
pub fn quantised(dtype: &str, [m, n, k]: [usize; 3], summed: usize, scaled: usize) -> String {
    let shape = [[k, n], [n, k]][summed];
    format!(
        "%x = parameter {dtype}[{m},{k}]  %q = parameter i8{shape:?}  %s = parameter {dtype}[{}]
         %wide = convert(%q) dtype={dtype}  %scale = broadcast(%s) shape={shape:?} axes=[{scaled}]
         %w = multiply(%wide, %scale)
         %y = dot(%x, %w) with={{ lhs_contract=[1] rhs_contract=[{summed}] dtype={dtype} }}
         return(%y)",
        shape[scaled]
    )
}

/// Every order of operands, with edges that are ragged, odd, skinny and deep.
pub fn products() -> Vec<String> {
    let orders = iproduct!(["bf16", "f32"], 0..2, 0..2);
    let mut all: Vec<_> = orders.map(|(ty, a, b)| product(ty, [72, 40, 328], [a, b])).collect();
    all.extend([
        product("f16", [130, 250, 16], [1, 0]),
        product("bf16", [67, 21, 45], [1, 0]),
        product("bf16", [70, 10, 36], [0, 1]),
        product("f32", [5, 531, 101], [1, 1]),
        product("bf16", [16, 24, 3000], [0, 0]),
    ]);
    all.push(
        "%a = parameter bf16[40,3,48]  %b = parameter bf16[3,48,56]  %bias = parameter bf16[56]
         %c = dot(%a, %b) with={ lhs_batch=[1] rhs_batch=[0] lhs_contract=[2] rhs_contract=[1] dtype=bf16 }
         %spread = broadcast(%bias) shape=[3,40,56] axes=[2]
         %sum = add(%c, %spread)  %y = tanh(%sum)
         return(%sum, %y)"
            .into(),
    );
    all
}

/// Forward, strided, gradients of the input and of the filter, few channels, and groups.
pub fn convolutions() -> Vec<String> {
    let image = "{ batch=0 feature=3 spatial=[1,2] }";
    let forward =
        format!("input={image} filter={{ batch=3 feature=2 spatial=[0,1] }} output={image}");
    let backward =
        format!("input={image} filter={{ batch=2 feature=3 spatial=[0,1] }} output={image}");
    let grouped = format!("{forward} feature_groups=2");
    let of_filter =
        "input={ batch=3 feature=0 spatial=[1,2] } filter={ batch=3 feature=0 spatial=[1,2] }
                     output={ batch=2 feature=3 spatial=[0,1] }";
    let cases = [
        ("bf16", [2, 9, 9, 24], [3, 3, 24, 40], "size=3 pad_low=1 pad_high=1", &*forward),
        ("f32", [2, 13, 13, 16], [3, 3, 16, 24], "size=3 stride=2 pad_low=1 pad_high=1", &forward),
        ("bf16", [2, 12, 12, 3], [5, 5, 3, 32], "size=5 stride=2 pad_low=1 pad_high=1", &forward),
        (
            "bf16",
            [2, 9, 9, 16],
            [3, 3, 8, 32],
            "size=3 pad_low=1 pad_high=1 window_dilation=2",
            &grouped,
        ),
        (
            "f16",
            [2, 6, 6, 16],
            [3, 3, 24, 16],
            "size=3 pad_low=1 pad_high=1 base_dilation=2 reversed=true",
            &backward,
        ),
        ("bf16", [5, 7, 7, 16], [5, 7, 7, 24], "size=7 pad_low=1 pad_high=1", of_filter),
        ("bf16", [5, 7, 7, 3], [5, 7, 7, 16], "size=7 pad_low=1 pad_high=1", of_filter),
    ];
    let programs = cases.map(|(dtype, input, filter, window, axes)| {
        let axis = format!("{{ {window} }}");
        format!(
            "%x = parameter {dtype}{input:?}  %w = parameter {dtype}{filter:?}
             %y = convolution(%x, %w) with={{ window=[{axis},{axis}] {axes} dtype={dtype} }}
             return(%y)"
        )
    });
    programs.into()
}

/// A product and the moments of its columns, whose mean dwarfs their spread.
pub fn normalised_product() -> String {
    "%a = parameter bf16[2100,16]  %b = parameter bf16[16,72]  %zero = constant f32[]{0}
     %c = dot(%a, %b) with={ lhs_contract=[1] rhs_contract=[0] dtype=f32 }
     %lift = constant f32[]{10000}  %lifts = broadcast(%lift) shape=[2100,72]  %x = add(%c, %lifts)
     %count = constant f32[]{2100}  %counts = broadcast(%count) shape=[72]
     %sum = reduce(%x, %zero) axes=[0] combiner=add:f32  %mean = divide(%sum, %counts)
     %means = broadcast(%mean) shape=[2100,72] axes=[1]
     %deviation = subtract(%x, %means)  %square = multiply(%deviation, %deviation)
     %spread = reduce(%square, %zero) axes=[0] combiner=add:f32
     return(%x, %mean, %spread)"
        .into()
}

/// Causal attention and its gradients, as a framework's differentiation writes them.
pub fn attention(dtype: &str, [queries, keys, width]: [usize; 3]) -> String {
    let (near, far, square) = ([queries, 2, width], [keys, 2, width], [2, queries, keys]);
    let spread = format!("shape={square:?} axes=[0,1]");
    let scores = "lhs_batch=[1] rhs_batch=[1] lhs_contract=[2] rhs_contract=[2] dtype=f32";
    let [by_row, by_column] = [2, 1]
        .map(|axis| format!("lhs_batch=[0] rhs_batch=[1] lhs_contract=[{axis}] rhs_contract=[0]"));
    format!(
        "%q = parameter {dtype}{near:?}  %k = parameter {dtype}{far:?}
         %v = parameter {dtype}{far:?}  %g = parameter {dtype}{near:?}
         %zero = constant f32[]{{0}}  %zeros = broadcast(%zero) shape={square:?}
         %low = constant f32[]{{-1e30}}  %lows = broadcast(%low) shape={square:?}
         %row = iota() ty=i32{square:?} axis=1  %column = iota() ty=i32{square:?} axis=2
         %seen = compare(%row, %column) direction=ge
         %s = dot(%q, %k) with={{ {scores} }}  %x = select(%seen, %s, %lows)
         %peak = reduce(%x, %low) axes=[2] combiner=maximum:f32  %peaks = broadcast(%peak) {spread}
         %shifted = subtract(%x, %peaks)  %e = exp(%shifted)
         %sum = reduce(%e, %zero) axes=[2] combiner=add:f32  %sums = broadcast(%sum) {spread}
         %p = divide(%e, %sums)  %weights = convert(%p) dtype={dtype}
         %o = dot(%weights, %v) with={{ {by_row} dtype={dtype} }}
         %out = transpose(%o) permutation=[1,0,2]  %do = multiply(%g, %out)
         %dv = dot(%weights, %do) with={{ {by_column} dtype={dtype} }}
         %dp = dot(%do, %v) with={{ {scores} }}  %both = multiply(%dp, %p)
         %mean = reduce(%both, %zero) axes=[2] combiner=add:f32  %means = broadcast(%mean) {spread}
         %centred = subtract(%dp, %means)  %dx = multiply(%centred, %p)  %ds = select(%seen, %dx, %zeros)
         %wide_k = convert(%k) dtype=f32  %wide_q = convert(%q) dtype=f32
         %dq = dot(%ds, %wide_k) with={{ {by_row} dtype=f32 }}
         %dk = dot(%ds, %wide_q) with={{ {by_column} dtype=f32 }}
         return(%out, %dq, %dk, %dv)"
    )
}

pub fn attentions() -> Vec<String> {
    vec![
        attention("bf16", [128, 192, 64]),
        attention("f16", [75, 67, 24]),
        attention("f32", [70, 80, 16]),
    ]
}

/// A gated recurrent cell with two products, which stacks its states.
pub fn recurrence(dtype: &str, [rows, units]: [usize; 2]) -> String {
    let (state, twice) = (format!("{dtype}[{rows},{units}]"), 2 * units);
    let stack = format!("{dtype}[5,{rows},{units}]");
    let parameters = format!(
        "%h = parameter {state}  %ys = parameter {stack}  %xs = parameter {stack}
         %w = parameter {dtype}[{units},{twice}]  %v = parameter {dtype}[{units},{twice}]"
    );
    let half = |first| format!("ranges=[0:{rows}:1,{first}:{}:1]", first + units);
    let (early, late) = (half(0), half(units));
    format!(
        "{parameters}  %zero = constant i32[]{{0}}
         %0, %0.1, %0.2 = while(%zero, %h, %ys, %xs, %w, %v) condition={{
           %i = parameter i32[]  {parameters}
           %trips = constant i32[]{{5}}  %more = compare(%i, %trips) direction=lt  return(%more)
         }} body={{
           %i = parameter i32[]  {parameters}
           %zero = constant i32[]{{0}}  %one = constant i32[]{{1}}  %next = add(%i, %one)
           %slab = dynamic_slice(%xs, %i, %zero, %zero) shape=[1,{rows},{units}]
           %x = reshape(%slab) shape=[{rows},{units}]
           %z = dot(%h, %w) with={{ lhs_contract=[1] rhs_contract=[0] dtype={dtype} }}
           %a = slice(%z) {early}  %b = slice(%z) {late}
           %gated = multiply(%a, %x)  %both = concatenate(%gated, %b) axis=1
           %back = dot(%both, %v) with={{ lhs_contract=[1] rhs_contract=[1] dtype={dtype} }}
           %small = constant {dtype}[]{{0.02}}  %smalls = broadcast(%small) shape=[{rows},{units}]
           %scaled = multiply(%back, %smalls)  %sum = add(%scaled, %h)  %new = tanh(%sum)
           %row = reshape(%new) shape=[1,{rows},{units}]
           %stacked = dynamic_update_slice(%ys, %row, %i, %zero, %zero)
           return(%next, %new, %stacked)
         }}
         return(%0.1, %0.2)"
    )
}

/// An epilogue whose every op rounds to 16 bits.
pub fn activation(dtype: &str) -> String {
    format!(
        "%a = parameter {dtype}[64,32]  %b = parameter {dtype}[32,64]  %shift = parameter {dtype}[64,64]
         %c = dot(%a, %b) with={{ lhs_contract=[1] rhs_contract=[0] dtype={dtype} }}
         %x = subtract(%c, %shift)  %minus = negate(%x)  %tail = erfc(%minus)  %y = multiply(%x, %tail)
         %e = exp(%minus)  %top = maximum(%e, %tail)  %ratio = divide(%shift, %top)
         return(%y, %ratio)"
    )
}

/// The largest few of long rows that are full of ties.
pub fn selection() -> String {
    "%x = parameter f32[2,1100]  %scale = constant f32[]{200}  %scales = broadcast(%scale) shape=[2,1100]
     %scaled = multiply(%x, %scales)  %keys = floor(%scaled)
     %top, %top.1 = top_k(%keys) k=4
     return(%top, %top.1)"
        .into()
}
