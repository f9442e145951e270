// Seeded fuzzing. Each round has a seed of its own, so a failure can be replayed by itself.
#pragma once

#include <algorithm>
#include <catch2/catch.hpp>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <random>

#include "hang.h"

#ifdef __SANITIZE_ADDRESS__
#include <sanitizer/common_interface_defs.h>
#endif

class Dice {
 public:
  explicit Dice(uint64_t seed) : random_(seed) {}

  uint64_t any() { return random_(); }
  uint64_t below(uint64_t end) { return any() % end; }
  bool one_in(uint64_t count) { return below(count) == 0; }
  auto& pick(auto& list) { return list[below(std::size(list))]; }
  void shuffle(auto& list) { std::ranges::shuffle(list, random_); }

  // Mostly what breaks a bounds check: a neighbour, a power of two, or a sum that wraps.
  uint64_t instead_of(uint64_t value) {
    const uint64_t power = uint64_t{1} << below(64);
    const uint64_t choices[] = {0,         below(16), value + 1,   value - 1,     power,
                                power - 1, -value,    ~below(600), value ^ power, any()};
    return pick(choices);
  }
  void mutate(auto& field) { field = instead_of(field); }

 private:
  std::mt19937_64 random_;
};

inline uint64_t fuzz_setting(const char* name, uint64_t otherwise) {
  const char* const text = std::getenv(name);
  return text ? std::strtoull(text, nullptr, 10) : otherwise;
}

inline uint64_t fuzz_seed;

// KVXFERD_FUZZ_SCALE multiplies the rounds, and KVXFERD_FUZZ_SEED is the first one's seed.
void fuzz(uint64_t rounds, auto round) {
#ifdef __SANITIZE_ADDRESS__
  __sanitizer_set_death_callback(
      [] { std::fprintf(stderr, "the latest fuzz seed was %lu\n", fuzz_seed); });
#endif
  const uint64_t first = fuzz_setting("KVXFERD_FUZZ_SEED", 0);
  const uint64_t end = first + rounds * fuzz_setting("KVXFERD_FUZZ_SCALE", 1);
  for (fuzz_seed = first; fuzz_seed < end; ++fuzz_seed) {
    restart_hang_alarm();
    CAPTURE(fuzz_seed);
    Dice dice(fuzz_seed);
    round(dice);
  }
}
