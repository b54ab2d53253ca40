//! Composites at the sizes where their algorithms change.

use millstream_testing::Case;

use crate::{DEVICES, check_on};

/// The program of `body`, which defines `%a` and may define `%b` and `%c`.
fn case(body: &str) -> Case {
    let defined = ["%a", "%b", "%c"].into_iter().filter(|name| body.contains(name));
    let outputs = defined.collect::<Vec<_>>().join(", ");
    format!("mill 1 program \"composite\" {{ {body} return({outputs}) }}").parse().unwrap()
}

fn check(body: &str) {
    check_on(&DEVICES[..2], body, &case(body));
}

/// Defines `%m`: random matrices with `diagonal` added to their diagonals.
fn dominant(dtype: &str, shape: &str, diagonal: usize) -> String {
    format!(
        "%0 = parameter {dtype}[{shape}]
        %1 = iota() ty=i32[{shape}] axis=1  %2 = iota() ty=i32[{shape}] axis=2
        %3 = compare(%1, %2) direction=eq  %4 = convert(%3) dtype={dtype}
        %5 = constant i32[{shape}]{{{diagonal}}}  %6 = convert(%5) dtype={dtype}
        %7 = multiply(%4, %6)  %m = add(%0, %7)"
    )
}

#[test]
fn sorts_and_selections() {
    for (dtype, shape) in [("f32", "3,300"), ("i64", "1,5000"), ("bf16", "700,33")] {
        check(&format!(
            "%x = parameter {dtype}[{shape}]  %y = parameter u8[{shape}]
            %a, %b = sort(%x, %y) axis=1 comparator={{
                %0 = parameter {dtype}[]  %1 = parameter {dtype}[]  %2 = parameter u8[]  %3 = parameter u8[]
                %4 = compare(%1, %0) direction=lt  return(%4)
            }}"
        ));
        for k in [1, 21] {
            check(&format!("%x = parameter {dtype}[{shape}]  %a, %b = top_k(%x) k={k}"));
        }
    }
}

#[test]
fn transforms() {
    for (input, kind, lengths) in [
        ("c64[3,1024]", "forward", "1024"),
        ("c128[2,262]", "inverse", "262"),
        ("f32[2,45,70]", "real_forward", "45,70"),
        ("c128[6,5,18]", "real_inverse", "6,5,34"),
        ("f32[40,16]", "real_forward", "16"),
        ("f64[2,135]", "real_forward", "135"),
        ("c64[2,66]", "real_inverse", "131"),
        ("c64[3,4,2]", "real_inverse", "4,2"),
        ("c64[2,513]", "real_inverse", "1024"),
        ("c128[5,9]", "real_inverse", "5,17"),
        ("f32[2,3,260]", "real_forward", "3,260"),
        ("f64[1,262]", "real_forward", "262"),
    ] {
        check(&format!("%x = parameter {input}  %a = fft(%x) kind={kind} lengths=[{lengths}]"));
    }
}

#[test]
fn factorisations_of_large_and_of_many_small_matrices() {
    for (dtype, shape) in [("f32", "2,70,70"), ("c64", "19,3,3")] {
        let matrix = dominant(dtype, shape, 200);
        check(&format!("{matrix} %a = cholesky(%m) lower=false"));
        check(&format!(
            "{matrix} %x = parameter {dtype}[{shape}]
            %a = triangular_solve(%m, %x) left=false lower=true conjugate=true"
        ));
    }
    for (dtype, shape) in [("f64", "1,140,70"), ("c128", "2,34,50"), ("f64", "19,4,3")] {
        check(&format!("%x = parameter {dtype}[{shape}]  %a, %b, %c = lu(%x)"));
        let product = if dtype == "f64" { "%c = householder_product(%a, %b)" } else { "" };
        check(&format!("%x = parameter {dtype}[{shape}]  %a, %b = qr(%x) {product}"));
    }
}

#[test]
#[cfg(feature = "libraries")]
fn small_matrices_of_each_padded_width() {
    let sizes = [(1, 1), (1, 3), (2, 7), (1, 16), (70, 17), (2, 32), (1, 37), (2, 64)];
    for ((batch, size), dtype) in sizes.into_iter().zip(["f32", "f64"].into_iter().cycle()) {
        let shape = format!("{batch},{size},{size}");
        let check = |op: &str| {
            let body = format!("{} {op}", dominant(dtype, &shape, 900));
            check_on(&DEVICES[..1], &body, &case(&body));
        };
        check("%a = cholesky(%m) lower=false");
        check("%a, %b, %c = lu(%0)");
        for (bits, sides) in (0..16).zip([1, 3, 8, 16, 37].into_iter().cycle()) {
            let [left, lower, transpose, unit] = [1, 2, 4, 8].map(|bit| bits & bit != 0);
            let [rows, columns] = if left { [size, sides] } else { [sides, size] };
            check(&format!(
                "%x = parameter {dtype}[{batch},{rows},{columns}]
                %s = constant {dtype}[{shape}]{{0.001}}  %t = multiply(%m, %s)
                %a = triangular_solve(%t, %x) left={left} lower={lower}
                    unit_diagonal={unit} transpose={transpose}"
            ));
        }
    }
}

#[test]
fn matrices_that_a_gpu_keeps_on_the_chip() {
    for shape in ["11,13,13", "1,150,150"] {
        let matrix = dominant("f32", shape, 400);
        for op in [
            "%a = cholesky(%m) lower=true".into(),
            format!(
                "%x = parameter f32[{shape}]  %a = triangular_solve(%m, %x) left=true lower=false"
            ),
            "%a, %b, %c = lu(%m)".into(),
        ] {
            check_on(&DEVICES[2..], &op, &case(&format!("{matrix} {op}")));
        }
    }
}

#[test]
fn triangular_solves_of_one_vector() {
    for (sides, options) in [
        ("60,1", "left=true lower=true"),
        ("60,1", "left=true lower=false transpose=true"),
        ("1,60", "left=false lower=true"),
        ("1,60", "left=false lower=true transpose=true"),
    ] {
        let matrix = dominant("f32", "2,60,60", 200);
        let solve =
            format!("%x = parameter f32[2,{sides}]  %a = triangular_solve(%m, %x) {options}");
        check_on(&DEVICES, options, &case(&format!("{matrix} {solve}")));
    }
}

#[test]
#[cfg(feature = "libraries")]
fn matrices_that_threads_share() {
    let matrix = dominant("c64", "1,290,290", 900);
    for op in ["%a = cholesky(%m) lower=true", "%a, %b, %c = lu(%m)", "%a, %b = qr(%m)"] {
        check_on(&DEVICES[..1], op, &case(&format!("{matrix} {op}")));
    }
}
