// Packing on a GPU, with cuda_kernel.h.
#pragma once

#include "devices/driver.h"

namespace kvxferd {

// The kernel in one device's context. It is loaded at its first use, and goes with the context.
class CudaModule {
 public:
  CudaModule(Driver& driver, const Library& library) : driver_(driver), library_(library) {}

  std::unique_ptr<Packing> open_packing(Stream stream, uint32_t checksums);

 private:
  void* load();

  Driver& driver_;
  const Library& library_;
  std::mutex mutex_;
  void* function_ = nullptr;
};

}  // namespace kvxferd
