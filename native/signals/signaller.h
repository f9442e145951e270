// The engine's end of the queue. Nothing here ever blocks the caller.
#pragma once

#include <sys/types.h>

#include <atomic>
#include <bitset>
#include <memory>
#include <thread>
#include <vector>

#include "shm/control_table.h"
#include "signals/message.h"

namespace kvxferd {

// Signals the layers of one step. Not thread-safe: its callers hold the GIL.
class Signaller {
 public:
  Signaller(int queue, uint64_t step, uint32_t layers, const Chunks& chunks);

  // `layer` counts from the rank's first. What a full queue refuses goes with the next call.
  // Returns false if there is no such layer, or the step is over.
  bool signal(uint64_t layer) noexcept;
  // Ends the step. Returns whether every layer's signal went.
  bool finish() {
    finished_ = true;
    return sent_ == layers_;
  }

 private:
  const int queue_;
  const uint32_t layers_;
  bool finished_ = false;
  uint32_t sent_ = 0;
  std::bitset<kLayersMax> called_;
  std::vector<uint32_t> unsent_;
  LayerMessage message_;
};

// Returns whether the queue took it. A lost barrier only prolongs the daemon's doubt.
bool send_barrier(int queue, uint64_t attachment, uint64_t runs);

// Empties a foreign sender's queue while the daemon does not, since that sender would block. It is
// a native thread because the blocked sender may be holding the GIL.
class QueueGuard {
 public:
  QueueGuard(std::shared_ptr<ControlTable> control_table, int queue);
  ~QueueGuard() { close(); }

  void close();

 private:
  void run();
  bool queue_has_messages() const;
  void drain() const;

  const std::shared_ptr<ControlTable> control_table_;
  const int queue_;
  const pid_t owner_;
  std::atomic<uint32_t> stopping_ = 0;
  std::thread thread_;
};

}  // namespace kvxferd
