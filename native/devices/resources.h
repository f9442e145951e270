// Events and memory of a driver. They are made and used with its context, and given back on any
// thread.
#pragma once

#include <array>
#include <cstring>
#include <utility>

#include "devices/driver.h"

namespace kvxferd {

inline void* as_pointer(uintptr_t address) { return reinterpret_cast<void*>(address); }

class OwnedEvent {
 public:
  explicit OwnedEvent(Driver& driver) : driver_(driver), event_(driver.create_event()) {}
  OwnedEvent(const OwnedEvent&) = delete;
  ~OwnedEvent() {
    release(driver_, [&] { driver_.destroy_event(event_); });
  }

  Driver::Event get() const { return event_; }

 private:
  Driver& driver_;
  const Driver::Event event_;
};

class DeviceBuffer {
 public:
  DeviceBuffer(Driver& driver, size_t bytes) : driver_(driver), address_(driver.allocate(bytes)) {
    if (address_ != 0) return;
    const std::string mib = std::to_string((bytes >> 20) + (bytes % (1 << 20) != 0));
    throw Lack("the device has no " + mib + " MiB of memory left",
               "Have the engine leave more of it free, as with vLLM's --gpu-memory-utilization.");
  }
  DeviceBuffer(const DeviceBuffer&) = delete;
  ~DeviceBuffer() {
    release(driver_, [&] { driver_.free(address_); });
  }

  uintptr_t address() const { return address_; }

 private:
  Driver& driver_;
  const uintptr_t address_;
};

// Scratch memory for the work of one stream. To grow, it waits for that stream.
class Scratch {
 public:
  Scratch(Driver& driver, Stream stream) : driver_(driver), stream_(stream) {}

  uintptr_t at_least(size_t bytes) {
    if (!buffer_ || bytes > bytes_) {
      if (buffer_) driver_.synchronize(stream_);
      bytes_ = (bytes / kStepBytes + 1) * kStepBytes;
      buffer_.emplace(driver_, bytes_);
    }
    return buffer_->address();
  }

 private:
  static constexpr size_t kStepBytes = 1 << 20;

  Driver& driver_;
  const Stream stream_;
  size_t bytes_ = 0;
  std::optional<DeviceBuffer> buffer_;
};

class HostBuffer {
 public:
  HostBuffer(Driver& driver, size_t bytes) : driver_(driver), data_(driver.allocate_host(bytes)) {
    std::memset(data_, 0, bytes);
  }
  HostBuffer(const HostBuffer&) = delete;
  ~HostBuffer() {
    release(driver_, [&] { driver_.free_host(data_); });
  }

  std::byte* data() const { return data_; }

 private:
  Driver& driver_;
  std::byte* const data_;
};

// Pinned memory for the tables that tell a stream's kernels what to move. It is used a section at a
// time, so that one event tells for many tables when the device has read them.
class TableRing {
 public:
  static constexpr size_t kTableBytesMax = 1 << 20;

  TableRing(Driver& driver, Stream stream)
      : driver_(driver), stream_(stream), memory_(driver, kSections * kTableBytesMax) {}

  // Queue what reads the table before taking the next. Waits if the stream is a whole ring behind.
  std::byte* take(size_t bytes) {
    if (used_ + bytes > kTableBytesMax) {
      if (!ends_[section_]) ends_[section_].emplace(driver_);
      driver_.record(ends_[section_]->get(), stream_);
      const size_t next = (section_ + 1) % kSections;
      if (ends_[next]) driver_.wait(ends_[next]->get());
      section_ = next;
      used_ = 0;
    }
    const size_t at = std::exchange(used_, (used_ + bytes + 127) & ~size_t{127});
    return memory_.data() + section_ * kTableBytesMax + at;
  }

 private:
  static constexpr size_t kSections = 4;

  Driver& driver_;
  const Stream stream_;
  const HostBuffer memory_;
  std::array<std::optional<OwnedEvent>, kSections> ends_;
  size_t section_ = 0, used_ = 0;
};

}  // namespace kvxferd
