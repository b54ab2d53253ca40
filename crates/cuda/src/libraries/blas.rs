//! Matrix products in cuBLASLt. Its matrices are column-major, so it is asked for the transposed
//! result: the right operand comes first.

use std::ffi::c_void;
use std::sync::Arc;

use cudarc::cublaslt::sys::{
    self, cublasComputeType_t as Compute, cublasLtMatmulDescAttributes_t as Setting,
    cublasLtMatmulPreferenceAttributes_t as Preference, cublasLtMatrixLayoutAttribute_t as Shape,
    cublasStatus_t as Status, cudaDataType_t as Element,
};
use millstream_graph::{DType, Precision};
use millstream_runtime::{Error, Result};

use super::matrices::{Factor, Product};
use super::{MOST_WORKSPACE, Owned, Routine, find, scratch_for, workspace_in};
use crate::driver::{Check, Stream, output};
use crate::memory::Address;

/// `CUBLAS_OP_T`.
const TRANSPOSED: i32 = 1;

impl Check for Status {
    fn check(self, action: &str) -> Result<()> {
        match self {
            Status::CUBLAS_STATUS_SUCCESS => Ok(()),
            status => Err(Error::Device(format!("cuBLASLt could not {action}: {status:?}"))),
        }
    }
}

pub struct Blas(Owned<sys::cublasLtContext, Status>);

type Layout = Owned<sys::cublasLtMatrixLayoutOpaque_t, Status>;

pub struct Matmul {
    blas: Arc<Blas>,
    operation: Owned<sys::cublasLtMatmulDescOpaque_t, Status>,
    /// Of the right operand, the left, and the result.
    layouts: [Layout; 3],
    choice: sys::cublasLtMatmulHeuristicResult_t,
    /// One, in the type that scales the result, with a zero imaginary part after it.
    one: Scale,
}

/// Room for a `cuDoubleComplex`, with its alignment.
#[repr(C, align(16))]
struct Scale([u64; 2]);

static ZERO: Scale = Scale([0; 2]);

/// Whether cuBLASLt can be loaded.
pub fn has_cublas() -> bool {
    find::preload(find::CUBLAS_LT);
    // SAFETY: loading the library runs only its own initialisers.
    unsafe { sys::is_culib_present() }
}

impl Blas {
    pub fn load() -> Option<Arc<Self>> {
        has_cublas().then_some(())?;
        // SAFETY: the library is loaded, and a context is current.
        let handle = output("start", |out| unsafe { sys::cublasLtCreate(out) });
        Some(Arc::new(Self(Owned::new(handle.ok()?, sys::cublasLtDestroy))))
    }

    pub fn plan(self: &Arc<Self>, product: &Product) -> Result<Matmul> {
        let Product { left, right, depth, batch, .. } = *product;
        let accumulator =
            if product.input == DType::I8 { DType::I32 } else { product.input.accumulator() };
        let (compute, one) = match (product.input, product.precision) {
            (DType::F32, Precision::Default) => {
                (Compute::CUBLAS_COMPUTE_32F_FAST_TF32, 1_f32.to_bits().into())
            }
            (DType::I8, _) => (Compute::CUBLAS_COMPUTE_32I, 1),
            (DType::F64 | DType::C128, _) => (Compute::CUBLAS_COMPUTE_64F, 1_f64.to_bits()),
            _ => (Compute::CUBLAS_COMPUTE_32F, 1_f32.to_bits().into()),
        };
        let scale = element(accumulator)?;
        // SAFETY: the library is loaded.
        let create = |out| unsafe { sys::cublasLtMatmulDescCreate(out, compute, scale) };
        let operation =
            Owned::new(output("describe a product", create)?, sys::cublasLtMatmulDescDestroy);
        for (setting, transposed) in [
            (Setting::CUBLASLT_MATMUL_DESC_TRANSA, right.along_depth),
            (Setting::CUBLASLT_MATMUL_DESC_TRANSB, !left.along_depth),
        ] {
            let value = if transposed { TRANSPOSED } else { 0 };
            set(sys::cublasLtMatmulDescSetAttribute, &operation, setting, value)?;
        }
        let result = Factor {
            width: left.width,
            along_depth: true,
            leading: right.width,
            batch_stride: left.width * right.width,
        };
        let layouts = [
            layout(product.input, right, depth, batch)?,
            layout(product.input, left, depth, batch)?,
            layout(product.output, result, right.width, batch)?,
        ];
        let choice = self.choose(&operation, &layouts)?;
        Ok(Matmul { blas: self.clone(), operation, layouts, choice, one: Scale([one, 0]) })
    }

