// Entries of the prefix pool as objects on a disk or in a cluster store.
//
// An object is one record for each layer, so any run of layers can be read and checked alone. A
// record holds the layer as one rank with all heads would, however the pool has arranged them.
// docs/cluster-pool.md has the format.
#pragma once

#include <array>
#include <optional>
#include <string>

#include "prefix/key_map.h"
#include "prefix/pool_entries.h"

namespace kvxferd {

inline constexpr uint32_t kRecordMagic = 0x3153564B;  // "KVS1"

// Followed by the layer's bytes.
struct RecordHeader {
  uint32_t magic;
  uint32_t layer;
  uint64_t bytes;
  Key format, key;
  std::array<uint32_t, 3> zeros;
  uint32_t crc;  // of all before it, and of the layer's bytes
};

static_assert(sizeof(RecordHeader) == 64);

// Some records in the staging memory, from `at` on: the first record of each of these entries, then
// the next of each, and so on.
struct Stretch {
  size_t first_entry, end_entry;
  uint32_t first_record, end_record;
  uint64_t at;
};

// Its methods take no lock, and may run on several threads.
class StoreObjects {
 public:
  // `entries` are of one group, and have a layer for each record. `layers` has those layers'
  // numbers in the model, and `keys` a key for each entry.
  StoreObjects(PoolEntries entries, std::vector<uint32_t> layers, Key format, std::string keys,
               std::shared_ptr<Mapping> staging);

  void pack(const std::vector<Stretch>& stretches) const;
  // Checks each record as it copies it, and returns the first entry with a wrong one. Its bytes are
  // then in the pool, so nothing may read these layers of the entries until this has succeeded.
  std::optional<size_t> unpack(const std::vector<Stretch>& stretches) const;

 private:
  // Calls `take` with each record's header but for its checksum, its place and the runs of the pool
  // that it stands for. Returns the entry for which that is false. Throws unless the records fit.
  template <typename Take>
  std::optional<size_t> for_each_record(const std::vector<Stretch>& stretches, Take take) const;

  const PoolEntries entries_;
  const std::vector<uint32_t> layers_;
  const Key format_;
  const std::string keys_;
  const std::shared_ptr<Mapping> staging_;
};

}  // namespace kvxferd
