// When one rank's gated copies may run. Pure: no thread, lock or clock.
//
// An idle rank's gate is open. Within a step it is open only for a layer's window, which begins
// with that layer's attention and ends with it, with the next layer's, or when its bytes are spent.
#pragma once

#include <algorithm>
#include <array>
#include <cstdint>
#include <utility>

#include "dataplane/common/stats.h"
#include "shm/device_progress.h"

namespace kvxferd {

struct GateRules {
  std::array<bool, kTrafficKinds> gated{};
  uint64_t window_bytes = 0;  // 0: no limit
  uint32_t prefetch_layers = 0;
  double prefetch_share = 1;
  int64_t stagger_ns = 0;
  int64_t deadline_ns = 0;

  // How much of a layer a load may bring once attention has begun in `layers_reached` layers.
  uint64_t prefetch_bytes(uint32_t layer, uint32_t layers_reached, uint64_t layer_bytes) const {
    if (layer < layers_reached) return layer_bytes;
    return layer - layers_reached < prefetch_layers ? layer_bytes * prefetch_share : 0;
  }
};

class Gate {
 public:
  explicit Gate(const GateRules& rules) : rules_(rules) {}

  void set_rules(const GateRules& rules) { rules_ = rules; }

  // This rank is number `index` of the `count` whose windows are staggered.
  void stagger(uint32_t index, uint32_t count) {
    stagger_index_ = index;
    stagger_count_ = std::max(count, 1u);
  }

  void observe(const Phase& phase) {
    if (phase.step != phase_.step) layers_reached_ = 0;
    phase_ = phase;
    if (phase.activity != Activity::kAttention) return;
    layers_reached_ = std::max(layers_reached_, phase.layer + 1);
    earlier_began_ns_ = std::exchange(began_ns_, phase.at_ns);
    // The order rotates, so that no rank is always the last.
    opens_ns_ = phase.at_ns + (stagger_index_ + phase.layer) % stagger_count_ * rules_.stagger_ns;
    spent_ = 0;
  }

  // `budget` gives the bytes of the whole window, if the rules limit those.
  template <typename Budget>
  uint64_t room(int64_t now, Budget budget) const {
    if (idle()) return kUnlimited;
    if (phase_.activity != Activity::kAttention || now < opens_ns_) return 0;
    return rules_.window_bytes == 0 ? kUnlimited : std::max<uint64_t>(budget(), spent_) - spent_;
  }
  uint64_t room(int64_t now) const {
    return room(now, [this] { return rules_.window_bytes; });
  }
  void spend(uint64_t bytes) { spent_ += bytes; }
  uint64_t spent() const { return spent_; }  // since the latest window began
  // When there will be room without another phase.
  int64_t opens_after(int64_t now) const {
    return phase_.activity == Activity::kAttention && opens_ns_ > now ? opens_ns_ : kNever;
  }

  bool in_attention() const { return phase_.activity == Activity::kAttention; }
  // Whether the latest window began after the other's last but one.
  bool keeps_up_with(const Gate& other) const { return began_ns_ > other.earlier_began_ns_; }

  const GateRules& rules() const { return rules_; }
  const Phase& phase() const { return phase_; }
  bool idle() const { return phase_.activity == Activity::kIdle; }
  uint32_t layers_reached() const { return layers_reached_; }  // in this step
  int64_t last_window_ns() const { return opens_ns_; }

 private:
  GateRules rules_;
  uint32_t stagger_index_ = 0;
  uint32_t stagger_count_ = 1;
  Phase phase_{};
  uint32_t layers_reached_ = 0;
  int64_t began_ns_ = 0;  // the latest window, without its stagger, and the one before
  int64_t earlier_began_ns_ = 0;
  int64_t opens_ns_ = 0;
  uint64_t spent_ = 0;
};

}  // namespace kvxferd
