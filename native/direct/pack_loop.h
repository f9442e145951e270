// The engine's thread that packs outgoing frames into their slots, in the order of their commands.
#pragma once

#include <deque>

#include "direct/direct_state.h"

namespace kvxferd {

class PackLoop {
 public:
  explicit PackLoop(std::shared_ptr<DirectState> state)
      : state_(std::move(state)),
        cache_(*state_->cache),
        ring_(*state_->ring),
        queue_(ring_.queue(Direction::kToHost)),
        stream_(cache_.device) {}

  // Returns false when the thread is to end.
  bool step() {
    const uint32_t seen = queue_.doorbell.rings();
    if (state_->stopping) return false;
    const size_t packs_max = cache_.device->synchronous() ? 1 : kPacksMax;
    if (taken_ != queue_.posted.load() && packs_.size() < packs_max) {
      submit();
    } else if (!packs_.empty()) {
      finish();
    } else {
      queue_.doorbell.wait(seen, kSleepNs);
    }
    return true;
  }
  void end() { stream_.drain(); }

 private:
  static constexpr size_t kPacksMax = 4;
  static constexpr int64_t kSleepNs = 60'000'000'000;

  struct Pack {
    uint32_t slot;
    std::unique_ptr<DeviceEvent> end;
  };

  void submit() {
    const uint32_t slot = queue_.slots[taken_++ % Ring::kSlotsMax].load();
    if (slot >= ring_.slots()) throw std::out_of_range("the daemon named no slot of the ring");
    CopyCommand& command = ring_.command(Direction::kToHost, slot);
    command.started_ns = now_ns();
    copies_.clear();
    if (cache_.holds(command.lease())) {
      cache_.locate(command, state_->at(ring_.outgoing_at(slot)), ring_.slot_bytes(), copies_);
    }
    if (!copies_.empty()) stream_->pack(copies_, slot);
    packs_.push_back({slot, stream_.record()});
  }

  void finish() {
    const auto& [slot, end] = packs_.front();
    end->wait();
    ring_.checksum(slot) = stream_->checksum(slot);
    ring_.command(Direction::kToHost, slot).finished_ns = now_ns();
    packs_.pop_front();
    queue_.done.fetch_add(1);
    cache_.progress->wake();
  }

  const std::shared_ptr<DirectState> state_;
  const FencedCache& cache_;
  const DirectRing& ring_;
  Ring::Queue& queue_;
  const PackingStream stream_;
  uint32_t taken_ = 0;
  std::deque<Pack> packs_;
  std::vector<Copy> copies_;
};

}  // namespace kvxferd
