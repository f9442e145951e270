#include "prefix/pool_copier.h"

namespace kvxferd {

void PoolCopier::save(uint64_t id, const std::shared_ptr<Outbound>& stream, Plan plan,
                      PoolEntries entries) {
  const KvCache& cache = *rank_->cache;
  plan.check(cache);
  bool fits = entries.layers() == cache.layers() && plan.layers() == cache.layers();
  for (uint32_t layer = 0; fits && layer < cache.layers(); ++layer) {
    const auto& segments = plan.segments(layer);
    fits = entries.segments(layer) == segments.size();
    for (uint32_t i = 0; fits && i < segments.size(); ++i) {
      fits = segments[i].bytes() == entries.bytes(layer, i);
    }
  }
  if (!fits) throw std::invalid_argument("a save does not fit its place in the prefix pool");
  auto save = std::make_shared<Save>(Save{std::move(entries), plan.bytes()});
  {
    std::lock_guard lock(rank_->lock->mutex);
    saves_[id] = std::move(save);
  }
  stream->start(shared_from_this(), id, 0, std::move(plan));
}

void PoolCopier::forget_save(uint64_t id) {
  decltype(saves_)::node_type freed_after_the_unlock;
  std::lock_guard lock(rank_->lock->mutex);
  freed_after_the_unlock = saves_.extract(id);
}

void PoolCopier::load(std::shared_ptr<Inbound> stream, PoolEntries entries,
                      uint32_t layers_present) {
  auto load =
      std::make_shared<Load>(std::move(stream), std::move(entries), layers_present, now_ns());
  Wakeups wakeups;
  std::lock_guard lock(rank_->lock->mutex);
  loads_.add(std::move(load));
  wakeups.add(rank_->progress);
}

void PoolCopier::supply(const Inbound& stream, uint32_t layers_present) {
  Wakeups wakeups;
  std::lock_guard lock(rank_->lock->mutex);
  if (Load* load = loads_.find(stream)) load->supply(layers_present);
  wakeups.add(rank_->progress);
}

void PoolCopier::enqueue(std::shared_ptr<Outbound> stream, Wakeups& wakeups) {
  ready_saves_.push_back(std::move(stream));
  wakeups.add(rank_->progress);
}

void PoolCopier::clear() {
  saves_.clear();
  ready_saves_.clear();
  loads_ = {};
  pending_.load.reset();
}

bool PoolCopier::turn(int64_t& due_ns) {
  const bool loaded = load_turn(due_ns);
  const bool saved = !(loaded && pending_.awaited) && save_turn();
  if (loaded || saved) moved_ns.store(now_ns(), std::memory_order_relaxed);
  return loaded || saved;
}

bool PoolCopier::load_turn(int64_t& due_ns) {
  if (!pending_.load && !choose_load(due_ns)) return false;
  if (now_ns() < pending_.due_ns) {
    due_ns = std::min(due_ns, pending_.due_ns);
    return false;
  }
  if (!pending_.load->stream().deliver(pending_.delivery, scratch_, rank_->progress)) return false;
  pending_.load.reset();
  return true;
}

bool PoolCopier::choose_load(int64_t& due_ns) {
  DataPlane& data_plane = *rank_->data_plane;
  std::unique_lock lock(rank_->lock->mutex);
  const int64_t now = now_ns();
  if (loads_.review(now, rank_->gate.rules(), due_ns)) {
    Demand& demand = rank_->demand(Traffic::kLoad);
    demand.waiting = demand.owed = loads_.wanted_bytes();
  }
  if (loads_.empty()) return false;
  const uint64_t bytes_max = data_plane.load_rate.frame_bytes(kCopyBytesMax);
  uint64_t bytes = 0;
  pending_.load = loads_.next([&](Load& load) {
    pending_.awaited = load.awaited();
    bytes = load.choose(rank_->gate, bytes_max, pending_.pieces, now, due_ns);
    return bytes > 0;
  });
  if (pending_.load) pending_.due_ns = data_plane.load_rate.reserve(bytes, now);
  lock.unlock();
  if (!pending_.load) return false;
  const PoolEntries& entries = pending_.load->entries();
  pending_.runs.clear();
  for (const Piece& piece : pending_.pieces) entries.locate(piece, pending_.runs);
  pending_.delivery = {.origin = {},
                       .link = 1,
                       .transfer = 0,
                       .attempt = 1,
                       .pieces = pending_.pieces,
                       .source = {entries.data(), pending_.runs},
                       .sender_control_entry = nullptr};
  return true;
}

bool PoolCopier::save_turn() {
  DataPlane& data_plane = *rank_->data_plane;
  std::shared_ptr<Outbound> stream;
  std::shared_ptr<Save> save;
  const int64_t began_ns = now_ns();
  {
    Wakeups wakeups;
    std::lock_guard lock(rank_->lock->mutex);
    do {
      if (ready_saves_.empty()) return false;
      stream = std::move(ready_saves_.front());
      ready_saves_.pop_front();
    } while (!stream->claim(draft_, kCopyBytesMax, began_ns, wakeups));
    save = saves_.at(draft_.header.transfer);  // forgotten only once its stream is closed
  }
  runs_.clear();
  for (const Piece& piece : draft_.kv.pieces) save->entries.locate(piece, runs_);
  Source source(draft_.source, draft_.kv.runs);
  const bool owned = draft_.read([&] { scatter(save->entries.data(), runs_, source); });

  const int64_t now = now_ns();
  Wakeups wakeups;
  std::lock_guard lock(rank_->lock->mutex);
  stream->finish_read(draft_, now, wakeups);
  if (!owned) return true;
  data_plane.stats.saved_bytes += draft_.kv.bytes;
  data_plane.trace.add(SpanKind::kSave, rank_->id, draft_.kv.pieces, began_ns, now);
  save->missing_bytes -= draft_.kv.bytes;
  if (save->missing_bytes == 0) {
    data_plane.events.report({EventKind::kSaved, draft_.header.transfer, {}}, wakeups);
  }
  return true;
}

}  // namespace kvxferd
