// Shared memory in which an engine shows its daemon how far its device has got.
#pragma once

#include <algorithm>
#include <atomic>
#include <cstring>
#include <optional>
#include <stdexcept>
#include <string>
#include <string_view>

#include "base/mapping.h"
#include "base/wakeups.h"
#include "shm/dp_metadata.h"

namespace kvxferd {

enum class Activity : uint8_t {
  kIdle,       // no step is open
  kBusy,       // in a step, where collectives may be running
  kAttention,  // in a layer's attention
};

// What the daemon wants to hear of a rank's phases.
enum class Interest : uint32_t {
  kPhases,   // it reads them when it has to
  kWakeups,  // something waits for the next one
  kSteps,  // nothing is gated or traced, so attention may go unreported; from client protocol 5 on
};

struct Phase {
  uint64_t step;
  uint32_t layer;
  Activity activity;
  int64_t at_ns;
};

// Waking it wakes the daemon's thread for this rank.
class DeviceProgress final : public Sleeper {
  static constexpr uint64_t kPhasesKept = 256;

  struct Memory {
    Doorbell doorbell;
    std::atomic<Interest> interest;
    std::atomic<uint32_t> faulty;  // 1: the text is being written; 2: it is there
    std::atomic<uint64_t> passed_sequence;
    std::atomic<uint64_t> phase_count;
    struct {
      std::atomic<uint64_t> word;  // step, 10 bits of layer, 2 of activity
      std::atomic<int64_t> at_ns;
    } phases[kPhasesKept];
    char fault[512];
    DpMetadata dp_metadata;
  };

 public:
  static constexpr size_t kBytes = sizeof(Memory);

  explicit DeviceProgress(int fd) : mapping_(fd, Access::kWrite) {
    if (mapping_.size() < kBytes) throw std::invalid_argument("the device progress is too small");
  }

  Doorbell& doorbell() const { return memory().doorbell; }
  DpMetadata& dp_metadata() const { return memory().dp_metadata; }
  std::atomic<Interest>& interest() const { return memory().interest; }
  void wake() override { doorbell().ring(); }

  // Client side. One thread at a time publishes.
  void publish(const Phase& phase) {
    const uint64_t count = memory().phase_count.load();
    auto& entry = memory().phases[count % kPhasesKept];
    entry.word.store(phase.step << 12 | phase.layer << 2 | static_cast<uint8_t>(phase.activity));
    entry.at_ns.store(phase.at_ns);
    memory().phase_count.store(count + 1);
    // Nothing has to be done when a window closes. And a thread that has just had a busy core
    // would have to wait for its next turn there when the next window opens.
    if (phase.activity != Activity::kBusy) nudge();
  }
  // Wakes the daemon's thread if something waits at the gate.
  void nudge() {
    if (interest().load() == Interest::kWakeups) wake();
  }
  // The device has done all that the engine had queued when it took this sequence number.
  void pass(uint64_t sequence) {
    memory().passed_sequence.store(sequence);
    wake();
  }
  // The device has failed, for good. The first text stays.
  void set_fault(std::string_view text) noexcept {
    if (uint32_t none = 0; !memory().faulty.compare_exchange_strong(none, 1)) return;
    text.copy(memory().fault, sizeof memory().fault);
    memory().faulty.store(2);
  }

  // Daemon side.
  uint64_t passed_sequence() const { return memory().passed_sequence.load(); }
  // Calls `take` for each phase from number `next` on, or for the latest ones if there are many.
  // Returns the number to go on from.
  template <typename Take>
  uint64_t read_phases(uint64_t next, Take take) const {
    const uint64_t count = memory().phase_count.load();
    if (count - next > kPhasesKept / 2) next = count - std::min(count, kPhasesKept / 2);
    for (; next != count; ++next) {
      const auto& entry = memory().phases[next % kPhasesKept];
      const uint64_t word = entry.word.load();
      take(Phase{word >> 12, static_cast<uint32_t>(word >> 2 & 1023),
                 static_cast<Activity>(word & 3), entry.at_ns.load()});
    }
    return count;
  }
  std::optional<std::string> fault() const {
    if (memory().faulty.load() != 2) return std::nullopt;
    return std::string(memory().fault, strnlen(memory().fault, sizeof memory().fault));
  }

 private:
  Memory& memory() const { return *reinterpret_cast<Memory*>(mapping_.data()); }

  Mapping mapping_;
};

}  // namespace kvxferd
