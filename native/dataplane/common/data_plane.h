// What the daemon's native threads share with each other and with its Python. Each part is handed
// only the members that it uses.
#pragma once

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

  const bool short_first;  // or else streams simply take turns

  // Any thread may use these, whatever lock it holds. None of them calls out.
  Events events;
  Stats stats;
  Trace trace;
  RateLimit send_rate;
  RateLimit load_rate;
};

}  // namespace kvxferd
