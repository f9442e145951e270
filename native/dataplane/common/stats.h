// The counts behind the daemon's metrics. Thread-safe, without a lock.
#pragma once

#include <algorithm>
#include <array>
#include <atomic>
#include <cstdint>

namespace kvxferd {

// What the gate can hold back.
enum class Traffic : uint8_t { kLoad, kSave, kSend };
inline constexpr size_t kTrafficKinds = 3;

// Where inbound bytes came from.
enum class Origin : uint8_t { kNetwork, kThisHost, kPrefixPool, kFabric };

// It can be copied, so that a copy of Stats is a snapshot.
struct Counter : std::atomic<uint64_t> {
  Counter() : atomic(0) {}
  Counter(const Counter& other) : atomic(other.load()) {}
};

struct Histogram {
  static constexpr std::array<int64_t, 12> kBoundsUs = {
      25, 50, 100, 250, 500, 1'000, 2'500, 10'000, 50'000, 250'000, 1'000'000, 10'000'000};

  void observe(int64_t ns) {
    sum_ns += std::max<int64_t>(ns, 0);
    ++counts[std::ranges::lower_bound(kBoundsUs, ns / 1000) - kBoundsUs.begin()];
  }

  std::array<Counter, kBoundsUs.size() + 1> counts;  // the last is for the rest; not cumulative
  Counter sum_ns;
};

struct Stats {
  // KV bytes, by Origin: over TCP, on this host, from the prefix pool, and through Mooncake.
  std::array<Counter, 4> sent_bytes;
  std::array<Counter, 4> inbound_bytes;
  Counter saved_bytes;
  Counter stale_frames;
  Counter signals_read;
  Counter signals_ignored;
  Counter signals_malformed;
  Histogram signal_to_send;
  std::array<Histogram, kTrafficKinds> gate_waits;
  std::array<Counter, kTrafficKinds> gate_deadlines;
  std::array<Counter, 2> ring_waits;  // towards the host, and towards the device
};

}  // namespace kvxferd
