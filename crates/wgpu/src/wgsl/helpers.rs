//! WGSL functions for the instructions that have no dependable builtin.

/// They look at bits where a driver's fast maths could otherwise assume that there is no NaN.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, strum::IntoStaticStr)]
#[strum(serialize_all = "snake_case")]
pub enum Helper {
    /// The identity, in a form that a driver cannot see through.
    Hide32,
    Hide64,
    IsNan32,
    IsNan64,
    Max32,
    Max64,
    Min32,
    Min64,
    FmaThroughF64,
    FmaByHalves,
    FromF16,
    ToF16,
    ToBf16,
}

impl Helper {
    pub fn name(self) -> &'static str {
        self.into()
    }

    /// The helpers that this one calls.
    pub fn needs(self) -> &'static [Helper] {
        match self {
            Self::Max32 | Self::Min32 | Self::ToBf16 => &[Self::IsNan32],
            Self::Max64 | Self::Min64 => &[Self::IsNan64],
            Self::FmaByHalves => &[Self::Hide64],
            _ => &[],
        }
    }

    pub fn source(self) -> String {
        let definition = match self {
            Self::Hide32 => {
                "(a: f32) -> f32 { return bitcast<f32>(bitcast<u32>(a) | launch[0].y); }"
            }
            Self::Hide64 => {
                "(a: f64) -> f64 { return bitcast<f64>(bitcast<u64>(a) | u64(launch[0].y)); }"
            }
            Self::IsNan32 => {
                "(a: f32) -> bool { return (bitcast<u32>(a) & 0x7fffffffu) > 0x7f800000u; }"
            }
            Self::IsNan64 => {
                "(a: f64) -> bool { return (bitcast<u64>(a) << 1u) > 0xffe0000000000000lu; }"
            }
            Self::Max32 => &extremum(32, '>', '&'),
            Self::Max64 => &extremum(64, '>', '&'),
            Self::Min32 => &extremum(32, '<', '|'),
            Self::Min64 => &extremum(64, '<', '|'),
            Self::FmaThroughF64 => {
                "(a: f32, b: f32, c: f32) -> f32 { return f32(f64(a) * f64(b) + f64(c)); }"
            }
            // The product and the sum each give their rounding error, which is added back.
            Self::FmaByHalves => {
                "(a: f64, b: f64, c: f64) -> f64 {
  let a1 = bitcast<f64>((bitcast<u64>(a) + 0x4000000lu) & 0xfffffffff8000000lu);
  let b1 = bitcast<f64>((bitcast<u64>(b) + 0x4000000lu) & 0xfffffffff8000000lu);
  let a0 = hide64(a - a1);
  let b0 = hide64(b - b1);
  let product = hide64(a * b);
  let lost = hide64(hide64(hide64(a1 * b1 - product) + a1 * b0) + a0 * b1) + a0 * b0;
  let sum = hide64(product + c);
  let part = hide64(sum - product);
  let error = hide64(hide64(hide64(product - hide64(sum - part)) + hide64(c - part)) + lost);
  let finite = (bitcast<u64>(error) << 1u) < 0xffe0000000000000lu;
  return select(sum, sum + error, finite & !(error == 0.0lf));
}"
            }
            Self::FromF16 => {
                "(a: u32) -> f32 {
  let size = a & 0x7fffu;
  let normal = (size << 13u) + select(0x38000000u, 0x70000000u, size >= 0x7c00u);
  let subnormal = bitcast<u32>(f32(size) * 0x1p-24f);
  return bitcast<f32>(select(normal, subnormal, size < 0x400u) | ((a & 0x8000u) << 16u));
}"
            }
            // `pack2x16float` may round either way, and is undefined on overflow.
            Self::ToF16 => {
                "(a: f32) -> u32 {
  let size = bitcast<u32>(a) & 0x7fffffffu;
  let normal = min((size - 0x38000000u + 0xfffu + ((size >> 13u) & 1u)) >> 13u, 0x7c00u);
  let subnormal = u32(round(bitcast<f32>(min(size, 0x38800000u)) * 0x1p24f));
  let number = select(normal, subnormal, size < 0x38800000u);
  return select(number, 0x7e00u, size > 0x7f800000u) | ((bitcast<u32>(a) >> 16u) & 0x8000u);
}"
            }
            Self::ToBf16 => {
                "(a: f32) -> u32 {
  let bits = bitcast<u32>(a);
  return select(bits + 0x7fffu + ((bits >> 16u) & 1u), bits | 0x400000u, is_nan32(a)) >> 16u;
}"
            }
        };
        format!("fn {}{definition}\n", self.name())
    }
}

/// Equal operands may be zeros of both signs, so their bits are merged with `tie`.
fn extremum(bits: u32, wins: char, tie: char) -> String {
    format!(
        "(a: f{bits}, b: f{bits}) -> f{bits} {{
  let x = bitcast<u{bits}>(a);
  let y = bitcast<u{bits}>(b);
  let ordered = select(select(y, x, (a {wins} b)), x {tie} y, a == b);
  return bitcast<f{bits}>(select(select(ordered, y, is_nan{bits}(b)), x, is_nan{bits}(a)));
}}"
    )
}
