// The board: shared memory in which a client and its daemon meet without a message.
//
// Each open transfer has a cell. Its lease says whether the daemon may still touch the transfer's
// blocks, and its other words let the daemon's native threads wake a waiting engine directly.
#pragma once

#include <atomic>
#include <cstdint>
#include <stdexcept>

#include "base/system.h"

namespace kvxferd {

inline constexpr uint32_t kLayersMax = 512;
inline constexpr uint32_t kCellCount = 16384;

// A lease holds a ticket and a count of pins. The client issues a new ticket for each attempt of
// each transfer and never repeats one; ticket 0 means revoked. The daemon pins the lease for the
// length of one copy. So once a lease is revoked and has no pins, the blocks are fenced.
class alignas(128) Cell {
 public:
  static constexpr int kPinBits = 12;

  // Client side.
  void open(uint64_t ticket) {
    complete_.store(0);
    awaited_layers_.store(0);
    unheard_loads_.store(0);
    clear_layers();
    lease_.store(ticket << kPinBits);
  }
  // Replaces the ticket. Returns whether no copy is under way.
  bool reissue(uint64_t ticket) {
    uint64_t lease = lease_.load();
    while (!lease_.compare_exchange_weak(lease, ticket << kPinBits | (lease & kPinMask))) {
    }
    return (lease & kPinMask) == 0;
  }
  bool revoke() { return reissue(0); }
  bool complete() const { return complete_.load() != 0; }
  bool has_layer(uint32_t layer) const { return layers_[layer / 64].load() >> (layer % 64) & 1; }
  // The engine is blocked until this many leading layers are there, so no gate may hold them.
  void await_layers(uint32_t layers) { awaited_layers_.store(layers); }
  // A load will fill blocks that this transfer reads. A layer's signal can overtake the message
  // that says so, so nothing more is read until the daemon has heard it.
  void expect_load() { unheard_loads_.fetch_add(1); }

  // Daemon side.
  uint32_t awaited_layers() const { return awaited_layers_.load(); }
  bool expects_load() const { return unheard_loads_.load() > 0; }
  void hear_of_load() { unheard_loads_.fetch_sub(1); }
  bool pin(uint64_t ticket) {
    uint64_t lease = lease_.load();
    while (lease >> kPinBits == ticket) {
      if (lease_.compare_exchange_weak(lease, lease + 1)) return true;
    }
    return false;
  }
  // Returns whether the ticket held for the whole time, which makes what was read trustworthy.
  bool unpin(uint64_t ticket) { return lease_.fetch_sub(1) >> kPinBits == ticket; }
  // The same check, for a reader that maps the board read-only and so cannot pin.
  bool holds(uint64_t ticket) const {
    std::atomic_thread_fence(std::memory_order_seq_cst);
    return lease_.load() >> kPinBits == ticket;
  }
  // Revokes this ticket only: the client may have issued the next one already.
  void revoke(uint64_t ticket) {
    uint64_t lease = lease_.load();
    while (lease >> kPinBits == ticket && !lease_.compare_exchange_weak(lease, lease & kPinMask)) {
    }
  }
  void add_layer(uint32_t layer) { layers_[layer / 64].fetch_or(uint64_t{1} << (layer % 64)); }
  void remove_layer(uint32_t layer) {
    layers_[layer / 64].fetch_and(~(uint64_t{1} << (layer % 64)));
  }
  void clear_layers() {
    for (auto& word : layers_) word.store(0);
  }
  void set_complete() { complete_.store(1); }

  // Waiters sleep on one of two counters, so that result() is not woken for every layer. Neither
  // is ever reset, so a waiter that oversleeps a reuse of the cell still wakes.
  const std::atomic<uint32_t>& changes(bool per_layer) const {
    return per_layer ? layer_changes_ : end_changes_;
  }
  void announce_layer() { announce(layer_changes_); }
  void announce_end() {
    announce(end_changes_);
    announce(layer_changes_);
  }

 private:
  static constexpr uint64_t kPinMask = (uint64_t{1} << kPinBits) - 1;

  static void announce(std::atomic<uint32_t>& changes) {
    changes.fetch_add(1);
    futex_wake(changes);
  }

  std::atomic<uint64_t> lease_;
  std::atomic<uint32_t> complete_;
  std::atomic<uint32_t> end_changes_;
  std::atomic<uint32_t> layer_changes_;
  std::atomic<uint32_t> awaited_layers_;
  std::atomic<uint64_t> layers_[kLayersMax / 64];
  std::atomic<int32_t> unheard_loads_;
};

class Board {
  struct Memory {
    std::atomic<uint64_t> messages_read;
    Cell cells[kCellCount];
  };

 public:
  static constexpr size_t kBytes = sizeof(Memory);

  Board(int fd, Access access) : mapping_(fd, access) {
    if (mapping_.size() < kBytes) throw std::invalid_argument("the board is too small");
  }

  Cell& cell(uint32_t index) const {
    if (index >= kCellCount) throw std::invalid_argument("no such cell on the board");
    return memory().cells[index];
  }
  // Counts the queue messages that the daemon has taken. A client sees from it that it is silent.
  std::atomic<uint64_t>& messages_read() const { return memory().messages_read; }

 private:
  Memory& memory() const { return *reinterpret_cast<Memory*>(mapping_.data()); }

  Mapping mapping_;
};

static_assert(sizeof(Cell) == 128 && std::atomic<uint64_t>::is_always_lock_free);

}  // namespace kvxferd
