// Waking threads after a lock is released: woken earlier, they would only wait for that lock.
#pragma once

#include <atomic>
#include <memory>
#include <vector>

#include "base/system.h"

namespace kvxferd {

// A thread, or a data connection, that sleeps until it is woken.
class Sleeper {
 public:
  virtual ~Sleeper() = default;
  virtual void wake() = 0;
};

// Wakes its sleepers when it goes out of scope. Declare it before the lock.
class Wakeups {
 public:
  Wakeups() = default;
  Wakeups(const Wakeups&) = delete;
  ~Wakeups() {
    for (const auto& sleeper : sleepers_) sleeper->wake();
  }

  void add(std::shared_ptr<Sleeper> sleeper) {
    if (sleepers_.empty() || sleepers_.back() != sleeper) sleepers_.push_back(std::move(sleeper));
  }

 private:
  std::vector<std::shared_ptr<Sleeper>> sleepers_;
};

// Wakes one thread of any process, and costs no system call while that thread is awake. The thread
// reads rings(), looks for work, and passes what it read to wait().
class Doorbell {
 public:
  uint32_t rings() const { return rings_.load(); }
  void ring() {
    rings_.fetch_add(1);
    if (asleep_.load()) futex_wake(rings_);
  }
  // Always makes the system call, and so trusts nothing that another process could have written.
  void force_ring() {
    rings_.fetch_add(1);
    futex_wake(rings_);
  }
  void wait(uint32_t seen, int64_t timeout_ns) {
    asleep_.store(1);
    futex_wait(rings_, seen, timeout_ns);
    asleep_.store(0);
  }

 private:
  std::atomic<uint32_t> rings_;
  std::atomic<uint32_t> asleep_;
};

}  // namespace kvxferd
