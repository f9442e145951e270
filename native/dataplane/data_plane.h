// What the daemon's native threads share with each other and with its Python.
#pragma once

#include <algorithm>
#include <array>
#include <atomic>
#include <condition_variable>
#include <cstdint>
#include <mutex>
#include <string>
#include <utility>
#include <vector>

#include "base/wakeups.h"
#include "dataplane/trace.h"
#include "gate/gate.h"

namespace kvxferd {

enum class EventKind {
  kComplete,     // a receive or a load has every byte
  kDamaged,      // a frame of a receive failed its checksum
  kInvalid,      // a frame of a receive contradicts its plan
  kLinkClosed,   // a data connection ended
  kLinkDamaged,  // a data connection lost its framing
  kSaved,        // a save's every byte is in the prefix pool
  kPassed,  // a rank's device has passed the watched mark, or its device copier's pause is over
};

struct Event {
  EventKind kind;
  uint64_t subject;  // the id of a transfer, a link or an attached rank
  std::string detail;
};

// Whether a transfer has bytes that should be moving, and when it last got anywhere.
struct Progress {
  bool ready;
  int64_t at_ns;
};

struct Histogram {
  static constexpr std::array<int64_t, 12> kBoundsUs = {
      25, 50, 100, 250, 500, 1'000, 2'500, 10'000, 50'000, 250'000, 1'000'000, 10'000'000};

  void observe(int64_t ns) {
    ++counts[std::ranges::lower_bound(kBoundsUs, ns / 1000) - kBoundsUs.begin()];
    sum_ns += ns;
  }

  std::array<uint64_t, kBoundsUs.size() + 1> counts{};
  int64_t sum_ns = 0;
};

struct Stats {
  // KV bytes, by Origin: over TCP, on this host, from the prefix pool, and through Mooncake.
  std::array<uint64_t, 4> sent_bytes{};
  std::array<uint64_t, 4> inbound_bytes{};
  uint64_t saved_bytes = 0;
  uint64_t stale_frames = 0;
  uint64_t signals_read = 0;
  uint64_t signals_ignored = 0;
  uint64_t signals_malformed = 0;
  Histogram signal_to_send;
  std::array<Histogram, kTrafficKinds> gate_waits;
  std::array<uint64_t, kTrafficKinds> gate_deadlines{};
  std::array<uint64_t, 2> ring_waits{};  // towards the host, and towards the device
};

// Gives each frame its turn on a link of limited rate, first come first served.
class RateLimit {
 public:
  explicit RateLimit(uint64_t bytes_per_second) : rate_(bytes_per_second) {}

  void set(uint64_t bytes_per_second) {
    if (rate_.exchange(bytes_per_second) != bytes_per_second) free_at_ns_ = 0;
  }
  // Only this may be called without the data plane's lock.
  bool limited() const { return rate_ != 0; }
  // Keeps a frame near 0.5 ms of the link: a short transfer waits for those that have their turn.
  uint64_t frame_bytes(uint64_t wanted) const {
    return rate_ == 0 ? wanted : std::min(wanted, std::max<uint64_t>(rate_ / 2000 & ~4095, 4096));
  }
  // Returns the time at which these bytes may go. The caller has had bytes to give `since` then.
  int64_t reserve(uint64_t bytes, int64_t now, int64_t since = 0) {
    if (rate_ == 0) return now;
    free_at_ns_ = std::max({free_at_ns_, now - kCreditNs, since}) + bytes * 1'000'000'000 / rate_;
    return free_at_ns_;
  }
  // Takes back reserved bytes that were not used.
  void refund(uint64_t bytes) {
    if (rate_ != 0) free_at_ns_ -= bytes * 1'000'000'000 / rate_;
  }

 private:
  // Makes up for timers that fire late. It is also the largest burst.
  static constexpr int64_t kCreditNs = 5'000'000;

  std::atomic<uint64_t> rate_;  // 0: no limit
  int64_t free_at_ns_ = 0;
};

// One mutex guards the bookkeeping of every link, stream and step. It is never held across a copy,
// a checksum or a system call, so whoever takes it (the queue reader above all) waits for no I/O.
struct DataPlane {
  struct Python final : Sleeper {
    void wake() override { bell.ring(); }
    Bell bell;
  };
  struct PythonSoon final : Sleeper {
    static constexpr int64_t kDelayNs = 200'000;  // for the engine to wake and return
    void wake() override { alarm.set(now_ns() + kDelayNs); }
    Alarm alarm;
  };

  DataPlane(uint64_t send_bytes_per_second, uint64_t load_bytes_per_second, bool short_first = true)
      : short_first(short_first), rate(send_bytes_per_second), load_rate(load_bytes_per_second) {}

  // Needs the lock.
  void report(Event event, Wakeups& wakeups) {
    events.push_back(std::move(event));
    wakeups.add(python);
  }
  // The same, where an engine is being woken too. Python, woken with it, may be given the same core
  // and keep it for longer than the last layer took.
  void report_after_the_engine(Event event, Wakeups& wakeups) {
    if (events.empty()) wakeups.add(python_soon);  // or else it is on its way already
    events.push_back(std::move(event));
  }

  std::vector<Event> take_events() {
    python->bell.clear();
    python_soon->alarm.clear();
    std::lock_guard lock(mutex);
    return std::exchange(events, {});
  }
  void set_rates(uint64_t send_bytes_per_second, uint64_t load_bytes_per_second) {
    std::lock_guard lock(mutex);
    rate.set(send_bytes_per_second);
    load_rate.set(load_bytes_per_second);
  }
  Stats read_stats() {
    std::lock_guard lock(mutex);
    return stats;
  }

  const bool short_first;  // or else streams simply take turns
  std::mutex mutex;
  std::condition_variable copy_finished;
  std::vector<Event> events;  // at most one per open transfer, link and attached rank
  const std::shared_ptr<Python> python = std::make_shared<Python>();
  const std::shared_ptr<PythonSoon> python_soon = std::make_shared<PythonSoon>();
  Stats stats;
  Trace trace;
  RateLimit rate;
  RateLimit load_rate;
};

}  // namespace kvxferd
