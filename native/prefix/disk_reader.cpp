#include "prefix/disk_reader.h"

#include <sys/syscall.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <cerrno>
#include <stdexcept>
#include <vector>

#include "base/system.h"

namespace kvxferd {
namespace {

constexpr size_t kDepth = 128;

iocb request_for(const DiskReader::Range& range, size_t index, std::span<std::byte> memory) {
  if (range.at > memory.size() || range.bytes > memory.size() - range.at) {
    throw std::invalid_argument("a range lies outside the memory");
  }
  iocb request{};
  request.aio_data = index;
  request.aio_lio_opcode = IOCB_CMD_PREAD;
  request.aio_fildes = range.fd;
  request.aio_buf = reinterpret_cast<uintptr_t>(memory.data() + range.at);
  request.aio_nbytes = range.bytes;
  request.aio_offset = range.offset;
  return request;
}

}  // namespace

DiskReader::DiskReader() {
  if (syscall(SYS_io_setup, kDepth, &context_) != 0) throw_errno("setting up asynchronous I/O");
}

DiskReader::~DiskReader() { syscall(SYS_io_destroy, context_); }

std::optional<DiskReader::Failure> DiskReader::read(std::span<const Range> ranges,
                                                    std::span<std::byte> memory) {
  std::vector<iocb> requests;
  for (const Range& range : ranges) requests.push_back(request_for(range, requests.size(), memory));
  std::vector<iocb*> queue;
  for (iocb& request : requests) queue.push_back(&request);

  std::optional<Failure> first;
  const auto fail = [&](Failure failure) { first = std::min(first.value_or(failure), failure); };
  std::array<io_event, kDepth> events;
  for (size_t next = 0, under_way = 0; under_way > 0 || (next < queue.size() && !first);) {
    if (const size_t count = std::min(queue.size() - next, kDepth - under_way); count && !first) {
      if (const long taken = syscall(SYS_io_submit, context_, count, &queue[next]); taken < 0) {
        fail({next, errno});
      } else {
        next += taken;
        under_way += taken;
      }
      continue;
    }
    const size_t least = next < queue.size() ? 1 : under_way;
    const long ended = syscall(SYS_io_getevents, context_, least, kDepth, events.data(), nullptr);
    if (ended < 0 && errno != EINTR) throw_errno("waiting for the disk");
    for (long i = 0; i < ended; ++i, --under_way) {
      const size_t index = events[i].data;
      if (const int64_t got = events[i].res; std::cmp_not_equal(got, ranges[index].bytes)) {
        fail({index, got < 0 ? static_cast<int>(-got) : ENODATA});
      }
    }
  }
  return first;
}

}  // namespace kvxferd
