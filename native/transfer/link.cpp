#include "transfer/link.h"

#include <algorithm>

#include "fabric/lanes.h"

namespace kvxferd {

void Link::use_fabric(std::shared_ptr<Outbox> outbox, std::shared_ptr<Inbox> inbox) {
  if (carriage_ != Carriage::kChecked) throw std::invalid_argument("Mooncake needs checksums");
  outbox_ = std::move(outbox);
  inbox_ = std::move(inbox);
}

Origin Link::origin() const {
  return local() ? Origin::kThisHost : inbox_ ? Origin::kFabric : Origin::kNetwork;
}

void Link::add_send_lane(Workers& workers, int socket, std::shared_ptr<TlsSession> tls) {
  const auto self = shared_from_this();
  adopt(outbox_ ? std::make_shared<NotingLane>(workers.next(), Fd::copy_of(socket), self, outbox_)
                : std::make_shared<SendLane>(workers.next(), Fd::copy_of(socket), self),
        tls);
}

void Link::add_receive_lane(Workers& workers, int socket, std::shared_ptr<TlsSession> tls) {
  const auto self = shared_from_this();
  adopt(inbox_ ? std::make_shared<ReadingLane>(workers.next(), Fd::copy_of(socket), self, inbox_)
               : std::make_shared<ReceiveLane>(workers.next(), Fd::copy_of(socket), self),
        tls);
}

void Link::adopt(const std::shared_ptr<Lane>& lane, std::shared_ptr<TlsSession> tls) {
  lane->encrypt_with(std::move(tls));
  {
    std::lock_guard lock(hub_->mutex);
    if (ended_) return;
    lanes_.push_back(lane);
  }
  lane->wake();
}

void Link::add_share(uint64_t id, std::shared_ptr<Share> share) {
  std::lock_guard lock(hub_->mutex);
  shares[id].swap(share);
}

void Link::drop_share(uint64_t id) {
  decltype(shares)::node_type unmapped_after_the_unlock;
  std::lock_guard lock(hub_->mutex);
  unmapped_after_the_unlock = shares.extract(id);
}

void Link::drop_lanes() {
  decltype(lanes_) lanes;
  std::unique_lock lock(hub_->mutex);
  lanes.swap(lanes_);
  idle_lanes_.clear();
  lane_failed_ = false;
  lock.unlock();
  for (const auto& lane : lanes) lane->close();
}

std::vector<Unfinished> Link::find_gaps() {
  std::vector<Unfinished> found;
  std::lock_guard lock(hub_->mutex);
  for (const auto& [stream, receive] : inbound) {
    if (auto part = receive->find_gaps(id_, stream)) found.push_back(std::move(*part));
  }
  std::ranges::sort(found, {}, &Unfinished::stream);
  return found;
}

void Link::close() {
  decltype(shares) unmapped_after_the_unlock;
  {
    std::lock_guard lock(hub_->mutex);
    ended_ = true;
    unmapped_after_the_unlock.swap(shares);
    queue_ = {};
    inbound.clear();
  }
  drop_lanes();
}

void Link::report(const Lane& lane, EventKind kind, const std::string& detail) {
  Wakeups wakeups;
  std::lock_guard lock(hub_->mutex);
  if (has(lane) && !std::exchange(lane_failed_, true)) hub_->report({kind, id_, detail}, wakeups);
}

bool Link::lane_has_failed() const {
  std::lock_guard lock(hub_->mutex);
  return lane_failed_;
}

bool Link::has(const Lane& lane) const {
  return std::ranges::any_of(lanes_, [&](const auto& known) { return known.get() == &lane; });
}

// Each stream that joins the queue brings in one more lane, so none is idle while a stream waits.
void Link::enqueue(std::shared_ptr<Outbound> stream, Wakeups& wakeups) {
  if (ended_) return;
  const uint64_t length = stream->queue_length();
  queue_.push(std::move(stream), length);
  if (idle_lanes_.empty()) return;
  wakeups.add(std::move(idle_lanes_.back()));
  idle_lanes_.pop_back();
}

uint64_t Link::next_backlog_bytes() const {
  return queue_.empty() ? 0 : queue_.shortest()->backlog_bytes();
}

std::shared_ptr<Outbound> Link::dequeue(const std::shared_ptr<Lane>& lane) {
  std::erase(idle_lanes_, lane);
  if (!has(*lane)) return nullptr;  // what it claimed now would be lost without being missed
  if (queue_.empty()) {
    idle_lanes_.push_back(lane);
    return nullptr;
  }
  return queue_.pop();
}

}  // namespace kvxferd
