#include "dataplane/inbound.h"

#include <stdexcept>

#include "dataplane/outbound.h"

namespace kvxferd {
namespace {

// The engine's threads that wait on one control entry.
struct Waiters final : Sleeper {
  Waiters(std::shared_ptr<KvCache> cache, ControlEntry& entry, bool end)
      : cache(std::move(cache)), entry(entry), end(end) {}
  void wake() override { end ? entry.announce_end() : entry.announce_layer(); }

  const std::shared_ptr<KvCache> cache;  // keeps the entry mapped
  ControlEntry& entry;
  const bool end;
};

}  // namespace

Inbound::Inbound(std::shared_ptr<AttachedRank> rank, uint64_t id, uint32_t control_entry,
                 uint64_t generation, BlockTables tables, Plan plan)
    : data_plane_(rank->data_plane),
      lock_(rank->lock),
      id_(id),
      rank_(std::move(rank)),
      entry_(rank_->cache->control_table().entry(control_entry)),
      lease_{control_entry, generation},
      tables_(std::move(tables)),
      layer_waiters_(std::make_shared<Waiters>(rank_->cache, entry_, false)),
      end_waiters_(std::make_shared<Waiters>(rank_->cache, entry_, true)),
      moved_ns_(now_ns()) {
  rank_->cache->check(tables_);
  whole_ = &parts_.try_emplace(id, *rank_->cache, tables_, std::move(plan)).first->second;
  const uint32_t layers = rank_->cache->layers();
  if (whole_->plan.layers() != layers) throw std::invalid_argument("a layer is not planned");
  for (uint32_t layer = 0; layer < layers; ++layer) {
    if (missing_bytes_.emplace_back(whole_->plan.bytes(layer)) > 0) {
      ++missing_layers_;
    } else if (entry_.pin(generation)) {  // it has no planes
      entry_.add_layer(layer);
      entry_.unpin(generation);
      entry_.announce_layer();
    }
  }
}

void Inbound::listen(const std::shared_ptr<Inlet>& link) {
  std::lock_guard lock(lock_->mutex);
  if (!rank_) return;
  link->add_stream(id_, shared_from_this());
  links_.emplace_back(link, id_);
}

bool Inbound::add_part(const std::shared_ptr<Inlet>& link, uint64_t id, Plan plan) {
  std::lock_guard lock(lock_->mutex);
  if (!rank_ || whole_->attempt > 0) return false;
  if (!parts_.try_emplace(id, *rank_->cache, tables_, std::move(plan), link->id()).second) {
    throw std::invalid_argument("a part needs an id of its own");
  }
  link->add_stream(id, shared_from_this());
  links_.emplace_back(link, id);
  return true;
}

InboundPart& Inbound::part_of(uint64_t transfer) {
  const auto found = parts_.find(transfer);
  return found == parts_.end() ? *whole_ : found->second;
}

bool Inbound::is_heard(const InboundPart& part, uint64_t link) const {
  return (part.link == 0 || part.link == link) && (&part != whole_ || parts_.size() == 1);
}

void Inbound::precede(const std::shared_ptr<Outbound>& reader) {
  std::lock_guard lock(lock_->mutex);
  if (!rank_) throw std::logic_error("the load is closed");
  for (uint32_t layer = 0; layer < missing_bytes_.size(); ++layer) {
    if (missing_bytes_[layer] > 0) reader->hold_layer(layer);
  }
  readers_.push_back(reader);
}

bool Inbound::close() {
  std::shared_ptr<AttachedRank> rank;
  Wakeups wakeups;
  Lock lock(lock_->mutex);
  rank.swap(rank_);
  for (const auto& [known, id] : std::exchange(links_, {})) {
    if (const auto link = known.lock()) link->remove_stream(id);
  }
  if (rank && rank->to_device) {
    entry_.revoke(lease_.generation);
    rank->to_device->wake_waiters(wakeups);
  }
  const auto writing = [](const auto& part) { return part.second.writers > 0; };
  lock_->copy_finished.wait(lock, [&] { return std::ranges::none_of(parts_, writing); });
  layer_waiters_ = end_waiters_ = nullptr;  // they would keep the cache mapped
  return missing_layers_ == 0;
}

bool Inbound::complete() const {
  std::lock_guard lock(lock_->mutex);
  return missing_layers_ == 0;
}

Progress Inbound::progress() const {
  std::lock_guard lock(lock_->mutex);
  return {false, moved_ns_};  // only the sender knows whether more is ready
}

std::pair<bool, std::optional<uint32_t>> Inbound::obstacle() const {
  std::lock_guard lock(lock_->mutex);
  const auto waits = [](const auto& part) { return part.second.waits_for_copier(); };
  const bool staging = std::ranges::any_of(parts_, waits);
  const auto lacking = std::ranges::find_if(missing_bytes_, std::identity());
  if (lacking == missing_bytes_.end()) return {staging, {}};
  return {staging, lacking - missing_bytes_.begin()};
}

std::vector<Repeat> Inbound::take_dropped() {
  std::vector<Repeat> repeats;
  std::lock_guard lock(lock_->mutex);
  if (!accepting()) return repeats;
  for (auto& [stream, part] : parts_) {
    if (std::exchange(part.dropped_attempt, 0) == 0) continue;
    resumed_ = true;
    repeats.push_back({part.link, stream, part.attempt, part.gaps()});
  }
  return repeats;
}

std::vector<Repeat> Inbound::last_bytes() {
  std::vector<Repeat> repeats;
  std::lock_guard lock(lock_->mutex);
  if (!accepting()) return repeats;
  for (const auto& [stream, part] : parts_) {
    if (!part.waits_for_copier()) continue;
    resumed_ = true;
    const uint64_t attempt = std::max(part.attempt, part.dropped_attempt);
    repeats.push_back({part.link, stream, attempt, part.last_page()});
  }
  return repeats;
}

std::optional<Unfinished> Inbound::find_gaps(uint64_t link, uint64_t stream) {
  std::lock_guard lock(lock_->mutex);
  const InboundPart& part = part_of(stream);
  if (!accepting() || !is_heard(part, link)) return std::nullopt;
  resumed_ = true;
  return Unfinished{id_, stream, part.attempt, part.gaps()};
}

bool Inbound::bear_damage() {
  constexpr uint32_t kDamagesMax = 6;
  std::lock_guard lock(lock_->mutex);
  return ++damages_ <= kDamagesMax;
}

void Inbound::reject(EventKind kind, const std::string& detail) {
  Wakeups wakeups;
  std::lock_guard lock(lock_->mutex);
  if (!accepting()) return;
  reported_ = true;
  data_plane_->events.report({kind, id_, detail}, wakeups);
}

bool Inbound::deliver(Delivery& delivery, Selection& scratch,
                      const std::shared_ptr<Sleeper>& caller) {
  while (!delivery.pieces.empty()) {
    Wakeups wakeups;
    Lock lock(lock_->mutex);
    const Verdict verdict = screen(delivery, lock);
    if (verdict == Verdict::kStale) {
      drop(delivery);
    } else if (!rank_->to_device) {
      write(delivery, scratch, lock, wakeups);
    } else if (InboundPart& part = part_of(delivery.transfer);
               (!delivery.origin.is_load() && rank_->to_device->paused()) ||
               (verdict == Verdict::kLater && part.described > 0)) {  // a read may take long
      part.dropped_attempt = std::max(part.dropped_attempt, delivery.attempt);
      delivery.pieces = {};
    } else if (verdict == Verdict::kLater) {
      rank_->to_device->await_slot(delivery.origin, caller, wakeups);
      return false;
    } else if (const auto slot = rank_->to_device->take(delivery.origin, caller, wakeups)) {
      stage(delivery, *slot, scratch, lock, wakeups);
    } else {
      return false;
    }
  }
  return true;
}

Inbound::Verdict Inbound::screen(const Delivery& delivery, Lock& lock) {
  InboundPart& part = part_of(delivery.transfer);
  lock_->copy_finished.wait(lock,
                            [&] { return delivery.attempt <= part.attempt || part.writers == 0; });
  return screen(part, delivery.link, delivery.attempt);
}

Inbound::Verdict Inbound::screen(InboundPart& part, uint64_t link, uint64_t attempt) {
  if (part.link == 0) part.link = link;
  if (!is_heard(part, link)) return Verdict::kStale;
  if (!accepting() || attempt < std::max<uint64_t>(part.attempt, 1)) return Verdict::kStale;
  if (attempt > part.attempt) {
    // A copy of the old attempt must not land on top of the new one.
    if (part.staged > 0 || part.writers > 0) return Verdict::kLater;
    begin_attempt(part, attempt);
  }
  return Verdict::kWrite;
}

// What the part's last attempt had written counts no more.
void Inbound::begin_attempt(InboundPart& part, uint64_t attempt) {
  const bool pinned = entry_.pin(lease_.generation);
  for (uint32_t index = 0; index < part.written_bytes.size(); ++index) {
    const uint32_t layer = part.plan.first_layer() + index;
    if (part.written_bytes[index] > 0 && missing_bytes_[layer] == 0) {
      ++missing_layers_;
      if (pinned) entry_.remove_layer(layer);
    }
    missing_bytes_[layer] += part.written_bytes[index];
  }
  if (pinned) entry_.unpin(lease_.generation);
  part.begin_attempt(attempt);
}

// Returns whether `kv` has bytes to write. Fails the transfer if the frame contradicts the plan.
bool Inbound::admit(InboundPart& part, std::span<Piece>& pieces, uint64_t& skipped,
                    const Capacity& capacity, Selection& kv, Wakeups& wakeups) {
  if (!part.admit(pieces, skipped, resumed_, capacity, kv)) {
    reported_ = true;
    pieces = {};
    data_plane_->events.report(
        {EventKind::kInvalid, id_, "a frame repeats bytes or lies outside the request"}, wakeups);
    return false;
  }
  if (kv.bytes == 0) return false;
  damages_ = 0;
  return true;
}

bool Inbound::admit(Delivery& delivery, const Capacity& capacity, Selection& kv, Wakeups& wakeups) {
  uint64_t skipped = 0;
  InboundPart& part = part_of(delivery.transfer);
  if (!admit(part, delivery.pieces, skipped, capacity, kv, wakeups)) return false;
  delivery.source.skip(skipped);
  delivery.awake_until_ns = part.last_layer.awake_until(kv.bytes, now_ns());
  return delivery.brought_news = true;
}

// Returns whether the sender owned its blocks throughout. It lets go of the lock meanwhile, and
// close() keeps the rank until the caller has released the lock again.
bool Inbound::copy(Delivery& delivery, const Selection& kv, std::byte* to,
                   std::span<const Run> runs, Lock& lock) {
  const uint64_t rank = rank_->id;
  InboundPart& part = part_of(delivery.transfer);
  ++part.writers;
  lock.unlock();
  const int64_t began_ns = now_ns();
  bool good = delivery.sender_owns();
  if (good) {
    scatter(to, runs, delivery.source);
    good = delivery.sender_owns();
  }
  const auto kind = delivery.origin.is_load() ? SpanKind::kLoad : SpanKind::kReceive;
  data_plane_->trace.add(kind, rank, kv.pieces, began_ns, now_ns());
  lock.lock();
  if (--part.writers == 0) lock_->copy_finished.notify_all();
  return good;
}

void Inbound::write(Delivery& delivery, Selection& kv, Lock& lock, Wakeups& wakeups) {
  if (!admit(delivery, {kUnlimited, SIZE_MAX}, kv, wakeups)) return;
  AttachedRank& rank = *rank_;
  if (!entry_.pin(lease_.generation)) return drop(delivery);
  if (copy(delivery, kv, rank.cache->mapping().data(), kv.runs, lock)) {
    count(rank, part_of(delivery.transfer), kv.pieces, delivery.origin, now_ns(), wakeups);
  } else {
    drop(delivery);
  }
  entry_.unpin(lease_.generation);
}

void Inbound::stage(Delivery& delivery, uint32_t slot, Selection& kv, Lock& lock,
                    Wakeups& wakeups) {
  ToDeviceStaging& staging = *rank_->to_device;
  if (!admit(delivery, staging.slots.capacity(slot), kv, wakeups)) {
    return staging.give_back(slot, wakeups);
  }
  const Run filled{0, static_cast<uint32_t>(kv.bytes)};
  if (!copy(delivery, kv, staging.slots.data(slot), {&filled, 1}, lock) || !rank_) {
    staging.give_back(slot, wakeups);
    if (rank_ && rank_->from_peer) wakeups.add(rank_->progress);  // a frame may wait for us
    return drop(delivery);
  }
  staging.write(slot) = {shared_from_this(), delivery.transfer, kv.pieces, delivery.origin};
  staging.slots.post(slot, lease_, kv.runs, now_ns(), wakeups);
  ++part_of(delivery.transfer).staged;
}

void Inbound::written(const StagedWrite& write, int64_t now, Wakeups& wakeups) {
  count_copied(part_of(write.transfer), write.pieces, write.origin, now, wakeups);
}

// The engine skips a command only if its generation was revoked, and none ever comes back.
void Inbound::count_copied(InboundPart& part, std::span<const Piece> pieces, Origin origin,
                           int64_t now, Wakeups& wakeups) {
  --part.staged;
  if (!accepting() || !entry_.pin(lease_.generation)) return;
  count(*rank_, part, pieces, origin, now, wakeups);
  entry_.unpin(lease_.generation);
}

void Inbound::drop(Delivery& delivery) {
  delivery.pieces = {};
  if (!delivery.origin.is_load()) ++data_plane_->stats.stale_frames;
}

// The caller has pinned the control entry.
void Inbound::count(AttachedRank& rank, InboundPart& part, std::span<const Piece> pieces,
                    Origin origin, int64_t now, Wakeups& wakeups) {
  uint64_t bytes = 0;
  for (const Piece& piece : pieces) bytes += piece.bytes;
  (origin.is_load() ? data_plane_->stats.loaded_bytes : *origin.received_bytes) += bytes;
  (origin.is_load() ? rank.moved.loaded : rank.moved.received) += bytes;
  moved_ns_ = now;
  const uint32_t missing_before = missing_layers_;
  for (const Piece& piece : pieces) {
    part.written_bytes[piece.layer - part.plan.first_layer()] += piece.bytes;
    missing_bytes_[piece.layer] -= piece.bytes;
    if (missing_bytes_[piece.layer] > 0) continue;
    entry_.add_layer(piece.layer);
    --missing_layers_;
    for (const auto& known : readers_) {
      if (const auto reader = known.lock()) reader->release_layer(piece.layer, now, wakeups);
    }
  }
  if (missing_layers_ == missing_before) return;
  wakeups.add(missing_layers_ == 0 ? end_waiters_ : layer_waiters_);
  if (missing_layers_ > 0) return;
  // The event comes first: a client that sees the control entry may reuse the id at once, and
  // Python must then be able to learn that this receive is over.
  reported_ = true;
  data_plane_->events.report_after_the_engine({EventKind::kComplete, id_, {}}, wakeups);
  entry_.set_complete();
}

}  // namespace kvxferd
