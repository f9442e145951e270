// What the direct path's two threads in an engine share with each other and with Python.
#pragma once

#include <future>
#include <map>
#include <mutex>

#include "direct/reader.h"
#include "engine/fenced_cache.h"
#include "shm/direct_ring.h"

namespace kvxferd {

struct DirectState {
  // A small read, which shows that a source can be reached before any KV depends on it.
  struct Trial {
    uint64_t source;
    std::promise<bool> succeeded;
  };

  std::byte* at(uint64_t offset) const {
    return reinterpret_cast<std::byte*>(memory->address() + offset);
  }

  const std::shared_ptr<FencedCache> cache;
  const std::shared_ptr<DirectRing> ring;
  const std::shared_ptr<DeviceMemory> memory;
  const std::shared_ptr<Reader> reader;
  const int64_t read_timeout_ns;
  std::atomic<bool> stopping = false;

  std::mutex mutex = {};
  std::map<uint64_t, RemoteRing> sources = {};  // by the daemon's ids
  std::vector<Trial> trials = {};
};

// A stream of the device, with a packer on it.
class PackingStream {
 public:
  explicit PackingStream(std::shared_ptr<Device> device)
      : device_(std::move(device)), stream_(device_->create_plain_stream()) {
    try {
      packer_ = device_->open_packer(stream_);
    } catch (...) {
      device_->destroy_stream(stream_);
      throw;
    }
  }
  ~PackingStream() {
    packer_.reset();
    device_->destroy_stream(stream_);
  }

  Packer* operator->() const { return packer_.get(); }
  std::unique_ptr<DeviceEvent> record() const {
    auto event = device_->record(stream_);
    if (!event) throw std::runtime_error("the direct path's own stream is being captured");
    return event;
  }
  // A device that cannot even be waited for copies no more.
  void drain() const noexcept {
    try {
      record()->wait();
    } catch (const std::exception&) {
    }
  }

 private:
  const std::shared_ptr<Device> device_;
  const Stream stream_;
  std::unique_ptr<Packer> packer_;
};

}  // namespace kvxferd
