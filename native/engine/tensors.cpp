#include "engine/tensors.h"

#include <algorithm>
#include <stdexcept>

namespace kvxferd {

Tensors::Tensors(const std::vector<Tensor>& tensors) {
  for (const Tensor& tensor : tensors) {
    Rows rows{tensor.offset, tensor.item_bytes, tensor.address, tensor.item_bytes, {}};
    for (auto axis = tensor.axes.rbegin(); axis != tensor.axes.rend(); ++axis) {
      rows.bytes *= axis->size;
      if (axis->size == 1) continue;
      const uint64_t stride = axis->stride_bytes;
      if (rows.axes.empty() && stride == rows.row_bytes) {
        rows.row_bytes *= axis->size;
      } else if (!rows.axes.empty() &&
                 stride == rows.axes.back().size * rows.axes.back().stride_bytes) {
        rows.axes.back().size *= axis->size;
      } else {
        rows.axes.push_back(*axis);
      }
    }
    tensors_.push_back(std::move(rows));
  }
}

void Tensors::locate(Run run, std::byte* host, std::vector<Copy>& out) const {
  while (run.bytes > 0) {
    const auto next = std::ranges::upper_bound(tensors_, run.offset, {}, &Rows::offset);
    if (next == tensors_.begin() || run.offset - next[-1].offset >= next[-1].bytes) {
      throw std::out_of_range("the daemon asked for bytes outside the tensors");
    }
    const Rows& rows = next[-1];
    while (run.bytes > 0 && run.offset - rows.offset < rows.bytes) {
      out.push_back(first_copy(rows, run.offset - rows.offset, run.bytes));
      out.back().host = host;
      const uint64_t bytes = out.back().bytes * out.back().rows;
      host += bytes;
      run = {run.offset + bytes, run.bytes - bytes};
    }
  }
}

Copy Tensors::first_copy(const Rows& rows, uint64_t at, uint64_t bytes_max) {
  const uint64_t row = at / rows.row_bytes, skip = at % rows.row_bytes;
  Copy copy{nullptr, rows.address + skip, std::min(rows.row_bytes - skip, bytes_max), 1, 0};
  uint64_t outer = row;
  for (const Axis& axis : rows.axes) {
    copy.device += outer % axis.size * axis.stride_bytes;
    outer /= axis.size;
  }
  if (copy.bytes == rows.row_bytes && !rows.axes.empty() &&
      rows.axes[0].stride_bytes > static_cast<int64_t>(copy.bytes)) {
    copy.rows = std::min(bytes_max / copy.bytes, rows.axes[0].size - row % rows.axes[0].size);
    copy.pitch = rows.axes[0].stride_bytes;
  }
  return copy;
}

}  // namespace kvxferd
