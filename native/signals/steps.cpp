#include "signals/steps.h"

#include <algorithm>
#include <array>
#include <stdexcept>

namespace kvxferd {

void Steps::declare(uint64_t step, uint32_t layers, std::vector<Binding> bindings, uint64_t run,
                    Chunks chunks) {
  Wakeups wakeups;
  std::lock_guard lock(mutex_);
  if (step <= last_declared_) throw std::invalid_argument("steps are declared out of order");
  if (layers > kLayersMax) throw std::invalid_argument("a step has too many layers");
  if (open_.size() >= kOpenMax) {
    throw std::invalid_argument("a rank may have " + std::to_string(kOpenMax) + " steps open");
  }
  last_declared_ = step;
  if (!bindings.empty()) open_[step] = {layers, std::move(bindings), chunks.empty() ? 0 : run, {}};
  if (const auto early = early_.find(step); early != early_.end()) {
    write(step, early->second, wakeups);
  }
  early_.erase(early_.begin(), early_.upper_bound(step));
  if (!chunks.empty()) advance_run(pairing_.declare(run, std::move(chunks)), wakeups);
}

void Steps::end(uint64_t step) {
  Wakeups wakeups;
  std::lock_guard lock(mutex_);
  write(step, ~Layers{}, wakeups);
}

bool Steps::in_doubt() const {
  std::lock_guard lock(mutex_);
  return pairing_.in_doubt();
}

void Steps::own_signal(uint64_t step, uint32_t layer) {
  if (layer >= kLayersMax) return count_malformed();
  Wakeups wakeups;
  std::lock_guard lock(mutex_);
  if (step <= last_declared_) {
    write(step, Layers{}.set(layer), wakeups);
  } else if (early_.size() < kEarlyMax || early_.contains(step)) {
    early_[step].set(layer);
  } else {
    ++data_plane_->stats.signals_ignored;
  }
  ++data_plane_->stats.signals_read;
}

void Steps::foreign_signal(uint32_t counter, Chunks chunks) {
  Wakeups wakeups;
  std::lock_guard lock(mutex_);
  if (!chunks.empty()) {
    advance_run(pairing_.signal(counter, std::move(chunks)), wakeups);
    if (pairing_.in_doubt()) ++data_plane_->stats.signals_ignored;
  }
  ++data_plane_->stats.signals_read;
}

void Steps::barrier(uint64_t run) {
  std::lock_guard lock(mutex_);
  pairing_.barrier(run);
}

void Steps::counter_reached(Reached reached) {
  Wakeups wakeups;
  std::lock_guard lock(mutex_);
  ++data_plane_->stats.signals_read;
  advance(reached, wakeups);
}

void Steps::advance_run(std::optional<Reached> reached, Wakeups& wakeups) {
  if (!reached) return;
  const auto found =
      std::ranges::find(open_, reached->step, [](auto& entry) { return entry.second.run; });
  if (found != open_.end()) advance({found->first, reached->layers}, wakeups);
}

void Steps::advance(Reached reached, Wakeups& wakeups) {
  write(reached.step, ~(~Layers{} << reached.layers), wakeups);
}

void Steps::write(uint64_t number, Layers layers, Wakeups& wakeups) {
  const auto found = open_.find(number);
  if (found == open_.end()) return;
  Step& step = found->second;
  std::array<uint32_t, kLayersMax> news;
  size_t count = 0;
  for (uint32_t layer = 0; layer < step.layers; ++layer) {
    if (!layers[layer] || step.written[layer]) continue;
    step.written.set(layer);
    news[count++] = layer;
  }
  // The first layer puts every stream in its queue, so that a long one cannot fill a ring ahead of
  // a short one. It gets the others at once, or a data thread would make a frame of each.
  const int64_t now = now_ns();
  const std::span<const uint32_t> all(news.data(), count);
  const size_t first = std::min<size_t>(count, 1);
  for (const auto some : {all.first(first), all.subspan(first)}) {
    if (some.empty()) break;
    for (const Binding& binding : step.bindings) {
      binding.stream->layers_written(some, binding.tokens, now, wakeups);
    }
  }
  if (step.written.count() == step.layers) open_.erase(found);
}

}  // namespace kvxferd
