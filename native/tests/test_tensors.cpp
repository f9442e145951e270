#include <algorithm>
#include <numeric>
#include <random>

#include "check.h"
#include "engine/tensors.h"

using namespace kvxferd;

namespace {

constexpr uintptr_t kBase = 1 << 24;

// Axes in any order in memory, with gaps, and sometimes backwards.
Tensor random_tensor(std::mt19937& random, uint64_t offset) {
  Tensor tensor{offset, kBase + random() % 64, uint64_t{1} << random() % 3, std::vector<Axis>(4)};
  std::vector<int> order = {3, 2, 1, 0};
  if (random() % 2) std::ranges::shuffle(order, random);
  int64_t reach = tensor.item_bytes;
  for (const int axis : order) {
    const int64_t stride = reach + (random() % 3 == 0 ? random() % 9 : 0);
    tensor.axes[axis] = {1 + random() % 4, random() % 8 == 0 ? -stride : stride};
    reach = stride * tensor.axes[axis].size;
  }
  return tensor;
}

void append_addresses(const Tensor& tensor, size_t axis, uintptr_t at,
                      std::vector<uintptr_t>& out) {
  const bool inside = axis == tensor.axes.size();
  for (uint64_t i = 0; i < (inside ? tensor.item_bytes : tensor.axes[axis].size); ++i) {
    if (inside) {
      out.push_back(at + i);
    } else {
      append_addresses(tensor, axis + 1, at + i * tensor.axes[axis].stride_bytes, out);
    }
  }
}

}  // namespace

TEST(copies_reach_the_bytes_that_a_walk_over_every_element_does) {
  std::mt19937 random(3);
  for (int round = 0; round < 3000; ++round) {
    std::vector<Tensor> all;
    std::vector<uintptr_t> expected;
    for (int i = 0; i < 2; ++i) {
      all.push_back(random_tensor(random, expected.size()));
      append_addresses(all.back(), 0, all.back().address, expected);
    }
    const uint64_t from = random() % expected.size(),
                   bytes = 1 + random() % (expected.size() - from);
    std::vector<std::byte> host(bytes);
    std::vector<Copy> copies;
    Tensors(all).locate({from, bytes}, host.data(), copies);
    std::vector<uintptr_t> found;
    for (const Copy& copy : copies) {
      CHECK(copy.host == host.data() + found.size() && (copy.rows == 1 || copy.pitch > copy.bytes));
      for (size_t at = 0; at < copy.rows * copy.bytes; ++at) {
        found.push_back(copy.device + at / copy.bytes * copy.pitch + at % copy.bytes);
      }
    }
    CHECK(std::ranges::equal(found, std::span(expected).subspan(from, bytes)));
  }
}

TEST(contiguous_blocks_are_one_copy_and_a_run_outside_the_tensors_is_refused) {
  const Tensors tensors({{0, kBase, 2, {{8, 512}, {16, 32}, {1, 7}, {16, 2}}}});
  std::vector<std::byte> host(4097);
  std::vector<Copy> copies;
  tensors.locate({0, 4096}, host.data(), copies);
  CHECK(copies.size() == 1 && copies[0].bytes == 4096);
  bool refused = false;
  try {
    tensors.locate({0, 4097}, host.data(), copies);
  } catch (const std::out_of_range&) {
    refused = true;
  }
  CHECK(refused);
}
