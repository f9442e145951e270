// Takes the frames of a staged rank's receives and loads through the ring to its device.
//
// A transfer starts only when the device is done with its blocks, so a filled slot waits for
// nothing but the device copier. Loads and receives each have slots of their own. A data connection
// that waits for a slot holds up the other ranks on its link, so it waits only for a device copier
// that is making progress. Needs the rank's lock.
#pragma once

#include <memory>
#include <optional>
#include <vector>

#include "dataplane/common/events.h"
#include "dataplane/common/stats.h"
#include "dataplane/common/trace.h"
#include "dataplane/staging/slots.h"

namespace kvxferd {

// What a slot holds, for the device copier to write into the blocks.
struct StagedWrite {
  class Stream {
   public:
    virtual ~Stream() = default;
    virtual void written(const StagedWrite& write, int64_t now, Wakeups& wakeups) = 0;
  };

  std::shared_ptr<Stream> stream;
  uint64_t transfer;
  std::vector<Piece> pieces;
  Origin origin;
};

class ToDeviceStaging {
 public:
  // `collector` is the thread that calls collect().
  ToDeviceStaging(uint64_t rank, std::shared_ptr<Ring> ring, std::shared_ptr<Sleeper> collector,
                  Events& events, Stats& stats, Trace& trace);

  // If there is no slot, `waiter` is woken when there may be one.
  std::optional<uint32_t> take(Origin origin, const std::shared_ptr<Sleeper>& waiter,
                               Wakeups& wakeups);
  void give_back(uint32_t slot, Wakeups& wakeups);
  StagedWrite& write(uint32_t slot) { return writes_[slot]; }

  void await_slot(Origin origin, const std::shared_ptr<Sleeper>& waiter, Wakeups& wakeups);
  void wake_waiters(Wakeups& wakeups);
  // Whether frames are to be dropped, and asked for again later. That lasts until the device copier
  // has emptied the receives' slots, which is reported as kPassed.
  bool paused() const { return paused_; }
  // Has Python ask for the frames that were dropped.
  void ask_again(Wakeups& wakeups);
  // Whether that was asked for since the last call.
  bool take_resumed() { return std::exchange(resumed_, false); }

  // Counts what the device copier has finished. Returns when to call again.
  int64_t collect(int64_t now, Wakeups& wakeups);
  void close(Wakeups& wakeups);

  Slots slots;

 private:
  int64_t watch_copier(int64_t now, Wakeups& wakeups);

  const uint64_t rank_;
  const std::shared_ptr<Sleeper> collector_;
  Events& events_;
  Stats& stats_;
  Trace& trace_;
  std::vector<StagedWrite> writes_;  // by slot
  uint32_t loading_ = 0;             // slots that loads have
  std::vector<std::shared_ptr<Sleeper>> waiters_;
  bool connection_waits_ = false;
  bool watching_ = false;  // from a connection's first wait until the receives' slots are empty
  bool paused_ = false;
  bool resumed_ = false;
};

}  // namespace kvxferd
