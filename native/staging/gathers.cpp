#include "staging/gathers.h"

#include "dataplane/outbound.h"

namespace kvxferd {
namespace {

constexpr int64_t kLyingNsMax = 20'000'000;

}  // namespace

Gathers::Gathers(DataPlane& data_plane, uint64_t attached, std::shared_ptr<Ring> ring,
                 std::shared_ptr<Sleeper> thread)
    : slots(std::move(ring), Direction::kToHost),
      data_plane_(data_plane),
      attached_(attached),
      thread_(std::move(thread)) {}

void Gathers::request(std::shared_ptr<Outbound> stream, const std::shared_ptr<Outlet>& outlet,
                      int64_t now, Wakeups& wakeups) {
  const uint64_t length = stream->queue_length();
  customers_[outlet].streams.push(std::move(stream), length);
  serve(now, wakeups);
}

void Gathers::release(Fetch& fetch, int64_t now, Wakeups& wakeups) {
  if (const auto found = customers_.find(fetch.outlet); found != customers_.end()) {
    found->second.owed -= !fetch.borrowed;
    if (found->second.idle()) customers_.erase(found);
  }
  if (const auto slot = std::exchange(fetch.slot, std::nullopt)) {
    slots.give_back(*slot);
    by_slot_.erase(*slot);
  }
  serve(now, wakeups);
}

int64_t Gathers::collect(int64_t now, Wakeups& wakeups) {
  while (const auto slot = slots.next_done(now)) {
    const std::shared_ptr<Fetch> fetch = by_slot_.at(*slot);
    const Order& order = slots.order(*slot);
    data_plane_.trace.add(SpanKind::kToHost, attached_, fetch->kv.pieces, order.started_ns,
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

// Of those that may have another of the ring's slots, or of any, the one that was served longest
// ago.
Gathers::Customers::iterator Gathers::next_customer(bool any) {
  auto best = customers_.end();
  for (auto it = customers_.begin(); it != customers_.end(); ++it) {
    if (it->second.streams.empty() || (!any && it->second.owed >= slots.depth())) continue;
    if (best == customers_.end() || it->second.served_at < best->second.served_at) best = it;
  }
  return best;
}

void Gathers::serve(int64_t now, Wakeups& wakeups) {
  auto next = next_customer(false);
  for (; next != customers_.end() && slots.any_free(); next = next_customer(false)) {
    fetch(next, slots.take(), now, wakeups);
  }
  if (const bool short_now = next != customers_.end();
      !std::exchange(short_of_slots_, short_now) && short_now) {
    ++data_plane_.stats.ring_waits[0];
    wakeups.add(thread_);
  }
  while (slots.can_borrow() && (next = next_customer(true)) != customers_.end() && may_borrow()) {
    fetch(next, slots.borrow(), now, wakeups);
  }
}

void Gathers::fetch(Customers::iterator found, uint32_t slot, int64_t now, Wakeups& wakeups) {
  auto& [outlet, customer] = *found;
  const auto stream = customer.streams.pop();
  customer.served_at = ++turn_;
  const auto fetch = std::make_shared<Fetch>();
  Capacity capacity = slots.capacity(slot);
  capacity.bytes = std::min(capacity.bytes, outlet->frame_bytes_max());
  if (stream->next_to_fetch(fetch->kv, capacity, now, wakeups)) {
    customer.streams.push(stream, stream->queue_length());
  }
  if (fetch->kv.bytes == 0) {
    if (customer.idle()) customers_.erase(found);
    return slots.give_back(slot);
  }
  fetch->outlet = outlet;
  fetch->stream = stream;
  fetch->slot = slot;
  fetch->borrowed = Slots::is_borrowed(slot);
  by_slot_[slot] = fetch;
  customer.owed += !fetch->borrowed;
  slots.post(slot, stream->control_entry(), stream->generation(), fetch->kv.runs, now, wakeups);
}

// The frames stay owed, so their outlet gets no other slot until it has come for them.
int64_t Gathers::take_back(int64_t now) {
  int64_t due = kNever;
  std::erase_if(by_slot_, [&](const auto& entry) {
    Fetch& fetch = *entry.second;
    if (fetch.lying_since_ns == 0 || fetch.borrowed) return false;
    if (const int64_t stale_at = fetch.lying_since_ns + kLyingNsMax; now < stale_at) {
      due = std::min(due, stale_at);
      return false;
    }
    slots.give_back(*std::exchange(fetch.slot, std::nullopt));
    return true;
  });
  return due;
}

}  // namespace kvxferd
