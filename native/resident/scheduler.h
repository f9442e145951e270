// The daemon's thread for one rank. It follows the device's progress, opens the gate, takes over
// what the mover has finished, and makes the copies to and from the prefix pool.
#pragma once

#include <atomic>
#include <memory>
#include <optional>
#include <string>
#include <thread>

#include "prefix/copier.h"
#include "resident/resident.h"

namespace kvxferd {

// A rank's latest step, its budgets now, and its bytes so far.
struct Standing {
  StepCounts counts;
  bool in_step;
  uint64_t window_bytes;  // 0 also where windows have no limit
  uint64_t staging_bytes;
  uint64_t waiting_bytes;  // written, and not yet on their way
  MovedBytes moved;
};

// How a rank's mover gets on. A silence is the time for which it has had orders and finished none.
struct Copying {
  std::optional<std::string> fault;  // the device has failed, for good
  int64_t to_host_silence_ns = 0;
  int64_t to_device_silence_ns = 0;
  bool paused = false;  // see Scatters
  bool holds_up_a_lane = false;
};

class Scheduler {
 public:
  explicit Scheduler(std::shared_ptr<Resident> resident);
  ~Scheduler() { close(); }

  // Call when the rank's streams are closed.
  void close();
  void wake() { resident_->pulse->wake(); }
  // As Worker::poke().
  uint64_t poke();

  Copier& copier() { return *copier_; }
  void set_rules(const GateRules& rules);
  void seat(uint32_t seat, uint32_t seats);
  void join(std::shared_ptr<Crew> crew, Berth berth);
  // The rank's mover has pinned its crew's commons.
  void use_commons(uint32_t loan);
  Standing standing() const;
  // Asks for one kPassed event, when the device has passed this mark.
  void watch(uint64_t mark);

  Copying copying() const;
  // See Scatters.
  bool take_resumed();
  // Ring bytes in use towards the host and towards the device, and what each direction has.
  std::array<uint64_t, 3> ring_bytes() const;

 private:
  void run();
  int64_t review();

  const std::shared_ptr<Resident> resident_;
  const std::shared_ptr<Copier> copier_;
  std::shared_ptr<Crew> crew_;
  uint64_t watched_mark_ = 0;
  std::atomic<uint64_t> rounds_ = 0;
  std::atomic<bool> stopping_ = false;
  std::thread thread_;
};

}  // namespace kvxferd
