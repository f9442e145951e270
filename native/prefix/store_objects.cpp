#include "prefix/store_objects.h"

#include <algorithm>
#include <cstring>
#include <stdexcept>

#include "kernels/crc32c.h"

namespace kvxferd {
namespace {

uint32_t crc_of(const RecordHeader& header) { return crc32c(&header, offsetof(RecordHeader, crc)); }

// Fills the runs, and continues `crc` over their bytes. The checksum follows the copy by a page,
// and so reads from the cache. It has several stripes under way, which is slow from memory.
uint32_t scatter_crc32c(std::byte* to, std::span<const Run> runs, const std::byte* from,
                        uint32_t crc) {
  constexpr uint32_t kPage = 4096;
  const std::byte* unchecked = from;
  for (const Run& run : runs) {
    for (uint32_t done = 0; done < run.bytes;) {
      const uint32_t bytes = std::min(run.bytes - done, kPage);
      store(to + run.offset + done, from, bytes);
      done += bytes;
      from += bytes;
      if (from - unchecked < kPage) continue;
      crc = crc32c(unchecked, kPage, crc);
      unchecked += kPage;
    }
  }
  return crc32c(unchecked, from - unchecked, crc);
}

}  // namespace

StoreObjects::StoreObjects(PoolEntries entries, std::vector<uint32_t> layers, Key format,
                           std::string keys, std::shared_ptr<Mapping> staging)
    : entries_(std::move(entries)),
      layers_(std::move(layers)),
      format_(format),
      keys_(std::move(keys)),
      staging_(std::move(staging)) {
  if (keys_.empty() || Key::count_in(keys_) != entries_.count()) {
    throw std::invalid_argument("each entry needs one key");
  }
  if (layers_.size() != entries_.layers()) throw std::invalid_argument("a layer has no number");
}

template <typename Take>
std::optional<size_t> StoreObjects::for_each_record(const std::vector<Stretch>& stretches,
                                                    Take take) const {
  const size_t count = entries_.count();
  std::vector<Run> runs;
  for (auto [first_entry, end_entry, layer, end_layer, at] : stretches) {
    if (end_entry > count || end_layer > layers_.size()) {
      throw std::invalid_argument("there is no such record");
    }
    for (; layer < end_layer; ++layer) {
      const uint64_t bytes = entries_.bytes(layer) / count;
      for (size_t entry = first_entry; entry < end_entry; ++entry) {
        const RecordHeader header{
            kRecordMagic, layers_[layer], bytes, format_, Key::at(keys_, entry), {}, 0};
        if (bytes > UINT32_MAX || !staging_->contains(at, sizeof header + bytes)) {
          throw std::invalid_argument("a record lies outside the staging memory");
        }
        runs.clear();
        for (uint16_t segment = 0; segment < entries_.segments(layer); ++segment) {
          const uint32_t length = entries_.bytes(layer, segment) / count;
          entries_.locate({static_cast<uint16_t>(layer), segment, length, entry * length}, runs);
        }
        if (!take(header, staging_->data() + at, runs)) return entry;
        at += sizeof header + bytes;
      }
    }
  }
  return std::nullopt;
}

void StoreObjects::pack(const std::vector<Stretch>& stretches) const {
  for_each_record(stretches, [&](RecordHeader header, std::byte* record, std::span<Run> runs) {
    header.crc = crc_of(header);
    if (!runs.empty()) {
      header.crc = gather_crc32c(record + sizeof header, entries_.data(), runs, header.crc);
    }
    std::memcpy(record, &header, sizeof header);
    return true;
  });
}

std::optional<size_t> StoreObjects::unpack(const std::vector<Stretch>& stretches) const {
  const auto take = [&](RecordHeader header, const std::byte* record, std::span<Run> runs) {
    header.crc = scatter_crc32c(entries_.data(), runs, record + sizeof header, crc_of(header));
    return std::memcmp(record, &header, sizeof header) == 0;
  };
  const std::optional<size_t> wrong = for_each_record(stretches, take);
  finish_stores();
  return wrong;
}

}  // namespace kvxferd
