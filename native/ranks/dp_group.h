// The ranks that one data-parallel engine has on this node. They pool their gate windows and share
// one staging memory, and each gets of both what it needs in this step.
//
// A need is what the rank has waiting, or what the step's DP counts say that its next layer will
// bring. Counts decide only when bytes move.
#pragma once

#include <memory>
#include <vector>

#include "dataplane/attached_rank.h"

namespace kvxferd {

struct Allowance {
  uint64_t need = 0;
  uint64_t limit = 0;  // it may take this much, if it comes to need it
};

class DpGroup : public std::enable_shared_from_this<DpGroup> {
 public:
  // With `equal_shares`, needs play no part. `ring` is the shared staging's memory, or null. With
  // `across_nodes`, the engine's other nodes pool their windows with this one.
  DpGroup(bool equal_shares, const std::shared_ptr<Ring>& ring, bool across_nodes = false)
      : equal_shares_(equal_shares),
        across_nodes_(across_nodes),
        shared_staging_(ring ? std::make_shared<SharedStaging>(ring) : nullptr) {}

  // Takes back the slots of ranks that have left, once their devices are done with them.
  void reclaim();
  void drop_shared_staging();
  std::shared_ptr<SharedStaging> shared_staging() const;

  // The rest needs the member's own lock.

  // From now on, the group sets the member's budgets.
  void join(AttachedRank& member);
  void leave(AttachedRank& member);

  // The gated bytes of the member's present window, those that it has spent included.
  Allowance window(const AttachedRank& member);
  // Whether that can still rise in this window, if another member turns out to need less.
  bool window_may_grow(const AttachedRank& member);
  // The bytes of the shared staging that it may hold.
  Allowance staging(const AttachedRank& member);

 private:
  const StepCounts& counts_for(const AttachedRank& member);
  uint64_t pooled_window(const AttachedRank& member, const StepCounts& counts);

  const bool equal_shares_;
  const bool across_nodes_;
  // Also that of its members' gates.
  const std::shared_ptr<RankGate::Mutex> mutex_ = std::make_shared<RankGate::Mutex>();
  std::shared_ptr<SharedStaging> shared_staging_;
  std::vector<AttachedRank*> members_;
  struct {
    int64_t at_ns = -1;  // of the counts
    uint64_t each = 0;
    std::vector<uint64_t> shares = {};
  } division_;
};

}  // namespace kvxferd
