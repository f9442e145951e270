// The ring: shared memory through which the KV of an engine's own tensors passes.
//
// Each direction has its own slots, so neither can starve the other. The daemon fills in a slot's
// copy command and posts it. The engine's device copier copies between the slot and the tensors,
// and counts the command as done. Commands are done in the order of posting.
#pragma once

#include <algorithm>
#include <atomic>
#include <span>
#include <stdexcept>

#include "base/mapping.h"
#include "base/wakeups.h"
#include "devices/device.h"
#include "kernels/copy.h"
#include "shm/control_table.h"

namespace kvxferd {

// The slot's bytes stand for these runs, which are given as if the tensors were a mapped cache. The
// device copier skips a command whose control entry no longer holds the generation.
struct CopyCommand {
  static constexpr uint32_t kRunsMax = 1024;

  Lease lease() const { return {control_entry, generation}; }
  void set(Lease lease, std::span<const Run> given) {
    generation = lease.generation;
    control_entry = lease.entry;
    run_count = given.size();
    std::ranges::copy(given, runs);
  }

  uint64_t generation;
  uint32_t control_entry;
  uint32_t run_count;
  int64_t started_ns;  // these two are the device copier's
  int64_t finished_ns;
  Run runs[kRunsMax];
};

class Ring {
 public:
  static constexpr uint64_t kBytesMin = 64 << 10;
  static constexpr uint64_t kBytesMax = uint64_t{4} << 30;
  static constexpr uint64_t kSlotBytesMax = 512 << 10;
  static constexpr uint32_t kSlotsMax = kBytesMax / 2 / kSlotBytesMax;
  static constexpr uint64_t kDirectSlotBytesMax = 8 << 20;
  static constexpr uint32_t kDirectSlotsMax = kBytesMax / 2 / kDirectSlotBytesMax;

  // A slot of shared staging is named by that memory's id, shifted by this, plus the slot's index.
  static constexpr int kStagingIdShift = 16;

  enum class Use {
    kOwn,
    kSharedStaging,  // smaller slots, all towards the host, and its queues stay unused
    kDirect,         // larger slots, which lie elsewhere; see DirectRing
  };

  struct Queue {
    alignas(128) Doorbell doorbell;  // the device copier's
    std::atomic<uint32_t> posted;
    std::atomic<uint32_t> retired;  // the copier has ended, and none of its copies is running
    alignas(128) std::atomic<uint32_t> done;
    std::atomic<uint32_t> slots[kSlotsMax];  // of the n-th command, at n % kSlotsMax
  };

  // The size of the file for a ring with `bytes` of slots. It is whole pages on any processor.
  static uint64_t file_bytes(uint64_t bytes, Use use = Use::kOwn) {
    const Shape shape(bytes, use);
    return (shape.commands_at() + 2 * shape.slots * sizeof(CopyCommand) + 0xFFFF) &
           ~uint64_t{0xFFFF};
  }

  Ring(int fd, uint64_t bytes, Use use = Use::kOwn)
      : mapping_(fd, Access::kWrite), shape_(bytes, use) {
    if (mapping_.size() < file_bytes(bytes, use))
      throw std::invalid_argument("the ring is too small");
  }

  const Mapping& mapping() const { return mapping_; }
  uint32_t slots() const { return shape_.slots; }  // in each direction
  uint32_t all_slots() const { return 2 * shape_.slots; }
  uint32_t slot_bytes() const { return shape_.slot_bytes; }

  // Fill it past the cache. Another core read it last, and unless the two share a cache, taking its
  // lines back is twice as slow as writing to memory.
  std::byte* slot(Direction direction, uint32_t slot) const {
    return mapping_.data() + index(direction, slot) * shape_.slot_bytes;
  }
  Queue& queue(Direction direction) const {
    return reinterpret_cast<Queue*>(mapping_.data() + shape_.queues_at())[side(direction)];
  }
  CopyCommand& command(Direction direction, uint32_t slot) const {
    return reinterpret_cast<CopyCommand*>(mapping_.data() +
                                          shape_.commands_at())[index(direction, slot)];
  }

 private:
  struct Shape {
    Shape(uint64_t bytes, Use use) {
      if (bytes < kBytesMin || bytes > kBytesMax) throw std::invalid_argument("no such ring size");
      direct = use == Use::kDirect;
      const uint64_t wanted = bytes / (use == Use::kOwn ? 8 : direct ? 32 : 64) & ~4095;
      slot_bytes = std::clamp<uint64_t>(wanted, 4096, direct ? kDirectSlotBytesMax : kSlotBytesMax);
      slots = bytes / 2 / slot_bytes;
    }
    uint64_t queues_at() const { return direct ? 0 : uint64_t{2} * slots * slot_bytes; }
    uint64_t commands_at() const { return queues_at() + 2 * sizeof(Queue); }

    bool direct;
    uint32_t slots;
    uint32_t slot_bytes;
  };

  static uint64_t side(Direction direction) { return direction == Direction::kToDevice; }
  uint64_t index(Direction direction, uint32_t slot) const {
    return side(direction) * shape_.slots + slot;
  }

  Mapping mapping_;
  Shape shape_;
};

}  // namespace kvxferd
