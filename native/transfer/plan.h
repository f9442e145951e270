// Where a transfer's bytes lie in a pool.
//
// Each plane of each layer travels as one byte stream. Python's planner describes that stream with
// a few spans, the same for every layer; the block table turns them into runs here.
#pragma once

#include <algorithm>
#include <cstdint>
#include <memory>
#include <optional>
#include <vector>

#include "base/board.h"
#include "transfer/frame.h"

namespace kvxferd {

using BlockTable = std::vector<uint32_t>;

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

// One plane of one layer in a pool: its block b starts at offset + b * block_bytes.
struct Site {
  uint64_t offset;
  uint32_t block_bytes;
};

// Some pieces of a transfer's streams, and the runs of the pool that hold them.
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

// An engine's KV cache, with the board that guards it. A staged one has no descriptor and no
// mapping; its sites are where a mapped one would have them.
class Pool {
 public:
  Pool(std::optional<int> fd, std::shared_ptr<Board> board, uint32_t blocks,
       std::vector<std::vector<Site>> sites);

  bool mapped() const { return mapping_.has_value(); }
  const Mapping& mapping() const { return mapping_.value(); }
  Board& board() const { return *board_; }
  uint32_t layers() const { return sites_.size(); }
  uint32_t planes() const { return sites_.front().size(); }
  const Site& site(uint32_t layer, uint32_t plane) const { return sites_[layer][plane]; }

  // Throws unless every id names a block of this pool.
  void check(const BlockTable& table) const;

 private:
  std::optional<Mapping> mapping_;
  std::shared_ptr<Board> board_;
  uint32_t blocks_;
  std::vector<std::vector<Site>> sites_;
};

class Plan {
 public:
  Plan() = default;
  // For `layers` of the pool's layers from `first_layer` on, or as many as it has.
  Plan(uint32_t tokens, uint32_t block_tokens, std::vector<std::vector<Span>> planes,
       uint32_t first_layer = 0, uint32_t layers = kLayersMax);

  // Throws if a span reaches outside a block of the pool.
  void check(const Pool& pool) const;

  // On the wire, layers count from this one.
  uint32_t first_layer() const { return first_layer_; }
  uint32_t layers(const Pool& pool) const {
    return std::min(layers_, pool.layers() - first_layer_);
  }
  bool covers(uint32_t layer) const { return layer - first_layer_ < layers_; }
  // How many entries a table needs.
  uint32_t blocks() const { return blocks_; }
  // How many entries may be read when tokens [0, written) are final. A block that later tokens will
  // add to is held back, so that the stream does not depend on how prefill was chunked.
  uint32_t blocks_final(uint32_t written) const {
    return written >= tokens_ ? blocks_ : written / block_tokens_;
  }
  // The length of a plane's stream: all of it, or the part in the table's first `blocks` entries.
  uint64_t bytes(uint32_t plane, uint32_t blocks = UINT32_MAX) const;

  // Appends the runs of stream bytes [from, from + bytes), merging those that are adjacent. Stops
  // early when `out` holds `runs_max` runs. Returns how many bytes it covered.
  uint64_t locate(uint32_t plane, const Site& site, const BlockTable& table, uint64_t from,
                  uint64_t bytes, std::vector<Run>& out, size_t runs_max = SIZE_MAX) const;

 private:
  uint32_t tokens_ = 0;
  uint32_t block_tokens_ = 1;
  uint32_t blocks_ = 0;
  uint32_t first_layer_ = 0;
  uint32_t layers_ = 0;
  std::vector<std::vector<Span>> planes_;
};

}  // namespace kvxferd
