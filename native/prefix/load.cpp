#include "prefix/load.h"

namespace kvxferd {

Load::Load(std::shared_ptr<Inbound> stream, PoolEntries entries, uint32_t layers_present,
           int64_t now)
    : stream_(std::move(stream)), entries_(std::move(entries)), opened_ns_(now) {
  for (uint32_t i = 0; i < entries_.layers(); ++i) layers_.push_back({entries_.bytes(i)});
  supply(layers_present);
  skip_chosen();
}

uint64_t Load::next_bytes(const GateRules& rules) const {
  const size_t end = std::max(layers_reached_, first_) + size_t{1} + rules.prefetch_layers;
  uint64_t bytes = 0;
  for (size_t layer = first_; layer < std::min<size_t>(end, layers_present_); ++layer) {
    bytes += layers_[layer].bytes - layers_[layer].chosen;
  }
  return bytes;
}

void Load::skip_chosen() {
  while (!all_chosen() && layers_[first_].chosen == layers_[first_].bytes) ++first_;
}

uint64_t Load::choose(RankGate& gate, uint64_t bytes_max, std::vector<Piece>& pieces, int64_t now,
                      int64_t& due_ns) {
  const bool gated = gate.gates(Traffic::kLoad);
  layers_reached_ = std::max(layers_reached_, gate.layers_reached());
  // The first layer is always asked, for its deadline.
  const uint64_t horizon = uint64_t{layers_reached_} + gate.rules().prefetch_layers;
  const uint64_t end = std::min<uint64_t>(std::max<uint64_t>(horizon, first_ + 1), layers_present_);
  for (uint32_t layer = first_; layer < end; ++layer) {
    uint64_t bytes = std::min(layers_[layer].bytes - layers_[layer].chosen, bytes_max);
    if (bytes > 0 && gated) bytes = std::min(bytes, allowance(gate, layer, now, due_ns));
    if (bytes == 0) continue;
    if (gated) gate.spend(bytes);
    cut(layer, bytes, pieces);
    skip_chosen();
    return bytes;
  }
  return 0;
}

uint64_t Load::allowance(RankGate& gate, uint32_t index, int64_t now, int64_t& due_ns) {
  auto& [bytes, chosen, wait] = layers_[index];
  const bool awaited = index < stream_->awaited_layers();
  uint64_t target = bytes;
  if (!awaited && !gate.idle() && !wait.late) {
    target = gate.rules().prefetch_bytes(index, layers_reached_, bytes);
  }
  if (target <= chosen) {
    // Its turn has not come, and will not unless windows keep opening.
    const int64_t quiet_since = std::max(opened_ns_, gate.last_window_ns());
    if (now < gate.deadline_ns(quiet_since)) {
      due_ns = std::min(due_ns, gate.deadline_ns(quiet_since));
      return 0;
    }
    if (wait.since_ns == 0) wait.since_ns = quiet_since;
    gate.count_late(Traffic::kLoad, wait);
  }
  if (wait.since_ns == 0) wait.since_ns = now;
  const uint64_t room = gate.allow(Traffic::kLoad, wait, awaited, now);
  if (room == 0) {
    due_ns = std::min({due_ns, gate.deadline_ns(wait.since_ns), gate.opens_after(now)});
  }
  return wait.late ? room : std::min(room, target - chosen);
}

void Load::cut(uint32_t layer, uint64_t bytes, std::vector<Piece>& pieces) {
  pieces.clear();
  uint64_t from = layers_[layer].chosen;
  layers_[layer].chosen += bytes;
  for (uint16_t segment = 0; bytes > 0; ++segment) {
    const uint64_t skipped = std::min(from, entries_.bytes(layer, segment));
    const uint32_t length = std::min(entries_.bytes(layer, segment) - skipped, bytes);
    if (length > 0) pieces.push_back({static_cast<uint16_t>(layer), segment, length, skipped});
    from -= skipped;
    bytes -= length;
  }
}

}  // namespace kvxferd
