#include "devices/driver.h"

#include <algorithm>
#include <utility>

#include "devices/resources.h"

namespace kvxferd {
namespace {

// Batches are bounded by what ACL takes in one call.
constexpr size_t kBatchRunsMax = 4096;

}  // namespace

// A refusal is noted only once the slower way has worked. Otherwise the copy itself was at fault.
void Driver::copy_plainly(Stream stream, Direction direction, std::span<const Copy> copies) {
  Runs runs;
  std::optional<Lack> lack;
  for (const Copy& copy : copies) {
    if (copy.bytes == 0) continue;
    if (copy.rows > 1 && try_pitched(stream, direction, copy, lack)) continue;
    for (size_t row = 0; row < copy.rows; ++row) {
      void* const host = copy.host + row * copy.bytes;
      void* const device = reinterpret_cast<void*>(copy.device + row * copy.pitch);
      runs.targets.push_back(direction == Direction::kToHost ? host : device);
      runs.sources.push_back(direction == Direction::kToHost ? device : host);
      runs.sizes.push_back(copy.bytes);
      if (runs.sizes.size() == kBatchRunsMax) submit(stream, direction, std::exchange(runs, {}));
    }
  }
  submit(stream, direction, std::move(runs));
  if (lack) note("pitched_copies", *lack);
}

void Driver::submit(Stream stream, Direction direction, Runs runs) {
  std::optional<Lack> lack;
  if (runs.sizes.size() > 1 && try_batch(stream, direction, runs, lack)) return;
  for (size_t i = 0; i < runs.sizes.size(); ++i) {
    copy(stream, direction, runs.targets[i], runs.sources[i], runs.sizes[i]);
  }
  if (lack) note("batch_copies", *lack);
}

void Driver::synchronize(Stream stream) {
  const OwnedEvent end(*this);
  record(end.get(), stream);
  wait(end.get());
}

void Driver::note(const char* feature, const Lack& lack) {
  const std::lock_guard lock(fallbacks_mutex_);
  const auto is_same = [&](const Fallback& old) {
    return old.feature == feature && old.fix == lack.fix;
  };
  if (std::ranges::none_of(fallbacks_, is_same)) {
    fallbacks_.push_back({feature, lack.cause, lack.fix});
  }
}

std::vector<Fallback> Driver::fallbacks() const {
  const std::lock_guard lock(fallbacks_mutex_);
  return fallbacks_;
}

}  // namespace kvxferd
