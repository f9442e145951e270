// Finds a KV cache's bytes in an engine's own tensors, whatever their offsets and strides. Pure.
#pragma once

#include <vector>

#include "devices/device.h"
#include "kernels/copy.h"

namespace kvxferd {

struct Axis {
  uint64_t size;
  int64_t stride_bytes;
};

// One plane of one layer. A mapped cache would hold its elements in order from `offset` on.
struct Tensor {
  uint64_t offset;
  uintptr_t address;
  uint64_t item_bytes;
  std::vector<Axis> axes;  // the outermost first
};

class Tensors {
 public:
  // In the order of their offsets.
  explicit Tensors(const std::vector<Tensor>& tensors);

  // Appends the copies between the run and `host`. Throws if the run leaves the tensors.
  void locate(Run run, std::byte* host, std::vector<Copy>& out) const;

 private:
  // The same, with its contiguous elements joined into rows, and axes joined where they can be.
  struct Rows {
    uint64_t offset;
    uint64_t bytes;
    uintptr_t address;
    uint64_t row_bytes;
    std::vector<Axis> axes;  // the innermost first
  };

  const Rows& holding(uint64_t offset) const;
  void locate_row(uint64_t offset, uint64_t bytes, std::byte* host, std::vector<Copy>& out) const;
  static Copy first_copy(const Rows& rows, uint64_t at, uint64_t bytes_max);

  std::vector<Rows> tensors_;
};

}  // namespace kvxferd
