// Where an outbound stream's bytes go: a link to another daemon, or the prefix pool.
#pragma once

#include <atomic>
#include <memory>

#include "base/wakeups.h"

namespace kvxferd {

class Outbound;

class Outlet {
 public:
  virtual ~Outlet() = default;

  // These need the data plane's lock. A stream with bytes to give queues for each frame.
  virtual void enqueue(std::shared_ptr<Outbound> stream, Wakeups& wakeups) = 0;
  virtual uint64_t frame_bytes_max() const = 0;

  // When bytes last passed it.
  std::atomic<int64_t> moved_ns = 0;
};

}  // namespace kvxferd
