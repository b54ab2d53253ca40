//! The fields that are read of XLA's `hlo.proto` and `xla_data.proto`. Others are skipped.

use prost::Message;

#[derive(Clone, PartialEq, Message)]
pub struct Module {
    #[prost(string, tag = 1)]
    pub name: String,
    #[prost(message, repeated, tag = 3)]
    pub computations: Vec<Computation>,
    #[prost(int64, tag = 6)]
    pub entry: i64,
    #[prost(message, required, tag = 8)]
    pub aliases: Aliases,
}

#[derive(Clone, PartialEq, Message)]
pub struct Aliases {
    #[prost(message, repeated, tag = 1)]
    pub entries: Vec<Alias>,
}

#[derive(Clone, PartialEq, Message)]
pub struct Alias {
    #[prost(int64, repeated, tag = 1)]
    pub output_path: Vec<i64>,
    #[prost(int64, tag = 2)]
    pub parameter: i64,
    #[prost(int64, repeated, tag = 3)]
    pub parameter_path: Vec<i64>,
}

#[derive(Clone, PartialEq, Message)]
pub struct Computation {
    #[prost(message, repeated, tag = 2)]
    pub instructions: Vec<Instruction>,
    #[prost(int64, tag = 5)]
    pub id: i64,
    #[prost(int64, tag = 6)]
    pub root: i64,
}

#[derive(Clone, PartialEq, Message)]
pub struct Instruction {
    #[prost(string, tag = 1)]
    pub name: String,
    #[prost(string, tag = 2)]
    pub opcode: String,
    #[prost(message, required, tag = 3)]
    pub shape: Shape,
    #[prost(message, required, tag = 7)]
    pub metadata: Metadata,
    #[prost(message, optional, tag = 8)]
    pub literal: Option<Box<Literal>>,
    #[prost(int64, tag = 9)]
    pub parameter: i64,
    #[prost(int64, tag = 13)]
    pub tuple_index: i64,
    #[prost(int64, repeated, tag = 14)]
    pub dimensions: Vec<i64>,
    #[prost(message, required, tag = 15)]
    pub window: Window,
    #[prost(message, required, tag = 16)]
    pub convolution_axes: ConvolutionAxes,
    #[prost(message, repeated, tag = 17)]
    pub slices: Vec<Slice>,
    #[prost(uint32, tag = 18)]
    pub exponent_bits: u32,
    #[prost(uint32, tag = 19)]
    pub mantissa_bits: u32,
    #[prost(message, required, tag = 21)]
    pub padding: Padding,
    #[prost(int32, tag = 23)]
    pub distribution: i32,
    #[prost(float, tag = 24)]
    pub epsilon: f32,
    #[prost(int64, tag = 25)]
    pub feature_axis: i64,
    #[prost(string, tag = 28)]
    pub target: String,
    #[prost(message, required, tag = 30)]
    pub dot_axes: DotAxes,
    #[prost(int32, tag = 31)]
    pub fft_kind: i32,
    #[prost(int64, repeated, tag = 32)]
    pub fft_lengths: Vec<i64>,
    #[prost(message, required, tag = 33)]
    pub gather_axes: IndexingAxes,
    #[prost(int64, repeated, tag = 34)]
    pub slice_sizes: Vec<i64>,
    #[prost(int64, tag = 35)]
    pub id: i64,
    #[prost(int64, repeated, tag = 36)]
    pub operands: Vec<i64>,
    #[prost(int64, repeated, tag = 38)]
    pub callees: Vec<i64>,
    #[prost(bytes, tag = 43)]
    pub config: Vec<u8>,
    #[prost(message, required, tag = 48)]
    pub scatter_axes: IndexingAxes,
    #[prost(int64, tag = 50)]
    pub feature_groups: i64,
    #[prost(message, required, tag = 51)]
    pub precisions: Precisions,
    #[prost(int64, tag = 58)]
    pub batch_groups: i64,
    #[prost(message, required, tag = 59)]
    pub solve: SolveOptions,
    #[prost(message, required, tag = 62)]
    pub cholesky: CholeskyOptions,
    #[prost(string, tag = 63)]
    pub direction: String,
    #[prost(bool, tag = 69)]
    pub unique_indices: bool,
    #[prost(int32, tag = 70)]
    pub random_algorithm: i32,
    #[prost(string, tag = 72)]
    pub comparison_type: String,
    #[prost(int64, tag = 81)]
    pub k: i64,
    #[prost(bool, tag = 85)]
    pub largest: bool,
    #[prost(string, tag = 102)]
    pub comparison_order: String,
}

