// Turns a rank's steps and attention hints into the phases that its gate follows. Pure.
//
// Only the latest open step counts, so an earlier step's event never opens a later gate.
#pragma once

#include <bitset>
#include <map>
#include <optional>

#include "shm/control_table.h"
#include "shm/device_progress.h"

namespace kvxferd {

class Phases {
 public:
  // Each returns the new phase, without its time, if there is one.
  std::optional<Phase> begin(uint64_t step) {
    started_[step];
    return settle();
  }
  std::optional<Phase> end(uint64_t step) {
    started_.erase(step);
    return settle();
  }
  std::optional<Phase> attention_start(uint64_t step, uint32_t layer) {
    if (step != phase_.step || started_[step][layer]) return std::nullopt;  // the first one wins
    started_[step].set(layer);
    return phase_ = {step, layer, Activity::kAttention, 0};
  }
  std::optional<Phase> attention_end(uint64_t step, uint32_t layer) {
    if (step != phase_.step || layer != phase_.layer || phase_.activity != Activity::kAttention) {
      return std::nullopt;
    }
    return phase_ = {step, layer, Activity::kBusy, 0};
  }

 private:
  std::optional<Phase> settle() {
    const uint64_t latest = started_.empty() ? 0 : started_.rbegin()->first;
    if (latest == phase_.step) return std::nullopt;
    return phase_ = {latest, 0, latest == 0 ? Activity::kIdle : Activity::kBusy, 0};
  }

  std::map<uint64_t, std::bitset<kLayersMax>> started_;  // by open step; steps count from 1
  Phase phase_{};
};

}  // namespace kvxferd
