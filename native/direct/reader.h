// What the direct path needs of a library such as NIXL: one-sided reads, which end in any order.
// One thread makes these calls, and none of them waits for a peer.
#pragma once

#include <cstdint>
#include <string>
#include <vector>

namespace kvxferd {

// A sending rank's outgoing slots, as the library knows them.
struct RemoteRing {
  std::string peer;
  uint64_t address;
  uint32_t slots;
  uint32_t slot_bytes;
  int32_t device;  // its index, or -1 for host memory
};

class Reader {
 public:
  struct Ended {
    uint64_t ticket;
    bool well;
  };

  virtual ~Reader() = default;

  virtual void begin(uint64_t ticket, const RemoteRing& source, uint64_t from, uintptr_t to,
                     uint32_t bytes) = 0;
  // Appends the reads that have ended. One that did not end well may still write.
  virtual void collect(std::vector<Ended>& ended) = 0;
  // Nobody waits for it any more. It too may still write, and collect() may yet list it.
  virtual void abandon(uint64_t ticket) = 0;
  // Or else it wakes the calling thread when a read has ended.
  virtual bool needs_polling() const = 0;
};

}  // namespace kvxferd
