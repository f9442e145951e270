#include "ranks/dp_group.h"

namespace kvxferd {
namespace {

uint64_t layer_bytes(const AttachedRank& rank, const StepCounts& counts) {
  return counts.prefill_tokens(rank.dp) * rank.token_bytes;
}

bool in_the_same_layer(const Gate& one, const Gate& other) {
  return !one.idle() && one.layers_reached() > 0 && one.layers_reached() == other.layers_reached();
}

// What counts against the asker's window: the same layer's, or one that is open beside it. Ranks
// without collectives drift apart, and pipeline stages are apart. A rank that hangs counts once.
uint64_t spent_beside(const Gate& gate, const Gate& asker) {
  const bool beside = in_the_same_layer(gate, asker) || gate.in_attention();
  return beside && gate.keeps_up_with(asker) ? gate.spent() : 0;
}

// In the window that goes with the one that `asker` is in, or has next.
uint64_t window_need(const AttachedRank& rank, const Gate& asker, const StepCounts& counts) {
  const Gate& gate = rank.gate.state();
  const uint64_t expected = layer_bytes(rank, counts);
  const uint64_t spent = spent_beside(gate, asker);
  if (in_the_same_layer(gate, asker) ? !gate.in_attention() : gate.idle() && expected == 0) {
    return spent;
  }
  uint64_t need = spent;
  for (const Traffic traffic : {Traffic::kLoad, Traffic::kSave, Traffic::kSend}) {
    if (!rank.gate.gates(traffic)) continue;
    need += rank.demand(traffic).next(expected - std::min(expected, spent));
  }
  return need;
}

uint64_t staging_need(const AttachedRank& rank, const StepCounts& counts) {
  if (!rank.to_host) return 0;
  const uint64_t expected = layer_bytes(rank, counts);
  return rank.to_host->slots.borrowed_bytes() + rank.demand(Traffic::kSave).next(expected) +
         rank.demand(Traffic::kSend).next(expected);
}

}  // namespace

void DpGroup::reclaim() {
  if (const auto staging = shared_staging()) staging->reclaim();
}

std::shared_ptr<SharedStaging> DpGroup::shared_staging() const {
  std::lock_guard lock(*mutex_);
  return shared_staging_;
}

void DpGroup::drop_shared_staging() {
  std::shared_ptr<SharedStaging> freed_after_the_unlock;
  std::lock_guard lock(*mutex_);
  freed_after_the_unlock.swap(shared_staging_);
}

void DpGroup::join(AttachedRank& member) {
  std::lock_guard lock(*mutex_);
  members_.push_back(&member);
  const auto self = shared_from_this();
  member.gate.join_group(mutex_, [self, &member] { return self->window(member).limit; });
  if (!member.to_host) return;
  member.to_host->budget = [self, &member] { return self->staging(member).limit; };
}

void DpGroup::leave(AttachedRank& member) {
  std::lock_guard lock(*mutex_);
  std::erase(members_, &member);
}

Allowance DpGroup::window(const AttachedRank& member) {
  std::lock_guard lock(*mutex_);
  const Gate& gate = member.gate.state();
  const uint64_t each = gate.rules().window_bytes;
  if (equal_shares_ || each == 0) return {each, each};
  const StepCounts& counts = counts_for(member);
  const uint64_t total = pooled_window(member, counts);
  std::vector<uint64_t> others;
  uint64_t left = total;
  for (const AttachedRank* other : members_) {
    if (other == &member) continue;
    others.push_back(window_need(*other, gate, counts));
    left -= std::min(left, spent_beside(other->gate.state(), gate));
  }
  return {window_need(member, gate, counts), std::min(left, fair_share(total, std::move(others)))};
}

bool DpGroup::window_may_grow(const AttachedRank& member) {
  std::lock_guard lock(*mutex_);
  const Gate& gate = member.gate.state();
  if (equal_shares_ || !gate.in_attention()) return false;
  uint64_t spent = 0;
  for (const AttachedRank* one : members_) {
    if (in_the_same_layer(one->gate.state(), gate)) spent += one->gate.state().spent();
  }
  return spent < pooled_window(member, counts_for(member));
}

// This node's part of all ranks' windows. Every node divides those alike, from the same counts, so
// the parts add up with no message between daemons.
uint64_t DpGroup::pooled_window(const AttachedRank& member, const StepCounts& counts) {
  const uint64_t each = member.gate.state().rules().window_bytes;
  const size_t ranks = counts.dp_tokens.size();
  if (!across_nodes_ || ranks == 0) return each * members_.size();
  if (division_.at_ns != counts.at_ns || division_.each != each) {
    std::vector<uint64_t> needs;
    for (uint32_t dp = 0; dp < ranks; ++dp)  // the counts say nothing of loads or earlier sends
      needs.push_back(std::max(counts.prefill_tokens(dp) * member.token_bytes, each / 4));
    division_ = {counts.at_ns, each, divide_fairly(each * ranks, needs)};
  }
  uint64_t total = 0;
  for (const AttachedRank* one : members_)
    total += one->dp < division_.shares.size() ? division_.shares[one->dp] : each;
  return total;
}

Allowance DpGroup::staging(const AttachedRank& member) {
  std::lock_guard lock(*mutex_);
  if (!shared_staging_ || !member.to_host) return {};
  if (equal_shares_) {
    const uint64_t each = shared_staging_->bytes() / std::max<size_t>(members_.size(), 1);
    return {each, each};
  }
  const StepCounts& counts = counts_for(member);
  std::vector<uint64_t> others;
  for (const AttachedRank* other : members_) {
    if (other != &member) others.push_back(staging_need(*other, counts));
  }
  return {staging_need(member, counts), fair_share(shared_staging_->bytes(), std::move(others))};
}

// Those of its own step or, if that has none, of the latest open step that has any. Also brings
// the other members up to date with their engines.
const StepCounts& DpGroup::counts_for(const AttachedRank& member) {
  static const StepCounts kNone;
  const auto informed = [](const RankGate& gate) {
    return !gate.idle() && !gate.counts_in_place().dp_tokens.empty();
  };
  const StepCounts* latest = &kNone;
  for (AttachedRank* other : members_) {
    if (other != &member) other->gate.refresh();
    const StepCounts& counts = other->gate.counts_in_place();
    if (informed(other->gate) && counts.at_ns >= latest->at_ns) latest = &counts;
  }
  return informed(member.gate) ? member.gate.counts_in_place() : *latest;
}

}  // namespace kvxferd
