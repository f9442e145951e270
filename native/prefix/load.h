// Which bytes of a load go next. Needs the rank's lock.
#pragma once

#include <memory>
#include <vector>

#include "dataplane/gate/rank_gate.h"
#include "dataplane/inbound.h"
#include "prefix/pool_entries.h"

namespace kvxferd {

class Load {
 public:
  Load(std::shared_ptr<Inbound> stream, PoolEntries entries, uint32_t layers_present, int64_t now);

  Inbound& stream() const { return *stream_; }
  const PoolEntries& entries() const { return entries_; }
  bool all_chosen() const { return first_ == layers_.size(); }
  // Whether the engine is blocked on bytes that could be chosen.
  bool awaited() const { return first_ < std::min(layers_present_, stream_->awaited_layers()); }
  // The entries hold so many leading layers. The others are still to come from a tier.
  void supply(uint32_t layers) { layers_present_ = std::min<size_t>(layers, layers_.size()); }

  // About how much it would take in a window without a limit.
  uint64_t next_bytes(const GateRules& rules) const;

  // Chooses up to `bytes_max` of one layer and returns how many. If the gate lets none pass, lowers
  // `due_ns` to when it may.
  uint64_t choose(RankGate& gate, uint64_t bytes_max, std::vector<Piece>& pieces, int64_t now,
                  int64_t& due_ns);

 private:
  struct Layer {
    uint64_t bytes;
    uint64_t chosen = 0;  // counted through its segments
    Wait wait = {};
  };

  uint64_t allowance(RankGate& gate, uint32_t layer, int64_t now, int64_t& due_ns);
  void skip_chosen();
  void cut(uint32_t layer, uint64_t bytes, std::vector<Piece>& pieces);

  const std::shared_ptr<Inbound> stream_;
  const PoolEntries entries_;
  const int64_t opened_ns_;
  std::vector<Layer> layers_;
  uint32_t layers_present_ = 0;
  uint32_t first_ = 0;           // the layers before it are chosen whole
  uint32_t layers_reached_ = 0;  // by any step since the load began
};

}  // namespace kvxferd