#[derive(Clone, PartialEq, Message)]
pub struct Shape {
    #[prost(int32, tag = 2)]
    pub element_type: i32,
    #[prost(int64, repeated, tag = 3)]
    pub dimensions: Vec<i64>,
    #[prost(message, repeated, tag = 4)]
    pub elements: Vec<Shape>,
    #[prost(message, required, tag = 5)]
    pub layout: Layout,
    #[prost(bool, repeated, tag = 6)]
    pub is_dynamic: Vec<bool>,
}

#[derive(Clone, PartialEq, Message)]
pub struct Layout {
    #[prost(int64, repeated, tag = 1)]
    pub minor_to_major: Vec<i64>,
}

#[derive(Clone, PartialEq, Message)]
pub struct Metadata {
    #[prost(string, tag = 2)]
    pub op_name: String,
    #[prost(string, tag = 3)]
    pub source_file: String,
    #[prost(uint32, tag = 4)]
    pub source_line: u32,
}

#[derive(Clone, PartialEq, Message)]
pub struct Window {
    #[prost(message, repeated, tag = 1)]
    pub axes: Vec<WindowAxis>,
}

#[derive(Clone, PartialEq, Message)]
pub struct WindowAxis {
    #[prost(int64, tag = 1)]
    pub size: i64,
    #[prost(int64, tag = 2)]
    pub stride: i64,
    #[prost(int64, tag = 3)]
    pub pad_low: i64,
    #[prost(int64, tag = 4)]
    pub pad_high: i64,
    #[prost(int64, tag = 5)]
    pub window_dilation: i64,
    #[prost(int64, tag = 6)]
    pub base_dilation: i64,
    #[prost(bool, tag = 7)]
    pub reversed: bool,
}

#[derive(Clone, PartialEq, Message)]
pub struct ConvolutionAxes {
    #[prost(int64, tag = 3)]
    pub filter_input_feature: i64,
    #[prost(int64, tag = 4)]
    pub filter_output_feature: i64,
    #[prost(int64, repeated, tag = 6)]
    pub filter_spatial: Vec<i64>,
    #[prost(int64, tag = 7)]
    pub input_batch: i64,
    #[prost(int64, tag = 8)]
    pub input_feature: i64,
    #[prost(int64, tag = 9)]
    pub output_batch: i64,
    #[prost(int64, tag = 10)]
    pub output_feature: i64,
    #[prost(int64, repeated, tag = 11)]
    pub input_spatial: Vec<i64>,
    #[prost(int64, repeated, tag = 12)]
    pub output_spatial: Vec<i64>,
}

#[derive(Clone, PartialEq, Message)]
pub struct Slice {
    #[prost(int64, tag = 1)]
    pub start: i64,
    #[prost(int64, tag = 2)]
    pub limit: i64,
    #[prost(int64, tag = 3)]
    pub stride: i64,
}

#[derive(Clone, PartialEq, Message)]
pub struct Padding {
    #[prost(message, repeated, tag = 1)]
    pub axes: Vec<PadAxis>,
}

#[derive(Clone, PartialEq, Message)]
pub struct PadAxis {
    #[prost(int64, tag = 1)]
    pub low: i64,
    #[prost(int64, tag = 2)]
    pub high: i64,
    #[prost(int64, tag = 3)]
    pub interior: i64,
}

#[derive(Clone, PartialEq, Message)]
pub struct DotAxes {
    #[prost(int64, repeated, tag = 1)]
    pub lhs_contract: Vec<i64>,
    #[prost(int64, repeated, tag = 2)]
    pub rhs_contract: Vec<i64>,
    #[prost(int64, repeated, tag = 3)]
    pub lhs_batch: Vec<i64>,
    #[prost(int64, repeated, tag = 4)]
    pub rhs_batch: Vec<i64>,
}

