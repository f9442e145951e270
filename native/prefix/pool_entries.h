// Where one save's or load's blocks lie in the prefix pool.
//
// An entry of the pool holds one block of one cache group: every layer, segment and head of it. A
// rank's part of it is the same in each entry and in each layer of a kind.
#pragma once

#include <memory>
#include <vector>

#include "dataplane/common/plan.h"
#include "prefix/extents.h"

namespace kvxferd {

// That part, as Python's planner gives it.
class EntryPlan {
 public:
  struct Layer {
    std::vector<uint64_t> offsets;  // in an entry of each group
    uint32_t kind;
  };
  struct Segment {
    uint32_t group;
    Extents extents;  // of the layer, which hold the rank's block in its order
  };

  // `kinds` has the segments of each kind of layer.
  EntryPlan(std::vector<Layer> layers, const std::vector<std::vector<Segment>>& kinds);

 private:
  friend class PoolEntries;
  struct Sized : Segment {
    uint64_t block_bytes = 0;
  };

  std::vector<Layer> layers_;
  std::vector<std::vector<Sized>> kinds_;
  std::vector<uint64_t> reaches_;  // into an entry of each group
};

class PoolEntries {
 public:
  // `groups` has the entries of each group, or null for none. They must not change any more.
  PoolEntries(std::shared_ptr<Mapping> memory, std::shared_ptr<const EntryPlan> plan,
              std::vector<std::shared_ptr<Places>> groups);

  std::byte* data() const { return memory_->data(); }
  // In all groups.
  size_t count() const;
  uint32_t layers() const { return plan_->layers_.size(); }
  uint32_t segments(uint32_t layer) const { return kind_of(layer).size(); }
  // The length of a segment's stream, and of all of a layer's.
  uint64_t bytes(uint32_t layer, uint32_t segment) const;
  uint64_t bytes(uint32_t layer) const;

  // Appends the runs of the pool that hold this piece.
  void locate(const Piece& piece, std::vector<Run>& out) const;

 private:
  const std::vector<EntryPlan::Sized>& kind_of(uint32_t layer) const {
    return plan_->kinds_[plan_->layers_[layer].kind];
  }

  std::shared_ptr<Mapping> memory_;
  std::shared_ptr<const EntryPlan> plan_;
  std::vector<std::shared_ptr<Places>> groups_;
};

}  // namespace kvxferd
