#include <algorithm>
#include <catch2/catch.hpp>
#include <random>

#include "dataplane/coverage.h"
#include "kernels/copy.h"
#include "kernels/crc32c.h"

using namespace kvxferd;

namespace {

std::vector<std::byte> noise(size_t bytes, std::mt19937& random) {
  std::vector<std::byte> data(bytes);
  for (auto& byte : data) byte = static_cast<std::byte>(random());
  return data;
}

uint32_t crc_bit_by_bit(const std::byte* data, size_t bytes) {
  uint32_t state = ~0u;
  for (size_t i = 0; i < bytes; ++i) {
    state ^= std::to_integer<uint32_t>(data[i]);
    for (int bit = 0; bit < 8; ++bit) state = state >> 1 ^ (state & 1 ? 0x82F63B78 : 0);
  }
  return ~state;
}

// Runs of random lengths and repeats that cover `bytes`, with random gaps between them.
std::vector<Run> random_runs(uint64_t bytes, std::mt19937& random) {
  std::vector<Run> runs;
  for (uint64_t at = 0; bytes > 0; bytes -= runs.back().all_bytes()) {
    const uint32_t length = std::min<uint64_t>(bytes, 1 + random() % (random() % 4 ? 100 : 5000));
    const uint32_t repeats = random() % 2 * (random() % std::min<uint64_t>(bytes / length, 20));
    const uint32_t gap = random() % (length + 1);
    runs.push_back({at + gap, length, repeats, length + gap});
    at += gap + runs.back().reach();
  }
  std::ranges::shuffle(runs, random);
  return runs;
}

std::vector<uint64_t> offsets_of(const std::vector<Run>& runs) {
  std::vector<uint64_t> offsets;
  for (const Run& run : runs) {
    for (uint64_t i = 0; i < run.all_bytes(); ++i) {
      offsets.push_back(run.offset + i / run.bytes * run.stride + i % run.bytes);
    }
  }
  return offsets;
}

}  // namespace

// The tests below take whichever kernels there are, and would pass on the portable ones alone.
#if defined(__x86_64__) || defined(__aarch64__)
TEST_CASE("a server processor gets more than the portable kernels") {
  REQUIRE(crc_kernels().size() > 1);
  REQUIRE(store_kernels().size() > 1);
}
#endif

TEST_CASE("every crc kernel equals the definition at any length alignment and split") {
  REQUIRE(crc32c("123456789", 9) == 0xE3069283);
  std::mt19937 random(1);
  for (int round = 0; round < 400; ++round) {
    const size_t skip = 1 + random() % 64;
    const size_t bytes = round < 20 ? 4096 * (round / 5) + round % 5 : random() % 20000;
    const auto data = noise(skip + bytes, random);
    const std::byte* start = data.data() + skip;
    const uint32_t expected = crc_bit_by_bit(start, bytes);
    const size_t split = random() % (bytes + 1);
    for (const CrcKernel& kernel : crc_kernels()) {
      REQUIRE(kernel.extend(0, start, bytes) == expected);
      std::vector<std::byte> copy(bytes + 1);
      const uint32_t head = kernel.copy(0, copy.data(), start, split, start);
      REQUIRE(kernel.copy(head, copy.data() + split, start + split, bytes - split, start) ==
              expected);
      REQUIRE(std::equal(start, start + bytes, copy.begin()));
      REQUIRE(copy.back() == std::byte{0});
      REQUIRE(kernel.extend(kernel.extend(0, start, split), start + split, bytes - split) ==
              expected);
    }
  }
}

TEST_CASE("gather and every scatter kernel equal a copy byte by byte") {
  std::mt19937 random(2);
  for (int round = 0; round < 200; ++round) {
    const size_t bytes = 1 + random() % 12000;
    const auto source = noise(2 * bytes, random), before = noise(2 * bytes, random);
    const auto from = random_runs(bytes, random), to = random_runs(bytes, random);
    std::vector<std::byte> stream, expected = before, gathered(bytes);
    for (const uint64_t offset : offsets_of(from)) stream.push_back(source[offset]);
    auto next = stream.begin();
    for (const uint64_t offset : offsets_of(to)) expected[offset] = *next++;
    gather(gathered.data(), source.data(), from);
    REQUIRE(gathered == stream);
    gathered.assign(bytes, {});
    REQUIRE(gather_crc32c(gathered.data(), source.data(), from, 7) ==
            crc32c(stream.data(), bytes, 7));
    REQUIRE(gathered == stream);
    for (const StoreKernel& kernel : store_kernels()) {
      auto target = before;
      Source reader(source.data(), from);
      const size_t split = random() % to.size();
      scatter(target.data(), std::span(to).first(split), reader, kernel);
      scatter(target.data(), std::span(to).subspan(split), reader, kernel);
      REQUIRE(target == expected);
      REQUIRE(reader.empty());
    }
  }
}

TEST_CASE("coverage takes a range exactly when none of it has come") {
  std::mt19937 random(3);
  for (int round = 0; round < 300; ++round) {
    Coverage coverage;
    std::vector<int> seen(64);
    for (int i = 0; i < 200; ++i) {
      const size_t begin = random() % 60, end = begin + 1 + random() % 4;
      const bool fresh = std::count(&seen[begin], &seen[end], 1) == 0;
      REQUIRE(coverage.add(begin, end) == fresh);
      if (fresh) std::fill(&seen[begin], &seen[end], 1);
    }
  }
}
