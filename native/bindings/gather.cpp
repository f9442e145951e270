// ops.gather_kv in host memory, by the device copier's means: Tensors::locate and Device::copy.
#include <algorithm>
#include <future>

#include "bindings/records.h"

namespace kvxferd {
namespace {

// These two bound the list of copies, which at some strides has an entry for each element.
constexpr uint64_t kRunBytesMax = 64 << 10;
constexpr size_t kCopiesMax = 256;
// Less is copied sooner than a thread starts.
constexpr uint64_t kThreadBytesMin = 1 << 20;

std::vector<Run> runs_of(const Tensor& cache, const std::vector<uint64_t>& blocks,
                         const std::vector<uint64_t>& lengths) {
  const uint64_t token_bytes = cache.axes.at(2).size * cache.axes.at(3).size * cache.item_bytes;
  const uint64_t block_bytes = cache.axes.at(1).size * token_bytes;
  std::vector<Run> runs;
  size_t next = 0;
  for (const uint64_t length : lengths) {
    for (uint64_t left = length * token_bytes; left > 0;) {
      const uint64_t start = blocks.at(next++) * block_bytes, bytes = std::min(left, block_bytes);
      for (uint64_t at = 0; at < bytes; at += kRunBytesMax) {
        runs.push_back(Run{start + at, static_cast<uint32_t>(std::min(bytes - at, kRunBytesMax))});
      }
      left -= bytes;
    }
  }
  return runs;
}

uint64_t bytes_of(std::span<const Run> runs) {
  uint64_t bytes = 0;
  for (const Run& run : runs) bytes += run.bytes;
  return bytes;
}

void copy_runs(const Tensors& cache, std::span<const Run> runs, std::byte* out) {
  const std::shared_ptr<Device> cpu = open_cpu();
  std::vector<Copy> copies;
  for (const Run& run : runs) {
    cache.locate(run, out, copies);
    out += run.bytes;
    if (copies.size() >= kCopiesMax || &run == &runs.back()) {
      cpu->copy(Stream{}, Direction::kToHost, copies);
      copies.clear();
    }
  }
}

// `axes` are a paged cache's four. `blocks` are those that the sequences use, one after another.
void gather_blocks(uintptr_t address, uint64_t item_bytes, const std::vector<Axis>& axes,
                   const std::vector<uint64_t>& blocks, const std::vector<uint64_t>& lengths,
                   uintptr_t out_address, uint64_t threads_max) {
  const Tensor tensor{0, address, item_bytes, axes};
  const Tensors cache({tensor});
  const std::vector<Run> runs = runs_of(tensor, blocks, lengths);
  auto* out = reinterpret_cast<std::byte*>(out_address);
  std::span<const Run> rest = runs;
  std::vector<std::future<void>> others;
  for (auto threads = std::min(bytes_of(runs) / kThreadBytesMin, threads_max); threads > 1;
       --threads) {
    const auto share = rest.first(rest.size() / threads);
    others.push_back(std::async(std::launch::async, copy_runs, std::cref(cache), share, out));
    out += bytes_of(share);
    rest = rest.subspan(share.size());
  }
  copy_runs(cache, rest, out);
  for (auto& other : others) other.get();
}

}  // namespace

void bind_gather(py::module_& m) {
  m.def("gather_blocks", &gather_blocks, "address"_a, "item_bytes"_a, "axes"_a, "blocks"_a,
        "lengths"_a, "out_address"_a, "threads_max"_a, WithoutGil());
}

}  // namespace kvxferd
