#include <algorithm>
#include <catch2/catch.hpp>
#include <numeric>
#include <random>
#include <utility>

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

TEST_CASE("copies reach the bytes that a walk over every element does") {
  std::mt19937 random(3);
  for (int round = 0; round < 3000; ++round) {
    std::vector<Tensor> all;
    std::vector<uintptr_t> expected;
    for (int i = 0; i < 2; ++i) {
      all.push_back(random_tensor(random, expected.size()));
      append_addresses(all.back(), 0, all.back().address, expected);
    }
    // Half of the time in whole rows of the first tensor, as a head's tokens are.
    const uint32_t unit = round % 2 ? all[0].item_bytes * all[0].axes[3].size : 1;
    const uint32_t units = expected.size() / unit, from = random() % units;
    const uint32_t length = 1 + random() % (round % 3 ? 1 : units - from);
    const uint32_t stride = length + random() % 4;
    const uint32_t repeats = random() % (1 + (units - from - length) / stride);
    const Run run{from * unit, length * unit, repeats, stride * unit};
    std::vector<uintptr_t> wanted;
    for (uint64_t i = 0; i < run.all_bytes(); ++i) {
      wanted.push_back(expected[run.offset + i / run.bytes * run.stride + i % run.bytes]);
    }
    std::vector<std::byte> host(run.all_bytes());
    std::vector<Copy> copies;
    Tensors(all).locate(run, host.data(), copies);
    std::vector<uintptr_t> found;
    for (const Copy& copy : copies) {
      REQUIRE(copy.host == host.data() + found.size());
      REQUIRE((copy.rows == 1 || copy.pitch > copy.bytes));
      for (size_t at = 0; at < copy.rows * copy.bytes; ++at) {
        found.push_back(copy.device + at / copy.bytes * copy.pitch + at % copy.bytes);
      }
    }
    REQUIRE(found == wanted);
  }
}

TEST_CASE("one head of a block's tokens is one copy also in a view") {
  for (const int64_t pitch : {256, 512}) {
    const Tensors tensors(
        {{0, kBase, 2, {{4, 128 * pitch}, {16, 8 * pitch}, {8, pitch}, {128, 2}}}});
    std::vector<std::byte> host(4096);
    std::vector<Copy> copies;
    tensors.locate({3 * 256, 256, 15, 2048}, host.data(), copies);
    REQUIRE(copies.size() == 1);
    REQUIRE(copies[0].rows == 16);
    REQUIRE(std::cmp_equal(copies[0].pitch, 8 * pitch));
  }
}

TEST_CASE("contiguous blocks are one copy and a run outside the tensors is refused") {
  const Tensors tensors({{0, kBase, 2, {{8, 512}, {16, 32}, {1, 7}, {16, 2}}}});
  std::vector<std::byte> host(4097);
  std::vector<Copy> copies;
  tensors.locate({0, 4096}, host.data(), copies);
  REQUIRE(copies.size() == 1);
  REQUIRE(copies[0].bytes == 4096);
  REQUIRE_THROWS_AS(tensors.locate({0, 4097}, host.data(), copies), std::out_of_range);
}
