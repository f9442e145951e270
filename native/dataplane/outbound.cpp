#include "dataplane/outbound.h"

#include <algorithm>
#include <stdexcept>

namespace kvxferd {

Outbound::Outbound(std::shared_ptr<AttachedRank> attached, Traffic traffic, uint32_t control_entry,
                   uint64_t generation, BlockTables tables, uint32_t written)
    : data_plane_(attached->data_plane),
      attached_(std::move(attached)),
      traffic_(traffic),
      control_entry_(control_entry),
      generation_(generation),
      tables_(std::move(tables)),
      layers_(attached_->pool->layers(), Layer{.written_tokens = written}),
      written_ns_(now_ns()) {
  attached_->pool->check(tables_);
  attached_->pool->control_table().control_entry(control_entry_);
}

std::shared_ptr<Outbound> Outbound::branch() {
  std::lock_guard lock(data_plane_->mutex);
  if (!attached_) throw std::logic_error("the stream is closed");
  auto other =
      std::make_shared<Outbound>(attached_, traffic_, control_entry_, generation_, tables_, 0);
  for (size_t i = 0; i < layers_.size(); ++i) {
    other->layers_[i] = {.written_tokens = layers_[i].written_tokens, .holds = layers_[i].holds};
  }
  return branches_.emplace_back(std::move(other));
}

void Outbound::extend(const BlockTables& added) {
  for (const auto& other : branches_)
    other->extend(added);  // only the caller's thread adds to them
  Wakeups wakeups;
  std::lock_guard lock(data_plane_->mutex);
  if (!attached_) return;
  attached_->pool->check(added);
  for (size_t group = 0; group < added.size(); ++group) {
    tables_[group].insert(tables_[group].end(), added[group].begin(), added[group].end());
  }
  offer_all(now_ns(), wakeups);  // a table that comes from a device can be later than a signal
}

void Outbound::hold() {
  std::lock_guard lock(data_plane_->mutex);
  for (uint32_t layer = 0; layer < layers_.size(); ++layer) hold_layer(layer);
}

void Outbound::release() {
  const int64_t now = now_ns();
  Wakeups wakeups;
  std::lock_guard lock(data_plane_->mutex);
  for (uint32_t layer = 0; layer < layers_.size(); ++layer) release_layer(layer, now, wakeups);
}

void Outbound::hear_of_load() {
  const int64_t now = now_ns();
  Wakeups wakeups;
  std::lock_guard lock(data_plane_->mutex);
  if (!attached_) return;
  attached_->pool->control_table().control_entry(control_entry_).hear_of_load();
  offer_all(now, wakeups);
  for (const auto& other : branches_) other->offer_all(now, wakeups);
}

void Outbound::offer_all(int64_t now, Wakeups& wakeups) {
  if (!outlet_) return;
  for (uint32_t layer = 0; layer < layers_.size(); ++layer) offer(layer, now);
  proceed(now, wakeups);
}

void Outbound::hold_layer(uint32_t layer) {
  ++layers_[layer].holds;
  for (const auto& other : branches_) other->hold_layer(layer);
}

void Outbound::release_layer(uint32_t layer, int64_t now, Wakeups& wakeups) {
  for (const auto& other : branches_) other->release_layer(layer, now, wakeups);
  if (--layers_[layer].holds > 0) return;
  written_ns_ = now;
  if (!outlet_) return;
  offer(layer, now);
  proceed(now, wakeups);
}

void Outbound::start(std::shared_ptr<Outlet> outlet, uint64_t transfer, uint64_t share, Plan plan) {
  Wakeups wakeups;
  std::lock_guard lock(data_plane_->mutex);
  if (!attached_) return;
  if (outlet_) throw std::logic_error("the stream has started already");
  const Pool& pool = *attached_->pool;
  plan.check(pool);
  outlet_ = std::move(outlet);
  transfer_ = transfer;
  share_ = share;
  plan_ = std::move(plan);
  cursors_.resize(layers_.size() * pool.segments_max());
  attached_->demand(traffic_).owed += plan_.bytes();
  active_ns_ = now_ns();
  offer_all(active_ns_, wakeups);
}

void Outbound::rewind(uint64_t attempt, const std::vector<Gap>& gaps) {
  const int64_t now = now_ns();
  Wakeups wakeups;
  std::lock_guard lock(data_plane_->mutex);
  if (!outlet_) return;
  for (const auto& [layer, segment, offset] : gaps) {
    if (layer >= plan_.layers() ||
        segment >= plan_.segment_plans(plan_.first_layer() + layer).size()) {
      throw std::invalid_argument("a gap lies in no stream");
    }
    go_back(plan_.first_layer() + layer, segment, offset, now);
  }
  for (uint32_t layer = plan_.first_layer(); attempt != generation_ && plan_.covers(layer);
       ++layer) {
    for (uint32_t segment = 0; segment < plan_.segment_plans(layer).size(); ++segment) {
      go_back(layer, segment, 0, now);
    }
  }
  proceed(now, wakeups);
}

void Outbound::go_back(uint32_t layer, uint32_t segment, uint64_t offset, int64_t now) {
  uint64_t& chosen = cursor(layer, segment).chosen;
  const uint64_t bytes = chosen - std::min(chosen, offset);
  chosen -= bytes;
  chosen_bytes_ -= bytes;
  attached_->demand(traffic_).owed += bytes;
  make_due(layer, bytes, now);
}

void Outbound::close() {
  for (const auto& other : branches_) other->close();  // only the caller's thread adds to them
  std::shared_ptr<AttachedRank> attached;
  Wakeups wakeups;
  std::unique_lock lock(data_plane_->mutex);
  if (!attached_) return;
  attached.swap(attached_);
  attached->pool->control_table().control_entry(control_entry_).revoke(generation_);
  attached->demand(traffic_).owed -= plan_.bytes() - chosen_bytes_;
  attached->demand(traffic_).waiting -= ready_bytes_ - chosen_bytes_;
  outlet_.reset();
  for (const auto& fetch : std::exchange(fetched_, {})) {
    attached->gathers->release(*fetch, now_ns(), wakeups);
  }
  data_plane_->copy_finished.wait(lock, [&] { return readers_ == 0; });
}

Progress Outbound::progress() const {
  std::lock_guard lock(data_plane_->mutex);
  if (!outlet_) return {false, written_ns_};
  // Waiting behind other streams at an outlet that moves is no stall.
  if (queued_) return {true, std::max(active_ns_, outlet_->moved_ns.load())};
  if (backlog_bytes() > 0)
    return {false, now_ns()};  // the gate and the device copier have own deadlines
  if (all_claimed()) return {true, active_ns_};
  return {false, std::max(active_ns_, written_ns_)};
}

std::pair<const char*, std::optional<uint32_t>> Outbound::obstacle() const {
  std::lock_guard lock(data_plane_->mutex);
  if (!outlet_ || queued_) return {"link", {}};
  if (parked_) return {"gate", {}};
  if (backlog_bytes() > 0) return {"staging", {}};
  if (all_claimed()) return {"acknowledgement", {}};
  const bool held = std::ranges::any_of(layers_, [](const Layer& l) { return l.holds > 0; });
  if (held || attached_->pool->control_table().control_entry(control_entry_).expects_load())
    return {"earlier_work", {}};
  return {"engine",
          std::ranges::min_element(layers_, {}, &Layer::written_tokens) - layers_.begin()};
}

bool Outbound::drained() const {
  std::lock_guard lock(data_plane_->mutex);
  return outlet_ && all_claimed();
}

int64_t Outbound::written_ns() const {
  std::lock_guard lock(data_plane_->mutex);
  return written_ns_;
}

void Outbound::mark(uint32_t index, uint32_t tokens, int64_t now, Wakeups& wakeups) {
  if (!attached_ || index >= layers_.size() || tokens <= layers_[index].written_tokens) return;
  for (const auto& other : branches_) other->mark(index, tokens, now, wakeups);
  Layer& layer = layers_[index];
  layer.written_tokens = tokens;
  written_ns_ = now;
  if (!outlet_) return;
  offer(index, now);
  if (layer.due && layer.signalled_ns == 0 && traffic_ == Traffic::kSend) layer.signalled_ns = now;
  proceed(now, wakeups);
}

void Outbound::offer(uint32_t index, int64_t now) {
  Layer& layer = layers_[index];
  if (!plan_.covers(index)) return;
  if (layer.holds > 0 ||
      attached_->pool->control_table().control_entry(control_entry_).expects_load())
    return;
  const auto& sites = attached_->pool->sites(index);
  uint64_t added = 0;
  for (uint32_t segment = 0; segment < sites.size(); ++segment) {
    const size_t entries = tables_[sites[segment].group].size();
    const uint64_t ready =
        plan_.segment_plans(index)[segment].final_bytes(layer.written_tokens, entries);
    added += ready - std::exchange(cursor(index, segment).ready, ready);
  }
  ready_bytes_ += added;
  make_due(index, added, now);
}

void Outbound::make_due(uint32_t index, uint64_t bytes, int64_t now) {
  if (bytes == 0) return;
  attached_->demand(traffic_).waiting += bytes;
  Layer& layer = layers_[index];
  if (std::exchange(layer.due, true)) return;
  layer.wait = {.since_ns = now};
  due_layers_.push_back(index);
}

// Joins the queue that its next bytes have to pass.
void Outbound::proceed(int64_t now, Wakeups& wakeups) {
  if (!has_work()) return;
  if (!attached_->gathers) return queue_at_outlet(now, wakeups);
  if (std::exchange(wants_slot_, true)) return;
  attached_->gathers->request(shared_from_this(), outlet_, now, wakeups);
}

void Outbound::queue_at_outlet(int64_t now, Wakeups& wakeups) {
  if (std::exchange(queued_, true)) return;
  active_ns_ = now;
  outlet_->enqueue(shared_from_this(), wakeups);
}

void Outbound::resume(int64_t now, Wakeups& wakeups) {
  parked_ = false;
  if (attached_) proceed(now, wakeups);
}

bool Outbound::claim(Draft& draft, uint64_t bytes_max, int64_t now, Wakeups& wakeups) {
  queued_ = false;
  if (!attached_) return false;
  if (attached_->gathers) {
    if (!claim_fetched(draft, now, wakeups)) return false;
  } else {
    choose(draft.kv, {bytes_max, kRunsMax, outlet_->takes_repeats()}, now, wakeups);
    if (draft.kv.bytes == 0) return false;
    draft.source = attached_->pool->mapping().data();
    proceed(now, wakeups);
  }
  draft.header = {};
  draft.header.transfer = transfer_;
  draft.header.attempt = generation_;
  draft.header.share = share_;
  draft.header.control_entry = control_entry_;
  draft.first_layer = plan_.first_layer();
  draft.attached = attached_;
  (traffic_ == Traffic::kSend ? attached_->moved.sent : attached_->moved.saved) += draft.kv.bytes;
  active_ns_ = now;
  ++readers_;
  return true;
}

void Outbound::finish_read(Draft& draft, int64_t now, Wakeups& wakeups) {
  if (const auto fetch = std::move(draft.fetch)) {
    draft.attached->gathers->release(*fetch, now, wakeups);
  }
  draft.attached.reset();  // never the last owner: close() keeps one until we are done
  if (--readers_ == 0 && !attached_) data_plane_->copy_finished.notify_all();
}

// Parks the stream if the gate stops it.
void Outbound::choose(Selection& kv, const Capacity& capacity, int64_t now, Wakeups& wakeups) {
  kv.clear();
  Gatekeeper& keeper = attached_->keeper;
  const bool gated = keeper.gates(traffic_);
  if (gated) {
    keeper.refresh();
    now = now_ns();  // not before a window that was read just now
  }
  while (!due_layers_.empty() && kv.bytes < capacity.bytes) {
    Layer& layer = layers_[due_layers_.front()];
    const uint64_t room = gated ? keeper.allow(traffic_, layer.wait, awaited(), now) : kUnlimited;
    if (room == 0) {
      parked_ = true;
      return keeper.park(shared_from_this(), keeper.deadline_ns(layer.wait.since_ns), wakeups);
    }
    if (layer.signalled_ns != 0) {
      const int64_t delay = now - std::exchange(layer.signalled_ns, 0);
      data_plane_->stats.signal_to_send.observe(std::max<int64_t>(delay, 0));
    }
    const uint64_t before = kv.bytes, limit = before + std::min(room, capacity.bytes - before);
    const bool whole =
        choose_layer(due_layers_.front(), kv, {limit, capacity.runs, capacity.repeats});
    if (gated) keeper.gate.spend(kv.bytes - before);
    if (!whole) return;
    layer.due = false;
    due_layers_.pop_front();
  }
}

// Returns whether all that is ready of the layer fitted into the frame.
bool Outbound::choose_layer(uint32_t layer, Selection& kv, const Capacity& capacity) {
  const auto& sites = attached_->pool->sites(layer);
  Demand& demand = attached_->demand(traffic_);
  for (uint16_t segment = 0; segment < sites.size(); ++segment) {
    auto& [chosen, ready] = cursor(layer, segment);
    if (chosen == ready) continue;
    if (kv.pieces.size() == kPiecesMax) return false;
    const Site& site = sites[segment];
    const uint32_t bytes = plan_.segment_plans(layer)[segment].locate(
        site, tables_[site.group], chosen, ready - chosen, capacity, kv);
    if (bytes > 0) kv.pieces.push_back({static_cast<uint16_t>(layer), segment, bytes, chosen});
    chosen += bytes;
    chosen_bytes_ += bytes;
    demand.owed -= bytes;
    demand.waiting -= bytes;
    if (chosen < ready) return false;
  }
  return true;
}

bool Outbound::next_to_fetch(Selection& kv, const Capacity& capacity, int64_t now,
                             Wakeups& wakeups) {
  if (!attached_) return false;
  if (!refetch_.empty()) {
    choose_again(kv, capacity);
  } else if (!parked_) {
    choose(kv, capacity, now, wakeups);
    fetching_bytes_ += kv.bytes;
  }
  return wants_slot_ = has_work();
}

// The new slot may be smaller than the one that these bytes had.
void Outbound::choose_again(Selection& kv, const Capacity& capacity) {
  for (; !refetch_.empty() && kv.pieces.size() < kPiecesMax; refetch_.pop_front()) {
    Piece& left = refetch_.front();
    const Site& site = attached_->pool->sites(left.layer)[left.segment];
    const uint32_t bytes = plan_.segment_plans(left.layer)[left.segment].locate(
        site, tables_[site.group], left.offset, left.bytes, capacity, kv);
    if (bytes > 0) kv.pieces.push_back({left.layer, left.segment, bytes, left.offset});
    left.offset += bytes;
    left.bytes -= bytes;
    if (left.bytes > 0) return;
  }
}

bool Outbound::take_fetched(std::shared_ptr<Fetch> fetch, int64_t now, Wakeups& wakeups) {
  if (!attached_) return false;
  fetched_.push_back(std::move(fetch));
  queue_at_outlet(now, wakeups);
  return true;
}

bool Outbound::claim_fetched(Draft& draft, int64_t now, Wakeups& wakeups) {
  Gathers& gathers = *attached_->gathers;
  while (!fetched_.empty()) {
    auto fetch = std::move(fetched_.front());
    fetched_.pop_front();
    if (!fetch->slot) {
      refetch_.insert(refetch_.end(), fetch->kv.pieces.begin(), fetch->kv.pieces.end());
      proceed(now, wakeups);
      gathers.release(*fetch, now, wakeups);
      continue;
    }
    fetch->lying_since_ns = 0;
    draft.kv = std::move(fetch->kv);
    fetching_bytes_ -= draft.kv.bytes;
    draft.kv.runs.assign(1, {0, static_cast<uint32_t>(draft.kv.bytes)});
    draft.source = gathers.slots.data(*fetch->slot);
    draft.fetch = std::move(fetch);
    if (!fetched_.empty()) queue_at_outlet(now, wakeups);
    return true;
  }
  return false;
}

}  // namespace kvxferd
