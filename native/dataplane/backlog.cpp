#include "dataplane/backlog.h"

namespace kvxferd {

Backlog::Backlog(const KvCache& cache, const BlockTables& tables, Plan plan, Demand& demand)
    : cache_(cache),
      tables_(tables),
      plan_(std::move(plan)),
      demand_(demand),
      cursors_(cache.layers() * cache.segments_max()) {
  plan_.check(cache);
  demand_.owed += plan_.bytes();
}

void Backlog::withdraw() {
  demand_.owed -= plan_.bytes() - chosen_bytes_;
  demand_.waiting -= waiting_bytes();
}

uint64_t Backlog::make_ready(uint32_t layer, uint32_t tokens) {
  if (!plan_.covers(layer)) return 0;
  const auto& sites = cache_.sites(layer);
  uint64_t added = 0;
  for (uint32_t segment = 0; segment < sites.size(); ++segment) {
    const size_t entries = tables_[sites[segment].group].size();
    const uint64_t ready = plan_.segments(layer)[segment].final_bytes(tokens, entries);
    added += ready - std::exchange(cursor(layer, segment).ready, ready);
  }
  ready_bytes_ += added;
  demand_.waiting += added;
  return added;
}

uint64_t Backlog::rewind(uint32_t layer, uint32_t segment, uint64_t offset) {
  uint64_t& chosen = cursor(layer, segment).chosen;
  const uint64_t bytes = chosen - std::min(chosen, offset);
  chosen -= bytes;
  chosen_bytes_ -= bytes;
  demand_.owed += bytes;
  demand_.waiting += bytes;
  return bytes;
}

bool Backlog::choose(uint32_t layer, const Capacity& capacity, Selection& kv) {
  for (uint16_t segment = 0; segment < cache_.sites(layer).size(); ++segment) {
    auto& [chosen, ready] = cursor(layer, segment);
    if (chosen == ready) continue;
    if (kv.pieces.size() == kPiecesMax) return false;
    const uint32_t bytes = add_piece(layer, segment, chosen, ready - chosen, capacity, kv);
    chosen += bytes;
    chosen_bytes_ += bytes;
    demand_.owed -= bytes;
    demand_.waiting -= bytes;
    if (chosen < ready) return false;
  }
  return true;
}

void Backlog::choose_again(std::list<Piece>& pieces, const Capacity& capacity,
                           Selection& kv) const {
  for (; !pieces.empty() && kv.pieces.size() < kPiecesMax; pieces.pop_front()) {
    Piece& left = pieces.front();
    const uint32_t bytes =
        add_piece(left.layer, left.segment, left.offset, left.bytes, capacity, kv);
    left.offset += bytes;
    left.bytes -= bytes;
    if (left.bytes > 0) return;
  }
}

// Returns how many bytes fitted.
uint32_t Backlog::add_piece(uint16_t layer, uint16_t segment, uint64_t offset, uint64_t bytes_max,
                            const Capacity& capacity, Selection& kv) const {
  const Site& site = cache_.sites(layer)[segment];
  const SegmentPlan& plan = plan_.segments(layer)[segment];
  const uint32_t bytes = plan.locate(site, tables_[site.group], offset, bytes_max, capacity, kv);
  if (bytes > 0) kv.pieces.push_back({layer, segment, bytes, offset});
  return bytes;
}

}  // namespace kvxferd
