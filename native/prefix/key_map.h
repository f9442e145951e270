// The hash table of both of the pool's indexes.
//
// It is many small tables, whose sizes are staggered. So each grows at another moment, and no
// insertion moves more than a small share of the keys.
#pragma once

#include <cstdint>
#include <cstring>
#include <random>
#include <stdexcept>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

namespace kvxferd {

// The digest of a block's key.
struct Key {
  static Key at(std::string_view packed, size_t index) {
    Key key;
    std::memcpy(&key, packed.data() + index * sizeof key, sizeof key);
    return key;
  }
  static size_t count_in(std::string_view packed) {
    if (packed.size() % sizeof(Key)) throw std::invalid_argument("a key is cut short");
    return packed.size() / sizeof(Key);
  }
  static Key only_in(std::string_view packed) {
    if (packed.size() != sizeof(Key)) throw std::invalid_argument("one key was expected");
    return at(packed, 0);
  }

  void append_to(std::string& packed) const {
    packed.append(reinterpret_cast<const char*>(this), sizeof *this);
  }
  Key operator^(Key other) const { return {low ^ other.low, high ^ other.high}; }
  bool operator==(const Key&) const = default;

  uint64_t low, high;
};

// A `Value` is false as it is first constructed, and true once it is in the table.
template <typename Value>
class KeyMap {
 public:
  // Callers choose the keys. Without the seed they cannot make them collide.
  KeyMap() : shards_(kShards) {
    std::random_device random;
    const auto word = [&] { return uint64_t{random()} << 32 | random(); };
    seed_ = {word(), word()};
  }

  size_t size() const { return size_; }

  const Value* find(Key key) const {
    const uint64_t hash = hash_of(key);
    const Shard& shard = shards_[hash % kShards];
    if (shard.size == 0) return nullptr;
    const Slot& slot = shard.slots[shard.probe(key, hash)];
    return slot.value ? &slot.value : nullptr;
  }

  // Returns false, and changes nothing, if it has the key.
  bool insert(Key key, Value value) {
    const uint64_t hash = hash_of(key);
    Shard& shard = shards_[hash % kShards];
    if (4 * (shard.size + 1) > 3 * shard.slots.size()) grow(shard, 32 + hash % kShards % 32);
    Slot& slot = shard.slots[shard.probe(key, hash)];
    if (slot.value) return false;
    slot = {key, value};
    ++shard.size;
    ++size_;
    return true;
  }

  // It must have the key.
  void erase(Key key) {
    const uint64_t hash = hash_of(key);
    Shard& shard = shards_[hash % kShards];
    size_t hole = shard.probe(key, hash);
    for (size_t at = shard.next(hole); shard.slots[at].value; at = shard.next(at)) {
      const size_t home = shard.home(hash_of(shard.slots[at].key));
      const bool passed_hole = hole < at ? home <= hole || home > at : home <= hole && home > at;
      if (passed_hole) shard.slots[std::exchange(hole, at)] = shard.slots[at];
    }
    shard.slots[hole] = {};
    --shard.size;
    --size_;
  }

 private:
  static constexpr size_t kShards = 8192;

  struct Slot {
    Key key;
    Value value;
  };
  struct Shard {
    size_t home(uint64_t hash) const { return (hash >> 32) * slots.size() >> 32; }
    size_t next(size_t at) const { return at + 1 == slots.size() ? 0 : at + 1; }
    // The key's slot, or the empty one where it would go.
    size_t probe(Key key, uint64_t hash) const {
      size_t at = home(hash);
      while (slots[at].value && slots[at].key != key) at = next(at);
      return at;
    }

    std::vector<Slot> slots;
    size_t size = 0;
  };

  static uint64_t fold(uint64_t a, uint64_t b) {
    const auto product = static_cast<unsigned __int128>(a) * b;
    return static_cast<uint64_t>(product >> 64) ^ static_cast<uint64_t>(product);
  }
  uint64_t hash_of(Key key) const {
    return fold(fold(key.low ^ seed_.low, key.high ^ seed_.high), 0x9E3779B97F4A7C15);
  }

  void grow(Shard& shard, size_t first_size) {
    const size_t size = shard.slots.empty() ? first_size : 2 * shard.slots.size();
    for (const Slot& slot : std::exchange(shard.slots, std::vector<Slot>(size))) {
      if (slot.value) shard.slots[shard.probe(slot.key, hash_of(slot.key))] = slot;
    }
  }

  std::vector<Shard> shards_;
  Key seed_;
  size_t size_ = 0;
};

}  // namespace kvxferd
