// The counts behind the daemon's metrics. Thread-safe, without a lock.
#pragma once

#include <algorithm>
#include <array>
#include <atomic>
#include <cstdint>
#include <map>
#include <string>

namespace kvxferd {

// What the gate can hold back.
enum class Traffic : uint8_t { kLoad, kSave, kSend };
inline constexpr size_t kTrafficKinds = 3;

// It can be copied, so that a copy of Stats is a snapshot.
struct Counter : std::atomic<uint64_t> {
  Counter() : atomic(0) {}
  Counter(const Counter& other) : atomic(other.load()) {}
};

// Where inbound bytes come from.
struct Origin {
  bool is_load() const { return !received_bytes; }

  Counter* received_bytes = nullptr;  // of a link's transport, or null for the prefix pool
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
  // KV bytes, by the name of their transport. Only Python's thread adds or looks up a name.
  std::map<std::string, Counter> sent_bytes;
  std::map<std::string, Counter> received_bytes;
  // Whole frames, as they are built or have come.
  std::map<std::string, Counter> sent_wire_bytes;
  std::map<std::string, Counter> received_wire_bytes;
  Counter loaded_bytes;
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
