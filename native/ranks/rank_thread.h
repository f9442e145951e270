// The daemon's thread for one rank. It follows the device's progress, opens the gate, takes over
// what the device copier has finished, and makes the copies to and from the prefix pool.
#pragma once

#include <atomic>
#include <memory>
#include <optional>
#include <string>
#include <thread>

#include "prefix/pool_copier.h"
#include "ranks/dp_group.h"

namespace kvxferd {

// A rank's latest step, its budgets now, and its bytes so far.
struct RankStatistics {
  StepCounts counts;
  bool in_step;
  uint64_t window_bytes;  // 0 also where windows have no limit
  uint64_t staging_bytes;
  uint64_t waiting_bytes;  // written, and not yet on their way
  MovedBytes moved;
};

// The state of a rank's device copier. A silence is the time for which it has had commands and
// finished none.
struct Copying {
  std::optional<std::string> fault;  // the device has failed, for good
  int64_t to_host_silence_ns = 0;
  int64_t to_device_silence_ns = 0;
  bool paused = false;  // see ToDeviceStaging
};

class RankThread {
 public:
  explicit RankThread(std::shared_ptr<AttachedRank> rank);
  ~RankThread() { close(); }

  // Call when the rank's streams are closed.
  void close();
  // As Worker::poke().
  uint64_t poke();

  PoolCopier& pool_copier() { return *copier_; }
  void set_rules(const GateRules& rules);
  // For a rank that will never load or save, and whose client knows Interest::kSteps.
  void do_without_attention();
  // A trace has begun. The engine's later calls report every window.
  void follow_trace();
  void stagger(uint32_t index, uint32_t count);
  void join(std::shared_ptr<DpGroup> dp_group, uint32_t dp, uint64_t token_bytes);
  // The rank's device copier has pinned its DP group's shared staging.
  void use_shared_staging(uint32_t id);
  // The rank's engine has a direct path.
  void use_direct_ring(std::shared_ptr<DirectRing> ring);
  RankStatistics statistics() const;
  // Asks for one kPassed event, when the device has passed this sequence number.
  void watch(uint64_t sequence);

  Copying copying() const;
  // See ToDeviceStaging.
  bool take_resumed();
  // Ring bytes in use towards the host and towards the device, and what each direction has.
  std::array<uint64_t, 3> ring_bytes() const;

 private:
  void run();
  int64_t review();
  // These two need the rank's lock.
  bool has_gated_copies() const;
  void show_interest();

  const std::shared_ptr<AttachedRank> rank_;
  const std::shared_ptr<PoolCopier> copier_;
  std::shared_ptr<DpGroup> dp_group_;
  bool always_needs_attention_ = true;
  std::atomic<uint64_t> watched_sequence_ = 0;
  std::atomic<uint64_t> rounds_ = 0;
  std::atomic<bool> stopping_ = false;
  std::thread thread_;
};

}  // namespace kvxferd
