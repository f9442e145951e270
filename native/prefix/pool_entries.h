// Where one save's or load's blocks lie in the prefix pool.
//
// An entry of the pool holds one block of the whole model: every layer, segment and head. A rank's
// part of it is the same in each entry and in each layer of a kind, and Python's planner gives it.
#pragma once

#include <memory>
#include <vector>

#include "dataplane/common/plan.h"

namespace kvxferd {

class PoolEntries {
 public:
  struct Extent {
    uint64_t offset;
    uint64_t bytes;
  };
  using Extents = std::vector<Extent>;
  struct Layer {
    uint64_t offset;  // in an entry
    uint32_t kind;
  };

  // `entries` has, for each block, the parts of `memory` that make up its entry. `kinds` has, for
  // each segment of such a layer, the parts of that layer which hold the rank's block, in order.
  PoolEntries(std::shared_ptr<Mapping> memory, std::vector<Extents> entries,
              std::vector<Layer> layers, const std::vector<std::vector<Extents>>& kinds);

  std::byte* data() const { return memory_->data(); }
  size_t count() const { return entries_.size(); }
  uint32_t layers() const { return layers_.size(); }
  uint32_t segments(uint32_t layer) const { return kind_of(layer).size(); }
  // The length of a segment's stream, and of all of a layer's.
  uint64_t bytes(uint32_t layer, uint32_t segment) const {
    return kind_of(layer)[segment].block_bytes * entries_.size();
  }
  uint64_t bytes(uint32_t layer) const;

  // Appends the runs of the pool that hold this piece.
  void locate(const Piece& piece, std::vector<Run>& out) const;

 private:
  struct Segment {
    Extents extents;
    uint64_t block_bytes = 0;
    uint64_t reach = 0;
  };

  const std::vector<Segment>& kind_of(uint32_t layer) const { return kinds_[layers_[layer].kind]; }

  std::shared_ptr<Mapping> memory_;
  std::vector<Extents> entries_;
  std::vector<Layer> layers_;
  std::vector<std::vector<Segment>> kinds_;
};

}  // namespace kvxferd
