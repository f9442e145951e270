// Catch2's runner. `native_tests --help` lists its options; `native_tests '[fuzz]'` selects by tag.
#define CATCH_CONFIG_MAIN
#define CATCH_CONFIG_NO_POSIX_SIGNALS  // the sanitizers report a crash better
#include <catch2/catch.hpp>

#include "hang.h"

struct HangAlarm : Catch::TestEventListenerBase {
  using TestEventListenerBase::TestEventListenerBase;
  void testCaseStarting(const Catch::TestCaseInfo&) override { restart_hang_alarm(); }
};
CATCH_REGISTER_LISTENER(HangAlarm)