    fn choose(
        &self,
        operation: &Owned<sys::cublasLtMatmulDescOpaque_t, Status>,
        layouts: &[Layout; 3],
    ) -> Result<sys::cublasLtMatmulHeuristicResult_t> {
        // SAFETY: the library is loaded.
        let create = |out| unsafe { sys::cublasLtMatmulPreferenceCreate(out) };
        let wishes = Owned::new(output("start", create)?, sys::cublasLtMatmulPreferenceDestroy);
        let setter = sys::cublasLtMatmulPreferenceSetAttribute;
        set(
            setter,
            &wishes,
            Preference::CUBLASLT_MATMUL_PREF_MAX_WORKSPACE_BYTES,
            MOST_WORKSPACE as u64,
        )?;
        // The other schemes round the parts of a split sum to the result's type.
        let scheme = sys::cublasLtReductionScheme_t::CUBLASLT_REDUCTION_SCHEME_COMPUTE_TYPE as u32;
        set(setter, &wishes, Preference::CUBLASLT_MATMUL_PREF_REDUCTION_SCHEME_MASK, scheme)?;
        for alignment in [
            Preference::CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_A_BYTES,
            Preference::CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_B_BYTES,
            Preference::CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_C_BYTES,
            Preference::CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_D_BYTES,
        ] {
            set(setter, &wishes, alignment, 16_u32)?;
        }
        let [a, b, c] = layouts.each_ref().map(Owned::raw);
        let (blas, operation, wishes) = (self.0.raw(), operation.raw(), wishes.raw());
        // SAFETY: the descriptors are alive, and the one result is valid when zeroed.
        unsafe {
            let mut best = std::mem::zeroed();
            let found = output("choose an algorithm", |count| {
                sys::cublasLtMatmulAlgoGetHeuristic(
                    blas, operation, a, b, c, c, wishes, 1, &mut best, count,
                )
            })?;
            (found > 0).then_some(best).ok_or(Error::Unsupported("this product in cuBLASLt".into()))
        }
    }
}

impl Routine for Matmul {
    fn scratch_bytes(&self) -> usize {
        scratch_for(self.choice.workspaceSize)
    }

    fn enqueue(&self, stream: &Stream, addresses: &[Address]) -> Result<()> {
        let [left, right, result] = [0, 1, 2].map(|i| addresses[i] as *mut c_void);
        let [a, b, c] = self.layouts.each_ref().map(Owned::raw);
        // SAFETY: the plan gave memory of the sizes described, and the scales are read at once.
        let status = unsafe {
            sys::cublasLtMatmul(
                self.blas.0.raw(),
                self.operation.raw(),
                self.one.0.as_ptr().cast(),
                right,
                a,
                left,
                b,
                ZERO.0.as_ptr().cast(),
                result,
                c,
                result,
                c,
                &self.choice.algo,
                workspace_in(addresses.get(3)) as *mut c_void,
                self.choice.workspaceSize,
                stream.raw().cast(),
            )
        };
        status.check("multiply")
    }
}

fn element(dtype: DType) -> Result<Element> {
    Ok(match dtype {
        DType::I8 => Element::CUDA_R_8I,
        DType::I32 => Element::CUDA_R_32I,
        DType::F8E4M3Fn => Element::CUDA_R_8F_E4M3,
        DType::F8E5M2 => Element::CUDA_R_8F_E5M2,
        DType::F16 => Element::CUDA_R_16F,
        DType::Bf16 => Element::CUDA_R_16BF,
        DType::F32 => Element::CUDA_R_32F,
        DType::F64 => Element::CUDA_R_64F,
        DType::C64 => Element::CUDA_C_32F,
        DType::C128 => Element::CUDA_C_64F,
        _ => return Err(Error::Unsupported(format!("{dtype} in cuBLASLt"))),
    })
}

fn layout(dtype: DType, factor: Factor, depth: usize, batch: usize) -> Result<Layout> {
    let [width, depth] = [factor.width as u64, depth as u64];
    let (rows, columns) = if factor.along_depth { (depth, width) } else { (width, depth) };
    let (element, leading) = (element(dtype)?, factor.leading as i64);
    // SAFETY: the library is loaded.
    let create =
        |out| unsafe { sys::cublasLtMatrixLayoutCreate(out, element, rows, columns, leading) };
    let layout = Owned::new(output("describe a matrix", create)?, sys::cublasLtMatrixLayoutDestroy);
    if batch > 1 {
        let too_many = |_| Error::Unsupported(format!("a batch of {batch} in cuBLASLt"));
        let (batch, stride) = (i32::try_from(batch).map_err(too_many)?, factor.batch_stride as i64);
        let setter = sys::cublasLtMatrixLayoutSetAttribute;
        set(setter, &layout, Shape::CUBLASLT_MATRIX_LAYOUT_BATCH_COUNT, batch)?;
        set(setter, &layout, Shape::CUBLASLT_MATRIX_LAYOUT_STRIDED_BATCH_OFFSET, stride)?;
    }
    Ok(layout)
}

fn set<D, A, V>(
    setter: unsafe fn(*mut D, A, *const c_void, usize) -> Status,
    descriptor: &Owned<D, Status>,
    attribute: A,
    value: V,
) -> Result<()> {
    // SAFETY: the descriptor is alive, and the library checks the value's size before copying it.
    unsafe { setter(descriptor.raw(), attribute, (&raw const value).cast(), size_of::<V>()) }
        .check("describe a product")
}
