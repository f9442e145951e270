// The ranks that one data-parallel engine has on this node. They pool their gate windows and share
// one staging memory, and each gets of both what it needs in this step.
//
// A need is what the rank has waiting, or what the step's DP counts say that its next layer will
// bring. Counts decide only when bytes move. Everything here needs the data plane's lock.
#pragma once

#include <memory>
#include <vector>

#include "shm/dp_metadata.h"
#include "shm/shared_staging.h"

namespace kvxferd {

struct AttachedRank;

// A rank's place in its DP group.
struct DpMember {
  uint32_t dp = 0;
  uint64_t token_bytes = 0;  // in an average layer
};

struct Allowance {
  uint64_t need = 0;
  uint64_t limit = 0;  // it may take this much, if it comes to need it
};

class DpGroup {
 public:
  // With `equal_shares`, needs play no part. `shared_staging` may be null.
  DpGroup(bool equal_shares, std::shared_ptr<SharedStaging> shared_staging)
      : shared_staging(std::move(shared_staging)), equal_shares_(equal_shares) {}

  void join(AttachedRank& member) { members_.push_back(&member); }
  void leave(AttachedRank& member) { std::erase(members_, &member); }

  // The gated bytes of the member's present window, those that it has spent included.
  Allowance window(const AttachedRank& member);
  // Whether that can still rise in this window, if another member turns out to need less.
  bool window_may_grow(const AttachedRank& member) const;
  // The bytes of the shared staging that it may hold.
  Allowance staging(const AttachedRank& member);

  std::shared_ptr<SharedStaging> shared_staging;

 private:
  const StepCounts& counts_for(const AttachedRank& member);

  const bool equal_shares_;
  std::vector<AttachedRank*> members_;
};

}  // namespace kvxferd
