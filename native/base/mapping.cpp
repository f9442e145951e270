#include "base/mapping.h"

#include <fcntl.h>
#include <linux/mempolicy.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <condition_variable>
#include <deque>
#include <mutex>
#include <span>
#include <stdexcept>

#include "base/system.h"

namespace kvxferd {
namespace {

// Any thread that maps memory, as malloc does, waits for the slice that is being unmapped.
constexpr size_t kUnmapSliceBytes = 8 << 20;
constexpr size_t kHugePageBytes = 2 << 20;
// Older headers lack these two.
constexpr int kMadvisePopulateRead = 22;
constexpr int kMadviseCollapse = 25;

struct NodeMask {
  static constexpr unsigned long kBits = 1024;
  static constexpr unsigned long kCount = kBits + 1;  // the kernel reads one bit fewer

  explicit NodeMask(uint32_t node) { words.at(node / 64) = uint64_t{1} << node % 64; }

  std::array<uint64_t, kBits / 64> words{};
};

// Huge pages can back a mapping only if it starts on their boundary.
std::byte* map_aligned(size_t bytes, int protection, int flags, int fd) {
  const size_t page = sysconf(_SC_PAGESIZE), length = (bytes + page - 1) / page * page;
  void* area =
      mmap(nullptr, length + kHugePageBytes, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (area == MAP_FAILED) throw_errno("mapping " + std::to_string(bytes) + " bytes");
  const size_t lead = -reinterpret_cast<uintptr_t>(area) % kHugePageBytes;
  std::byte* const start = static_cast<std::byte*>(area) + lead;
  if (lead > 0) munmap(area, lead);
  munmap(start + length, kHugePageBytes - lead);
  if (mmap(start, bytes, protection, flags | MAP_FIXED, fd, 0) == MAP_FAILED) {
    const int error = errno;
    munmap(start, length);
    errno = error;
    throw_errno("mapping " + std::to_string(bytes) + " bytes");
  }
  return start;
}

class Unmapper {
 public:
  void add(std::span<std::byte> area) {
    std::lock_guard lock(mutex_);
    areas_.push_back(area);
    added_.notify_one();
  }

  [[noreturn]] void run() {
    for (;;) {
      std::unique_lock lock(mutex_);
      added_.wait(lock, [&] { return !areas_.empty(); });
      const std::span<std::byte> area = areas_.front();
      areas_.pop_front();
      lock.unlock();
      for (size_t at = 0; at < area.size(); at += kUnmapSliceBytes) {
        munmap(area.data() + at, std::min(kUnmapSliceBytes, area.size() - at));
      }
    }
  }

 private:
  std::mutex mutex_;
  std::condition_variable added_;
  std::deque<std::span<std::byte>> areas_;
};

std::atomic<Unmapper*> unmapper = nullptr;

}  // namespace

void prefer_node(uint32_t node) {
  const NodeMask mask(node);
  if (syscall(SYS_set_mempolicy, MPOL_PREFERRED, mask.words.data(), mask.kCount) != 0) {
    throw_errno("choosing NUMA node " + std::to_string(node));
  }
}

void start_unmapper() {
  if (unmapper.load()) return;
  auto made = std::make_unique<Unmapper>();
  start_thread("kvxferd-unmap", [it = made.get()] { it->run(); }).detach();
  unmapper = made.release();
}

Mapping::Mapping(int fd, Access access) {
  const int seals = fcntl(fd, F_GET_SEALS);
  if (seals < 0 || !(seals & F_SEAL_SHRINK)) {
    throw std::invalid_argument("shared memory must be a memfd that is sealed against shrinking");
  }
  struct stat status;
  if (fstat(fd, &status) != 0) throw_errno("sizing shared memory");
  size_ = static_cast<size_t>(status.st_size);
  const int protection = access == Access::kWrite ? PROT_READ | PROT_WRITE : PROT_READ;
  data_ = map_aligned(size_, protection, MAP_SHARED, fd);
  madvise(data_, size_, MADV_DONTDUMP);  // KV is users' prompts
}

Mapping::~Mapping() {
  if (Unmapper* const thread = unmapper.load(); thread && size_ > kUnmapSliceBytes) {
    try {
      thread->add({data_, size_});
      return;
    } catch (const std::bad_alloc&) {
    }
  }
  munmap(data_, size_);
}

void Mapping::prefer_huge_pages() const {
  // Collapsing works even where shared memory gets no huge pages, but needs a page to start from.
  for (size_t at = 0; size_ - at >= kHugePageBytes; at += kHugePageBytes) {
    if (madvise(data_ + at, 1, kMadvisePopulateRead) != 0) return;
    if (madvise(data_ + at, kHugePageBytes, kMadviseCollapse) != 0 && errno != EAGAIN) return;
  }
}

void Mapping::prefer_node(uint32_t node) const {
  const NodeMask mask(node);
  if (syscall(SYS_mbind, data_, size_, MPOL_PREFERRED, mask.words.data(), mask.kCount, 0) != 0) {
    throw_errno("choosing NUMA node " + std::to_string(node));
  }
}

void Mapping::populate(size_t offset, size_t bytes) const {
  if (offset >= size_) return;
  // In slices, since any thread that maps memory meanwhile waits for the call.
  const size_t end = offset + std::min(bytes, size_ - offset);
  for (size_t at = offset; at < end; at += kHugePageBytes) {
    if (madvise(data_ + at, std::min(kHugePageBytes, end - at), kMadvisePopulateRead) != 0) return;
  }
}

}  // namespace kvxferd
