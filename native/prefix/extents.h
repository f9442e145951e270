// Parts of the prefix pool's memory, and how they are handed out.
#pragma once

#include <cstdint>
#include <map>
#include <set>
#include <span>
#include <vector>

namespace kvxferd {

struct Extent {
  uint64_t offset;
  uint64_t bytes;
};
using Extents = std::vector<Extent>;

// Where some entries of one size lie, in order. They are kept in chunks, since a vector that
// doubles touches all its new memory at once.
class Places {
 public:
  explicit Places(uint64_t entry_bytes) : entry_bytes_(entry_bytes) {}

  // The extents add up to `entry_bytes`.
  void add(std::span<const Extent> entry);

  uint64_t entry_bytes() const { return entry_bytes_; }
  size_t count() const { return count_; }
  // The end of the last byte that any of them has.
  uint64_t reach() const { return reach_; }
  std::span<const Extent> operator[](size_t entry) const {
    const auto& [extents, starts] = chunks_[entry / kChunkEntries];
    const size_t at = entry % kChunkEntries;
    return {extents.data() + starts[at], starts[at + 1] - starts[at]};
  }

 private:
  static constexpr size_t kChunkEntries = 2048;
  struct Chunk {
    Extents extents;
    std::vector<size_t> starts = {0};
  };

  const uint64_t entry_bytes_;
  std::vector<Chunk> chunks_;
  size_t count_ = 0;
  uint64_t reach_ = 0;
};

// A request may be met in several extents, so entries of different sizes waste nothing.
class FreeExtents {
 public:
  explicit FreeExtents(uint64_t size);

  uint64_t bytes() const { return bytes_; }
  // At most `bytes()`. It comes in one piece if any is large enough.
  Extents take(uint64_t bytes);
  void give_back(Extent extent);

 private:
  using ByOffset = std::map<uint64_t, uint64_t>;

  void add(Extent extent);
  Extent remove(ByOffset::iterator free);

  ByOffset by_offset_;
  std::set<std::pair<uint64_t, uint64_t>> by_size_;  // bytes, offset
  uint64_t bytes_ = 0;
};

}  // namespace kvxferd
