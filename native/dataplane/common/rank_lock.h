// "The rank's lock". Each attached rank has its own, so ranks do not wait for each other.
//
// It guards the rank's streams (Outbound and Inbound), ring slots, pool copies and parked streams.
// One signal or one frame changes several of those at once, and close() relies on seeing all of
// that or none of it. It is never held across a copy, a checksum or I/O.
//
// What ranks share has locks that are taken inside this one, for a few steps of bookkeeping: a
// link's queue, and a DP group's gates and shared staging.
#pragma once

#include <condition_variable>
#include <mutex>

namespace kvxferd {

struct RankLock {
  std::mutex mutex;
  std::condition_variable copy_finished;  // close() waits here for the copies under way
};

}  // namespace kvxferd
