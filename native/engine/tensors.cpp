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
  if (run.repeats > 0 && run.stride > run.bytes) {
    const Rows& rows = holding(run.offset);
    const Copy first = first_copy(rows, run.offset - rows.offset, run.reach());
    const size_t count = run.repeats + 1;
    if (first.bytes == run.reach()) {
      return out.push_back({host, first.device, run.bytes, count, run.stride});
    }
    // Each repeat may be a row of a view, and every n-th one.
    const bool every_nth = first.bytes == rows.row_bytes && run.stride % first.bytes == 0;
    if (every_nth && run.bytes == first.bytes && first.rows * first.bytes == run.reach()) {
      const size_t pitch = run.stride / first.bytes * first.pitch;
      return out.push_back({host, first.device, run.bytes, count, pitch});
    }
  }
  for (uint32_t row = 0; row <= run.repeats; ++row, host += run.bytes) {
    locate_row(run.row(row), run.bytes, host, out);
  }
}

const Tensors::Rows& Tensors::holding(uint64_t offset) const {
  const auto next = std::ranges::upper_bound(tensors_, offset, {}, &Rows::offset);
  if (next == tensors_.begin() || offset - next[-1].offset >= next[-1].bytes) {
    throw std::out_of_range("the daemon asked for bytes outside the tensors");
  }
  return next[-1];
}

void Tensors::locate_row(uint64_t offset, uint64_t bytes, std::byte* host,
                         std::vector<Copy>& out) const {
  for (const uint64_t end = offset + bytes; offset < end;) {
    const Rows& rows = holding(offset);
    Copy& copy = out.emplace_back(first_copy(rows, offset - rows.offset, end - offset));
    copy.host = host;
    host += copy.bytes * copy.rows;
    offset += copy.bytes * copy.rows;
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
