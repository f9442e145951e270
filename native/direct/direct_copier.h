// The engine's end of the direct path: one thread packs frames, and one reads and unpacks them. As
// the device copier, it knows nothing of requests, and never takes the GIL.
#pragma once

#include "direct/direct_state.h"
#include "engine/detached_threads.h"

namespace kvxferd {

class DirectCopier {
 public:
  // `memory` has the ring's device_bytes(). A read that takes longer than the timeout is given up.
  DirectCopier(std::shared_ptr<FencedCache> cache, std::shared_ptr<DirectRing> ring,
               std::shared_ptr<DeviceMemory> memory, std::shared_ptr<Reader> reader,
               int64_t read_timeout_ns);
  ~DirectCopier() { close(0); }

  // Returns whether a trial read from it has succeeded.
  bool add_source(uint64_t id, RemoteRing ring);
  void remove_source(uint64_t id);
  // Returns whether the threads ended in time. Until they have, the tensors must stay.
  bool close(int64_t timeout_ns);

 private:
  template <typename Loop>
  void start(const char* name);

  const std::shared_ptr<DirectState> state_;
  DetachedThreads threads_;
};

}  // namespace kvxferd
