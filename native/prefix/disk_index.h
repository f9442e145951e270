// Where each block lies in the disk tier's files. docs/disk-pool.md has their format.
//
// As with the host's index, a call's work grows only with the keys or rows that it is given, and
// only the event loop's thread calls it.
#pragma once

#include <optional>
#include <unordered_map>

#include "prefix/key_map.h"

namespace kvxferd {

// One row of a list of keys. Blocks that were written together form a batch.
struct KeyRow {
  Key key;
  uint32_t first_page, end_page;  // of its batch
  uint16_t batch_blocks, position;
  uint32_t crc;  // of its format's digest, and of all before it
};

static_assert(sizeof(KeyRow) == 32);

// Blocks that follow one another in a batch.
struct BatchRun {
  uint32_t file;
  uint32_t first_page;
  uint32_t first_row;  // of the batch
  uint32_t batch_blocks;
  uint32_t position;
  uint32_t blocks;
};

// Files go by numbers from 1 on. Each holds objects of one format, which a digest names.
class DiskIndex {
 public:
  // The rows of one batch.
  static std::string rows(Key format, std::string_view keys, uint32_t first_page,
                          uint32_t end_page);

  // Appends rows to those of a file that has so many pages. A key that it knows keeps its place.
  // Returns how many rows were damaged, or lay beyond the file's end.
  size_t add(uint32_t file, Key format, std::string_view rows, uint64_t pages);
  // Forgets the blocks in these rows, and returns their keys.
  std::string forget(uint32_t file, size_t first_row, size_t end_row);
  // Once all its rows are forgotten.
  void close(uint32_t file) { files_.erase(file); }

  // 1 or 0 for each key, and the files that they are in, in order.
  std::pair<std::string, std::vector<uint32_t>> find(Key format, std::string_view keys) const;
  // Nothing if a key is missing.
  std::optional<std::vector<BatchRun>> locate(Key format, std::string_view keys) const;

  size_t blocks() const { return places_.size(); }
  size_t rows_of(uint32_t file) const;

 private:
  struct Place {
    explicit operator bool() const { return file != 0; }

    uint32_t file, row, first_page;
    uint16_t batch_blocks, position;
  };
  struct File {
    Key format;
    std::vector<Key> keys;  // by row
  };

  KeyMap<Place> places_;  // by key and format
  std::unordered_map<uint32_t, File> files_;
};

}  // namespace kvxferd
