// Runs the CUDA kernel's own source on the host, for the native tests and for the test device.
#pragma once

#include <cstring>
#include <stdexcept>

#include "devices/cuda_kernel.h"

namespace kvxferd::cuda_kernel {

// `Memory` is called with an address and a size. It returns where those bytes are, or throws.
template <typename Memory>
struct HostBlock {
  u32 index() const { return number; }

  // In alternating order, so that a thread which relies on another within one call goes wrong.
  template <typename Body>
  void each_thread(Body body) {
    backwards = !backwards;
    for (u32 i = 0; i < kThreads; ++i) body(backwards ? kThreads - 1 - i : i);
  }

  template <typename T>
  T* at(u64 address, u32 count) {
    if (address % alignof(T) != 0) throw std::runtime_error("a misaligned access");
    return reinterpret_cast<T*>(memory(address, count * sizeof(T)));
  }

  Memory& memory;
  u32 number;
  bool backwards;
};

template <typename Memory>
void run_on_host(const Launch& launch, u32 blocks, Memory& memory) {
  while (blocks-- > 0) {
    Shared shared;
    std::memset(&shared, 0xA5, sizeof shared);
    HostBlock<Memory> block{memory, blocks, blocks % 2 == 1};
    run(block, launch, shared);
  }
}

}  // namespace kvxferd::cuda_kernel
