// The commons: slots towards the host that all of a crew's movers have pinned, and that the daemon
// lends to whichever needs them. It has the form of a ring. Everything here needs the hub's lock.
#pragma once

#include <memory>
#include <vector>

#include "base/ring.h"

namespace kvxferd {

struct Commons {
  explicit Commons(std::shared_ptr<Ring> ring) : ring(std::move(ring)) {
    for (uint32_t slot = this->ring->all_slots(); slot-- > 0;) free.push_back(slot);
  }

  uint64_t bytes() const { return uint64_t{ring->all_slots()} * ring->slot_bytes(); }

  const std::shared_ptr<Ring> ring;
  // A slot whose order was open when its rank left never comes back: a device may still write it.
  std::vector<uint32_t> free;
};

}  // namespace kvxferd
