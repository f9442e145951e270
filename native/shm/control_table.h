// The control table: shared memory through which a client and its daemon agree without a message.
//
// Each open transfer has an entry. Its lease says whether the daemon may still touch the transfer's
// blocks, and its other words let the daemon's native threads wake a waiting engine directly.
#pragma once

#include <atomic>
#include <cstdint>
#include <stdexcept>

#include "base/mapping.h"
#include "base/system.h"

namespace kvxferd {

inline constexpr uint32_t kLayersMax = 512;
inline constexpr uint32_t kControlEntryCount = 16384;

// One attempt's right to its transfer's blocks.
struct Lease {
  uint32_t entry;  // of the control table
  uint64_t generation;
};

// An entry's lease word holds a generation and a count of pins. The client issues a new generation
// for each attempt of each transfer and never repeats one; generation 0 means revoked. The daemon
// pins the lease for the length of one copy. So once a lease is revoked and has no pins, the blocks
// are fenced.
class alignas(128) ControlEntry {
 public:
  static constexpr int kPinBits = 12;

  // Client side.
  void open(uint64_t generation) {
    complete_.store(0);
    awaited_layers_.store(0);
    unheard_loads_.store(0);
    ignores_layers_.store(1);
    for (auto& word : layers_) word.store(0);
    lease_.store(generation << kPinBits);
  }
  // Replaces the generation. Returns whether no copy is under way.
  bool reissue(uint64_t generation) {
    uint64_t lease = lease_.load();
    while (!lease_.compare_exchange_weak(lease, generation << kPinBits | (lease & kPinMask))) {
    }
    return (lease & kPinMask) == 0;
  }
  bool revoke() { return reissue(0); }
  bool complete() const { return complete_.load() != 0; }
  bool has_layer(uint32_t layer) const { return layers_[layer / 64].load() >> (layer % 64) & 1; }
  // The engine is blocked until this many leading layers are there, so no gate may hold them.
  void await_layers(uint32_t layers) { awaited_layers_.store(layers); }
  // Call it before the first wait for a layer. Until then a layer costs the daemon no system call.
  void watch_layers() { ignores_layers_.store(0); }
  // A load will fill blocks that this transfer reads. Nothing more is read until the daemon has
  // heard of it. See kvxferd/_daemon/clients/pending_loads.py.
  void expect_load() { unheard_loads_.fetch_add(1); }

  // Daemon side.
  uint32_t awaited_layers() const { return awaited_layers_.load(); }
  bool expects_load() const { return unheard_loads_.load() > 0; }
  void hear_of_load() { unheard_loads_.fetch_sub(1); }
  bool pin(uint64_t generation) {
    uint64_t lease = lease_.load();
    while (lease >> kPinBits == generation) {
      if (lease_.compare_exchange_weak(lease, lease + 1)) return true;
    }
    return false;
  }
  // Returns whether the generation held for the whole time, which makes what was read trustworthy.
  bool unpin(uint64_t generation) { return lease_.fetch_sub(1) >> kPinBits == generation; }
  // The same check, for a reader that maps the control table read-only and so cannot pin.
  bool holds(uint64_t generation) const {
    std::atomic_thread_fence(std::memory_order_seq_cst);
    return lease_.load() >> kPinBits == generation;
  }
  // Revokes this generation only: the client may have issued the next one already.
  void revoke(uint64_t generation) {
    uint64_t lease = lease_.load();
    while (lease >> kPinBits == generation &&
           !lease_.compare_exchange_weak(lease, lease & kPinMask)) {
    }
  }
  void add_layer(uint32_t layer) { layers_[layer / 64].fetch_or(uint64_t{1} << (layer % 64)); }
  void remove_layer(uint32_t layer) {
    layers_[layer / 64].fetch_and(~(uint64_t{1} << (layer % 64)));
  }
  void set_complete() { complete_.store(1); }

  // Waiters sleep on one of two counters, so that result() is not woken for every layer. Neither
  // is ever reset, so a waiter that oversleeps a reuse of the entry still wakes.
  const std::atomic<uint32_t>& changes(bool per_layer) const {
    return per_layer ? layer_changes_ : end_changes_;
  }
  void announce_layer() {
    layer_changes_.fetch_add(1);
    if (!ignores_layers_.load()) futex_wake(layer_changes_);
  }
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
  std::atomic<uint32_t> ignores_layers_;  // an older client never sets it
};

class ControlTable {
  struct Memory {
    std::atomic<uint64_t> messages_read;
    ControlEntry entries[kControlEntryCount];
  };

 public:
  static constexpr size_t kBytes = sizeof(Memory);

  ControlTable(int fd, Access access) : mapping_(fd, access) {
    if (mapping_.size() < kBytes) throw std::invalid_argument("the control table is too small");
  }

  ControlEntry& entry(uint32_t index) const {
    if (index >= kControlEntryCount) throw std::invalid_argument("no such control table entry");
    return memory().entries[index];
  }
  // Counts the queue messages that the daemon has taken. A client sees from it that it is silent.
  std::atomic<uint64_t>& messages_read() const { return memory().messages_read; }

 private:
  Memory& memory() const { return *reinterpret_cast<Memory*>(mapping_.data()); }

  Mapping mapping_;
};

static_assert(sizeof(ControlEntry) == 128 && std::atomic<uint64_t>::is_always_lock_free);

}  // namespace kvxferd
