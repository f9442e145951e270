// Threads that wait for a device. A device can hang, so nobody waits for them without a limit, and
// they own what they use.
#pragma once

#include <pthread.h>

#include <algorithm>
#include <atomic>
#include <chrono>
#include <future>
#include <vector>

#include "base/system.h"

namespace kvxferd {

class DetachedThreads {
 public:
  void start(const char* name, std::function<void()> body) {
    const auto ended = std::make_shared<std::promise<void>>();
    ends_.push_back(ended->get_future());
    start_thread(name, [ended, body = std::move(body)]() mutable {
      body();
      body = nullptr;
      ended->set_value();
    }).detach();
  }

  // A forked child has none of the threads, and perhaps a lock that one of them held.
  bool inherited() const { return forks_.load(std::memory_order_relaxed) != forks_before_; }

  // Returns whether all have ended.
  bool join(int64_t timeout_ns) const {
    const auto deadline = std::chrono::steady_clock::now() + std::chrono::nanoseconds(timeout_ns);
    return std::ranges::all_of(
        ends_, [&](auto& end) { return end.wait_until(deadline) == std::future_status::ready; });
  }

 private:
  // Counted, since every layer asks and getpid() is a system call.
  static uint32_t count_forks() {
    [[maybe_unused]] static const int once = pthread_atfork(nullptr, nullptr, [] { ++forks_; });
    return forks_;
  }

  static inline std::atomic<uint32_t> forks_ = 0;  // between the first process and this one
  const uint32_t forks_before_ = count_forks();
  std::vector<std::future<void>> ends_;
};

}  // namespace kvxferd
