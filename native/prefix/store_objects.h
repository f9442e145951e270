// Entries of the prefix pool as objects of a cluster store. docs/cluster-pool.md has the format.
//
// An object is one record for each layer, so any run of layers can be read and checked alone. A
// record holds the layer as one rank with all heads would, however the pool has arranged them.
#pragma once

#include <array>
#include <optional>
#include <string>

#include "prefix/pool_entries.h"

namespace kvxferd {

inline constexpr uint32_t kRecordMagic = 0x3153564B;  // "KVS1"

// Followed by the layer's bytes.
struct RecordHeader {
  using Name = std::array<char, 32>;

  uint32_t magic;
  uint32_t layer;
  uint64_t bytes;
  Name name;
  std::array<uint32_t, 3> zeros;
  uint32_t crc;  // of all before it, and of the layer's bytes
};

static_assert(sizeof(RecordHeader) == 64);

// Its methods take no lock, and may run on several threads.
class StoreObjects {
 public:
  // `entries` are as a rank with every head and layer sees them. `names` has one for each.
  StoreObjects(PoolEntries entries, const std::string& names, std::shared_ptr<Mapping> staging);

  // Writes the whole object at this offset of the staging memory.
  void pack(size_t entry, uint64_t at) const;
  // Layers [first_layer, end_layer) of these entries lie one after another from `at` on. Returns
  // the first entry with a wrong record, of which no byte has reached the pool.
  std::optional<size_t> unpack(size_t first_entry, size_t end_entry, uint32_t first_layer,
                               uint32_t end_layer, uint64_t at) const;

 private:
  // Returns the header but for its checksum. Throws unless the record fits in at `at`.
  RecordHeader locate(size_t entry, uint32_t layer, uint64_t at, std::vector<Run>& runs) const;

  const PoolEntries entries_;
  std::vector<RecordHeader::Name> names_;
  const std::shared_ptr<Mapping> staging_;
};

}  // namespace kvxferd
