#include "transfer/inbound.h"

#include <stdexcept>

namespace kvxferd {

Inbound::Inbound(std::shared_ptr<Hub> hub, uint64_t id, std::shared_ptr<Pool> pool, uint32_t cell,
                 uint64_t ticket, BlockTable table, Plan plan)
    : hub_(std::move(hub)),
      id_(id),
      pool_(std::move(pool)),
      cell_(cell),
      ticket_(ticket),
      table_(std::move(table)),
      plan_(std::move(plan)),
      missing_layers_(pool_->layers()),
      moved_ns_(now_ns()) {
  pool_->check(table_);
  pool_->board().cell(cell_);
  plan_.check(*pool_);
  if (table_.size() < plan_.blocks()) throw std::invalid_argument("the block table is too short");
}

void Inbound::listen(const std::shared_ptr<Link>& link) {
  std::lock_guard lock(hub_->mutex);
  if (!pool_) return;
  link->inbound[id_] = shared_from_this();
  links_.push_back(link);
}

bool Inbound::close() {
  std::shared_ptr<Pool> pool;
  std::unique_lock lock(hub_->mutex);
  pool.swap(pool_);
  for (const auto& known : std::exchange(links_, {})) {
    if (const auto link = known.lock()) link->inbound.erase(id_);
  }
  hub_->copy_finished.wait(lock, [&] { return writers_ == 0; });
  return missing_layers_ == 0;
}

Progress Inbound::progress() const {
  std::lock_guard lock(hub_->mutex);
  return {false, moved_ns_};  // only the sender knows whether more is ready
}

void Inbound::reject(EventKind kind, const std::string& detail) {
  {
    std::lock_guard lock(hub_->mutex);
    if (!accepting()) return;
    reported_ = true;
    hub_->events.push_back({kind, id_, detail});
  }
  hub_->bell.ring();
}

void Inbound::deliver(const Delivery& delivery, std::vector<Run>& runs) {
  std::shared_ptr<Pool> pool;
  std::unique_lock lock(hub_->mutex);
  const Verdict verdict = admit(delivery, runs, lock);
  if (verdict == Verdict::kInvalid) {
    lock.unlock();
    return reject(EventKind::kInvalid, "a frame repeats bytes or lies outside the request");
  }
  if (verdict == Verdict::kStale || !pool_->board().cell(cell_).pin(ticket_)) {
    ++hub_->stats.stale_frames;
    return;
  }
  pool = pool_;
  Cell& cell = pool->board().cell(cell_);
  ++writers_;
  lock.unlock();

  // Asking first keeps another request's KV out of these blocks; asking after makes it certain.
  const auto sender_owns = [&] {
    return !delivery.sender_cell || delivery.sender_cell->holds(delivery.attempt);
  };
  bool good = sender_owns();
  if (good) {
    scatter(pool->mapping().data(), runs, delivery.source, delivery.source_runs);
    good = sender_owns();
  }
  const int64_t now = now_ns();

  lock.lock();
  bool finished_layer = false;
  if (good) {
    finished_layer = count(delivery.pieces, cell);
    moved_ns_ = now;
    for (const Piece& piece : delivery.pieces) {
      hub_->stats.received_bytes[delivery.sender_cell != nullptr] += piece.bytes;
    }
  } else {
    ++hub_->stats.stale_frames;
  }
  const bool complete = finished_layer && missing_layers_ == 0;
  if (complete) {
    // The event comes first: a client that sees the cell may reuse the id at once, and Python must
    // then be able to learn that this receive is over.
    reported_ = true;
    hub_->events.push_back({EventKind::kComplete, id_, {}});
    cell.set_complete();
  }
  cell.unpin(ticket_);
  const bool last_writer = --writers_ == 0;
  lock.unlock();

  if (complete) {
    cell.announce_end();
    hub_->bell.ring();
  } else if (finished_layer) {
    cell.announce_layer();
  }
  if (last_writer) hub_->copy_finished.notify_all();
}

Inbound::Verdict Inbound::admit(const Delivery& delivery, std::vector<Run>& runs,
                                std::unique_lock<std::mutex>& lock) {
  if (source_link_ == 0) source_link_ = delivery.link;
  if (delivery.link != source_link_) return Verdict::kStale;
  // A copy of the old attempt must not land on top of the new one.
  hub_->copy_finished.wait(lock, [&] { return delivery.attempt <= attempt_ || writers_ == 0; });
  if (!accepting() || delivery.attempt < attempt_ || delivery.attempt == 0) return Verdict::kStale;
  if (delivery.attempt > attempt_) begin_attempt(delivery.attempt);

  runs.clear();
  for (const Piece& piece : delivery.pieces) {
    if (piece.layer >= pool_->layers() || piece.plane >= pool_->planes()) return Verdict::kInvalid;
    const uint64_t length = plan_.bytes(piece.plane);
    if (piece.bytes == 0 || piece.offset > length || piece.bytes > length - piece.offset) {
      return Verdict::kInvalid;
    }
    Coverage& admitted = admitted_[piece.layer * pool_->planes() + piece.plane];
    if (!admitted.add(piece.offset, piece.offset + piece.bytes)) return Verdict::kInvalid;
    plan_.locate(piece.plane, pool_->site(piece.layer, piece.plane), table_, piece.offset,
                 piece.bytes, runs);
  }
  return Verdict::kWrite;
}

void Inbound::begin_attempt(uint64_t attempt) {
  attempt_ = attempt;
  uint64_t layer_bytes = 0;
  for (uint32_t plane = 0; plane < pool_->planes(); ++plane) layer_bytes += plan_.bytes(plane);
  admitted_.assign(pool_->layers() * pool_->planes(), {});
  missing_bytes_.assign(pool_->layers(), layer_bytes);
  missing_layers_ = pool_->layers();
  Cell& cell = pool_->board().cell(cell_);
  if (cell.pin(ticket_)) {
    cell.clear_layers();
    cell.unpin(ticket_);
  }
}

// Returns whether a layer became whole.
bool Inbound::count(std::span<const Piece> pieces, Cell& cell) {
  const uint32_t missing_before = missing_layers_;
  for (const Piece& piece : pieces) {
    missing_bytes_[piece.layer] -= piece.bytes;
    if (missing_bytes_[piece.layer] == 0) {
      cell.add_layer(piece.layer);
      --missing_layers_;
    }
  }
  return missing_layers_ < missing_before;
}

}  // namespace kvxferd
