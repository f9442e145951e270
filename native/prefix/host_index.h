// What the prefix pool holds in host memory, and what it evicts. It knows places, never bytes.
//
// A call's work grows with the keys that it is given, and not with the pool. Python gives a long
// list in slices. Only the event loop's thread calls it.
//
// The least recently used entry goes first, but never one that is in use or that a longer prefix
// continues: a tail without its beginning could not be a hit. So only the ends of prefixes are kept
// in order of age, and an end that goes passes its age on to the block before it.
#pragma once

#include <array>
#include <deque>
#include <memory>
#include <optional>

#include "prefix/extents.h"
#include "prefix/heads.h"
#include "prefix/key_map.h"

namespace kvxferd {

// The entries of one cache group of one model and layout.
struct Scope {
  std::string label;  // for Python, which is told of its losses
  uint64_t entry_bytes;
  size_t head_bytes;  // of each set of heads
  bool chained;       // a block is of use only with all those before it
  Key salt;
  size_t entries = 0;
  size_t reservations = 0;
  bool flushed = false;
};

// As in kvxferd/_core/prefix/hits.py.
enum class Presence : char { kAbsent, kBusy, kHere, kComing };

// The entries that one save, load or fetch uses. None is evicted until it is released.
class Reservation {
 public:
  // Its entries are read or written in these heads. A fetch gives its number, which is not 0.
  Reservation(std::shared_ptr<Scope> scope, Heads heads, uint32_t first_depth, uint32_t fetch);
  Reservation(const Reservation&) = delete;
  ~Reservation() { --scope_->reservations; }

  std::shared_ptr<Places> places;  // of those that it reads or writes
  size_t keys = 0;                 // that it has dealt with, or has been told to skip
  bool full = false;               // there was no room for the next

 private:
  friend class HostIndex;
  enum class Role : uint8_t { kParent, kSkipped, kReading, kWriting };
  struct Held {
    uint32_t id;
    Role role;
  };

  const std::shared_ptr<Scope> scope_;
  const Heads heads_;
  const uint32_t first_depth_, fetch_;
  std::deque<Held> held_;
  size_t committed_ = 0;
};

// Entries that are read without a reservation, so that a slow tier never keeps them.
struct Snapshot {
  std::shared_ptr<Places> places;
  std::string keys;
  std::vector<std::pair<uint32_t, uint64_t>> versions;
};

// Keys are packed, 16 bytes each.
class HostIndex {
 public:
  using Runs = std::vector<std::pair<size_t, size_t>>;  // first, end
  struct Loss {
    std::string label;
    std::string keys;
  };

  HostIndex(uint64_t size, size_t entries_max);

  std::shared_ptr<Scope> new_scope(std::string label, uint64_t entry_bytes, size_t head_bytes,
                                   bool chained);

  // A Presence for each key. With `use`, those that are here become the most recently used.
  std::string find(const Scope& scope, std::string_view keys, const Heads& heads, bool use);
  // The keys of up to so many blocks before this one, in the prefix's order.
  std::string ancestors(const Scope& scope, Key key, size_t count) const;

  // Before its first keys: they continue this block, unless they are known to continue another.
  void follow(Reservation& reservation, Key parent);
  // Takes those that are here or coming. Returns what `find` does, and the fetches that bring some.
  std::pair<std::string, std::set<uint32_t>> read(Reservation& reservation, std::string_view keys);
  // Makes entries, with up to so many evictions, and stops early for that or for lack of room.
  // Returns which of the reservation's keys are its own to fill.
  Runs write(Reservation& reservation, std::string_view keys, size_t evictions_max);
  // Counts the bytes of so many more entries as written. Returns the keys of those that now have
  // `wanted`, or nothing once all are done.
  std::optional<std::string> commit(Reservation& reservation, const Heads& wanted, size_t count);
  // Lets go of so many more entries, and returns whether any are left.
  bool release(Reservation& reservation, size_t count);

  // Of the keys that are here. What was read from it counts only if it is then `unchanged`.
  Snapshot snapshot(const Scope& scope, std::string_view keys, const Heads& heads) const;
  bool unchanged(const Snapshot& snapshot) const;

  // Drops the entries of flushed scopes, among those with these numbers. One that is in use goes
  // when it is released.
  void sweep(size_t first, size_t end);
  size_t numbers_used() const { return numbers_used_; }

  std::vector<Loss> take_losses() { return std::exchange(losses_, {}); }
  uint64_t used_bytes() const { return size - free_.bytes(); }
  size_t entries() const { return ids_.size(); }

  const uint64_t size;
  uint64_t evictions = 0;
  size_t uses = 0;  // of entries, by all reservations
  bool reports_losses = false;

 private:
  struct Entry {
    Key key;
    std::shared_ptr<Scope> scope;  // null while it is free
    Extents extents;
    Heads stored, writing;
    uint64_t used_at = 0;
    uint64_t version = 0;  // changes whenever stored bytes may
    uint32_t life = 0;     // tells apart the entries that have had this number
    uint32_t parent = 0, parent_life = 0;
    uint32_t children = 0;
    uint32_t depth = 0;  // its block's number in a request
    uint32_t users = 0, readers = 0;
    uint32_t fetch = 0;  // that is filling it
    bool lost = false;   // that has been reported
  };
  static constexpr size_t kChunkEntries = 1024;

  Entry& at(uint32_t id) const { return (*chunks_[id / kChunkEntries])[id % kChunkEntries]; }
  uint32_t id_of(const Scope& scope, Key key) const;
  uint32_t parent_of(const Entry& entry) const;
  Presence presence(uint32_t id, HeadsRelation& heads) const;

  template <typename Change>
  void change(uint32_t id, Change change);
  void link(uint32_t child, uint32_t parent);
  void unlink(Entry& child);
  void hold(Reservation& reservation, uint32_t id, Reservation::Role role);
  bool claim(Entry& entry, const Reservation& reservation, HeadsRelation& heads);
  bool has_room(const Scope& scope) const;
  uint32_t add(const std::shared_ptr<Scope>& scope, Key key, uint32_t depth);
  void drop(uint32_t id);
  void report_loss(Entry& entry);

  const size_t entries_max_;
  FreeExtents free_;
  KeyMap<uint32_t> ids_;  // by key and its scope's salt; no entry has the number 0
  std::vector<std::unique_ptr<std::array<Entry, kChunkEntries>>> chunks_;
  size_t numbers_used_ = 1;
  uint32_t first_free_ = 0;  // the free entries are a list, through `parent`
  std::set<std::pair<uint64_t, uint32_t>> evictable_;  // by age
  uint64_t clock_ = 0;
  std::mt19937_64 salts_{std::random_device()()};
  std::vector<Loss> losses_;
};

// Where a key stands for several blocks of a group, each has a key of its own. The last keeps it.
std::string block_keys(std::string_view keys, uint32_t blocks_per_key);

}  // namespace kvxferd
