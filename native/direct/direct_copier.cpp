#include "direct/direct_copier.h"

#include <sys/prctl.h>

#include "direct/pack_loop.h"
#include "direct/read_loop.h"

namespace kvxferd {

DirectCopier::DirectCopier(std::shared_ptr<FencedCache> cache, std::shared_ptr<DirectRing> ring,
                           std::shared_ptr<DeviceMemory> memory, std::shared_ptr<Reader> reader,
                           int64_t read_timeout_ns)
    : state_(new DirectState{std::move(cache), std::move(ring), std::move(memory),
                             std::move(reader), read_timeout_ns}) {
  static_assert(Ring::kDirectSlotsMax <= Packer::kChecksumsMax);
  try {
    start<PackLoop>("kvxferd-pack");
    start<ReadLoop>("kvxferd-read");
  } catch (...) {
    close(0);
    throw;
  }
}

template <typename Loop>
void DirectCopier::start(const char* name) {
  threads_.start(name, [cache = state_->cache, loop = std::make_shared<Loop>(state_)] {
    prctl(PR_SET_TIMERSLACK, 1000);  // polls are closer than the default 50 us
    try {
      cache->device->enter([&] {
        while (loop->step()) {
        }
      });
    } catch (const std::exception& error) {
      cache->progress->set_fault(error.what());
    }
    loop->end();
  });
}

bool DirectCopier::add_source(uint64_t id, RemoteRing ring) {
  std::unique_lock lock(state_->mutex);
  state_->sources.insert_or_assign(id, std::move(ring));
  auto succeeded = state_->trials.emplace_back(id, std::promise<bool>()).succeeded.get_future();
  lock.unlock();
  state_->ring->queue(Direction::kToDevice).doorbell.force_ring();
  // The thread answers within the timeout, unless it has ended or the library hangs.
  const auto limit = std::chrono::nanoseconds(2 * state_->read_timeout_ns);
  return succeeded.wait_for(limit) == std::future_status::ready && succeeded.get();
}

void DirectCopier::remove_source(uint64_t id) {
  std::lock_guard lock(state_->mutex);
  state_->sources.erase(id);
  state_->ring->queue(Direction::kToDevice).doorbell.ring();  // for the reader to let go of it
}

bool DirectCopier::close(int64_t timeout_ns) {
  if (threads_.inherited()) return true;
  state_->stopping = true;
  for (const Direction direction : {Direction::kToHost, Direction::kToDevice}) {
    state_->ring->queue(direction).doorbell.force_ring();
  }
  return threads_.join(timeout_ns);
}

}  // namespace kvxferd
