// Shared memory: mapping it, choosing its pages, and unmapping it.
#pragma once

#include <cstddef>
#include <cstdint>

namespace kvxferd {

// Makes this thread, and what it starts from now on, take new memory from that NUMA node if it can.
void prefer_node(uint32_t node);

// From now on, a thread of its own unmaps large mappings, for as long as the process lasts.
// Unmapping takes about 0.1 s for each GiB. Otherwise the thread that drops the last owner does it,
// and in the daemon that is the event loop or a thread that moves KV.
void start_unmapper();

enum class Access { kRead, kWrite };

// A shared mapping of a whole memfd. The file must be sealed against shrinking: otherwise its
// owner could make this process die of SIGBUS.
class Mapping {
 public:
  Mapping(int fd, Access access);
  Mapping(const Mapping&) = delete;
  ~Mapping();

  std::byte* data() const { return data_; }
  size_t size() const { return size_; }
  bool contains(uint64_t offset, uint64_t bytes) const {
    return offset <= size_ && bytes <= size_ - offset;
  }

  // Backs a new file with huge pages, as far as the system has them. Needs Linux 6.1.
  void prefer_huge_pages() const;
  // The same as the function, for the pages that a new file has yet to get.
  void prefer_node(uint32_t node) const;
  // Fills in page tables ahead of use. Does nothing before Linux 5.14.
  void populate(size_t offset, size_t bytes) const;

 private:
  std::byte* data_;
  size_t size_;
};

}  // namespace kvxferd
