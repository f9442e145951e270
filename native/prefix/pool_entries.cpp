#include "prefix/pool_entries.h"

#include <algorithm>
#include <stdexcept>

namespace kvxferd {
namespace {

// Calls `take` for bytes [from, from + bytes) of the extents laid end to end.
template <typename Take>
void slice(std::span<const Extent> extents, uint64_t from, uint64_t bytes, Take take) {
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

EntryPlan::EntryPlan(std::vector<Layer> layers, const std::vector<std::vector<Segment>>& kinds)
    : layers_(std::move(layers)), reaches_(layers_.at(0).offsets.size()) {
  for (const auto& kind : kinds) {
    auto& segments = kinds_.emplace_back();
    for (const Segment& segment : kind) {
      Sized& sized = segments.emplace_back(Sized{segment});
      for (const Extent& extent : segment.extents) sized.block_bytes += extent.bytes;
    }
  }
  for (const Layer& layer : layers_) {
    for (const Sized& segment : kinds_.at(layer.kind)) {
      uint64_t& reach = reaches_.at(segment.group);
      for (const Extent& extent : segment.extents) {
        reach = std::max(reach, layer.offsets.at(segment.group) + extent.offset + extent.bytes);
      }
    }
  }
}

PoolEntries::PoolEntries(std::shared_ptr<Mapping> memory, std::shared_ptr<const EntryPlan> plan,
                         std::vector<std::shared_ptr<Places>> groups)
    : memory_(std::move(memory)), plan_(std::move(plan)), groups_(std::move(groups)) {
  const auto fits = [&](const std::shared_ptr<Places>& places, uint64_t reach) {
    return !places || (places->entry_bytes() >= reach && places->reach() <= memory_->size());
  };
  if (!std::ranges::equal(groups_, plan_->reaches_, fits)) {
    throw std::invalid_argument("the entries do not fit their layout, or the prefix pool");
  }
}

size_t PoolEntries::count() const {
  size_t total = 0;
  for (const auto& places : groups_) total += places ? places->count() : 0;
  return total;
}

uint64_t PoolEntries::bytes(uint32_t layer, uint32_t index) const {
  const EntryPlan::Sized& segment = kind_of(layer)[index];
  const auto& places = groups_[segment.group];
  return places ? segment.block_bytes * places->count() : 0;
}

uint64_t PoolEntries::bytes(uint32_t layer) const {
  uint64_t total = 0;
  for (uint32_t segment = 0; segment < segments(layer); ++segment) total += bytes(layer, segment);
  return total;
}

void PoolEntries::locate(const Piece& piece, std::vector<Run>& out) const {
  const EntryPlan::Sized& segment = kind_of(piece.layer)[piece.segment];
  const uint64_t block_bytes = segment.block_bytes, end = piece.offset + piece.bytes;
  for (uint64_t at = piece.offset; at < end;) {
    const uint64_t bytes = std::min(block_bytes - at % block_bytes, end - at);
    const auto entry = (*groups_[segment.group])[at / block_bytes];
    const uint64_t layer = plan_->layers_[piece.layer].offsets[segment.group];
    slice(segment.extents, at % block_bytes, bytes, [&](Run part) {
      slice(entry, layer + part.offset, part.bytes, [&](Run run) { out.push_back(run); });
    });
    at += bytes;
  }
}

}  // namespace kvxferd
