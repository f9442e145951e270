// The CUDA kernel's source, on the host, against the CPU's own copies and checksum.
#include <catch2/catch.hpp>
#include <random>

#include "devices/cuda_launch.h"
#include "devices/packing.h"
#include "host_block.h"
#include "kernels/crc32c.h"

using namespace kvxferd;
using namespace kvxferd::cuda_kernel;

namespace {

using Bytes = std::vector<std::byte>;

Bytes noise(std::mt19937& random, size_t size) {
  Bytes bytes(size);
  std::minstd_rand quick(random());
  for (std::byte& byte : bytes) byte = static_cast<std::byte>(quick() >> 8);
  return bytes;
}

// Offsets in place of addresses. Returns how far they reach in the tensors.
size_t random_copies(std::mt19937& random, std::vector<Copy>& copies) {
  const size_t unit = size_t{1} << random() % 6, longest = random() % 2 ? 3 : 300;
  const size_t wanted = 1 + random() % (random() % 4 ? 3000 : 100'000);
  size_t reach = 0;
  for (size_t total = 0; total < wanted; total += copies.back().bytes * copies.back().rows) {
    const size_t bytes = unit * (1 + random() % longest),
                 rows = 1 + random() % 4 / 3 * random() % 9;
    copies.push_back({nullptr, reach, bytes, rows, bytes + unit * (1 + random() % 3)});
    reach += rows * copies.back().pitch;
  }
  std::ranges::shuffle(copies, random);
  return reach;
}

std::vector<Copy> placed(std::vector<Copy> copies, std::byte* frame, Bytes& tensors) {
  for (Copy& copy : copies) {
    copy.host = std::exchange(frame, frame + copy.bytes * copy.rows);
    copy.device += reinterpret_cast<uintptr_t>(tensors.data());
  }
  return copies;
}

// Returns the frame's checksum.
uint32_t launch(Direction direction, std::span<const Copy> copies) {
  Bytes table(copies.size() * kPieceBytes);
  Launch launch =
      launch_for(direction, copies, reinterpret_cast<uintptr_t>(copies[0].host), table.data());
  std::vector<u32> remainders(blocks_for(launch.bytes));
  launch.remainders = reinterpret_cast<uintptr_t>(remainders.data());
  const auto memory = [](uintptr_t address, size_t) { return as_pointer(address); };
  run_on_host(launch, remainders.size(), memory);
  return join_remainders(remainders.data(), launch.bytes);
}

}  // namespace

TEST_CASE("the CUDA kernel moves and sums any copies as the CPU does") {
  std::mt19937 random(17);
  const auto cpu = open_cpu();
  for (int round = 0; round < 80; ++round) {
    std::vector<Copy> copies;
    Bytes tensors = noise(random, random_copies(random, copies)), cpu_tensors = tensors;
    const size_t skip = round % 3 ? 0 : random() % 16, size = bytes_of(copies);
    Bytes frame = noise(random, skip + size), cpu_frame = frame;
    const Direction direction = round % 2 ? Direction::kToHost : Direction::kToDevice;
    const uint32_t checksum = launch(direction, placed(copies, &frame[skip], tensors));
    cpu->copy(0, direction, placed(copies, &cpu_frame[skip], cpu_tensors));
    REQUIRE((frame == cpu_frame && tensors == cpu_tensors));
    REQUIRE(checksum == crc32c(&frame[skip], size));
  }
}

TEST_CASE("the parts of some copies keep their limits and are the same bytes") {
  std::mt19937 random(18);
  const auto addresses = [](std::span<const Copy> copies, std::vector<uintptr_t>& out) {
    for (const Copy& copy : copies) {
      for (size_t at = 0; at < copy.bytes * copy.rows; ++at) {
        out.push_back(copy.device + at / copy.bytes * copy.pitch + at % copy.bytes);
        out.push_back(reinterpret_cast<uintptr_t>(copy.host + at));
      }
    }
  };
  for (int round = 0; round < 40; ++round) {
    std::vector<Copy> copies;
    Bytes tensors(random_copies(random, copies)), frame(bytes_of(copies));
    copies = placed(copies, frame.data(), tensors);
    const size_t bytes_max = 50 + random() % 4000, copies_max = 1 + random() % 50;
    std::vector<uintptr_t> found, expected;
    in_parts(copies, bytes_max, copies_max, [&](std::span<const Copy> part, size_t offset) {
      REQUIRE((!part.empty() && part.size() <= copies_max && bytes_of(part) <= bytes_max));
      REQUIRE(2 * offset == found.size());
      addresses(part, found);
    });
    addresses(copies, expected);
    REQUIRE((found == expected));
  }
}
