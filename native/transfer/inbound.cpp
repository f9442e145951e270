#include "transfer/inbound.h"

#include <stdexcept>

#include "transfer/outbound.h"

namespace kvxferd {
namespace {

// The engine's threads that wait on one cell.
struct Waiters final : Sleeper {
  Waiters(std::shared_ptr<Pool> pool, Cell& cell, bool end)
      : pool(std::move(pool)), cell(cell), end(end) {}
  void wake() override { end ? cell.announce_end() : cell.announce_layer(); }

  const std::shared_ptr<Pool> pool;  // keeps the cell mapped
  Cell& cell;
  const bool end;
};

// Moves the first `bytes` of the delivery's source to `to`.
void consume_source(Delivery& delivery, std::byte* to, uint64_t bytes) {
  while (bytes > 0) {
    Run& run = delivery.source_runs.front();
    const uint64_t length = std::min(run.bytes, bytes);
    store(to, delivery.source + run.offset, length);
    to += length;
    bytes -= length;
    run = {run.offset + length, run.bytes - length};
    if (run.bytes == 0) delivery.source_runs = delivery.source_runs.subspan(1);
  }
  finish_stores();
}

void check(const Plan& plan, const Pool& pool, const BlockTable& table) {
  plan.check(pool);
  if (table.size() < plan.blocks()) throw std::invalid_argument("the block table is too short");
}

}  // namespace

Inbound::Inbound(std::shared_ptr<Resident> resident, uint64_t id, uint32_t cell, uint64_t ticket,
                 BlockTable table, Plan plan)
    : hub_(resident->hub),
      id_(id),
      resident_(std::move(resident)),
      cell_(cell),
      ticket_(ticket),
      table_(std::move(table)),
      whole_{std::move(plan)},
      missing_layers_(resident_->pool->layers()),
      moved_ns_(now_ns()) {
  const Pool& pool = *resident_->pool;
  pool.check(table_);
  pool.board().cell(cell_);
  check(whole_.plan, pool, table_);
  uint64_t layer_bytes = 0;
  for (uint32_t plane = 0; plane < pool.planes(); ++plane) layer_bytes += whole_.plan.bytes(plane);
  missing_bytes_.assign(pool.layers(), layer_bytes);
}

void Inbound::listen(const std::shared_ptr<Link>& link) {
  std::lock_guard lock(hub_->mutex);
  if (!resident_) return;
  link->inbound[id_] = shared_from_this();
  links_.emplace_back(link, id_);
}

bool Inbound::add_part(const std::shared_ptr<Link>& link, uint64_t id, Plan plan) {
  std::lock_guard lock(hub_->mutex);
  if (!resident_ || whole_.attempt > 0) return false;
  check(plan, *resident_->pool, table_);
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
  std::lock_guard lock(hub_->mutex);
  if (!resident_) throw std::logic_error("the load is closed");
  for (uint32_t layer = 0; layer < resident_->pool->layers(); ++layer) {
    if (missing_bytes_[layer] > 0) reader->hold_layer(layer);
  }
  readers_.push_back(reader);
}

bool Inbound::close() {
  std::shared_ptr<Resident> resident;
  Wakeups wakeups;
  std::unique_lock lock(hub_->mutex);
  resident.swap(resident_);
  for (const auto& [known, id] : std::exchange(links_, {})) {
    if (const auto link = known.lock()) link->inbound.erase(id);
  }
  if (resident && resident->scatters) {
    resident->pool->board().cell(cell_).revoke(ticket_);
    resident->scatters->wake_waiters(wakeups);
  }
  hub_->copy_finished.wait(lock, [&] { return writers_ == 0; });
  return missing_layers_ == 0;
}

Progress Inbound::progress() const {
  std::lock_guard lock(hub_->mutex);
  return {false, moved_ns_};  // only the sender knows whether more is ready
}

void Inbound::reject(EventKind kind, const std::string& detail) {
  Wakeups wakeups;
  std::lock_guard lock(hub_->mutex);
  if (!accepting()) return;
  reported_ = true;
  hub_->report({kind, id_, detail}, wakeups);
}

bool Inbound::deliver(Delivery& delivery, Selection& scratch,
                      const std::shared_ptr<Sleeper>& caller) {
  while (!delivery.pieces.empty()) {
    Wakeups wakeups;
    std::unique_lock lock(hub_->mutex);
    const Verdict verdict = screen(delivery, lock);
    if (verdict == Verdict::kStale) {
      drop(delivery);
    } else if (!resident_->scatters) {
      write(delivery, scratch, lock, wakeups);
    } else if (verdict == Verdict::kLater) {
      resident_->scatters->await_slot(delivery.origin, caller);
      return false;
    } else if (const auto slot = resident_->scatters->take(delivery.origin, caller)) {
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
  hub_->copy_finished.wait(lock,
                           [&] { return delivery.attempt <= part.attempt || part.writers == 0; });
  if (!accepting() || delivery.attempt < std::max<uint64_t>(part.attempt, 1))
    return Verdict::kStale;
  if (delivery.attempt > part.attempt) {
    if (part.landing > 0) return Verdict::kLater;
    begin_attempt(part, delivery.attempt);
  }
  return Verdict::kWrite;
}

// What the part's last attempt had written counts no more.
void Inbound::begin_attempt(Part& part, uint64_t attempt) {
  const Pool& pool = *resident_->pool;
  const bool pinned = cell().pin(ticket_);
  for (uint32_t index = 0; index < part.written_bytes.size(); ++index) {
    const uint32_t layer = part.plan.first_layer() + index;
    if (part.written_bytes[index] > 0 && missing_bytes_[layer] == 0) {
      ++missing_layers_;
      if (pinned) cell().remove_layer(layer);
    }
    missing_bytes_[layer] += part.written_bytes[index];
  }
  if (pinned) cell().unpin(ticket_);
  part.attempt = attempt;
  part.admitted.assign(part.plan.layers(pool) * pool.planes(), {});
  part.written_bytes.assign(part.plan.layers(pool), 0);
}

// Moves the front of the delivery's pieces, as far as the limits allow, into `kv`. Returns false,
// and fails the transfer, if one contradicts the plan.
bool Inbound::admit(Delivery& delivery, uint64_t bytes_max, size_t runs_max, Selection& kv,
                    Wakeups& wakeups) {
  const Pool& pool = *resident_->pool;
  Part& part = part_of(delivery.transfer);
  const Plan& plan = part.plan;
  kv.clear();
  while (!delivery.pieces.empty() && kv.bytes < bytes_max && kv.runs.size() < runs_max) {
    Piece& piece = delivery.pieces.front();
    Piece front = piece;
    front.layer += plan.first_layer();
    bool valid = piece.layer < plan.layers(pool) && piece.plane < pool.planes() && piece.bytes > 0;
    if (valid) {
      const uint64_t length = plan.bytes(piece.plane);
      valid = piece.offset <= length && piece.bytes <= length - piece.offset;
    }
    if (valid) {
      const uint64_t wanted = std::min<uint64_t>(piece.bytes, bytes_max - kv.bytes);
      front.bytes = plan.locate(piece.plane, pool.site(front.layer, piece.plane), table_,
                                piece.offset, wanted, kv.runs, runs_max);
      Coverage& admitted = part.admitted[piece.layer * pool.planes() + piece.plane];
      valid = admitted.add(front.offset, front.offset + front.bytes);
    }
    if (!valid) {
      reported_ = true;
      delivery.pieces = {};
      const char* problem = "a frame repeats bytes or lies outside the request";
      hub_->report({EventKind::kInvalid, id_, problem}, wakeups);
      return false;
    }
    kv.pieces.push_back(front);
    kv.bytes += front.bytes;
    piece.offset += front.bytes;
    piece.bytes -= front.bytes;
    if (piece.bytes == 0) delivery.pieces = delivery.pieces.subspan(1);
  }
  return true;
}

void Inbound::write(Delivery& delivery, Selection& kv, std::unique_lock<std::mutex>& lock,
                    Wakeups& wakeups) {
  if (!admit(delivery, kUnlimited, SIZE_MAX, kv, wakeups)) return;
  const Resident& resident = *resident_;  // close() keeps it until we are done
  Cell& cell = this->cell();
  if (!cell.pin(ticket_)) return drop(delivery);
  ++writers_;
  ++part_of(delivery.transfer).writers;
  lock.unlock();
  const int64_t began_ns = now_ns();
  bool good = delivery.sender_owns();
  if (good) {
    scatter(resident.pool->mapping().data(), kv.runs, delivery.source, delivery.source_runs);
    good = delivery.sender_owns();
  }
  const int64_t now = now_ns();
  lock.lock();
  good ? count(resident, part_of(delivery.transfer), kv.pieces, delivery.origin, now, wakeups)
       : drop(delivery);
  cell.unpin(ticket_);
  finish_write(resident, delivery, kv.pieces, began_ns, now);
}

void Inbound::stage(Delivery& delivery, uint32_t slot, Selection& kv,
                    std::unique_lock<std::mutex>& lock, Wakeups& wakeups) {
  Resident& resident = *resident_;  // close() keeps it until we are done
  Scatters& scatters = *resident.scatters;
  if (!admit(delivery, scatters.slots.bytes_each(), Order::kRunsMax, kv, wakeups)) {
    return scatters.give_back(slot, wakeups);
  }
  ++writers_;
  ++part_of(delivery.transfer).writers;
  lock.unlock();
  const int64_t began_ns = now_ns();
  bool good = delivery.sender_owns();
  if (good) {
    consume_source(delivery, scatters.slots.data(slot), kv.bytes);
    good = delivery.sender_owns();
  }
  const int64_t now = now_ns();
  lock.lock();
  if (good && resident_) {
    scatters.landing(slot).stream = shared_from_this();
    scatters.landing(slot).pieces = kv.pieces;
    scatters.slots.post(slot, cell_, ticket_, kv.runs, now, wakeups);
    scatters.landing(slot).transfer = delivery.transfer;
    ++part_of(delivery.transfer).landing;
  } else {
    scatters.give_back(slot, wakeups);
    drop(delivery);
  }
  finish_write(resident, delivery, kv.pieces, began_ns, now);
}

// The mover left out the order only if the ticket was revoked, and a ticket never comes back.
void Inbound::landed(const Landing& landing, int64_t now, Wakeups& wakeups) {
  Part& part = part_of(landing.transfer);
  --part.landing;
  if (!accepting() || !cell().pin(ticket_)) return;
  count(*resident_, part, landing.pieces, landing.origin, now, wakeups);
  cell().unpin(ticket_);
}

void Inbound::drop(Delivery& delivery) {
  delivery.pieces = {};
  hub_->stats.stale_frames += delivery.origin != Origin::kPrefixPool;
}

void Inbound::finish_write(const Resident& resident, const Delivery& delivery,
                           std::span<const Piece> pieces, int64_t began_ns, int64_t now) {
  const SpanKind kind =
      delivery.origin == Origin::kPrefixPool ? SpanKind::kLoad : SpanKind::kReceive;
  hub_->trace.add(kind, resident.id, pieces, began_ns, now);
  --writers_;
  if (--part_of(delivery.transfer).writers == 0) hub_->copy_finished.notify_all();
}

// The caller has pinned the cell.
void Inbound::count(const Resident& resident, Part& part, std::span<const Piece> pieces,
                    Origin origin, int64_t now, Wakeups& wakeups) {
  Cell& cell = resident.pool->board().cell(cell_);
  const uint32_t missing_before = missing_layers_;
  moved_ns_ = now;
  for (const Piece& piece : pieces) {
    hub_->stats.inbound_bytes[static_cast<size_t>(origin)] += piece.bytes;
    part.written_bytes[piece.layer - part.plan.first_layer()] += piece.bytes;
    missing_bytes_[piece.layer] -= piece.bytes;
    if (missing_bytes_[piece.layer] > 0) continue;
    cell.add_layer(piece.layer);
    --missing_layers_;
    for (const auto& known : readers_) {
      if (const auto reader = known.lock()) reader->release_layer(piece.layer, now, wakeups);
    }
  }
  if (missing_layers_ == missing_before) return;
  wakeups.add(std::make_shared<Waiters>(resident.pool, cell, missing_layers_ == 0));
  if (missing_layers_ > 0) return;
  // The event comes first: a client that sees the cell may reuse the id at once, and Python must
  // then be able to learn that this receive is over.
  reported_ = true;
  hub_->report({EventKind::kComplete, id_, {}}, wakeups);
  cell.set_complete();
}

}  // namespace kvxferd
