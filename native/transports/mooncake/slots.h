// Registered memory in slots of one frame each, which all Mooncake links of a daemon share.
#pragma once

#include <map>
#include <memory>
#include <optional>
#include <stdexcept>
#include <vector>

#include "dataplane/worker.h"

namespace kvxferd {

// Its owner's lock guards it.
class FrameSlots {
 public:
  static constexpr size_t kBytesEach = sizeof(Buffer);

  explicit FrameSlots(std::shared_ptr<Mapping> memory) : memory_(std::move(memory)) {
    if (count() == 0) throw std::invalid_argument("the staging memory holds no frame");
    for (uint32_t slot = count(); slot > 0; --slot) free_.push_back(slot - 1);
  }

  uint32_t count() const { return memory_->size() / kBytesEach; }
  std::byte* data(uint32_t slot) const { return memory_->data() + slot * kBytesEach; }

  // Without one, the waiter is woken when one comes back. Half of them are only for data
  // connections that have none, so that a few stuck peers cannot hold them all.
  std::optional<uint32_t> take(const std::shared_ptr<Sleeper>& waiter, bool has_one) {
    if (free_.size() <= (has_one ? count() / 2 : 0)) {
      if (!has_one) waiters_[waiter.get()] = waiter;
      return std::nullopt;
    }
    const uint32_t slot = free_.back();
    free_.pop_back();
    return slot;
  }

  void give_back(uint32_t slot, Wakeups& wakeups) {
    free_.push_back(slot);
    for (const auto& [_, known] : std::exchange(waiters_, {})) {
      if (auto waiter = known.lock()) wakeups.add(std::move(waiter));
    }
  }

 private:
  const std::shared_ptr<Mapping> memory_;
  std::vector<uint32_t> free_;
  std::map<const Sleeper*, std::weak_ptr<Sleeper>> waiters_;
};

}  // namespace kvxferd
