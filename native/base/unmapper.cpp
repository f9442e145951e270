#include "base/unmapper.h"

#include <sys/mman.h>

#include <algorithm>
#include <atomic>
#include <condition_variable>
#include <deque>
#include <memory>
#include <mutex>
#include <span>

#include "base/system.h"

namespace kvxferd {
namespace {

// Any thread that maps memory, as malloc does, waits for the slice that is being unmapped.
constexpr size_t kSliceBytes = 8 << 20;

class Unmapper {
 public:
  void add(std::span<std::byte> area) {
    std::lock_guard lock(mutex_);
    areas_.push_back(area);
    added_.notify_one();
  }

  [[noreturn]] void run() {
    for (;;) {
      const std::span<std::byte> area = next();
      for (size_t at = 0; at < area.size(); at += kSliceBytes) {
        munmap(area.data() + at, std::min(kSliceBytes, area.size() - at));
      }
    }
  }

 private:
  std::span<std::byte> next() {
    std::unique_lock lock(mutex_);
    added_.wait(lock, [&] { return !areas_.empty(); });
    const std::span<std::byte> area = areas_.front();
    areas_.pop_front();
    return area;
  }

  std::mutex mutex_;
  std::condition_variable added_;
  std::deque<std::span<std::byte>> areas_;
};

std::atomic<Unmapper*> unmapper = nullptr;

}  // namespace

void start_unmapper() {
  if (unmapper.load()) return;
  auto made = std::make_unique<Unmapper>();
  start_thread("kvxferd-unmap", [it = made.get()] { it->run(); }).detach();
  unmapper = made.release();
}

void unmap(std::byte* data, size_t bytes) noexcept {
  if (Unmapper* const thread = unmapper.load(); thread && bytes > kSliceBytes) {
    try {
      return thread->add({data, bytes});
    } catch (const std::bad_alloc&) {
    }
  }
  munmap(data, bytes);
}

}  // namespace kvxferd
