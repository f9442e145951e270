// One rank's open sends and saves, by the handles that its client gives them. For Python's thread.
#pragma once

#include <memory>
#include <stdexcept>
#include <unordered_map>
#include <vector>

#include "signals/steps.h"

namespace kvxferd {

// A step takes the transfer of that handle up to that many tokens.
struct Reach {
  uint64_t handle;
  uint32_t tokens;
};

class OutboundTable {
 public:
  explicit OutboundTable(std::shared_ptr<AttachedRank> rank) : rank_(std::move(rank)) {}

  // The handle is the first attempt's generation. Nothing of a `held` stream is read until its
  // release().
  std::shared_ptr<Outbound> open(Traffic traffic, uint64_t handle, uint32_t control_entry,
                                 BlockTables tables, uint32_t written, bool held) {
    const size_t groups = tables.size();
    auto stream = std::make_shared<Outbound>(rank_, traffic, control_entry, handle,
                                             std::move(tables), written);
    if (!open_.try_emplace(handle, Open{stream, traffic, control_entry, groups}).second) {
      throw std::invalid_argument("that handle is open already");
    }
    if (held) stream->hold();
    return stream;
  }

  // Closes the stream, and returns that of a new attempt, which has no blocks yet.
  std::shared_ptr<Outbound> restart(uint64_t handle, uint64_t generation) {
    auto& [stream, traffic, control_entry, groups] = open_.at(handle);
    stream->close();
    return stream = std::make_shared<Outbound>(rank_, traffic, control_entry, generation,
                                               BlockTables(groups), 0);
  }

  // The fence. It does nothing for a handle that is not open.
  void close(uint64_t handle, bool delivered) {
    if (const auto closing = open_.extract(handle)) {
      Outbound& stream = *closing.mapped().stream;
      delivered ? stream.close_delivered() : stream.close();
    }
  }

  // The current attempt's stream, or null.
  std::shared_ptr<Outbound> find(uint64_t handle) const {
    const auto found = open_.find(handle);
    return found == open_.end() ? nullptr : found->second.stream;
  }

  // Leaves out the transfers that have ended meanwhile.
  std::vector<Binding> bind(const std::vector<Reach>& reaches) const {
    std::vector<Binding> bindings;
    for (const auto& [handle, tokens] : reaches) {
      if (auto stream = find(handle)) bindings.push_back({std::move(stream), tokens});
    }
    return bindings;
  }

  size_t size() const { return open_.size(); }

 private:
  struct Open {
    std::shared_ptr<Outbound> stream;
    Traffic traffic;
    uint32_t control_entry;
    size_t groups;
  };

  const std::shared_ptr<AttachedRank> rank_;
  std::unordered_map<uint64_t, Open> open_;
};

}  // namespace kvxferd
