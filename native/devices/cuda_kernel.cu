// The kernel's entry. `make kernel` compiles this into cuda_kernel_ptx.inc, and the driver compiles
// that for its GPU. So installing kvxferd takes no CUDA toolkit.
#include "cuda_kernel.h"

using namespace kvxferd::cuda_kernel;

struct DeviceBlock {
  u32 index() const { return blockIdx.x; }

  template <typename Body>
  void each_thread(Body body) const {
    body(threadIdx.x);
    __syncthreads();
  }

  template <typename T>
  T* at(u64 address, u32) const {
    return static_cast<T*>(__cvta_global_to_generic(address));
  }
};

extern "C" __global__ void __launch_bounds__(kThreads, 2)
    kvxferd_frame(const __grid_constant__ Launch launch) {
  __shared__ Shared shared;
  DeviceBlock block;
  run(block, launch, shared);
}
