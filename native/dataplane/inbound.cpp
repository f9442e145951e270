#include "dataplane/inbound.h"

#include <stdexcept>

#include "dataplane/outbound.h"

namespace kvxferd {
namespace {

// The engine's threads that wait on one control entry.
struct Waiters final : Sleeper {
  Waiters(std::shared_ptr<Pool> pool, ControlEntry& control_entry, bool end)
      : pool(std::move(pool)), control_entry(control_entry), end(end) {}
  void wake() override { end ? control_entry.announce_end() : control_entry.announce_layer(); }

  const std::shared_ptr<Pool> pool;  // keeps the control entry mapped
  ControlEntry& control_entry;
  const bool end;
};

bool fits(const Piece& piece, const Plan& plan) {
  if (piece.layer >= plan.layers() || piece.bytes == 0) return false;
  const auto& segment_plans = plan.segment_plans(plan.first_layer() + piece.layer);
  if (piece.segment >= segment_plans.size()) return false;
  const uint64_t length = segment_plans[piece.segment].bytes();
  return piece.offset <= length && piece.bytes <= length - piece.offset;
}

// Of the first stream that has any bytes.
std::vector<Gap> last_page(const Plan& plan) {
  for (uint32_t layer = 0; layer < plan.layers(); ++layer) {
    const auto& segment_plans = plan.segment_plans(plan.first_layer() + layer);
    for (uint32_t segment = 0; segment < segment_plans.size(); ++segment) {
      const uint64_t bytes = segment_plans[segment].bytes();
      if (bytes > 0) return {{layer, segment, (bytes - 1) & ~uint64_t{4095}}};
    }
  }
  return {};
}

}  // namespace

Inbound::Inbound(std::shared_ptr<AttachedRank> attached, uint64_t id, uint32_t index,
                 uint64_t generation, BlockTables tables, Plan plan)
    : data_plane_(attached->data_plane),
      id_(id),
      attached_(std::move(attached)),
      control_entry_(index),
      generation_(generation),
      tables_(std::move(tables)),
      whole_{std::move(plan)},
      moved_ns_(now_ns()) {
  const Pool& pool = *attached_->pool;
  pool.check(tables_);
  whole_.plan.check(pool, tables_);
  if (whole_.plan.layers() != pool.layers()) throw std::invalid_argument("a layer is not planned");
  ControlEntry& control_entry = this->control_entry();
  layer_waiters_ = std::make_shared<Waiters>(attached_->pool, control_entry, false);
  end_waiters_ = std::make_shared<Waiters>(attached_->pool, control_entry, true);
  for (uint32_t layer = 0; layer < pool.layers(); ++layer) {
    if (missing_bytes_.emplace_back(whole_.plan.bytes(layer)) > 0) {
      ++missing_layers_;
    } else if (control_entry.pin(generation_)) {  // it has no planes
      control_entry.add_layer(layer);
      control_entry.unpin(generation_);
      control_entry.announce_layer();
    }
  }
}

void Inbound::listen(const std::shared_ptr<Link>& link) {
  std::lock_guard lock(data_plane_->mutex);
  if (!attached_) return;
  link->inbound[id_] = shared_from_this();
  links_.emplace_back(link, id_);
}

bool Inbound::add_part(const std::shared_ptr<Link>& link, uint64_t id, Plan plan) {
  std::lock_guard lock(data_plane_->mutex);
  if (!attached_ || whole_.attempt > 0) return false;
  plan.check(*attached_->pool, tables_);
  parts_.emplace(id, Part{std::move(plan), link->id()});
  link->inbound[id] = shared_from_this();
  links_.emplace_back(link, id);
  return true;
}

Inbound::Part& Inbound::part_of(uint64_t transfer) {
  const auto found = parts_.find(transfer);
  return found == parts_.end() ? whole_ : found->second;
}

void Inbound::precede(const std::shared_ptr<Outbound>& reader) {
  std::lock_guard lock(data_plane_->mutex);
  if (!attached_) throw std::logic_error("the load is closed");
  for (uint32_t layer = 0; layer < attached_->pool->layers(); ++layer) {
    if (missing_bytes_[layer] > 0) reader->hold_layer(layer);
  }
  readers_.push_back(reader);
}

bool Inbound::close() {
  std::shared_ptr<AttachedRank> attached;
  Wakeups wakeups;
  std::unique_lock lock(data_plane_->mutex);
  attached.swap(attached_);
  for (const auto& [known, id] : std::exchange(links_, {})) {
    if (const auto link = known.lock()) link->inbound.erase(id);
  }
  if (attached && attached->scatters) {
    attached->pool->control_table().control_entry(control_entry_).revoke(generation_);
    attached->scatters->wake_waiters(wakeups);
  }
  const auto writing = [](const auto& entry) { return entry.second.writers > 0; };
  data_plane_->copy_finished.wait(
      lock, [&] { return whole_.writers == 0 && std::ranges::none_of(parts_, writing); });
  layer_waiters_ = end_waiters_ = nullptr;  // they would keep the pool mapped
  return missing_layers_ == 0;
}

bool Inbound::complete() const {
  std::lock_guard lock(data_plane_->mutex);
  return missing_layers_ == 0;
}

Progress Inbound::progress() const {
  std::lock_guard lock(data_plane_->mutex);
  return {false, moved_ns_};  // only the sender knows whether more is ready
}

std::pair<bool, std::optional<uint32_t>> Inbound::obstacle() const {
  std::lock_guard lock(data_plane_->mutex);
  const auto lands = [](const auto& entry) { return entry.second.waits_for_device_copier(); };
  const bool landing = whole_.waits_for_device_copier() || std::ranges::any_of(parts_, lands);
  const auto lacking =
      std::ranges::find_if(missing_bytes_, [](uint64_t bytes) { return bytes > 0; });
  if (lacking == missing_bytes_.end()) return {landing, {}};
  return {landing, lacking - missing_bytes_.begin()};
}

std::vector<std::pair<uint64_t, Inbound::Part*>> Inbound::all_head_bits() {
  std::vector<std::pair<uint64_t, Part*>> all{{id_, &whole_}};
  for (auto& [stream, part] : parts_) all.emplace_back(stream, &part);
  return all;
}

std::vector<Repeat> Inbound::take_dropped() {
  std::vector<Repeat> repeats;
  std::lock_guard lock(data_plane_->mutex);
  if (!accepting()) return repeats;
  for (const auto& [stream, part] : all_head_bits()) {
    if (std::exchange(part->dropped_attempt, 0) == 0) continue;
    resumed_ = true;
    repeats.push_back({part->link, gaps_of(*part, stream)});
  }
  return repeats;
}

std::vector<Repeat> Inbound::last_bytes() {
  std::vector<Repeat> repeats;
  std::lock_guard lock(data_plane_->mutex);
  if (!accepting()) return repeats;
  for (const auto& [stream, part] : all_head_bits()) {
    if (!part->repeatable || !part->waits_for_device_copier()) continue;
    resumed_ = true;
    const uint64_t attempt = std::max(part->attempt, part->dropped_attempt);
    repeats.push_back({part->link, {id_, stream, attempt, last_page(part->plan)}});
  }
  return repeats;
}

bool Inbound::bear_damage() {
  constexpr uint32_t kDamagesMax = 6;
  std::lock_guard lock(data_plane_->mutex);
  return ++damages_ <= kDamagesMax;
}

void Inbound::reject(EventKind kind, const std::string& detail) {
  Wakeups wakeups;
  std::lock_guard lock(data_plane_->mutex);
  if (!accepting()) return;
  reported_ = true;
  data_plane_->report({kind, id_, detail}, wakeups);
}

bool Inbound::deliver(Delivery& delivery, Selection& scratch,
                      const std::shared_ptr<Sleeper>& caller) {
  while (!delivery.pieces.empty()) {
    Wakeups wakeups;
    std::unique_lock lock(data_plane_->mutex);
    const Verdict verdict = screen(delivery, lock);
    if (verdict == Verdict::kStale) {
      drop(delivery);
    } else if (!attached_->scatters) {
      write(delivery, scratch, lock, wakeups);
    } else if (delivery.repeatable && attached_->scatters->paused()) {
      Part& part = part_of(delivery.transfer);
      part.dropped_attempt = std::max(part.dropped_attempt, delivery.attempt);
      delivery.pieces = {};
    } else if (verdict == Verdict::kLater) {
      attached_->scatters->await_slot(delivery.origin, caller, wakeups);
      return false;
    } else if (const auto slot = attached_->scatters->take(delivery.origin, caller, wakeups)) {
      stage(delivery, *slot, scratch, lock, wakeups);
    } else {
      return false;
    }
  }
  return true;
}

Inbound::Verdict Inbound::screen(const Delivery& delivery, std::unique_lock<std::mutex>& lock) {
  Part& part = part_of(delivery.transfer);
  if (part.link == 0) part.link = delivery.link;
  if (delivery.link != part.link || (&part == &whole_ && !parts_.empty())) return Verdict::kStale;
  // A copy of the old attempt must not land on top of the new one.
  data_plane_->copy_finished.wait(
      lock, [&] { return delivery.attempt <= part.attempt || part.writers == 0; });
  if (!accepting() || delivery.attempt < std::max<uint64_t>(part.attempt, 1))
    return Verdict::kStale;
  if (delivery.attempt > part.attempt) {
    if (part.landing > 0) return Verdict::kLater;
    begin_attempt(part, delivery.attempt);
    part.repeatable = delivery.repeatable;
  }
  return Verdict::kWrite;
}

// What the part's last attempt had written counts no more.
void Inbound::begin_attempt(Part& part, uint64_t attempt) {
  const Pool& pool = *attached_->pool;
  const bool pinned = control_entry().pin(generation_);
  for (uint32_t index = 0; index < part.written_bytes.size(); ++index) {
    const uint32_t layer = part.plan.first_layer() + index;
    if (part.written_bytes[index] > 0 && missing_bytes_[layer] == 0) {
      ++missing_layers_;
      if (pinned) control_entry().remove_layer(layer);
    }
    missing_bytes_[layer] += part.written_bytes[index];
  }
  if (pinned) control_entry().unpin(generation_);
  part.attempt = attempt;
  part.admitted.assign(part.plan.layers() * pool.segments_max(), {});
  part.written_bytes.assign(part.plan.layers(), 0);
}

std::optional<Unfinished> Inbound::find_gaps(uint64_t link, uint64_t stream) {
  const Part& part = part_of(stream);
  const bool heard = (part.link == 0 || part.link == link) && (&part != &whole_ || parts_.empty());
  if (!accepting() || !heard) return std::nullopt;
  resumed_ = true;
  return gaps_of(part, stream);
}

Unfinished Inbound::gaps_of(const Part& part, uint64_t stream) const {
  Unfinished unfinished{id_, stream, part.attempt, {}};
  for (uint32_t layer = 0; part.attempt > 0 && layer < part.plan.layers(); ++layer) {
    const auto& segment_plans = part.plan.segment_plans(part.plan.first_layer() + layer);
    for (uint32_t segment = 0; segment < segment_plans.size(); ++segment) {
      const uint64_t end =
          part.admitted[layer * attached_->pool->segments_max() + segment].prefix();
      if (end < segment_plans[segment].bytes()) unfinished.gaps.push_back({layer, segment, end});
    }
  }
  return unfinished;
}

// Returns false, for admit().
bool Inbound::refuse(Delivery& delivery, Wakeups& wakeups) {
  reported_ = true;
  delivery.pieces = {};
  data_plane_->report(
      {EventKind::kInvalid, id_, "a frame repeats bytes or lies outside the request"}, wakeups);
  return false;
}

// Moves the front of the delivery's pieces, as far as the capacity allows, into `kv`. Returns
// whether that is any. Fails the transfer if one contradicts the plan.
bool Inbound::admit(Delivery& delivery, const Capacity& capacity, Selection& kv, Wakeups& wakeups) {
  const Pool& pool = *attached_->pool;
  Part& part = part_of(delivery.transfer);
  kv.clear();
  while (!delivery.pieces.empty() && kv.bytes < capacity.bytes && kv.runs.size() < capacity.runs) {
    Piece& piece = delivery.pieces.front();
    if (!fits(piece, part.plan)) return refuse(delivery, wakeups);
    Coverage& admitted = part.admitted[piece.layer * pool.segments_max() + piece.segment];
    Piece front = piece;
    front.layer += part.plan.first_layer();
    if (const uint64_t present = resumed_ ? admitted.present_from(piece.offset) : 0) {
      if (kv.bytes > 0) break;  // the source can skip only what comes next
      front.bytes = std::min<uint64_t>(piece.bytes, present);
      delivery.source.skip(front.bytes);
    } else {
      if (resumed_)
        front.bytes = std::min<uint64_t>(piece.bytes, admitted.absent_from(piece.offset));
      const Site& site = pool.sites(front.layer)[piece.segment];
      front.bytes = part.plan.segment_plans(front.layer)[piece.segment].locate(
          site, tables_[site.group], piece.offset, front.bytes, capacity, kv);
      if (!admitted.add(front.offset, front.offset + front.bytes)) {
        return refuse(delivery, wakeups);
      }
      kv.pieces.push_back(front);
      delivery.brought_news = true;
      damages_ = 0;
    }
    piece.offset += front.bytes;
    piece.bytes -= front.bytes;
    if (piece.bytes == 0) delivery.pieces = delivery.pieces.subspan(1);
  }
  return kv.bytes > 0;
}

// Returns whether the sender owned its blocks throughout. It lets go of the lock meanwhile, and
// close() keeps the attached rank until the caller has released the lock again.
bool Inbound::copy(Delivery& delivery, const Selection& kv, std::byte* to,
                   std::span<const Run> runs, std::unique_lock<std::mutex>& lock) {
  const uint64_t attached = attached_->id;
  Part& part = part_of(delivery.transfer);
  ++part.writers;
  lock.unlock();
  const int64_t began_ns = now_ns();
  bool good = delivery.sender_owns();
  if (good) {
    scatter(to, runs, delivery.source);
    good = delivery.sender_owns();
  }
  const int64_t now = now_ns();
  lock.lock();
  const bool load = delivery.origin == Origin::kPrefixPool;
  data_plane_->trace.add(load ? SpanKind::kLoad : SpanKind::kReceive, attached, kv.pieces, began_ns,
                         now);
  if (--part.writers == 0) data_plane_->copy_finished.notify_all();
  return good;
}

void Inbound::write(Delivery& delivery, Selection& kv, std::unique_lock<std::mutex>& lock,
                    Wakeups& wakeups) {
  if (!admit(delivery, {kUnlimited, SIZE_MAX, true}, kv, wakeups)) return;
  AttachedRank& attached = *attached_;
  ControlEntry& control_entry = this->control_entry();
  if (!control_entry.pin(generation_)) return drop(delivery);
  if (copy(delivery, kv, attached.pool->mapping().data(), kv.runs, lock)) {
    count(attached, part_of(delivery.transfer), kv.pieces, delivery.origin, now_ns(), wakeups);
  } else {
    drop(delivery);
  }
  control_entry.unpin(generation_);
}

void Inbound::stage(Delivery& delivery, uint32_t slot, Selection& kv,
                    std::unique_lock<std::mutex>& lock, Wakeups& wakeups) {
  Scatters& scatters = *attached_->scatters;
  if (!admit(delivery, scatters.slots.capacity(slot), kv, wakeups)) {
    return scatters.give_back(slot, wakeups);
  }
  const Run filled{0, static_cast<uint32_t>(kv.bytes)};
  if (!copy(delivery, kv, scatters.slots.data(slot), {&filled, 1}, lock) || !attached_) {
    scatters.give_back(slot, wakeups);
    return drop(delivery);
  }
  scatters.landing(slot) = {shared_from_this(), delivery.transfer, kv.pieces, delivery.origin};
  scatters.slots.post(slot, control_entry_, generation_, kv.runs, now_ns(), wakeups);
  ++part_of(delivery.transfer).landing;
}

// The device copier left out the order only if the generation was revoked, and a generation never
// comes back.
void Inbound::landed(const Landing& landing, int64_t now, Wakeups& wakeups) {
  Part& part = part_of(landing.transfer);
  --part.landing;
  if (!accepting() || !control_entry().pin(generation_)) return;
  count(*attached_, part, landing.pieces, landing.origin, now, wakeups);
  control_entry().unpin(generation_);
}

void Inbound::drop(Delivery& delivery) {
  delivery.pieces = {};
  data_plane_->stats.stale_frames += delivery.origin != Origin::kPrefixPool;
}

// The caller has pinned the control entry.
void Inbound::count(AttachedRank& attached, Part& part, std::span<const Piece> pieces,
                    Origin origin, int64_t now, Wakeups& wakeups) {
  ControlEntry& control_entry = attached.pool->control_table().control_entry(control_entry_);
  const uint32_t missing_before = missing_layers_;
  moved_ns_ = now;
  for (const Piece& piece : pieces) {
    data_plane_->stats.inbound_bytes[static_cast<size_t>(origin)] += piece.bytes;
    (origin == Origin::kPrefixPool ? attached.moved.loaded : attached.moved.received) +=
        piece.bytes;
    part.written_bytes[piece.layer - part.plan.first_layer()] += piece.bytes;
    missing_bytes_[piece.layer] -= piece.bytes;
    if (missing_bytes_[piece.layer] > 0) continue;
    control_entry.add_layer(piece.layer);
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
  data_plane_->report_after_the_engine({EventKind::kComplete, id_, {}}, wakeups);
  control_entry.set_complete();
}

}  // namespace kvxferd
