#include "prefix/disk_index.h"

#include "kernels/crc32c.h"

namespace kvxferd {
namespace {

uint32_t crc_of(const KeyRow& row, Key format) {
  return crc32c(&row, offsetof(KeyRow, crc), crc32c(&format, sizeof format));
}

}  // namespace

std::string DiskIndex::rows(Key format, std::string_view keys, uint32_t first_page,
                            uint32_t end_page) {
  if (Key::count_in(keys) > UINT16_MAX) throw std::invalid_argument("a batch is too long");
  const uint16_t count = Key::count_in(keys);
  std::string packed;
  for (uint16_t position = 0; position < count; ++position) {
    KeyRow row{Key::at(keys, position), first_page, end_page, count, position, 0};
    row.crc = crc_of(row, format);
    packed.append(reinterpret_cast<const char*>(&row), sizeof row);
  }
  return packed;
}

size_t DiskIndex::add(uint32_t file, Key format, std::string_view rows, uint64_t pages) {
  static constexpr char kErased[sizeof(KeyRow)] = {};
  std::vector<Key>& keys = files_.try_emplace(file, File{format, {}}).first->second.keys;
  size_t damaged = 0;
  for (; rows.size() >= sizeof(KeyRow); rows.remove_prefix(sizeof(KeyRow))) {
    KeyRow row;
    std::memcpy(&row, rows.data(), sizeof row);
    const uint32_t number = keys.size();
    keys.push_back(row.key);
    if (std::memcmp(&row, kErased, sizeof row) == 0) continue;
    const bool in_its_batch = row.position < row.batch_blocks && row.position <= number;
    if (row.crc != crc_of(row, format) || row.end_page > pages || !in_its_batch) {
      ++damaged;
      continue;
    }
    places_.insert(row.key ^ format,
                   {file, number, row.first_page, row.batch_blocks, row.position});
  }
  return damaged + !rows.empty();
}

std::string DiskIndex::forget(uint32_t file, size_t first_row, size_t end_row) {
  std::string forgotten;
  for (size_t row = first_row, end = std::min(end_row, rows_of(file)); row < end; ++row) {
    const auto& [format, keys] = files_.at(file);
    const Place* place = places_.find(keys[row] ^ format);
    if (!place || place->file != file || place->row != row) continue;
    places_.erase(keys[row] ^ format);
    keys[row].append_to(forgotten);
  }
  return forgotten;
}

size_t DiskIndex::rows_of(uint32_t file) const {
  const auto found = files_.find(file);
  return found == files_.end() ? 0 : found->second.keys.size();
}

std::pair<std::string, std::vector<uint32_t>> DiskIndex::find(Key format,
                                                              std::string_view keys) const {
  std::string found(Key::count_in(keys), 0);
  std::vector<uint32_t> files;
  for (size_t i = 0; i < found.size(); ++i) {
    const Place* place = places_.find(Key::at(keys, i) ^ format);
    found[i] = place != nullptr;
    if (place && (files.empty() || files.back() != place->file)) files.push_back(place->file);
  }
  return {found, files};
}

std::optional<std::vector<BatchRun>> DiskIndex::locate(Key format, std::string_view keys) const {
  std::vector<BatchRun> runs;
  for (size_t i = 0, count = Key::count_in(keys); i < count; ++i) {
    const Place* place = places_.find(Key::at(keys, i) ^ format);
    if (!place) return std::nullopt;
    const auto [file, row, first_page, batch_blocks, position] = *place;
    BatchRun* const last = runs.empty() ? nullptr : &runs.back();
    if (last && last->file == file && last->first_page == first_page &&
        last->batch_blocks == batch_blocks && last->position + last->blocks == position) {
      ++last->blocks;
    } else {
      runs.push_back({file, first_page, row - position, batch_blocks, position, 1});
    }
  }
  return runs;
}

}  // namespace kvxferd
