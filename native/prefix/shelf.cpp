#include "prefix/shelf.h"

#include <algorithm>
#include <stdexcept>

namespace kvxferd {
namespace {

// Calls `take` for bytes [from, from + bytes) of the runs laid end to end.
template <typename Take>
void slice(const std::vector<Run>& runs, uint64_t from, uint64_t bytes, Take take) {
  for (auto run = runs.begin(); bytes > 0; ++run) {
    if (from >= run->bytes) {
      from -= run->bytes;
      continue;
    }
    const uint64_t length = std::min(run->bytes - from, bytes);
    take(Run{run->offset + from, length});
    from = 0;
    bytes -= length;
  }
}

}  // namespace

Shelf::Shelf(std::shared_ptr<Mapping> memory, std::vector<std::vector<Run>> entries,
             std::vector<std::vector<Run>> planes, uint32_t layers, uint64_t layer_bytes)
    : memory_(std::move(memory)),
      entries_(std::move(entries)),
      planes_(std::move(planes)),
      layers_(layers),
      layer_bytes_(layer_bytes) {
  uint64_t reach = 0;
  for (const auto& runs : planes_) {
    block_bytes_.push_back(0);
    for (const Run& run : runs) {
      block_bytes_.back() += run.bytes;
      reach = std::max(reach, run.offset + run.bytes + (layers - 1) * layer_bytes);
    }
  }
  for (const auto& runs : entries_) {
    uint64_t size = 0;
    for (const Run& run : runs) {
      if (memory_->contains(run.offset, run.bytes))
        size += run.bytes;
      else
        throw std::invalid_argument("an entry lies outside the prefix pool");
    }
    if (size < reach) throw std::invalid_argument("an entry is smaller than its layout");
  }
}

uint64_t Shelf::bytes_per_layer() const {
  uint64_t total = 0;
  for (uint32_t plane = 0; plane < planes(); ++plane) total += bytes(plane);
  return total;
}

void Shelf::locate(const Piece& piece, std::vector<Run>& out) const {
  const uint64_t block_bytes = block_bytes_[piece.plane], end = piece.offset + piece.bytes;
  for (uint64_t at = piece.offset; at < end;) {
    const uint64_t bytes = std::min(block_bytes - at % block_bytes, end - at);
    const auto& entry = entries_[at / block_bytes];
    slice(planes_[piece.plane], at % block_bytes, bytes, [&](Run part) {
      slice(entry, part.offset + piece.layer * layer_bytes_, part.bytes,
            [&](Run run) { out.push_back(run); });
    });
    at += bytes;
  }
}

}  // namespace kvxferd
