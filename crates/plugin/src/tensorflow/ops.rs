//! Which of TensorFlow's ops run on the device. TensorFlow places all others on its CPU.
//!
//! An op is listed only if XLA's lowering, with what `lowering` and `guard` add, means what the CPU
//! kernel does. The differential tests compare the two for each.

use std::sync::LazyLock;

use rustc_hash::FxHashMap;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Support {
    /// Compiled, alone or in a cluster.
    Compiled,
    /// Compiled in a cluster. Alone it only passes tensors along, and TensorFlow's kernel does that.
    Plumbing,
    /// Compiled in a cluster that holds the whole life of its list, and run on the host otherwise.
    List,
    /// Always run on the host, but it needs a kernel here to be with its variable or list.
    Host,
}

const ELEMENTWISE: &str = "
    Abs Acos Acosh Add AddN AddV2 Angle Asin Asinh Atan Atan2 Atanh BiasAdd BiasAddV1 BitwiseAnd
    BitwiseOr BitwiseXor Cast Ceil Complex ComplexAbs Conj Cos Cosh Div DivNoNan Elu
    EluGrad Equal Erf Erfc Exp Expm1 Floor FloorDiv FloorMod Greater GreaterEqual Imag Inv Invert
    IsFinite IsInf IsNan LeakyRelu LeakyReluGrad Less LessEqual Log Log1p LogicalAnd LogicalNot
    LogicalOr Maximum Minimum Mod Mul MulNoNan Neg NotEqual OnesLike Pow Real RealDiv Reciprocal
    ReciprocalGrad Relu Relu6 Relu6Grad ReluGrad Rint Round Rsqrt RsqrtGrad Select SelectV2 Selu
    SeluGrad Sigmoid SigmoidGrad Sign Sin Sinh Softplus SoftplusGrad Softsign SoftsignGrad Sqrt
    SqrtGrad Square SquaredDifference Sub Tan Tanh TanhGrad TruncateDiv TruncateMod Xdivy Xlog1py
    Xlogy ZerosLike";

const REDUCTIONS: &str = "
    All Any ArgMax ArgMin BiasAddGrad Cumprod Cumsum L2Loss LogSoftmax Max Mean Min Prod Softmax
    SoftmaxCrossEntropyWithLogits SparseSoftmaxCrossEntropyWithLogits Sum TopKV2
    UnsortedSegmentMax UnsortedSegmentMin UnsortedSegmentProd UnsortedSegmentSum";

const PRODUCTS_AND_WINDOWS: &str = "
    AvgPool AvgPool3D AvgPool3DGrad AvgPoolGrad BatchMatMul BatchMatMulV2 BatchMatMulV3 Conv2D
    Conv2DBackpropFilter Conv2DBackpropInput Conv3D Conv3DBackpropFilterV2 Conv3DBackpropInputV2
    DepthwiseConv2dNative DepthwiseConv2dNativeBackpropFilter DepthwiseConv2dNativeBackpropInput
    Einsum FFT FFT2D FFT3D FusedBatchNorm FusedBatchNormGrad FusedBatchNormGradV2
    FusedBatchNormGradV3 FusedBatchNormV2 FusedBatchNormV3 IFFT IFFT2D IFFT3D IRFFT IRFFT2D MatMul
    MaxPool MaxPool3D MaxPoolGrad MaxPoolV2 RFFT RFFT2D";

const MOVEMENT: &str = "
    BatchToSpaceND Bitcast BroadcastTo ConcatV2 ConjugateTranspose DepthToSpace DynamicStitch Fill
    Gather GatherNd GatherV2 MatrixBandPart MirrorPad OneHot Pack Pad PadV2 Range Reverse ReverseV2
    ScatterNd Slice Snapshot SpaceToBatchND SpaceToDepth Split SplitV StridedSlice StridedSliceGrad
    TensorScatterAdd TensorScatterMax TensorScatterMin TensorScatterSub TensorScatterUpdate Tile
    Transpose Unpack";

const RANDOM: &str = "StatelessRandomGetKeyCounter StatelessRandomUniformV2";

const UPDATES: &str = "
    AssignAddVariableOp AssignSubVariableOp ResourceApplyAdadelta ResourceApplyAdagrad
    ResourceApplyAdagradV2 ResourceApplyAdam ResourceApplyAdaMax ResourceApplyCenteredRMSProp
    ResourceApplyGradientDescent ResourceApplyKerasMomentum ResourceApplyMomentum
    ResourceApplyRMSProp ResourceGather ResourceScatterAdd ResourceScatterMax ResourceScatterMin
    ResourceScatterMul ResourceScatterNdAdd ResourceScatterNdUpdate ResourceScatterSub
    ResourceScatterUpdate ResourceStridedSliceAssign";

const PLUMBING: &str = "
    AssignVariableOp BroadcastArgs BroadcastGradientArgs ConcatOffset Const EnsureShape ExpandDims
    Identity IdentityN InvertPermutation NoOp PreventGradient Rank ReadVariableOp Reshape Shape
    ShapeN Size Squeeze StopGradient VariableShape";

const LISTS: &str = "
    EmptyTensorList TensorListElementShape TensorListFromTensor TensorListGetItem TensorListLength
    TensorListPopBack TensorListPushBack TensorListReserve TensorListSetItem TensorListStack";

/// How the names of all other ops on variables and lists begin.
const HOST_PREFIXES: &str = "
    ResourceApply ResourceCountUpTo ResourceGather ResourceScatter ResourceSparseApply Rng
    StatefulRandom StatefulStandardNormal StatefulTruncatedNormal StatefulUniform TensorList";

pub fn support(op: &str) -> Option<Support> {
    static LISTED: LazyLock<FxHashMap<&str, Support>> = LazyLock::new(|| {
        let compiled = [ELEMENTWISE, REDUCTIONS, PRODUCTS_AND_WINDOWS, MOVEMENT, RANDOM, UPDATES];
        let others = [(PLUMBING, Support::Plumbing), (LISTS, Support::List)];
        let lists = compiled.into_iter().map(|names| (names, Support::Compiled)).chain(others);
        lists.flat_map(|(names, how)| names.split_whitespace().map(move |op| (op, how))).collect()
    });
    let is_host = || HOST_PREFIXES.split_whitespace().any(|prefix| op.starts_with(prefix));
    LISTED.get(op).copied().or_else(|| is_host().then_some(Support::Host))
}

/// How many of an op's results mean something. The others are placeholders of any shape.
pub fn meaningful_results(op: &str) -> usize {
    if op.starts_with("FusedBatchNormGrad") { 3 } else { usize::MAX }
}

/// Whether the shapes of an op's results depend on the values of its inputs, and so tend to change.
pub fn has_varying_shape(op: &str) -> bool {
    const PARTS: [&str; 7] = [
        "DynamicPartition",
        "ListDiff",
        "NonMaxSuppression",
        "Ragged",
        "SetOperation",
        "Unique",
        "Where",
    ];
    PARTS.iter().any(|part| op.contains(part))
}
