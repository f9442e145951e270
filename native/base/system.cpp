#include "base/system.h"

#include <fcntl.h>
#include <linux/futex.h>
#include <pthread.h>
#include <sys/eventfd.h>
#include <sys/syscall.h>
#include <sys/timerfd.h>
#include <unistd.h>

#include <climits>
#include <csignal>
#include <ctime>
#include <system_error>

namespace kvxferd {

namespace {
constexpr int64_t kSecondNs = 1'000'000'000;

// From Linux 6.12, a thread that asks for short time slices gets a core as soon as it wakes, even
// one that the engine keeps busy. Its share of the CPU stays the same. Older kernels ignore this.
void prefer_short_time_slices() {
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
      prefer_short_time_slices();
      body();
    });
  } catch (const std::system_error& error) {
    throw std::system_error(error.code(), std::string("cannot start the thread ") + name +
                                              ", for lack of memory or under a limit on threads "
                                              "(TasksMax=, pids.max or `ulimit -u`)");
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

EventFd::EventFd() : fd_(eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK), "creating an eventfd") {}

void EventFd::notify() const { eventfd_write(fd(), 1); }

void EventFd::clear() const {
  eventfd_t rings;
  eventfd_read(fd(), &rings);
}

TimerFd::TimerFd()
    : fd_(timerfd_create(CLOCK_MONOTONIC, TFD_CLOEXEC | TFD_NONBLOCK), "creating a timer") {}

void TimerFd::set(int64_t at_ns) const {
  const itimerspec when{.it_interval = {}, .it_value = {at_ns / kSecondNs, at_ns % kSecondNs}};
  timerfd_settime(fd(), TFD_TIMER_ABSTIME, &when, nullptr);
}

void TimerFd::clear() const {
  eventfd_t expirations;
  eventfd_read(fd(), &expirations);  // a plain read of the same counter
}

}  // namespace kvxferd
