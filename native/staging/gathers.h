// Brings the frames of a staged rank's sends and saves from its device into the ring.
//
// A slot holds one frame of final bytes, and waits only for its outlet, never for another frame or
// layer. So interleaved requests cannot deadlock. An outlet may be owed only a few frames, and when
// slots run out, those that a slow outlet has left lying are taken back and fetched again later.
// So it delays only itself. Beyond those few, frames go into slots borrowed from the shared
// staging, as far as the rank's budget allows. Everything here needs the data plane's lock.
#pragma once

#include <functional>
#include <map>
#include <memory>
#include <optional>

#include "dataplane/data_plane.h"
#include "dataplane/outlet.h"
#include "dataplane/plan.h"
#include "dataplane/turns.h"
#include "staging/slots.h"

namespace kvxferd {

// One frame's KV on its way through the ring.
struct Fetch {
  Selection kv;
  std::shared_ptr<Outlet> outlet;
  std::weak_ptr<Outbound> stream;
  std::optional<uint32_t> slot;  // none once it has been taken back
  bool borrowed = false;
  int64_t lying_since_ns = 0;  // 0 while the device copier or the outlet works on it
};

class Gathers {
 public:
  Gathers(DataPlane& data_plane, uint64_t attached, std::shared_ptr<Ring> ring,
          std::shared_ptr<Sleeper> thread);

  // The stream has bytes to fetch.
  void request(std::shared_ptr<Outbound> stream, const std::shared_ptr<Outlet>& outlet, int64_t now,
               Wakeups& wakeups);
  // The outlet has had this frame, or never will.
  void release(Fetch& fetch, int64_t now, Wakeups& wakeups);
  // Hands over what the device copier has finished. Returns when to call again.
  int64_t collect(int64_t now, Wakeups& wakeups);
  void clear() {
    customers_.clear();
    by_slot_.clear();
  }

  Slots slots;
  std::function<uint64_t()> budget;  // of the shared staging

 private:
  struct Customer {
    bool idle() const { return owed == 0 && streams.empty(); }

    Turns<std::shared_ptr<Outbound>> streams;
    uint32_t owed = 0;  // fetches in the ring's own slots that it has not released
    uint64_t served_at = 0;
  };
  using Customers = std::map<std::shared_ptr<Outlet>, Customer>;

  Customers::iterator next_customer(bool any);
  bool may_borrow() const { return slots.borrowed_bytes() < budget(); }
  void fetch(Customers::iterator customer, uint32_t slot, int64_t now, Wakeups& wakeups);
  void serve(int64_t now, Wakeups& wakeups);
  int64_t take_back(int64_t now);

  DataPlane& data_plane_;
  const uint64_t attached_;
  const std::shared_ptr<Sleeper> thread_;  // which calls collect()
  Customers customers_;
  std::map<uint32_t, std::shared_ptr<Fetch>> by_slot_;
  uint64_t turn_ = 0;
  bool short_of_slots_ = false;
};

}  // namespace kvxferd
