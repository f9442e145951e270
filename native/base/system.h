// Thin owners and wrappers for the Linux calls that the rest of the native code uses.
#pragma once

#include <atomic>
#include <cstddef>
#include <cstdint>
#include <functional>
#include <string>
#include <thread>
#include <utility>

namespace kvxferd {

// CLOCK_MONOTONIC, the clock behind Python's time.monotonic().
int64_t now_ns();

// Throws std::system_error for errno, prefixed with what was being tried.
[[noreturn]] void throw_errno(const std::string& attempt);

// Starts a named thread that is quick to wake. It takes no signals: they are for Python.
// An exception that leaves `body` aborts the process, with its text on stderr. That suits the
// daemon, whose tables could not be trusted afterwards. A thread in an engine must catch its own.
std::thread start_thread(const char* name, std::function<void()> body);

// Makes this thread, and what it starts from now on, take new memory from that NUMA node if it can.
void prefer_node(uint32_t node);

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

// An eventfd: readable from ring() until clear().
class Bell {
 public:
  Bell();
  int fd() const { return fd_.get(); }
  void ring() const;
  void clear() const;

 private:
  Fd fd_;
};

// A timerfd: readable from the time that was last set until clear().
class Alarm {
 public:
  Alarm();
  int fd() const { return fd_.get(); }
  void set(int64_t at_ns) const;
  void clear() const;

 private:
  Fd fd_;
};

enum class Access { kRead, kWrite };

// A shared mapping of a whole memfd. The file must be sealed against shrinking: otherwise its
// owner could make this process die of SIGBUS.
class Mapping {
 public:
  Mapping(int fd, Access access);
  Mapping(const Mapping&) = delete;
  ~Mapping();

  std::byte* data() const { return data_; }
  size_t size() const { return size_; }
  bool contains(uint64_t offset, uint64_t bytes) const {
    return offset <= size_ && bytes <= size_ - offset;
  }

  // Backs a new file with huge pages, as far as the system has them. Needs Linux 6.1.
  void prefer_huge_pages() const;
  // The same as the function, for the pages that a new file has yet to get.
  void prefer_node(uint32_t node) const;
  // Fills in page tables ahead of use. Does nothing before Linux 5.14.
  void populate(size_t offset, size_t bytes) const;

 private:
  std::byte* data_;
  size_t size_;
};

}  // namespace kvxferd
