#include "transfer/outbound.h"

#include <algorithm>
#include <stdexcept>

namespace kvxferd {

Outbound::Outbound(std::shared_ptr<Hub> hub, std::shared_ptr<Pool> pool, uint32_t cell,
                   uint64_t ticket, BlockTable table, uint32_t written)
    : hub_(std::move(hub)),
      pool_(std::move(pool)),
      cell_(cell),
      ticket_(ticket),
      table_(std::move(table)),
      layers_(pool_->layers(), Layer{.written_tokens = written}),
      written_ns_(now_ns()) {
  pool_->check(table_);
  pool_->board().cell(cell_);
}

void Outbound::extend(const BlockTable& blocks) {
  std::lock_guard lock(hub_->mutex);
  if (!pool_) return;
  pool_->check(blocks);
  table_.insert(table_.end(), blocks.begin(), blocks.end());
}

void Outbound::start(std::shared_ptr<Link> link, uint64_t transfer, uint64_t share, Plan plan) {
  Wakeups wakeups;
  std::lock_guard lock(hub_->mutex);
  if (!pool_) return;
  if (link_) throw std::logic_error("the stream has started already");
  plan.check(*pool_);
  link_ = std::move(link);
  transfer_ = transfer;
  share_ = share;
  plan_ = std::move(plan);
  cursors_.assign(layers_.size() * pool_->planes(), 0);
  for (uint32_t plane = 0; plane < pool_->planes(); ++plane) {
    total_bytes_ += plan_.bytes(plane) * layers_.size();
  }
  active_ns_ = now_ns();
  for (uint32_t layer = 0; layer < layers_.size(); ++layer) offer(layer, active_ns_, wakeups);
}

void Outbound::close() {
  std::shared_ptr<Pool> pool;
  std::unique_lock lock(hub_->mutex);
  if (!pool_) return;
  pool.swap(pool_);
  pool->board().cell(cell_).revoke(ticket_);
  link_.reset();
  hub_->copy_finished.wait(lock, [&] { return readers_ == 0; });
}

Progress Outbound::progress() const {
  std::lock_guard lock(hub_->mutex);
  if (!link_) return {false, written_ns_};
  // Waiting behind other streams on a link that moves is no stall.
  if (backlog_bytes() > 0) return {true, std::max(active_ns_, link_->moved_ns.load())};
  if (claimed_bytes_ == total_bytes_) return {true, active_ns_};
  return {false, std::max(active_ns_, written_ns_)};
}

int64_t Outbound::written_ns() const {
  std::lock_guard lock(hub_->mutex);
  return written_ns_;
}

void Outbound::mark(uint32_t layer, uint32_t tokens, int64_t now, Wakeups& wakeups) {
  if (!pool_ || layer >= layers_.size() || tokens <= layers_[layer].written_tokens) return;
  layers_[layer].written_tokens = tokens;
  written_ns_ = now;
  if (!link_) return;
  offer(layer, now, wakeups);
  if (layers_[layer].due && layers_[layer].signalled_ns == 0) layers_[layer].signalled_ns = now;
}

void Outbound::offer(uint32_t index, int64_t now, Wakeups& wakeups) {
  Layer& layer = layers_[index];
  const uint32_t blocks = std::min<size_t>(plan_.blocks_final(layer.written_tokens), table_.size());
  uint64_t added = 0;
  for (uint32_t plane = 0; plane < pool_->planes(); ++plane) {
    added += plan_.bytes(plane, blocks) - plan_.bytes(plane, layer.ready_blocks);
  }
  if (added == 0) return;
  if (backlog_bytes() == 0) active_ns_ = now;
  layer.ready_blocks = blocks;
  ready_bytes_ += added;
  if (!std::exchange(layer.due, true)) due_layers_.push_back(index);
  if (!std::exchange(queued_, true)) link_->enqueue(shared_from_this(), wakeups);
}

bool Outbound::claim(Draft& draft, uint64_t bytes_max, int64_t now, Wakeups& wakeups) {
  queued_ = false;
  if (!pool_) return false;
  draft.pieces.clear();
  draft.runs.clear();
  draft.kv_bytes = 0;
  while (!due_layers_.empty()) {
    Layer& layer = layers_[due_layers_.front()];
    if (layer.signalled_ns != 0) {
      hub_->stats.signal_to_send.observe(now - std::exchange(layer.signalled_ns, 0));
    }
    if (!claim_layer(due_layers_.front(), draft, bytes_max)) break;
    layer.due = false;
    due_layers_.pop_front();
  }
  draft.header = {};
  draft.header.transfer = transfer_;
  draft.header.attempt = ticket_;
  draft.header.share = share_;
  draft.header.cell = cell_;
  draft.pool = pool_;
  claimed_bytes_ += draft.kv_bytes;
  active_ns_ = now;
  ++readers_;
  queued_ = !due_layers_.empty();
  if (queued_) link_->enqueue(shared_from_this(), wakeups);
  return true;
}

// Returns whether all that is ready of the layer fitted into the frame.
bool Outbound::claim_layer(uint32_t layer, Draft& draft, uint64_t bytes_max) {
  for (uint32_t plane = 0; plane < pool_->planes(); ++plane) {
    uint64_t& cursor = cursors_[layer * pool_->planes() + plane];
    const uint64_t ready = plan_.bytes(plane, layers_[layer].ready_blocks) - cursor;
    if (ready == 0) continue;
    if (draft.pieces.size() == kPiecesMax) return false;
    const uint64_t bytes =
        plan_.locate(plane, pool_->site(layer, plane), table_, cursor,
                     std::min(ready, bytes_max - draft.kv_bytes), draft.runs, kRunsMax);
    if (bytes > 0) {
      draft.pieces.push_back({static_cast<uint16_t>(layer), static_cast<uint16_t>(plane),
                              static_cast<uint32_t>(bytes), cursor});
    }
    cursor += bytes;
    draft.kv_bytes += bytes;
    if (bytes < ready) return false;
  }
  return true;
}

void Outbound::finish_read() {
  if (--readers_ == 0 && !pool_) hub_->copy_finished.notify_all();
}

}  // namespace kvxferd
