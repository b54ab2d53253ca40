// Kernels for test_jax_cuda.py, as a library would write them.

#include <cuda_runtime.h>

#include <cstdint>
#include <cstring>

#include "xla/ffi/api/ffi.h"

namespace ffi = xla::ffi;

using Floats = ffi::Buffer<ffi::F32>;
using FloatsOut = ffi::ResultBuffer<ffi::F32>;
using Stream = ffi::PlatformStream<cudaStream_t>;

// It is slow to start, so that work which does not wait for it goes wrong.
__global__ void Affine(const float *x, float *y, size_t count, float by, float step) {
  for (long long start = clock64(); clock64() - start < 200000;) {
  }
  for (size_t i = threadIdx.x; i < count; i += blockDim.x) y[i] = by * x[i] + step * i;
}

static ffi::Error Scale(cudaStream_t stream, ffi::ScratchAllocator scratch, Floats x, float by,
                        FloatsOut y) {
  if (by == 0) return ffi::Error::InvalidArgument("nothing would be left");
  float *half = static_cast<float *>(scratch.Allocate(x.size_bytes()).value());
  Affine<<<1, 256, 0, stream>>>(x.typed_data(), half, x.element_count(), by / 2, 0);
  Affine<<<1, 256, 0, stream>>>(half, y->typed_data(), x.element_count(), 2, 0);
  return ffi::Error::Success();
}
XLA_FFI_DEFINE_HANDLER_SYMBOL(cuda_scale, Scale,
                              ffi::Ffi::Bind()
                                  .Ctx<Stream>()
                                  .Ctx<ffi::ScratchAllocator>()
                                  .Arg<Floats>()
                                  .Attr<float>("by")
                                  .Ret<Floats>());

// Adds to each element its place in memory. It counts on the result starting as the operand.
static ffi::Error Number(cudaStream_t stream, Floats x, FloatsOut y) {
  if (x.typed_data() != y->typed_data()) return ffi::Error::Internal("not aliased");
  Affine<<<1, 256, 0, stream>>>(y->typed_data(), y->typed_data(), x.element_count(), 1, 1);
  return ffi::Error::Success();
}
XLA_FFI_DEFINE_HANDLER_SYMBOL(cuda_number, Number,
                              ffi::Ffi::Bind().Ctx<Stream>().Arg<Floats>().Ret<Floats>());

// In the convention from before the FFI. It is told the number of elements.
extern "C" void cuda_negate(cudaStream_t stream, float **tensors, const char *opaque, size_t bytes) {
  uint64_t count = 0;
  std::memcpy(&count, opaque, bytes);
  Affine<<<1, 256, 0, stream>>>(tensors[0], tensors[1], count, -1, 0);
}