/// The dimension numbers of gathers and of scatters have the same tags.
#[derive(Clone, PartialEq, Message)]
pub struct IndexingAxes {
    #[prost(int64, repeated, tag = 1)]
    pub window: Vec<i64>,
    #[prost(int64, repeated, tag = 2)]
    pub collapsed: Vec<i64>,
    #[prost(int64, repeated, tag = 3)]
    pub index_map: Vec<i64>,
    #[prost(int64, tag = 4)]
    pub index_vector: i64,
    #[prost(int64, repeated, tag = 5)]
    pub operand_batch: Vec<i64>,
    #[prost(int64, repeated, tag = 6)]
    pub indices_batch: Vec<i64>,
}

#[derive(Clone, PartialEq, Message)]
pub struct Precisions {
    #[prost(int32, repeated, tag = 1)]
    pub operands: Vec<i32>,
}

#[derive(Clone, PartialEq, Message)]
pub struct SolveOptions {
    #[prost(bool, tag = 1)]
    pub left: bool,
    #[prost(bool, tag = 2)]
    pub lower: bool,
    #[prost(bool, tag = 3)]
    pub unit_diagonal: bool,
    #[prost(int32, tag = 4)]
    pub transpose: i32,
}

#[derive(Clone, PartialEq, Message)]
pub struct CholeskyOptions {
    #[prost(bool, tag = 1)]
    pub lower: bool,
}

/// Each element type has its own field. Those of 16 bits or fewer hold little-endian bytes.
#[derive(Clone, PartialEq, Message)]
pub struct Literal {
    #[prost(message, required, tag = 1)]
    pub shape: Shape,
    #[prost(bool, repeated, tag = 2)]
    pub bools: Vec<bool>,
    #[prost(bytes, tag = 3)]
    pub u8s: Vec<u8>,
    #[prost(int32, repeated, tag = 4)]
    pub i32s: Vec<i32>,
    #[prost(int64, repeated, tag = 5)]
    pub i64s: Vec<i64>,
    #[prost(uint32, repeated, tag = 6)]
    pub u32s: Vec<u32>,
    #[prost(uint64, repeated, tag = 7)]
    pub u64s: Vec<u64>,
    #[prost(float, repeated, tag = 8)]
    pub f32s: Vec<f32>,
    #[prost(double, repeated, tag = 9)]
    pub f64s: Vec<f64>,
    #[prost(message, repeated, tag = 10)]
    pub elements: Vec<Literal>,
    #[prost(bytes, tag = 11)]
    pub f16s: Vec<u8>,
    #[prost(float, repeated, tag = 12)]
    pub c64s: Vec<f32>,
    #[prost(bytes, tag = 13)]
    pub bf16s: Vec<u8>,
    #[prost(bytes, tag = 15)]
    pub i8s: Vec<u8>,
    #[prost(bytes, tag = 16)]
    pub u16s: Vec<u8>,
    #[prost(bytes, tag = 17)]
    pub i16s: Vec<u8>,
    #[prost(double, repeated, tag = 18)]
    pub c128s: Vec<f64>,
    #[prost(bytes, tag = 19)]
    pub f8e5m2s: Vec<u8>,
    #[prost(bytes, tag = 20)]
    pub f8e4m3fns: Vec<u8>,
    #[prost(bytes, tag = 21)]
    pub i4s: Vec<u8>,
    #[prost(bytes, tag = 22)]
    pub u4s: Vec<u8>,
    #[prost(bytes, tag = 23)]
    pub f8e4m3b11fnuzs: Vec<u8>,
    #[prost(bytes, tag = 24)]
    pub f8e5m2fnuzs: Vec<u8>,
    #[prost(bytes, tag = 25)]
    pub f8e4m3fnuzs: Vec<u8>,
    #[prost(bytes, tag = 26)]
    pub i2s: Vec<u8>,
    #[prost(bytes, tag = 27)]
    pub u2s: Vec<u8>,
    #[prost(bytes, tag = 32)]
    pub f4e2m1fns: Vec<u8>,
}
