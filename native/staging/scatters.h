// Takes the frames of a staged rank's receives and loads through the ring to its device.
//
// A transfer starts only when the device is done with its blocks, so a filled slot waits for
// nothing but the mover. Loads and receives each have slots of their own. Everything here needs the
// hub's lock.
#pragma once

#include <memory>
#include <optional>
#include <vector>

#include "staging/slots.h"
#include "transfer/hub.h"

namespace kvxferd {

class Inbound;

// Where inbound bytes came from.
enum class Origin : uint8_t { kNetwork, kThisHost, kPrefixPool, kFabric };

// What a slot holds.
struct Landing {
  std::shared_ptr<Inbound> stream;
  uint64_t transfer;
  std::vector<Piece> pieces;
  Origin origin;
};

class Scatters {
 public:
  Scatters(Hub& hub, uint64_t resident, std::shared_ptr<Ring> ring);

  // If there is no slot, `waiter` is woken when there may be one.
  std::optional<uint32_t> take(Origin origin, const std::shared_ptr<Sleeper>& waiter);
  void give_back(uint32_t slot, Wakeups& wakeups);
  Landing& landing(uint32_t slot) { return landings_[slot]; }

  void await_slot(Origin origin, const std::shared_ptr<Sleeper>& waiter);
  void wake_waiters(Wakeups& wakeups);
  // A lane that waits here holds up the other ranks on its link.
  bool holds_up_a_lane() const { return lane_waits_; }

  // Counts what the mover has finished.
  void collect(int64_t now, Wakeups& wakeups);
  void clear(Wakeups& wakeups);

  Slots slots;

 private:
  Hub& hub_;
  const uint64_t resident_;
  std::vector<Landing> landings_;  // by slot
  uint32_t loading_ = 0;           // slots that loads have
  std::vector<std::shared_ptr<Sleeper>> waiters_;
  bool lane_waits_ = false;
};

}  // namespace kvxferd
