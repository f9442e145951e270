#include <unistd.h>

#include <cstdio>

#include "check.h"

// With an argument, runs only the tests whose names start with it.
int main(int argc, char** argv) {
  int passed = 0, failed = 0;
  for (const auto& [name, test] : all_tests()) {
    if (argc > 1 && !std::string(name).starts_with(argv[1])) continue;
    alarm(kHangSeconds);  // a hang is a failure too
    try {
      test();
      ++passed;
    } catch (const std::exception& error) {
      std::printf("FAILED %s: %s\n", name, error.what());
      ++failed;
    }
  }
  std::printf("native: %d passed, %d failed\n", passed, failed);
  return failed > 0 || passed == 0;
}
