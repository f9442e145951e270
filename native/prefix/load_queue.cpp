#include "prefix/load_queue.h"

namespace kvxferd {
namespace {

constexpr size_t kFewLoads = 16;
constexpr int64_t kPauseNsPerLoad = 4000;

}  // namespace

void LoadQueue::add(std::shared_ptr<Load> load) {
  by_stream_[&load->stream()] = load.get();
  ready_.push_back(std::move(load));
}

Load* LoadQueue::find(const Inbound& stream) const {
  const auto found = by_stream_.find(&stream);
  return found == by_stream_.end() ? nullptr : found->second;
}

bool LoadQueue::forget_if_over(const Load& load) {
  const bool over = load.all_chosen() || load.stream().closed();
  if (over) by_stream_.erase(&load.stream());
  return over;
}

bool LoadQueue::review(int64_t now, const GateRules& rules, int64_t& due_ns) {
  const int64_t allowed_ns = reviewed_ns_ + kPauseNsPerLoad * by_stream_.size();
  if (by_stream_.size() > kFewLoads && now < allowed_ns) {
    due_ns = std::min(due_ns, allowed_ns);
    return false;
  }
  reviewed_ns_ = now;
  for (; !waiting_.empty(); waiting_.pop_back()) ready_.push_front(std::move(waiting_.back()));
  std::erase_if(ready_, [&](const auto& load) { return forget_if_over(*load); });
  wanted_bytes_ = 0;
  size_t awaited = 0;
  for (auto& load : ready_) {
    wanted_bytes_ += load->next_bytes(rules);
    if (load->awaited()) std::swap(load, ready_[awaited++]);
  }
  return true;
}

}  // namespace kvxferd
