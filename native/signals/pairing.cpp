#include "signals/pairing.h"

#include <algorithm>

namespace kvxferd {

std::optional<Reached> Pairing::declare(uint64_t step, Chunks chunks) {
  std::ranges::sort(chunks);
  steps_[step] = std::move(chunks);
  if (steps_.size() > kPendingMax) steps_.erase(steps_.begin());
  last_declared_ = step;
  return match(step);
}

std::optional<Reached> Pairing::signal(uint32_t counter, Chunks chunks) {
  if (in_doubt_) return std::nullopt;
  std::ranges::sort(chunks);
  if (counter == 0) {
    runs_.erase(runs_.begin(), runs_.upper_bound(last_declared_));
    if (runs_.size() == kPendingMax) return doubt();
    runs_[next_run_++] = {std::move(chunks), 1};
  } else {
    if (runs_.empty()) return doubt();
    Run& run = runs_.rbegin()->second;
    if (counter != run.length || chunks != run.chunks) return doubt();
    ++run.length;
  }
  return match(next_run_ - 1);
}

void Pairing::barrier(uint64_t step) {
  // More runs than steps: one was never declared, and would put every later run a step too late.
  // Fewer: a run is late, and must still find its own step, or it is lost.
  const bool surplus = next_run_ > step + 1;
  if (next_run_ == step + 1) level_at_ = step;
  if (!in_doubt_ && !surplus && step < level_at_ + kOwedMax) return;
  in_doubt_ = false;
  level_at_ = step;
  runs_.clear();
  next_run_ = step + 1;
}

std::optional<Reached> Pairing::match(uint64_t step) {
  const auto run = runs_.find(step);
  if (run == runs_.end() || step > last_declared_) return std::nullopt;
  const auto declared = steps_.find(step);
  if (declared == steps_.end() || declared->second != run->second.chunks) return doubt();
  return Reached{step, run->second.length};
}

std::nullopt_t Pairing::doubt() {
  in_doubt_ = true;
  runs_.clear();
  return std::nullopt;
}

}  // namespace kvxferd
