// Reads many ranges of files at once, with Linux's asynchronous I/O.
//
// A layer of a prompt lies in as many ranges as the prompt has batches. Read one after another,
// each would wait for everything else in the disk's queue.
#pragma once

#include <linux/aio_abi.h>

#include <cstddef>
#include <cstdint>
#include <optional>
#include <span>
#include <utility>

namespace kvxferd {

// For one thread at a time. Destroying it takes the kernel some milliseconds.
class DiskReader {
 public:
  struct Range {
    int fd;
    uint64_t offset, bytes;
    uint64_t at;  // in the memory
  };
  using Failure = std::pair<size_t, int>;  // a range, and its errno: ENODATA past the file's end

  DiskReader();
  DiskReader(const DiskReader&) = delete;
  ~DiskReader();

  // Returns the first range that failed. Whatever it returns, no read is under way any more.
  std::optional<Failure> read(std::span<const Range> ranges, std::span<std::byte> memory);

 private:
  aio_context_t context_ = 0;
};

}  // namespace kvxferd
