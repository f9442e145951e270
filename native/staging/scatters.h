// Takes the frames of a staged rank's receives and loads through the ring to its device.
//
// A transfer starts only when the device is done with its blocks, so a filled slot waits for
// nothing but the device copier. Loads and receives each have slots of their own. A data connection
// that waits for a slot holds up the other ranks on its link, so it waits only for a device copier
// that is getting on. Everything here needs the data plane's lock.
#pragma once

#include <memory>
#include <optional>
#include <vector>

#include "dataplane/data_plane.h"
#include "staging/slots.h"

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
  Scatters(DataPlane& data_plane, uint64_t attached, std::shared_ptr<Ring> ring,
           std::shared_ptr<Sleeper> thread);

  // If there is no slot, `waiter` is woken when there may be one.
  std::optional<uint32_t> take(Origin origin, const std::shared_ptr<Sleeper>& waiter,
                               Wakeups& wakeups);
  void give_back(uint32_t slot, Wakeups& wakeups);
  Landing& landing(uint32_t slot) { return landings_[slot]; }

  void await_slot(Origin origin, const std::shared_ptr<Sleeper>& waiter, Wakeups& wakeups);
  void wake_waiters(Wakeups& wakeups);
  bool holds_up_a_data_connection() const { return data_connection_waits_; }
  // Whether frames are to be dropped, and asked for again later. That lasts until the device copier
  // has emptied the receives' slots, which is reported as kPassed.
  bool paused() const { return paused_; }
  // Whether a pause has ended since the last call.
  bool take_resumed() { return std::exchange(resumed_, false); }

  // Counts what the device copier has finished. Returns when to call again.
  int64_t collect(int64_t now, Wakeups& wakeups);
  void clear(Wakeups& wakeups);

  Slots slots;

 private:
  int64_t watch_device_copier(int64_t now, Wakeups& wakeups);

  DataPlane& data_plane_;
  const uint64_t attached_;
  const std::shared_ptr<Sleeper> thread_;  // which calls collect()
  std::vector<Landing> landings_;          // by slot
  uint32_t loading_ = 0;                   // slots that loads have
  std::vector<std::shared_ptr<Sleeper>> waiters_;
  bool data_connection_waits_ = false;
  bool watching_ =
      false;  // from a data connection's first wait until the receives' slots are empty
  bool paused_ = false;
  bool resumed_ = false;
};

}  // namespace kvxferd
