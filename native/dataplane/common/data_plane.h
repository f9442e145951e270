// What the daemon's native threads share with each other and with its Python. Each part is handed
// only the members that it uses.
#pragma once

#include <condition_variable>
#include <mutex>

#include "dataplane/common/events.h"
#include "dataplane/common/rate_limit.h"
#include "dataplane/common/stats.h"
#include "dataplane/common/trace.h"

namespace kvxferd {

// Whether a transfer has bytes that should be moving, and when it last got anywhere.
struct Progress {
  bool ready;
  int64_t at_ns;
};

struct DataPlane {
  DataPlane(uint64_t send_bytes_per_second, uint64_t load_bytes_per_second, bool short_first = true)
      : short_first(short_first),
        send_rate(send_bytes_per_second),
        load_rate(load_bytes_per_second) {}

  // "The data plane's lock". It guards the streams (Outbound and Inbound) and whatever holds or
  // schedules them: a link's queue and tables, and each rank's open steps, gate, ring slots, pool
  // copies and DP group. One signal or one frame changes several of those at once, and close()
  // relies on seeing all of that or none of it. It is never held across a copy, a checksum or I/O.
  std::mutex mutex;
  std::condition_variable copy_finished;  // close() waits here for the copies under way

  const bool short_first;  // or else streams simply take turns

  // Any thread may use these, with or without the lock. None of them calls out.
  Events events;
  Stats stats;
  Trace trace;
  RateLimit send_rate;
  RateLimit load_rate;
};

}  // namespace kvxferd
