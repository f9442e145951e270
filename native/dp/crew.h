// The ranks that one data-parallel engine has on this node. They pool their gate windows and share
// one staging memory, and each gets of both what it needs in this step.
//
// A need is what the rank has waiting, or what the step's DP counts say that its next layer will
// bring. Counts decide only when bytes move. Everything here needs the hub's lock.
#pragma once

#include <memory>
#include <vector>

#include "metadata/bulletin.h"
#include "staging/commons.h"

namespace kvxferd {

struct Resident;

// A rank's place in its crew.
struct Berth {
  uint32_t dp = 0;
  uint64_t token_bytes = 0;  // in an average layer
};

struct Allowance {
  uint64_t need = 0;
  uint64_t limit = 0;  // it may take this much, if it comes to need it
};

class Crew {
 public:
  // With `equal_shares`, needs play no part. `commons` may be null.
  Crew(bool equal_shares, std::shared_ptr<Commons> commons)
      : commons(std::move(commons)), equal_shares_(equal_shares) {}

  void join(Resident& member) { members_.push_back(&member); }
  void leave(Resident& member) { std::erase(members_, &member); }

  // The gated bytes of the member's present window, those that it has spent included.
  Allowance window(const Resident& member);
  // Whether that can still rise in this window, if another member turns out to need less.
  bool window_may_grow(const Resident& member) const;
  // The bytes of the commons that it may hold.
  Allowance staging(const Resident& member);

  std::shared_ptr<Commons> commons;

 private:
  const StepCounts& counts_for(const Resident& member);

  const bool equal_shares_;
  std::vector<Resident*> members_;
};

}  // namespace kvxferd
