#include "prefix/pool_entries.h"

#include <algorithm>
#include <stdexcept>

namespace kvxferd {
namespace {

// Calls `take` for bytes [from, from + bytes) of the extents laid end to end.
template <typename Take>
void slice(const PoolEntries::Extents& extents, uint64_t from, uint64_t bytes, Take take) {
  for (auto extent = extents.begin(); bytes > 0; ++extent) {
    if (from >= extent->bytes) {
      from -= extent->bytes;
      continue;
    }
    const uint32_t length = std::min(extent->bytes - from, bytes);
    take(Run{extent->offset + from, length});
    from = 0;
    bytes -= length;
  }
}

}  // namespace

PoolEntries::PoolEntries(std::shared_ptr<Mapping> memory, std::vector<Extents> entries,
                         std::vector<Layer> layers, const std::vector<std::vector<Extents>>& kinds)
    : memory_(std::move(memory)), entries_(std::move(entries)), layers_(std::move(layers)) {
  for (const auto& kind : kinds) {
    auto& segments = kinds_.emplace_back();
    for (const Extents& extents : kind) {
      Segment& segment = segments.emplace_back(Segment{extents});
      for (const Extent& extent : extents) {
        segment.block_bytes += extent.bytes;
        segment.reach = std::max(segment.reach, extent.offset + extent.bytes);
      }
    }
  }
  uint64_t reach = 0;
  for (const Layer& layer : layers_) {
    for (const Segment& segment : kinds_.at(layer.kind)) {
      reach = std::max(reach, layer.offset + segment.reach);
    }
  }
  for (const Extents& entry : entries_) {
    uint64_t size = 0;
    for (const Extent& extent : entry) {
      if (!memory_->contains(extent.offset, extent.bytes)) {
        throw std::invalid_argument("an entry lies outside the prefix pool");
      }
      size += extent.bytes;
    }
    if (size < reach) throw std::invalid_argument("an entry is smaller than its layout");
  }
}

uint64_t PoolEntries::bytes(uint32_t layer) const {
  uint64_t total = 0;
  for (uint32_t segment = 0; segment < segments(layer); ++segment) total += bytes(layer, segment);
  return total;
}

void PoolEntries::locate(const Piece& piece, std::vector<Run>& out) const {
  const Segment& segment = kind_of(piece.layer)[piece.segment];
  const uint64_t block_bytes = segment.block_bytes, end = piece.offset + piece.bytes;
  for (uint64_t at = piece.offset; at < end;) {
    const uint64_t bytes = std::min(block_bytes - at % block_bytes, end - at);
    const Extents& entry = entries_[at / block_bytes];
    slice(segment.extents, at % block_bytes, bytes, [&](Run part) {
      slice(entry, layers_[piece.layer].offset + part.offset, part.bytes,
            [&](Run run) { out.push_back(run); });
    });
    at += bytes;
  }
}

}  // namespace kvxferd
