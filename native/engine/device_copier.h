// The engine's end of the ring: a thread for each direction, which copies on a stream of its own
// what the daemon commands. It knows nothing of requests, and never takes the GIL.
#pragma once

#include <memory>
#include <vector>

#include "engine/detached_threads.h"
#include "engine/fenced_cache.h"

namespace kvxferd {

class DeviceCopier {
 public:
  DeviceCopier(std::shared_ptr<Device> device, std::shared_ptr<ControlTable> control_table,
               std::shared_ptr<DeviceProgress> progress, std::shared_ptr<Ring> ring,
               Tensors tensors);
  ~DeviceCopier() { close(0); }

  // Pins the shared staging, in place of an earlier daemon's. Returns the id by which commands
  // name it.
  uint32_t borrow(std::shared_ptr<Ring> shared_staging);
  // The fence: once a control entry's lease is revoked and this is false, nothing writes its
  // blocks. When it turns false after a revocation, the control entry announces its end.
  bool writes(uint32_t control_entry) const;
  // For the direct path, which writes behind the same fence.
  std::shared_ptr<FencedCache> cache() const;
  // Returns whether the threads ended in time. Until they have, the tensors must stay.
  bool close(int64_t timeout_ns);

 private:
  struct Shared;
  class CopyLoop;

  const std::shared_ptr<Shared> shared_;
  DetachedThreads threads_;
};

}  // namespace kvxferd
