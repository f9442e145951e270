#include "engine/device_copier.h"

#include <array>
#include <deque>
#include <mutex>

namespace kvxferd {
namespace {

// One batch runs while the next is queued behind it, so the device's copy engine never idles.
// Each has its own stream, so that one is packed while the other crosses the bus.
constexpr size_t kBatchesMax = 2;
constexpr int64_t kSleepNs = 60'000'000'000;

// A ring that the device can copy to and from.
struct Pinned {
  Pinned(std::shared_ptr<Device> device, std::shared_ptr<Ring> ring, uint32_t id)
      : device(std::move(device)), ring(std::move(ring)), id(id) {
    this->device->pin(memory());
  }
  Pinned(const Pinned&) = delete;
  ~Pinned() { device->unpin(memory()); }
  std::span<std::byte> memory() const { return {ring->mapping().data(), ring->mapping().size()}; }

  const std::shared_ptr<Device> device;
  const std::shared_ptr<Ring> ring;
  const uint32_t id;  // 0 for the rank's own
};

}  // namespace

struct DeviceCopier::Shared {
  std::shared_ptr<Pinned> current_staging() {
    std::lock_guard lock(staging_mutex);
    return staging;
  }

  const Pinned own;
  const std::shared_ptr<FencedCache> cache;
  std::mutex staging_mutex = {};
  std::shared_ptr<Pinned> staging = {};  // the DP group's shared staging
  std::atomic<bool> stopping = false;
};

class DeviceCopier::CopyLoop {
 public:
  CopyLoop(std::shared_ptr<Shared> shared, Direction direction)
      : shared_(std::move(shared)),
        cache_(*shared_->cache),
        device_(*shared_->own.device),
        ring_(*shared_->own.ring),
        direction_(direction),
        queue_(ring_.queue(direction)),
        // A CPU copies during the call, so a batch would only delay its first command's end.
        commands_max_(device_.synchronous() ? 1 : std::max(ring_.slots() / 12, 1u)),
        batches_max_(device_.synchronous() ? 1 : kBatchesMax) {}

  void run() {
    try {
      while (step()) {
      }
    } catch (const std::exception& error) {
      cache_.progress->set_fault(error.what());
      abandon();
    }
    queue_.retired.store(1);
  }

 private:
  struct OwnedStream {
    explicit OwnedStream(Device& device) : device(device), handle(device.create_stream()) {}
    OwnedStream(const OwnedStream&) = delete;
    ~OwnedStream() { device.destroy_stream(handle); }

    Device& device;
    const Stream handle;
  };

  struct Batch {
    uint32_t taken = 0;
    std::shared_ptr<Pinned> staging;
    std::vector<CopyCommand*> commands;
    std::vector<Lease> written;
    std::unique_ptr<DeviceEvent> end;
  };

  bool step() {
    const uint32_t seen = queue_.doorbell.rings();
    const bool stopping = shared_->stopping;
    if (!stopping && taken_ != queue_.posted.load() && batches_.size() < batches_max_) {
      submit();
    } else if (!batches_.empty()) {
      finish();
    } else if (stopping) {
      return false;
    } else {
      queue_.doorbell.wait(seen, kSleepNs);
    }
    return true;
  }

  void submit() {
    Batch& batch = batches_.emplace_back();
    const int64_t now = now_ns();
    copies_.clear();
    const uint32_t posted = queue_.posted.load();
    batch.staging = shared_->current_staging();  // so it is no older than these commands
    for (; taken_ != posted && batch.taken < commands_max_; ++taken_, ++batch.taken) {
      const uint32_t name = queue_.slots[taken_ % Ring::kSlotsMax].load();
      const uint32_t id = name >> Ring::kStagingIdShift,
                     slot = name - (id << Ring::kStagingIdShift);
      if (id == 0) {
        if (slot >= ring_.slots()) throw std::out_of_range("the daemon named no slot of the ring");
        add_command(batch, ring_, slot, now);
      } else if (batch.staging && id == batch.staging->id) {  // or else its daemon is gone
        if (direction_ != Direction::kToHost || slot >= batch.staging->ring->all_slots()) {
          throw std::out_of_range("the daemon named no slot of the shared staging");
        }
        add_command(batch, *batch.staging->ring, slot, now);
      }
    }
    const Stream stream = streams_[submitted_++ % kBatchesMax].handle;
    if (!copies_.empty()) device_.copy(stream, direction_, copies_);
    batch.end = device_.record(stream);
    if (!batch.end) throw std::runtime_error("the device copier's own stream is being captured");
  }

