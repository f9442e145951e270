// What one sending rank provides of a receive, and which of those bytes have come. Pure.
#pragma once

#include <span>
#include <vector>

#include "dataplane/common/plan.h"
#include "dataplane/coverage.h"
#include "dataplane/last_layer.h"

namespace kvxferd {

class InboundPart {
 public:
  // Throws unless the plan fits the cache and the tables. It refers to both.
  InboundPart(const KvCache& cache, const BlockTables& tables, Plan plan, uint64_t link = 0);

  // Forgets what has come.
  void begin_attempt(uint64_t number);
  // Moves the front of `pieces` into `kv`, as far as the capacity allows. Returns false at a piece
  // that contradicts the plan. Bytes that have come before do, unless the transfer has `resumed`:
  // then they are skipped, and added to `skipped`. They all lie before those in `kv`.
  bool admit(std::span<Piece>& pieces, uint64_t& skipped, bool resumed, const Capacity& capacity,
             Selection& kv);
  // As if these pieces of `kv` had not been admitted.
  void take_back(std::span<const Piece> pieces);

  std::vector<Gap> gaps() const;
  // Of the first stream that has any bytes.
  std::vector<Gap> last_page() const;
  bool waits_for_copier() const { return staged > 0 || described > 0 || dropped_attempt > 0; }

  const Plan plan;
  uint64_t link;  // the only one that it hears, or 0 until the first has delivered
  uint64_t attempt = 0;
  std::vector<uint64_t> written_bytes;  // per layer of the plan, in this attempt
  uint32_t writers = 0;                 // our threads that copy to the blocks or to a slot
  uint32_t staged = 0;                  // slots that the device copier has yet to copy
  uint32_t described = 0;               // frames on the direct path that have not ended
  uint64_t dropped_attempt = 0;         // the latest with frames to ask for again, if any
  LastLayer last_layer;

 private:
  bool fits(const Piece& piece) const;

  const KvCache& cache_;
  const BlockTables& tables_;
  std::vector<Coverage> admitted_;  // per layer of the plan, and segment
};

}  // namespace kvxferd
