// Threads that wait for a device. A device can hang, so nobody waits for them without a limit, and
// they own what they use.
#pragma once

#include <unistd.h>

#include <algorithm>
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
  bool inherited() const { return getpid() != owner_; }

  // Returns whether all have ended.
  bool join(int64_t timeout_ns) const {
    const auto deadline = std::chrono::steady_clock::now() + std::chrono::nanoseconds(timeout_ns);
    return std::ranges::all_of(
        ends_, [&](auto& end) { return end.wait_until(deadline) == std::future_status::ready; });
  }

 private:
  const pid_t owner_ = getpid();
  std::vector<std::future<void>> ends_;
};

}  // namespace kvxferd
