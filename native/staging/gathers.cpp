#include "staging/gathers.h"

#include "transfer/outbound.h"

namespace kvxferd {
namespace {

constexpr int64_t kLyingNsMax = 20'000'000;

}  // namespace

Gathers::Gathers(Hub& hub, uint64_t resident, std::shared_ptr<Ring> ring,
                 std::shared_ptr<Sleeper> thread)
    : slots(std::move(ring), Direction::kToHost),
      hub_(hub),
      resident_(resident),
      thread_(std::move(thread)),
      by_slot_(slots.count()) {}

void Gathers::request(std::shared_ptr<Outbound> stream, const std::shared_ptr<Outlet>& outlet,
                      int64_t now, Wakeups& wakeups) {
  customers_[outlet].streams.push_back(std::move(stream));
  serve(now, wakeups);
}

void Gathers::release(Fetch& fetch, int64_t now, Wakeups& wakeups) {
  if (const auto found = customers_.find(fetch.outlet); found != customers_.end()) {
    if (--found->second.owed == 0 && found->second.streams.empty()) customers_.erase(found);
  }
  if (const auto slot = std::exchange(fetch.slot, std::nullopt)) {
    slots.give_back(*slot);
    by_slot_[*slot].reset();
  }
  serve(now, wakeups);
}

int64_t Gathers::collect(int64_t now, Wakeups& wakeups) {
  while (const auto slot = slots.next_done(now)) {
    const std::shared_ptr<Fetch> fetch = by_slot_[*slot];
    const Order& order = slots.order(*slot);
    hub_.trace.add(SpanKind::kToHost, resident_, fetch->kv.pieces, order.started_ns,
                   order.finished_ns);
    fetch->lying_since_ns = now;
    const auto stream = fetch->stream.lock();
    if (!stream || !stream->take_fetched(fetch, now, wakeups)) release(*fetch, now, wakeups);
  }
  if (!short_of_slots_) return kNever;
  const int64_t due = take_back(now);
  serve(now, wakeups);
  return due;
}

// Of those that may have another frame, the one that was served longest ago.
Gathers::Customers::iterator Gathers::next_customer() {
  auto best = customers_.end();
  for (auto it = customers_.begin(); it != customers_.end(); ++it) {
    if (it->second.streams.empty() || it->second.owed >= slots.depth()) continue;
    if (best == customers_.end() || it->second.served_at < best->second.served_at) best = it;
  }
  return best;
}

void Gathers::serve(int64_t now, Wakeups& wakeups) {
  for (auto found = next_customer(); found != customers_.end(); found = next_customer()) {
    if (!slots.any_free()) {
      if (std::exchange(short_of_slots_, true)) return;
      ++hub_.stats.ring_waits[0];
      return wakeups.add(thread_);
    }
    auto& [outlet, customer] = *found;
    const auto stream = std::move(customer.streams.front());
    customer.streams.pop_front();
    customer.served_at = ++turn_;
    const auto fetch = std::make_shared<Fetch>();
    const uint64_t bytes_max = std::min<uint64_t>(slots.bytes_each(), outlet->frame_bytes_max());
    if (stream->next_to_fetch(fetch->kv, bytes_max, now, wakeups))
      customer.streams.push_back(stream);
    if (fetch->kv.bytes == 0) {
      if (customer.owed == 0 && customer.streams.empty()) customers_.erase(found);
      continue;
    }
    fetch->outlet = outlet;
    fetch->stream = stream;
    fetch->slot = slots.take();
    by_slot_[*fetch->slot] = fetch;
    ++customer.owed;
    slots.post(*fetch->slot, stream->cell(), stream->ticket(), fetch->kv.runs, now, wakeups);
  }
  short_of_slots_ = false;
}

// The frames stay owed, so their outlet gets no other slot until it has come for them.
int64_t Gathers::take_back(int64_t now) {
  int64_t due = kNever;
  for (std::shared_ptr<Fetch>& fetch : by_slot_) {
    if (!fetch || fetch->lying_since_ns == 0) continue;
    if (const int64_t stale_at = fetch->lying_since_ns + kLyingNsMax; now < stale_at) {
      due = std::min(due, stale_at);
    } else {
      slots.give_back(*std::exchange(fetch->slot, std::nullopt));
      fetch.reset();
    }
  }
  return due;
}

}  // namespace kvxferd
