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

// Wakes a SignalTimer's thread.
struct SignalAlarm {
  static constexpr int64_t kHoldNs = 10'000'000;

  void set() {
    if (!is_set.load() && !is_set.exchange(true)) timer.set(now_ns() + kHoldNs);
  }

  const TimerFd timer;
  std::atomic<bool> is_set = false;
};

// Signals the layers of one step. Its callers hold the GIL, but for those of send_unsent().
class Signaller {
 public:
  // Waking the daemon costs the engine as much as moving so many bytes costs the daemon.
  static constexpr uint64_t kFewBytes = 256 << 10;
  static constexpr uint64_t kHeldBytesMax = 1 << 20;

  Signaller(int queue, uint64_t step, uint32_t layers, Chunks chunks);

  // From now on a signal waits until enough bytes are ready, the last layer is, or the alarm rings.
  void hold_back(std::shared_ptr<SignalAlarm> alarm, uint64_t layer_bytes);
  // `layer` counts from the rank's first. What a full queue refuses goes with a later one.
  // Returns false if there is no such layer, or the step is over.
  bool signal(uint64_t layer) noexcept;
  // From any thread. Returns whether there was anything to send.
  bool send_unsent() noexcept;
  // Ends the step. Returns whether every layer's signal went.
  bool finish() {
    finished_ = true;
    return sent_ == layers_;
  }

 private:
  bool may_wait(uint32_t layer) const;

  const int queue_;
  const uint32_t layers_;
  const uint64_t step_;
  std::shared_ptr<SignalAlarm> alarm_;  // null if nothing is held back
  uint64_t layer_bytes_ = 0;
  uint32_t called_count_ = 0;
  std::atomic<uint32_t> sent_ = 0;
  std::atomic<bool> finished_ = false;
  std::atomic<uint64_t> unsent_[kLayersMax / 64] = {};  // whoever clears a bit sends that layer
  std::bitset<kLayersMax> called_;
  Chunks chunks_;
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
