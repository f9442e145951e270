#include "dataplane/staging/to_host.h"

namespace kvxferd {

constexpr int64_t kUnclaimedNsMax = 20'000'000;
// When slots are short, a described frame may lose its slot after so long without a receipt.
constexpr int64_t kReceiptNs = 1'000'000'000;

ToHostStaging::ToHostStaging(uint64_t rank, std::shared_ptr<Ring> ring,
                             std::shared_ptr<Sleeper> collector, Stats& stats, Trace* trace)
    : slots(std::move(ring), Direction::kToHost),
      rank_(rank),
      collector_(std::move(collector)),
      stats_(stats),
      trace_(trace) {}

void ToHostStaging::request(std::shared_ptr<StagedStream> stream, const Consumer& consumer,
                            int64_t now, Wakeups& wakeups) {
  const uint64_t length = stream->queue_length();
  queues_[consumer].streams.push(std::move(stream), length);
  serve(now, wakeups);
}

void ToHostStaging::await_receipt(StagedFrame& frame, int64_t now) {
  frame.described = true;
  frame.unclaimed_since_ns = now + kReceiptNs;
  Queue& queue = queues_[frame.consumer];
  if (queue.described++ == 0) queue.answered_ns = now;
}

std::optional<int64_t> ToHostStaging::unanswered_since(const Consumer& consumer) const {
  const auto found = queues_.find(consumer);
  if (found == queues_.end() || found->second.described == 0) return std::nullopt;
  return found->second.answered_ns;
}

void ToHostStaging::release(StagedFrame& frame, int64_t now, Wakeups& wakeups) {
  if (const auto found = queues_.find(frame.consumer); found != queues_.end()) {
    found->second.staged -= !frame.borrowed;
    found->second.described -= frame.described;
    if (frame.described) found->second.answered_ns = now;
    if (found->second.idle()) queues_.erase(found);
  }
  if (const auto slot = std::exchange(frame.slot, std::nullopt)) {
    slots.give_back(*slot);
    by_slot_.erase(*slot);
  }
  serve(now, wakeups);
}

int64_t ToHostStaging::collect(int64_t now, Wakeups& wakeups) {
  while (const auto slot = slots.next_done(now)) {
    const std::shared_ptr<StagedFrame> frame = by_slot_.at(*slot);
    const CopyCommand& done = slots.command(*slot);
    if (trace_)
      trace_->add(SpanKind::kToHost, rank_, frame->kv.pieces, done.started_ns, done.finished_ns);
    frame->unclaimed_since_ns = now;
    const auto stream = frame->stream.lock();
    if (!stream || !stream->take_staged(frame, now, wakeups)) release(*frame, now, wakeups);
  }
  if (!short_of_slots_) return kNever;
  const int64_t due = evict(now);
  serve(now, wakeups);
  return due;
}

void ToHostStaging::close(Wakeups& wakeups) {
  collect(now_ns(), wakeups);
  slots.abandon();
  queues_.clear();
  by_slot_.clear();
}

// The one served longest ago, of those that may have another of the ring's slots, or of `any`.
ToHostStaging::Queues::iterator ToHostStaging::next_queue(bool any) {
  auto best = queues_.end();
  for (auto it = queues_.begin(); it != queues_.end(); ++it) {
    if (it->second.streams.empty() || (!any && it->second.staged >= slots.depth())) continue;
    if (best == queues_.end() || it->second.served_at < best->second.served_at) best = it;
  }
  return best;
}

void ToHostStaging::serve(int64_t now, Wakeups& wakeups) {
  auto next = next_queue(false);
  for (; next != queues_.end() && slots.any_free(); next = next_queue(false)) {
    stage(next, slots.take(), now, wakeups);
  }
  const bool short_now = next != queues_.end();
  if (!std::exchange(short_of_slots_, short_now) && short_now) {
    ++stats_.ring_waits[0];
    wakeups.add(collector_);
  }
  while (slots.can_borrow() && (next = next_queue(true)) != queues_.end() && may_borrow()) {
    if (const auto slot = slots.borrow()) stage(next, *slot, now, wakeups);
  }
}

void ToHostStaging::stage(Queues::iterator found, uint32_t slot, int64_t now, Wakeups& wakeups) {
  auto& [consumer, queue] = *found;
  const auto stream = queue.streams.pop();
  queue.served_at = ++turn_;
  const auto frame = std::make_shared<StagedFrame>();
  if (stream->choose_to_stage(*this, frame->kv, slots.capacity(slot), now, wakeups)) {
    queue.streams.push(stream, stream->queue_length());
  }
  if (frame->kv.bytes == 0) {
    if (queue.idle()) queues_.erase(found);
    return slots.give_back(slot);
  }
  frame->staging = this;
  frame->consumer = consumer;
  frame->stream = stream;
  frame->slot = slot;
  frame->borrowed = Slots::is_borrowed(slot);
  by_slot_[slot] = frame;
  queue.staged += !frame->borrowed;
  slots.post(slot, stream->lease(), frame->kv.runs, now, wakeups);
}

// The frames still count as staged, so their outlet gets no other slot until it has come for them.
int64_t ToHostStaging::evict(int64_t now) {
  int64_t due = kNever;
  std::erase_if(by_slot_, [&](const auto& entry) {
    StagedFrame& frame = *entry.second;
    if (frame.unclaimed_since_ns == 0 || frame.borrowed) return false;
    if (const int64_t stale_at = frame.unclaimed_since_ns + kUnclaimedNsMax; now < stale_at) {
      due = std::min(due, stale_at);
      return false;
    }
    slots.give_back(*std::exchange(frame.slot, std::nullopt));
    return true;
  });
  return due;
}

}  // namespace kvxferd
