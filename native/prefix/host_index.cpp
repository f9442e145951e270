#include "prefix/host_index.h"

namespace kvxferd {
namespace {

const Heads& checked(const Heads& heads, const Scope& scope) {
  if (!heads || heads->bytes.size() != scope.head_bytes) {
    throw std::invalid_argument("these heads are of another scope");
  }
  return heads;
}

}  // namespace

Reservation::Reservation(std::shared_ptr<Scope> scope, Heads heads, uint32_t first_depth,
                         uint32_t fetch)
    : places(std::make_shared<Places>(scope->entry_bytes)),
      scope_(std::move(scope)),
      heads_(checked(heads, *scope_)),
      first_depth_(first_depth),
      fetch_(fetch) {
  ++scope_->reservations;
}

HostIndex::HostIndex(uint64_t size, size_t entries_max)
    : size(size), entries_max_(entries_max), free_(size) {}

std::shared_ptr<Scope> HostIndex::new_scope(std::string label, uint64_t entry_bytes,
                                            size_t head_bytes, bool chained) {
  const Key salt{salts_(), salts_()};
  return std::make_shared<Scope>(Scope{std::move(label), entry_bytes, head_bytes, chained, salt});
}

uint32_t HostIndex::id_of(const Scope& scope, Key key) const {
  const uint32_t* id = ids_.find(key ^ scope.salt);
  return id ? *id : 0;
}

uint32_t HostIndex::parent_of(const Entry& entry) const {
  return entry.parent != 0 && at(entry.parent).life == entry.parent_life ? entry.parent : 0;
}

Presence HostIndex::presence(uint32_t id, HeadsRelation& heads) const {
  if (id == 0) return Presence::kAbsent;
  const Entry& entry = at(id);
  if (heads.within(entry.stored)) return Presence::kHere;
  if (entry.fetch != 0 && heads.within(entry.writing)) return Presence::kComing;
  return entry.writing || (entry.stored && entry.readers > 0) ? Presence::kBusy : Presence::kAbsent;
}

// Every change to an entry's age, users or children goes through here.
template <typename Change>
void HostIndex::change(uint32_t id, Change change) {
  Entry& entry = at(id);
  if (entry.users == 0 && entry.children == 0) evictable_.erase({entry.used_at, id});
  change(entry);
  if (entry.users == 0 && entry.children == 0) evictable_.emplace(entry.used_at, id);
}

// Depths keep wrong keys from forming a cycle.
void HostIndex::link(uint32_t id, uint32_t parent) {
  Entry& child = at(id);
  if (parent == 0 || parent == parent_of(child) || at(parent).depth >= child.depth) return;
  unlink(child);
  child.parent = parent;
  child.parent_life = at(parent).life;
  change(parent, [](Entry& entry) { ++entry.children; });
}

void HostIndex::unlink(Entry& child) {
  if (const uint32_t parent = parent_of(child)) {
    change(parent, [&](Entry& entry) {
      --entry.children;
      entry.used_at = std::max(entry.used_at, child.used_at);
    });
  }
  child.parent = 0;
}

std::string HostIndex::find(const Scope& scope, std::string_view keys, const Heads& heads,
                            bool use) {
  HeadsRelation wanted(checked(heads, scope));
  std::string found(Key::count_in(keys), 0);
  uint32_t before = 0;
  for (size_t i = 0; i < found.size(); ++i) {
    const uint32_t id = id_of(scope, Key::at(keys, i));
    const Presence state = presence(id, wanted);
    found[i] = static_cast<char>(state);
    if (use && state == Presence::kHere) {
      change(id, [&](Entry& entry) { entry.used_at = ++clock_; });
      if (scope.chained) link(id, before);
    }
    before = id;
  }
  return found;
}

std::string HostIndex::ancestors(const Scope& scope, Key key, size_t count) const {
  std::vector<Key> found;
  uint32_t id = id_of(scope, key);
  while (id != 0 && found.size() < count && (id = parent_of(at(id))) != 0) {
    found.push_back(at(id).key);
  }
  std::string keys;
  for (auto each = found.rbegin(); each != found.rend(); ++each) each->append_to(keys);
  return keys;
}

void HostIndex::hold(Reservation& reservation, uint32_t id, Reservation::Role role) {
  using enum Reservation::Role;
  change(id, [&](Entry& entry) {
    ++entry.users;
    entry.readers += role == kReading;
    entry.used_at = ++clock_;
  });
  ++uses;
  // A fetch may be given keys that do not follow one another. The load that reads them links them.
  if (reservation.scope_->chained && reservation.fetch_ == 0 && !reservation.held_.empty()) {
    const auto [before, its_role] = reservation.held_.back();
    if (its_role != kParent || parent_of(at(id)) == 0) link(id, before);
  }
  reservation.held_.push_back({id, role});
  if (role == kReading || role == kWriting) reservation.places->add(at(id).extents);
}

void HostIndex::follow(Reservation& reservation, Key parent) {
  if (const uint32_t id = id_of(*reservation.scope_, parent)) {
    hold(reservation, id, Reservation::Role::kParent);
  }
}

std::pair<std::string, std::set<uint32_t>> HostIndex::read(Reservation& reservation,
                                                           std::string_view keys) {
  HeadsRelation wanted(reservation.heads_);
  std::string found(Key::count_in(keys), 0);
  std::set<uint32_t> fetches;
  for (size_t i = 0; i < found.size(); ++i, ++reservation.keys) {
    const uint32_t id = id_of(*reservation.scope_, Key::at(keys, i));
    const Presence state = presence(id, wanted);
    found[i] = static_cast<char>(state);
    if (state == Presence::kComing) fetches.insert(at(id).fetch);
    if (state >= Presence::kHere) hold(reservation, id, Reservation::Role::kReading);
  }
  return {found, fetches};
}

// Stored heads are written again only while nobody reads them. A fetch may write more than its
// heads, so it takes the whole entry.
bool HostIndex::claim(Entry& entry, const Reservation& reservation, HeadsRelation& heads) {
  const bool fetching = reservation.fetch_ != 0;
  if (entry.fetch != 0 || heads.within(entry.stored)) return false;
  if (fetching ? entry.writing != nullptr : heads.meets(entry.writing)) return false;
  if (fetching ? entry.stored != nullptr : heads.meets(entry.stored)) {
    if (entry.readers > 0) return false;
    report_loss(entry);
    entry.stored = fetching ? nullptr : heads.taken_from(entry.stored);
    entry.version = ++clock_;
  }
  entry.writing = heads.added_to(entry.writing);
  entry.fetch = reservation.fetch_;
  return true;
}

bool HostIndex::has_room(const Scope& scope) const {
  return free_.bytes() >= scope.entry_bytes && entries() < entries_max_;
}

HostIndex::Runs HostIndex::write(Reservation& reservation, std::string_view keys,
                                 size_t evictions_max) {
  const Scope& scope = *reservation.scope_;
  HeadsRelation heads(reservation.heads_);
  Runs claimed;
  reservation.full = false;
  for (size_t i = 0, count = Key::count_in(keys); i < count; ++i, ++reservation.keys) {
    const Key key = Key::at(keys, i);
    uint32_t id = id_of(scope, key);
    for (; id == 0 && !has_room(scope); ++evictions, --evictions_max) {
      reservation.full = evictable_.empty() || scope.entry_bytes > size;
      if (reservation.full || evictions_max == 0) return claimed;
      drop(evictable_.begin()->second);
    }
    if (id == 0) id = add(reservation.scope_, key, reservation.first_depth_ + reservation.keys);
    const bool mine = claim(at(id), reservation, heads);
    hold(reservation, id, mine ? Reservation::Role::kWriting : Reservation::Role::kSkipped);
    if (!mine) continue;
    if (claimed.empty() || claimed.back().second != reservation.keys) {
      claimed.emplace_back(reservation.keys, reservation.keys);
    }
    ++claimed.back().second;
  }
  return claimed;
}

std::optional<std::string> HostIndex::commit(Reservation& reservation, const Heads& wanted,
                                             size_t count) {
  const size_t end = std::min(reservation.committed_ + count, reservation.held_.size());
  if (reservation.committed_ >= end) return std::nullopt;
  HeadsRelation heads(reservation.heads_), whole(checked(wanted, *reservation.scope_));
  std::string keys;
  while (reservation.committed_ < end) {
    auto& [id, role] = reservation.held_[reservation.committed_++];
    Entry& entry = at(id);
    if (role == Reservation::Role::kWriting) {
      entry.stored = heads.added_to(entry.stored);
      entry.writing = heads.taken_from(entry.writing);
      entry.fetch = 0;
      entry.lost &= reservation.scope_->flushed;
      role = Reservation::Role::kSkipped;
    }
    if (role != Reservation::Role::kParent && whole.within(entry.stored)) entry.key.append_to(keys);
  }
  return reservation.scope_->flushed ? std::string() : keys;
}

bool HostIndex::release(Reservation& reservation, size_t count) {
  HeadsRelation heads(reservation.heads_);
  for (; count > 0 && !reservation.held_.empty(); --count, --uses) {
    const Reservation::Held held = reservation.held_.back();
    reservation.held_.pop_back();
    change(held.id, [&](Entry& entry) {
      --entry.users;
      entry.readers -= held.role == Reservation::Role::kReading;
      if (held.role != Reservation::Role::kWriting) return;
      entry.writing = heads.taken_from(entry.writing);
      entry.fetch = 0;
    });
    const Entry& entry = at(held.id);
    if (entry.users == 0 && (!entry.stored || entry.scope->flushed)) drop(held.id);
  }
  return !reservation.held_.empty();
}

Snapshot HostIndex::snapshot(const Scope& scope, std::string_view keys, const Heads& heads) const {
  HeadsRelation wanted(checked(heads, scope));
  Snapshot taken{std::make_shared<Places>(scope.entry_bytes), {}, {}};
  for (size_t i = 0, count = scope.flushed ? 0 : Key::count_in(keys); i < count; ++i) {
    const uint32_t id = id_of(scope, Key::at(keys, i));
    if (presence(id, wanted) != Presence::kHere) continue;
    taken.places->add(at(id).extents);
    at(id).key.append_to(taken.keys);
    taken.versions.emplace_back(id, at(id).version);
  }
  return taken;
}

bool HostIndex::unchanged(const Snapshot& snapshot) const {
  const auto is_current = [&](const auto& seen) { return at(seen.first).version == seen.second; };
  return std::ranges::all_of(snapshot.versions, is_current);
}

void HostIndex::sweep(size_t first, size_t end) {
  for (size_t id = std::max<size_t>(first, 1); id < std::min(end, numbers_used_); ++id) {
    Entry& entry = at(id);
    if (!entry.scope || !entry.scope->flushed) continue;
    report_loss(entry);
    if (entry.users == 0) drop(id);
  }
}

uint32_t HostIndex::add(const std::shared_ptr<Scope>& scope, Key key, uint32_t depth) {
  if (first_free_ == 0 && numbers_used_ >= chunks_.size() * kChunkEntries) {
    chunks_.push_back(std::make_unique<std::array<Entry, kChunkEntries>>());
  }
  const uint32_t id =
      first_free_ == 0 ? numbers_used_++ : std::exchange(first_free_, at(first_free_).parent);
  Entry& entry = at(id);
  entry.key = key;
  entry.scope = scope;
  entry.extents = free_.take(scope->entry_bytes);
  entry.version = ++clock_;
  entry.parent = 0;
  entry.depth = depth;
  ids_.insert(key ^ scope->salt, id);
  ++scope->entries;
  return id;
}

// Its children, if it has any, see by its `life` that it is gone.
void HostIndex::drop(uint32_t id) {
  Entry& entry = at(id);
  report_loss(entry);
  unlink(entry);
  evictable_.erase({entry.used_at, id});
  for (const Extent& extent : entry.extents) free_.give_back(extent);
  ids_.erase(entry.key ^ entry.scope->salt);
  --entry.scope->entries;
  const uint32_t life = entry.life + 1;
  entry = {};
  entry.life = life;
  entry.parent = std::exchange(first_free_, id);
}

void HostIndex::report_loss(Entry& entry) {
  if (std::exchange(entry.lost, true) || !entry.stored || !reports_losses) return;
  if (losses_.empty() || losses_.back().label != entry.scope->label) {
    losses_.push_back({entry.scope->label, {}});
  }
  entry.key.append_to(losses_.back().keys);
}

std::string block_keys(std::string_view keys, uint32_t blocks_per_key) {
  std::string result;
  result.reserve(keys.size() * blocks_per_key);
  for (size_t i = 0, count = Key::count_in(keys); i < count; ++i) {
    for (uint64_t later = blocks_per_key; later-- > 0;) {
      (Key::at(keys, i) ^ Key{later, 0}).append_to(result);
    }
  }
  return result;
}

}  // namespace kvxferd
