// The Reader for a library that has only a Python API. Python's threads take the reads in batches.
#pragma once

#include <algorithm>
#include <condition_variable>
#include <list>
#include <memory>
#include <mutex>
#include <optional>
#include <set>

#include "direct/reader.h"
#include "shm/direct_ring.h"

namespace kvxferd {

class ReadQueue final : public Reader {
 public:
  // Reads from one peer, as parallel lists.
  struct Batch {
    std::string peer;
    std::vector<uint64_t> tickets, targets, sources, sizes;
  };

  explicit ReadQueue(std::shared_ptr<DirectRing> ring) : ring_(std::move(ring)) {}

  // Waits for the reads of a peer that no other thread is reading from. None means closed.
  std::optional<Batch> take() {
    std::unique_lock lock(mutex_);
    const auto free = [&](const Read& read) { return !busy_.contains(read.peer); };
    changed_.wait(lock, [&] { return closed_ || std::ranges::any_of(waiting_, free); });
    if (closed_) return std::nullopt;
    Batch batch{std::ranges::find_if(waiting_, free)->peer, {}, {}, {}, {}};
    busy_.insert(batch.peer);
    waiting_.remove_if([&](const Read& read) {
      if (read.peer != batch.peer) return false;
      batch.tickets.push_back(read.ticket);
      batch.targets.push_back(read.to);
      batch.sources.push_back(read.from);
      batch.sizes.push_back(read.bytes);
      return true;
    });
    if (std::ranges::any_of(waiting_, free)) changed_.notify_one();
    return batch;
  }

  // The caller goes on to take().
  void finish(const Batch& batch, bool well) {
    {
      std::lock_guard lock(mutex_);
      busy_.erase(batch.peer);
      for (const uint64_t ticket : batch.tickets) ended_.push_back({ticket, well});
    }
    ring_->queue(Direction::kToDevice).doorbell.ring();
  }

  void close() {
    std::lock_guard lock(mutex_);
    closed_ = true;
    changed_.notify_all();
  }

 private:
  struct Read {
    uint64_t ticket;
    std::string peer;
    uint64_t from, to, bytes;
  };

  void begin(uint64_t ticket, const RemoteRing& source, uint64_t from, uintptr_t to,
             uint32_t bytes) override {
    std::lock_guard lock(mutex_);
    waiting_.push_back({ticket, source.peer, from, to, bytes});
    if (!busy_.contains(source.peer)) changed_.notify_one();
  }
  void collect(std::vector<Ended>& ended) override {
    std::lock_guard lock(mutex_);
    for (const Ended& one : std::exchange(ended_, {})) ended.push_back(one);
  }
  void abandon(uint64_t ticket) override {
    std::lock_guard lock(mutex_);
    waiting_.remove_if([&](const Read& read) { return read.ticket == ticket; });
  }
  bool needs_polling() const override { return false; }

  const std::shared_ptr<DirectRing> ring_;
  std::mutex mutex_;
  std::condition_variable changed_;
  std::list<Read> waiting_;
  std::set<std::string> busy_;
  std::vector<Ended> ended_;
  bool closed_ = false;
};

}  // namespace kvxferd
