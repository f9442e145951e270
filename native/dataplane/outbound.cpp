#include "dataplane/outbound.h"

#include <algorithm>
#include <stdexcept>

namespace kvxferd {

Outbound::Outbound(std::shared_ptr<AttachedRank> rank, Traffic traffic, uint32_t control_entry,
                   uint64_t generation, BlockTables tables, uint32_t written)
    : data_plane_(rank->data_plane),
      lock_(rank->lock),
      rank_(std::move(rank)),
      entry_(rank_->cache->control_table().entry(control_entry)),
      traffic_(traffic),
      lease_{control_entry, generation},
      tables_(std::move(tables)),
      layers_(rank_->cache->layers(), Layer{.written_tokens = written}),
      written_ns_(now_ns()) {
  rank_->cache->check(tables_);
}

std::shared_ptr<Outbound> Outbound::branch() {
  std::lock_guard lock(lock_->mutex);
  if (!rank_) throw std::logic_error("the stream is closed");
  auto other =
      std::make_shared<Outbound>(rank_, traffic_, lease_.entry, lease_.generation, tables_, 0);
  for (size_t i = 0; i < layers_.size(); ++i) {
    other->layers_[i] = {.written_tokens = layers_[i].written_tokens, .holds = layers_[i].holds};
  }
  return branches_.emplace_back(std::move(other));
}

void Outbound::extend(const BlockTables& added) {
  for (const auto& other : branches_) other->extend(added);
  Wakeups wakeups;
  std::lock_guard lock(lock_->mutex);
  if (!rank_) return;
  rank_->cache->check(added);
  for (size_t group = 0; group < added.size(); ++group) {
    tables_[group].insert(tables_[group].end(), added[group].begin(), added[group].end());
  }
  offer_all(now_ns(), wakeups);  // a table that comes from a device can be later than a signal
}

void Outbound::hold() {
  std::lock_guard lock(lock_->mutex);
  for (uint32_t layer = 0; layer < layers_.size(); ++layer) hold_layer(layer);
}

void Outbound::release() {
  const int64_t now = now_ns();
  Wakeups wakeups;
  std::lock_guard lock(lock_->mutex);
  for (uint32_t layer = 0; layer < layers_.size(); ++layer) release_layer(layer, now, wakeups);
}

void Outbound::hear_of_load() {
  const int64_t now = now_ns();
  Wakeups wakeups;
  std::lock_guard lock(lock_->mutex);
  if (!rank_) return;
  entry_.hear_of_load();
  offer_all(now, wakeups);
  for (const auto& other : branches_) other->offer_all(now, wakeups);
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

void Outbound::start(std::shared_ptr<Outlet> outlet, uint64_t transfer, uint64_t share, Plan plan,
                     std::shared_ptr<DirectRoute> route) {
  Wakeups wakeups;
  std::lock_guard lock(lock_->mutex);
  if (!rank_) return;
  if (outlet_) throw std::logic_error("the stream has started already");
  backlog_.emplace(*rank_->cache, tables_, std::move(plan), rank_->demand(traffic_));
  outlet_ = std::move(outlet);
  transfer_ = transfer;
  share_ = share;
  route_ = std::move(route);
  active_ns_ = now_ns();
  offer_all(active_ns_, wakeups);
}

void Outbound::rewind(uint64_t attempt, const std::vector<Gap>& gaps) {
  const int64_t now = now_ns();
  Wakeups wakeups;
  std::lock_guard lock(lock_->mutex);
  if (!outlet_) return;
  const Plan& plan = backlog_->plan();
  const uint32_t first = plan.first_layer();
  for (const auto& [layer, segment, offset] : gaps) {
    if (layer >= plan.layers() || segment >= plan.segments(first + layer).size()) {
      throw std::invalid_argument("a gap lies in no stream");
    }
    if (backlog_->rewind(first + layer, segment, offset) > 0) make_due(first + layer, now);
  }
  for (uint32_t layer = first; attempt != lease_.generation && plan.covers(layer); ++layer) {
    for (uint32_t segment = 0; segment < plan.segments(layer).size(); ++segment) {
      if (backlog_->rewind(layer, segment, 0) > 0) make_due(layer, now);
    }
  }
  proceed(now, wakeups);
}

void Outbound::close() {
  for (const auto& other : branches_) other->close();
  std::shared_ptr<AttachedRank> rank;
  Wakeups wakeups;
  std::unique_lock lock(lock_->mutex);
  if (!rank_) return;
  rank.swap(rank_);
  entry_.revoke(lease_.generation);
  if (backlog_) backlog_->withdraw();
  outlet_.reset();
  for (const auto& frame : std::exchange(staged_, {})) {
    frame->staging->release(*frame, now_ns(), wakeups);
  }
  lock_->copy_finished.wait(lock, [&] { return readers_ == 0; });
}

void Outbound::close_delivered() {
  close();
  data_plane_->stats.exposed.observe(now_ns() - written_ns());
}

Progress Outbound::progress() const {
  std::lock_guard lock(lock_->mutex);
  if (!outlet_) return {false, written_ns_};
  // Waiting behind other streams at an outlet that moves is no stall.
  if (queued_) return {true, std::max(active_ns_, outlet_->moved_ns.load())};
  if (route_ && rank_->to_peer && backlog_bytes() > 0) {
    if (const auto since = rank_->to_peer->unanswered_since(route_))
      return {true, std::max(active_ns_, *since)};
  }
  // The gate and the device copier have deadlines of their own.
  if (backlog_bytes() > 0) return {false, now_ns()};
  if (all_claimed()) return {true, active_ns_};
  return {false, std::max(active_ns_, written_ns_)};
}

std::pair<const char*, std::optional<uint32_t>> Outbound::obstacle() const {
  std::lock_guard lock(lock_->mutex);
  if (!outlet_ || queued_) return {"link", {}};
  if (parked_) return {"gate", {}};
  if (backlog_bytes() > 0) return {"staging", {}};
  if (all_claimed()) return {"acknowledgement", {}};
  const bool held = std::ranges::any_of(layers_, &Layer::holds);
  if (held || entry_.expects_load()) return {"earlier_work", {}};
  return {"engine",
          std::ranges::min_element(layers_, {}, &Layer::written_tokens) - layers_.begin()};
}

bool Outbound::drained() const {
  std::lock_guard lock(lock_->mutex);
  return outlet_ && all_claimed();
}

int64_t Outbound::written_ns() const {
  std::lock_guard lock(lock_->mutex);
  return written_ns_;
}

void Outbound::layers_written(std::span<const uint32_t> layers, uint32_t tokens, int64_t now,
                              Wakeups& wakeups) {
  std::lock_guard lock(lock_->mutex);
  mark_written(layers, tokens, now, wakeups);
}

void Outbound::mark_written(std::span<const uint32_t> layers, uint32_t tokens, int64_t now,
                            Wakeups& wakeups) {
  if (!rank_) return;
  for (const auto& other : branches_) other->mark_written(layers, tokens, now, wakeups);
  for (const uint32_t index : layers) {
    if (index >= layers_.size() || tokens <= layers_[index].written_tokens) continue;
    Layer& layer = layers_[index];
    layer.written_tokens = tokens;
    written_ns_ = now;
    if (!outlet_) continue;
    offer(index, now);
    if (layer.due && layer.signalled_ns == 0 && traffic_ == Traffic::kSend)
      layer.signalled_ns = now;
  }
  if (outlet_) proceed(now, wakeups);
}

void Outbound::offer(uint32_t layer, int64_t now) {
  if (layers_[layer].holds > 0 || entry_.expects_load()) return;
  if (backlog_->make_ready(layer, layers_[layer].written_tokens) > 0) make_due(layer, now);
}

void Outbound::offer_all(int64_t now, Wakeups& wakeups) {
  if (!outlet_) return;
  for (uint32_t layer = 0; layer < layers_.size(); ++layer) offer(layer, now);
  proceed(now, wakeups);
}

void Outbound::make_due(uint32_t layer, int64_t now) {
  if (std::exchange(layers_[layer].due, true)) return;
  layers_[layer].wait = {.since_ns = now};
  due_layers_.push_back(layer);
}

// Joins the queue that its next bytes have to pass.
void Outbound::proceed(int64_t now, Wakeups& wakeups) {
  if (!has_work()) return;
  if (!rank_->to_host) return queue_at_outlet(now, wakeups);
  if (std::exchange(wants_slot_, true)) return;
  if (goes_direct()) return rank_->to_peer->request(shared_from_this(), route_, now, wakeups);
  rank_->to_host->request(shared_from_this(), outlet_, now, wakeups);
}

void Outbound::queue_at_outlet(int64_t now, Wakeups& wakeups) {
  if (std::exchange(queued_, true)) return;
  active_ns_ = now;
  outlet_->enqueue(shared_from_this(), wakeups);
}

void Outbound::resume(int64_t now, Wakeups& wakeups) {
  parked_ = false;
  if (rank_) proceed(now, wakeups);
}

bool Outbound::claim(Draft& draft, uint64_t bytes_max, int64_t now, Wakeups& wakeups) {
  queued_ = false;
  if (!rank_) return false;
  draft.described.reset();
  draft.began_ns = now;
  if (rank_->to_host) {
    if (!claim_staged(draft, now, wakeups)) return false;
  } else {
    choose(draft.kv, {bytes_max, kRunsMax}, now, wakeups);
    if (draft.kv.bytes == 0) return false;
    draft.source = rank_->cache->mapping().data();
    proceed(now, wakeups);
  }
  draft.header = {};
  draft.header.transfer = transfer_;
  draft.header.attempt = lease_.generation;
  draft.header.share = draft.described ? route_->number : share_;
  draft.header.control_entry = lease_.entry;
  draft.first_layer = backlog_->plan().first_layer();
  draft.rank = rank_;
  (traffic_ == Traffic::kSend ? rank_->moved.sent : rank_->moved.saved) += draft.kv.bytes;
  active_ns_ = now;
  ++readers_;
  return true;
}

void Outbound::finish_read(Draft& draft, int64_t now, Wakeups& wakeups) {
  if (const auto frame = std::exchange(draft.staged, {}))
    frame->staging->release(*frame, now, wakeups);
  draft.rank.reset();  // never the last owner: close() keeps one until we are done
  if (--readers_ == 0 && !rank_) lock_->copy_finished.notify_all();
}

// Parks the stream if the gate stops it.
void Outbound::choose(Selection& kv, const Capacity& capacity, int64_t now, Wakeups& wakeups) {
  kv.clear();
  RankGate& gate = rank_->gate;
  const bool gated = gate.gates(traffic_);
  if (gated) {
    gate.refresh();
    now = now_ns();  // not before a window that was read just now
  }
  while (!due_layers_.empty() && kv.bytes < capacity.bytes) {
    Layer& layer = layers_[due_layers_.front()];
    const uint64_t room = gated ? gate.allow(traffic_, layer.wait, awaited(), now) : kUnlimited;
    if (room == 0) {
      parked_ = true;
      gate.park(shared_from_this(), gate.deadline_ns(layer.wait.since_ns));
      return wakeups.add(rank_->progress);
    }
    if (layer.signalled_ns != 0) {
      data_plane_->stats.signal_to_send.observe(now - std::exchange(layer.signalled_ns, 0));
    }
    const uint64_t before = kv.bytes;
    Capacity allowed = capacity;
    allowed.bytes = before + std::min(room, capacity.bytes - before);
    const bool whole = backlog_->choose(due_layers_.front(), allowed, kv);
    if (gated) gate.spend(kv.bytes - before);
    if (!whole) return;
    layer.due = false;
    due_layers_.pop_front();
  }
}

bool Outbound::choose_to_stage(const ToHostStaging& staging, Selection& kv, Capacity capacity,
                               int64_t now, Wakeups& wakeups) {
  if (!rank_) return false;
  const bool direct = &staging != &*rank_->to_host;
  const uint64_t bytes_max = direct ? data_plane_->send_rate.frame_bytes(route_->frame_bytes_max)
                                    : outlet_->frame_bytes_max();
  if (bytes_max == 0 || direct != goes_direct()) {  // its route has been turned on or off
    wants_slot_ = false;
    proceed(now, wakeups);
    return false;
  }
  capacity.bytes = std::min(capacity.bytes, bytes_max);
  if (!evicted_.empty()) {
    backlog_->choose_again(evicted_, capacity, kv);  // this slot may be smaller than their last
  } else if (!parked_) {
    choose(kv, capacity, now, wakeups);
    staging_bytes_ += kv.bytes;
  }
  return wants_slot_ = has_work();
}

bool Outbound::take_staged(std::shared_ptr<StagedFrame> frame, int64_t now, Wakeups& wakeups) {
  if (!rank_) return false;
  staged_.push_back(std::move(frame));
  queue_at_outlet(now, wakeups);
  return true;
}

bool Outbound::claim_staged(Draft& draft, int64_t now, Wakeups& wakeups) {
  while (!staged_.empty()) {
    auto frame = std::move(staged_.front());
    staged_.pop_front();
    if (!frame->slot) {
      evicted_.insert(evicted_.end(), frame->kv.pieces.begin(), frame->kv.pieces.end());
      proceed(now, wakeups);
      frame->staging->release(*frame, now, wakeups);
      continue;
    }
    frame->unclaimed_since_ns = 0;
    draft.kv = std::move(frame->kv);
    staging_bytes_ -= draft.kv.bytes;
    draft.kv.runs.assign(1, {0, static_cast<uint32_t>(draft.kv.bytes)});
    if (frame->staging == &*rank_->to_host) {
      draft.source = rank_->to_host->slots.data(*frame->slot);
    } else {
      const uint32_t slot = *frame->slot;
      draft.described = {0, slot, draft.kv.runs[0].bytes, rank_->direct_ring->checksum(slot)};
      draft.began_ns = frame->staging->slots.command(slot).started_ns;
      frame->staging->await_receipt(*frame, now);
    }
    draft.staged = std::move(frame);
    if (!staged_.empty()) queue_at_outlet(now, wakeups);
    return true;
  }
  return false;
}

}  // namespace kvxferd
