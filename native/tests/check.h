// Just enough of a test runner that `make test` needs no C++ library.
#pragma once

#include <stdexcept>
#include <string>
#include <utility>
#include <vector>

inline constexpr unsigned kHangSeconds = 300;

inline std::vector<std::pair<const char*, void (*)()>>& all_tests() {
  static std::vector<std::pair<const char*, void (*)()>> tests;
  return tests;
}

#define TEST(name)                                                        \
  static void name();                                                     \
  static const auto name##_entry = all_tests().emplace_back(#name, name); \
  static void name()

#define CHECK(...)                                                                           \
  do {                                                                                       \
    if (!(__VA_ARGS__)) {                                                                    \
      throw std::runtime_error(__FILE__ ":" + std::to_string(__LINE__) + ": " #__VA_ARGS__); \
    }                                                                                        \
  } while (false)
