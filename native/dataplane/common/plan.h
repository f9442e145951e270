// Where a transfer's bytes lie in an engine's KV cache.
//
// Each segment of each layer travels as one byte stream. Python's planner describes that stream
// with a few spans, the same for every layer of a kind; a block table turns them into runs here.
#pragma once

#include <algorithm>
#include <cstdint>
#include <memory>
#include <optional>
#include <vector>

#include "kernels/copy.h"
#include "shm/control_table.h"

namespace kvxferd {

inline constexpr uint32_t kSegmentsMax = 16;  // in a layer

using BlockTable = std::vector<uint32_t>;
using BlockTables = std::vector<BlockTable>;  // one for each cache group

// Bytes [offset, offset + bytes) of the stream of one segment of one layer.
struct Piece {
  uint16_t layer;
  uint16_t segment;
  uint32_t bytes;
  uint64_t offset;
};

// Where the stream of one segment of one layer has its first gap.
struct Gap {
  uint32_t layer;
  uint32_t segment;
  uint64_t offset;
};

// In each of the table's entries [first_block, first_block + blocks): `runs` runs of `run_bytes`,
// the first at `offset` into the block and each `run_stride` after the one before. That is one row,
// and each further one lies `row_stride` after the one before.
struct Span {
  uint32_t first_block;
  uint32_t blocks;
  uint64_t offset;
  uint32_t run_bytes;
  uint32_t runs;
  uint32_t run_stride;
  uint32_t rows = 1;
  uint32_t row_stride = 0;

  uint64_t bytes_per_block() const { return uint64_t{run_bytes} * runs * rows; }
};

// The plane that holds one segment of one layer: its block b starts at offset + b * block_bytes.
struct Site {
  uint64_t offset;
  uint32_t block_bytes;
  uint32_t group = 0;
};

// How much a selection may hold.
struct Capacity {
  uint64_t bytes;
  size_t runs;
};

// Some pieces of a transfer's streams, and the runs of the cache that hold them.
struct Selection {
  void clear() {
    pieces.clear();
    runs.clear();
    bytes = 0;
  }

  std::vector<Piece> pieces;
  std::vector<Run> runs;
  uint64_t bytes = 0;
};

// An engine's KV cache, with the control table that guards it. A staged one has no descriptor and
// no mapping; its sites are where a mapped one would have them.
class KvCache {
 public:
  // `blocks` is for each group, and `sites` for each layer and segment.
  KvCache(std::optional<int> fd, std::shared_ptr<ControlTable> control_table,
          std::vector<uint32_t> blocks, std::vector<std::vector<Site>> sites);

  bool mapped() const { return mapping_.has_value(); }
  const Mapping& mapping() const { return mapping_.value(); }
  ControlTable& control_table() const { return *control_table_; }
  uint32_t layers() const { return sites_.size(); }
  uint32_t segments_max() const { return segments_max_; }  // in any one layer
  const std::vector<Site>& sites(uint32_t layer) const { return sites_[layer]; }

  // Throws unless there is a table for each group, and every id names a block of it.
  void check(const BlockTables& tables) const;

 private:
  std::optional<Mapping> mapping_;
  std::shared_ptr<ControlTable> control_table_;
  std::vector<uint32_t> blocks_;
  std::vector<std::vector<Site>> sites_;
  uint32_t segments_max_ = 0;
};

// One segment's stream. It is empty if another rank sends that segment.
class SegmentPlan {
 public:
  SegmentPlan(uint32_t tokens, uint32_t block_tokens, std::vector<Span> spans);

  // How many entries its table needs, and how many bytes each of their blocks.
  uint32_t blocks() const { return blocks_; }
  uint64_t reach() const { return reach_; }
  uint64_t bytes() const { return bytes_; }
  // How much may be read when tokens [0, written) are final and the table has that many entries. A
  // block that later tokens will add to is held back, so that the stream does not depend on how
  // prefill was chunked.
  uint64_t final_bytes(uint32_t written, size_t entries) const;

  // Adds to `out` the runs of stream bytes [from, from + bytes), or of as many as it has room for,
  // and returns that number. Adjacent runs are merged.
  uint64_t locate(const Site& site, const BlockTable& table, uint64_t from, uint64_t bytes,
                  const Capacity& capacity, Selection& out) const;

 private:
  uint32_t tokens_;
  uint32_t block_tokens_;
  std::vector<Span> spans_;
  uint32_t blocks_ = 0;
  uint64_t reach_ = 0;
  uint64_t bytes_ = 0;
};

// Copies share their spans, since many requests have the same plan.
class Plan {
 public:
  // For the cache's layers from `first_layer` on. Each has the segment plans of one of the `kinds`.
  Plan(uint32_t first_layer, std::vector<uint16_t> layer_kinds,
       std::vector<std::vector<SegmentPlan>> kinds);

  // Throws if a span reaches outside a block of the cache, or outside the tables.
  void check(const KvCache& cache) const;
  void check(const KvCache& cache, const BlockTables& tables) const;

  // On the wire, layers count from this one.
  uint32_t first_layer() const { return first_layer_; }
  uint32_t layers() const { return layers_; }
  // These three take the cache's number of a layer.
  bool covers(uint32_t layer) const { return layer - first_layer_ < layers(); }
  const std::vector<SegmentPlan>& segments(uint32_t layer) const {
    return shared_->kinds[shared_->layer_kinds[layer - first_layer_]];
  }
  uint64_t bytes(uint32_t layer) const;
  uint64_t bytes() const { return bytes_; }

 private:
  struct Shared {
    std::vector<uint16_t> layer_kinds;
    std::vector<std::vector<SegmentPlan>> kinds;
  };

  uint32_t first_layer_;
  uint32_t layers_;
  std::shared_ptr<const Shared> shared_;
  uint64_t bytes_ = 0;
};

}  // namespace kvxferd
