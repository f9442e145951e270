#include "prefix/store_objects.h"

#include <cstring>
#include <stdexcept>

#include "kernels/crc32c.h"

namespace kvxferd {
namespace {

uint32_t crc_of(const RecordHeader& header) { return crc32c(&header, offsetof(RecordHeader, crc)); }

}  // namespace

StoreObjects::StoreObjects(PoolEntries entries, const std::string& names,
                           std::shared_ptr<Mapping> staging)
    : entries_(std::move(entries)), names_(entries_.count()), staging_(std::move(staging)) {
  if (names_.empty() || names.size() != names_.size() * sizeof names_[0]) {
    throw std::invalid_argument("each entry needs one name");
  }
  std::memcpy(names_.data(), names.data(), names.size());
}

RecordHeader StoreObjects::locate(size_t entry, uint32_t layer, uint64_t at,
                                  std::vector<Run>& runs) const {
  if (layer >= entries_.layers()) throw std::invalid_argument("there is no such layer");
  const RecordHeader header{kRecordMagic,     layer, entries_.bytes(layer) / names_.size(),
                            names_.at(entry), {},    0};
  if (header.bytes > UINT32_MAX || !staging_->contains(at, sizeof header + header.bytes)) {
    throw std::invalid_argument("a record lies outside the staging memory");
  }
  runs.clear();
  for (uint16_t segment = 0; segment < entries_.segments(layer); ++segment) {
    const uint32_t bytes = entries_.bytes(layer, segment) / names_.size();
    entries_.locate({static_cast<uint16_t>(layer), segment, bytes, entry * bytes}, runs);
  }
  return header;
}

void StoreObjects::pack(size_t entry, uint64_t at) const {
  std::vector<Run> runs;
  for (uint32_t layer = 0; layer < entries_.layers(); ++layer) {
    RecordHeader header = locate(entry, layer, at, runs);
    std::byte* const record = staging_->data() + at;
    header.crc = crc_of(header);
    if (!runs.empty()) {
      header.crc = gather_crc32c(record + sizeof header, entries_.data(), runs, header.crc);
    }
    std::memcpy(record, &header, sizeof header);
    at += sizeof header + header.bytes;
  }
}

std::optional<size_t> StoreObjects::unpack(size_t first_entry, size_t end_entry,
                                           uint32_t first_layer, uint32_t end_layer,
                                           uint64_t at) const {
  std::vector<Run> runs;
  for (size_t entry = first_entry; entry < end_entry; ++entry) {
    for (uint32_t layer = first_layer; layer < end_layer; ++layer) {
      RecordHeader header = locate(entry, layer, at, runs);
      const std::byte* const record = staging_->data() + at;
      header.crc = crc32c(record + sizeof header, header.bytes, crc_of(header));
      if (std::memcmp(record, &header, sizeof header) != 0) return entry;
      at += sizeof header + header.bytes;
      if (runs.empty()) continue;
      const Run payload{sizeof header, static_cast<uint32_t>(header.bytes)};
      Source source(record, {&payload, 1});
      scatter(entries_.data(), runs, source);
    }
  }
  return std::nullopt;
}

}  // namespace kvxferd
