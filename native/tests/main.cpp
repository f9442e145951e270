#include <unistd.h>

#include <cstdio>

#include "check.h"

int main() {
  alarm(300);  // a hang is a failure too
  int passed = 0, failed = 0;
  for (const auto& [name, test] : all_tests()) {
    try {
      test();
      ++passed;
    } catch (const std::exception& error) {
      std::printf("FAILED %s: %s\n", name, error.what());
      ++failed;
    }
  }
  std::printf("native: %d passed, %d failed\n", passed, failed);
  return failed > 0;
}
