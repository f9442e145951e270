// The ring of the direct path. Its slots lie in the engine's device memory, so the shared memory
// holds only their commands.
//
// Outgoing slots work as a Ring's do towards the host: the engine packs a frame, and leaves its
// checksum here. An incoming slot has a ReadCommand beside its CopyCommand. Those end in any order,
// since each may read from another source.
#pragma once

#include "shm/ring.h"

namespace kvxferd {

// Has a frame read from a source's slot, checked, and unpacked as the slot's CopyCommand says.
struct ReadCommand {
  enum State : uint32_t { kDone, kPosted, kUnread, kLate, kDamaged };

  std::atomic<State> state;  // the daemon posts, and the engine sets the outcome
  uint32_t checksum;
  uint64_t order;   // of posting
  uint64_t source;  // the daemon's id for it
  uint32_t source_slot;
  uint32_t bytes;  // of the whole frame
  uint32_t from;   // where in the frame the runs begin
  uint32_t reads;  // 0 if the slot's last command has read this frame
};

class DirectRing : public Ring {
 public:
  static uint64_t file_bytes(uint64_t bytes) {
    return Ring::file_bytes(bytes, Use::kDirect) + sizeof(Memory);
  }

  DirectRing(int fd, uint64_t bytes)
      : Ring(fd, bytes, Use::kDirect), memory_at_(Ring::file_bytes(bytes, Use::kDirect)) {
    if (mapping().size() < file_bytes(bytes)) throw std::invalid_argument("the ring is too small");
  }

  std::atomic<uint32_t>& checksum(uint32_t outgoing_slot) const {
    return memory().checksums[outgoing_slot];
  }
  ReadCommand& read_command(uint32_t incoming_slot) const { return memory().reads[incoming_slot]; }

  // The device memory holds the outgoing slots, the incoming ones, one for trial reads, and last a
  // spare one that no library gets to see.
  uint64_t outgoing_at(uint32_t slot) const { return uint64_t{slot} * slot_bytes(); }
  uint64_t incoming_at(uint32_t slot) const { return outgoing_at(slots() + slot); }
  uint64_t trial_at() const { return incoming_at(slots()); }
  uint64_t registered_bytes() const { return trial_at() + slot_bytes(); }
  uint64_t spare_at() const { return registered_bytes(); }
  uint64_t device_bytes() const { return spare_at() + slot_bytes(); }

 private:
  struct Memory {
    std::atomic<uint32_t> checksums[kDirectSlotsMax];
    ReadCommand reads[kDirectSlotsMax];
  };

  Memory& memory() const { return *reinterpret_cast<Memory*>(mapping().data() + memory_at_); }

  const uint64_t memory_at_;
};

}  // namespace kvxferd
