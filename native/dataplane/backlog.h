// Which bytes of a send or save are ready to be read, and which of those are chosen for a frame.
// Pure. Layers have the cache's numbers.
#pragma once

#include <list>
#include <vector>

#include "dataplane/frame.h"
#include "dataplane/gate/demand.h"

namespace kvxferd {

class Backlog {
 public:
  // It keeps its share of `demand` up to date until withdraw(). After that only the getters work.
  Backlog(const KvCache& cache, const BlockTables& tables, Plan plan, Demand& demand);
  void withdraw();

  const Plan& plan() const { return plan_; }
  uint64_t waiting_bytes() const { return ready_bytes_ - chosen_bytes_; }
  bool all_ready() const { return ready_bytes_ == plan_.bytes(); }
  bool all_chosen() const { return chosen_bytes_ == plan_.bytes(); }

  // Both return how many more bytes are waiting. Tokens [0, tokens) of the layer are final.
  uint64_t make_ready(uint32_t layer, uint32_t tokens);
  uint64_t rewind(uint32_t layer, uint32_t segment, uint64_t offset);

  // Adds the layer's waiting bytes to `kv`. Returns whether all of them fitted.
  bool choose(uint32_t layer, const Capacity& capacity, Selection& kv);
  // Moves pieces that were chosen before into `kv`, as far as they fit.
  void choose_again(std::list<Piece>& pieces, const Capacity& capacity, Selection& kv) const;

 private:
  // Of one segment's stream.
  struct Cursor {
    uint64_t chosen = 0;
    uint64_t ready = 0;
  };

  Cursor& cursor(uint32_t layer, uint32_t segment) {
    return cursors_[layer * cache_.segments_max() + segment];
  }
  uint32_t add_piece(uint16_t layer, uint16_t segment, uint64_t offset, uint64_t bytes_max,
                     const Capacity& capacity, Selection& kv) const;

  const KvCache& cache_;
  const BlockTables& tables_;
  const Plan plan_;
  Demand& demand_;
  std::vector<Cursor> cursors_;
  uint64_t ready_bytes_ = 0;
  uint64_t chosen_bytes_ = 0;
};

}  // namespace kvxferd
