// Where one save's or load's blocks lie in the prefix pool.
//
// An entry of the pool holds one block of the whole model: every layer, plane and head. A rank's
// part of it is the same runs in each entry and each layer, and Python's planner gives them.
#pragma once

#include <memory>
#include <vector>

#include "base/system.h"
#include "transfer/frame.h"

namespace kvxferd {

class Shelf {
 public:
  // `entries` has, for each block, the runs of `memory` that make up its entry. `planes` has, for
  // each plane, the runs of an entry that hold the rank's block of its first layer, in the rank's
  // order. Each later one of its `layers` lies `layer_bytes` further on.
  Shelf(std::shared_ptr<Mapping> memory, std::vector<std::vector<Run>> entries,
        std::vector<std::vector<Run>> planes, uint32_t layers, uint64_t layer_bytes);

  std::byte* data() const { return memory_->data(); }
  uint32_t layers() const { return layers_; }
  uint32_t planes() const { return planes_.size(); }
  // The length of a plane's stream.
  uint64_t bytes(uint32_t plane) const { return block_bytes_[plane] * entries_.size(); }
  uint64_t bytes_per_layer() const;

  // Appends the runs of the pool that hold this piece.
  void locate(const Piece& piece, std::vector<Run>& out) const;

 private:
  std::shared_ptr<Mapping> memory_;
  std::vector<std::vector<Run>> entries_;
  std::vector<std::vector<Run>> planes_;
  std::vector<uint64_t> block_bytes_;  // per plane
  uint32_t layers_;
  uint64_t layer_bytes_;
};

}  // namespace kvxferd
