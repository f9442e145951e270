// Thin owners and wrappers for the Linux calls that the rest of the native code uses.
#pragma once

#include <atomic>
#include <cstdint>
#include <functional>
#include <string>
#include <thread>
#include <utility>

namespace kvxferd {

inline constexpr int64_t kNever = INT64_MAX;
inline constexpr uint64_t kUnlimited = UINT64_MAX;

// CLOCK_MONOTONIC, the clock behind Python's time.monotonic().
int64_t now_ns();

// Throws std::system_error for errno, prefixed with what was being tried.
[[noreturn]] void throw_errno(const std::string& attempt);

// Starts a named thread that is quick to wake. It takes no signals: they are for Python.
// An exception that leaves `body` aborts the process, with its text on stderr. That suits the
// daemon, whose tables could not be trusted afterwards. A thread in an engine must catch its own.
std::thread start_thread(const char* name, std::function<void()> body);

// Both work across processes. A wait may return early; callers check their condition again.
void futex_wait(const std::atomic<uint32_t>& word, uint32_t seen, int64_t timeout_ns);
void futex_wake(const std::atomic<uint32_t>& word);

class Fd {
 public:
  // Takes ownership of the result of a system call, and throws if that call failed.
  Fd(int fd, const char* attempt);
  Fd(Fd&& other) noexcept : fd_(std::exchange(other.fd_, -1)) {}
  ~Fd() { close(); }

  static Fd copy_of(int fd);
  int get() const { return fd_; }
  void close();

 private:
  int fd_;
};

// Readable from notify() until clear().
class EventFd {
 public:
  EventFd();
  int fd() const { return fd_.get(); }
  void notify() const;
  void clear() const;

 private:
  Fd fd_;
};

// Readable from the time that was last set until clear().
class TimerFd {
 public:
  TimerFd();
  int fd() const { return fd_.get(); }
  void set(int64_t at_ns) const;
  void clear() const;

 private:
  Fd fd_;
};

}  // namespace kvxferd
