// The counts behind the daemon's metrics. Thread-safe, without a lock.
#pragma once

#include <algorithm>
#include <array>
#include <atomic>
#include <cstdint>
#include <map>
#include <span>
#include <string>
#include <vector>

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

inline constexpr int64_t kDelayBoundsUs[] = {25,    50,     100,    250,     500,       1'000,
                                             2'500, 10'000, 50'000, 250'000, 1'000'000, 10'000'000};
inline constexpr int64_t kExposedBoundsUs[] = {500,       1'000,     2'500,      5'000,     10'000,
                                               25'000,    50'000,    100'000,    250'000,   500'000,
                                               1'000'000, 2'500'000, 10'000'000, 60'000'000};

struct Histogram {
  explicit Histogram(std::span<const int64_t> bounds_us)
      : bounds_us(bounds_us), counts(bounds_us.size() + 1) {}
  Histogram() : Histogram(kDelayBoundsUs) {}

  void observe(int64_t ns) {
    sum_ns += std::max<int64_t>(ns, 0);
    ++counts[std::ranges::lower_bound(bounds_us, ns / 1000) - bounds_us.begin()];
  }

  std::span<const int64_t> bounds_us;
  std::vector<Counter> counts;  // the last is for the rest; not cumulative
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
  Histogram exposed{kExposedBoundsUs};
  std::array<Histogram, kTrafficKinds> gate_waits;
  std::array<Counter, kTrafficKinds> gate_deadlines;
  std::array<Counter, 2> ring_waits;  // towards the host, and towards the device
};

}  // namespace kvxferd
