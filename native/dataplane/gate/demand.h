// What a rank has to move, and how a budget is divided among several such. Pure.
#pragma once

#include <algorithm>
#include <atomic>
#include <cstdint>
#include <vector>

namespace kvxferd {

// Of one kind of a rank's traffic. The rank's lock guards changes, and any thread may read it.
struct Demand {
  // What it is likely to ask for, if the layer that it is computing will bring `expected` bytes.
  uint64_t next(uint64_t expected) const {
    return std::min(owed.load(), std::max(waiting.load(), expected));
  }

  std::atomic<uint64_t> owed = 0;     // all that its started streams have yet to take
  std::atomic<uint64_t> waiting = 0;  // the part of that which is written
};

// The most that one rank may have of `total`, beside others with these needs. Whoever needs less
// than an equal share gets all of it, and the rest share equally what is left.
inline uint64_t fair_share(uint64_t total, std::vector<uint64_t> others) {
  std::ranges::sort(others);
  uint64_t sharing = others.size() + 1;
  for (const uint64_t need : others) {
    if (need > total / sharing) break;
    total -= need;
    --sharing;
  }
  return total / sharing;
}

// Everyone's share, if these are all the needs. What nobody needs is divided equally.
inline std::vector<uint64_t> divide_fairly(uint64_t total, std::vector<uint64_t> needs) {
  std::vector<uint64_t> others = needs;
  others.erase(std::ranges::max_element(others));
  const uint64_t most = fair_share(total, std::move(others));
  for (uint64_t& need : needs) total -= need = std::min(need, most);
  for (uint64_t& need : needs) need += total / needs.size();
  return needs;
}

}  // namespace kvxferd
