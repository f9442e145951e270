#include "prefix/extents.h"

#include <algorithm>

namespace kvxferd {

void Places::add(std::span<const Extent> entry) {
  if (count_++ % kChunkEntries == 0) chunks_.emplace_back();
  auto& [extents, starts] = chunks_.back();
  for (const Extent& extent : entry) {
    extents.push_back(extent);
    reach_ = std::max(reach_, extent.offset + extent.bytes);
  }
  starts.push_back(extents.size());
}

FreeExtents::FreeExtents(uint64_t size) {
  if (size > 0) add({0, size});
}

Extents FreeExtents::take(uint64_t bytes) {
  Extents taken;
  while (bytes > 0) {
    auto best = by_size_.lower_bound({bytes, 0});
    if (best == by_size_.end()) --best;
    const Extent free = remove(by_offset_.find(best->second));
    const uint64_t used = std::min(free.bytes, bytes);
    if (used < free.bytes) add({free.offset + used, free.bytes - used});
    taken.push_back({free.offset, used});
    bytes -= used;
  }
  return taken;
}

void FreeExtents::give_back(Extent extent) {
  if (const auto next = by_offset_.find(extent.offset + extent.bytes); next != by_offset_.end()) {
    extent.bytes += remove(next).bytes;
  }
  if (auto before = by_offset_.lower_bound(extent.offset); before != by_offset_.begin()) {
    --before;
    if (before->first + before->second == extent.offset) {
      extent.offset = before->first;
      extent.bytes += remove(before).bytes;
    }
  }
  add(extent);
}

void FreeExtents::add(Extent extent) {
  by_offset_.emplace(extent.offset, extent.bytes);
  by_size_.emplace(extent.bytes, extent.offset);
  bytes_ += extent.bytes;
}

Extent FreeExtents::remove(ByOffset::iterator free) {
  const Extent extent{free->first, free->second};
  by_size_.erase({extent.bytes, extent.offset});
  by_offset_.erase(free);
  bytes_ -= extent.bytes;
  return extent;
}

}  // namespace kvxferd
