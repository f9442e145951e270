#include "base/system.h"

#include <fcntl.h>
#include <linux/futex.h>
#include <linux/mempolicy.h>
#include <pthread.h>
#include <sys/eventfd.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <sys/timerfd.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <climits>
#include <csignal>
#include <ctime>
#include <stdexcept>
#include <system_error>

#include "base/unmapper.h"

namespace kvxferd {

namespace {
constexpr int64_t kSecondNs = 1'000'000'000;
constexpr size_t kHugePageBytes = 2 << 20;
// Older headers lack these two.
constexpr int kMadvisePopulateRead = 22;
constexpr int kMadviseCollapse = 25;

struct NodeMask {
  static constexpr unsigned long kBits = 1024;
  static constexpr unsigned long kCount =
      kBits + 1;  // the kernel reads one bit fewer than it is told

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

// From Linux 6.12, a thread that asks for short turns gets a core as soon as it wakes, even one
// that the engine keeps busy. Its share of the CPU stays the same. Older kernels ignore the
// request.
void prefer_short_turns() {
  // struct sched_attr, which glibc declares only from 2.41.
  struct {
    uint32_t size, policy;
    uint64_t flags;
    int32_t nice;
    uint32_t priority;
    uint64_t runtime_ns, deadline_ns, period_ns;
  } attributes{};
  if (syscall(SYS_sched_getattr, 0, &attributes, sizeof attributes, 0) != 0) return;
  if (attributes.policy != SCHED_OTHER) return;  // the operator has chosen
  attributes.runtime_ns = 200'000;
  syscall(SYS_sched_setattr, 0, &attributes, 0);
}

}  // namespace

int64_t now_ns() {
  timespec now;
  clock_gettime(CLOCK_MONOTONIC, &now);
  return now.tv_sec * kSecondNs + now.tv_nsec;
}

void throw_errno(const std::string& attempt) {
  throw std::system_error(errno, std::generic_category(), attempt);
}

std::thread start_thread(const char* name, std::function<void()> body) {
  // The thread inherits the mask. If it set its own, a signal could reach it before it first ran.
  struct AllBlocked {
    sigset_t before;
    AllBlocked() {
      sigset_t all;
      sigfillset(&all);
      pthread_sigmask(SIG_BLOCK, &all, &before);
    }
    ~AllBlocked() { pthread_sigmask(SIG_SETMASK, &before, nullptr); }
  } blocked;
  try {
    return std::thread([name, body = std::move(body)] {
      pthread_setname_np(pthread_self(), name);
      prefer_short_turns();
      body();
    });
  } catch (const std::system_error& error) {
    throw std::system_error(error.code(), std::string("cannot start the thread ") + name +
                                              ", for lack of memory or under a limit on threads "
                                              "(TasksMax=, pids.max or `ulimit -u`)");
  }
}

void prefer_node(uint32_t node) {
  const NodeMask mask(node);
  if (syscall(SYS_set_mempolicy, MPOL_PREFERRED, mask.words.data(), mask.kCount) != 0) {
    throw_errno("choosing NUMA node " + std::to_string(node));
  }
}

void futex_wait(const std::atomic<uint32_t>& word, uint32_t seen, int64_t timeout_ns) {
  const timespec timeout{timeout_ns / kSecondNs, timeout_ns % kSecondNs};
  syscall(SYS_futex, &word, FUTEX_WAIT, seen, &timeout, nullptr, 0);
}

void futex_wake(const std::atomic<uint32_t>& word) {
  syscall(SYS_futex, &word, FUTEX_WAKE, INT_MAX, nullptr, nullptr, 0);
}

Fd::Fd(int fd, const char* attempt) : fd_(fd) {
  if (fd < 0) throw_errno(attempt);
}

Fd Fd::copy_of(int fd) { return Fd(fcntl(fd, F_DUPFD_CLOEXEC, 0), "copying a descriptor"); }

void Fd::close() {
  if (fd_ >= 0) ::close(std::exchange(fd_, -1));
}

Bell::Bell() : fd_(eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK), "creating an eventfd") {}

void Bell::ring() const { eventfd_write(fd(), 1); }

void Bell::clear() const {
  eventfd_t rings;
  eventfd_read(fd(), &rings);
}

Alarm::Alarm()
    : fd_(timerfd_create(CLOCK_MONOTONIC, TFD_CLOEXEC | TFD_NONBLOCK), "creating a timer") {}

void Alarm::set(int64_t at_ns) const {
  const itimerspec when{.it_interval = {}, .it_value = {at_ns / kSecondNs, at_ns % kSecondNs}};
  timerfd_settime(fd(), TFD_TIMER_ABSTIME, &when, nullptr);
}

void Alarm::clear() const {
  eventfd_t expirations;
  eventfd_read(fd(), &expirations);  // a plain read of the same counter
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

Mapping::~Mapping() { unmap(data_, size_); }

void Mapping::prefer_huge_pages() const {
  // Collapsing works even where huge pages for shared memory are off, but needs a page to start
  // from.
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
