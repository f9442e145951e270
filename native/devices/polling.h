// Waits for something that can only be asked about.
#pragma once

#include <algorithm>
#include <chrono>
#include <thread>

namespace kvxferd {

// Returns whether it came true in time. The pauses grow with the time waited, so a short wait ends
// promptly and a long one costs little.
template <typename Condition>
bool poll_until(Condition condition, double seconds, double pause_seconds_max) {
  using Seconds = std::chrono::duration<double>;
  const auto start = std::chrono::steady_clock::now();
  while (!condition()) {
    const double waited = Seconds(std::chrono::steady_clock::now() - start).count();
    if (!(waited < seconds)) return false;
    std::this_thread::sleep_for(Seconds(std::clamp(waited / 32, 10e-6, pause_seconds_max)));
  }
  return true;
}

}  // namespace kvxferd