  void add_command(Batch& batch, const Ring& ring, uint32_t slot, int64_t now) {
    CopyCommand& command = ring.command(direction_, slot);
    command.started_ns = now;
    batch.commands.push_back(&command);
    const Lease lease = command.lease();
    if (direction_ == Direction::kToDevice) {
      cache_.begin_write(lease);
      batch.written.push_back(lease);
    }
    if (cache_.holds(lease))
      cache_.locate(command, ring.slot(direction_, slot), ring.slot_bytes(), copies_);
  }

  void finish() {
    const Batch& batch = batches_.front();
    batch.end->wait();
    const int64_t now = now_ns();
    for (CopyCommand* command : batch.commands) command->finished_ns = now;
    let_go(batch);
    queue_.done.fetch_add(batch.taken);
    batches_.pop_front();
    cache_.progress->wake();
  }

  // No command counts as done from here on. A device that cannot even be waited for copies no more.
  void abandon() {
    for (const OwnedStream& stream : streams_) {
      try {
        if (const auto end = device_.record(stream.handle)) end->wait();
      } catch (const std::exception&) {
      }
    }
    for (const Batch& batch : batches_) let_go(batch);
    batches_.clear();
  }

  void let_go(const Batch& batch) {
    for (const Lease& lease : batch.written) cache_.end_write(lease);
  }

  const std::shared_ptr<Shared> shared_;
  FencedCache& cache_;
  Device& device_;
  const Ring& ring_;
  const Direction direction_;
  Ring::Queue& queue_;
  const std::array<OwnedStream, kBatchesMax> streams_{OwnedStream(device_), OwnedStream(device_)};
  const size_t commands_max_;
  const size_t batches_max_;
  uint32_t taken_ = 0;
  size_t submitted_ = 0;
  std::deque<Batch> batches_;
  std::vector<Copy> copies_;
};

DeviceCopier::DeviceCopier(std::shared_ptr<Device> device,
                           std::shared_ptr<ControlTable> control_table,
                           std::shared_ptr<DeviceProgress> progress, std::shared_ptr<Ring> ring,
                           Tensors tensors)
    : shared_(new Shared{{device, std::move(ring), 0},
                         std::make_shared<FencedCache>(device, std::move(control_table),
                                                       std::move(progress), std::move(tensors))}) {
  auto gather = std::make_shared<CopyLoop>(shared_, Direction::kToHost);
  auto scatter = std::make_shared<CopyLoop>(shared_, Direction::kToDevice);
  threads_.start("kvxferd-gather", [loop = std::move(gather)] { loop->run(); });
  try {
    threads_.start("kvxferd-scatter", [loop = std::move(scatter)] { loop->run(); });
  } catch (...) {
    close(0);  // or the first thread would keep the ring pinned for good
    throw;
  }
}

uint32_t DeviceCopier::borrow(std::shared_ptr<Ring> shared_staging) {
  const auto old = shared_->current_staging();  // unpinned after the unlock, if no batch has it
  const uint32_t id = (old ? old->id : 0) % UINT16_MAX + 1;
  auto pinned = std::make_shared<Pinned>(shared_->own.device, std::move(shared_staging), id);
  std::lock_guard lock(shared_->staging_mutex);
  shared_->staging = std::move(pinned);
  return id;
}

bool DeviceCopier::writes(uint32_t control_entry) const {
  return shared_->cache->writes(control_entry);
}

std::shared_ptr<FencedCache> DeviceCopier::cache() const { return shared_->cache; }

bool DeviceCopier::close(int64_t timeout_ns) {
  if (threads_.inherited()) return true;
  shared_->stopping = true;
  for (const Direction direction : {Direction::kToHost, Direction::kToDevice}) {
    shared_->own.ring->queue(direction).doorbell.force_ring();
  }
  return threads_.join(timeout_ns);
}

}  // namespace kvxferd
