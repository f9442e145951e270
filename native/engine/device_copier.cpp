#include "engine/device_copier.h"

#include <array>
#include <deque>
#include <mutex>

namespace kvxferd {
namespace {

// One batch runs while the next is queued behind it, so the device's copy engine never waits for
// us.
constexpr size_t kBatchesMax = 2;
constexpr int64_t kSleepNs = 60'000'000'000;

// A ring that the device can copy to and from.
struct Pinned {
  Pinned(std::shared_ptr<Device> device, std::shared_ptr<Ring> ring, uint32_t loan)
      : device(std::move(device)), ring(std::move(ring)), loan(loan) {
    this->device->pin(memory());
  }
  Pinned(const Pinned&) = delete;
  ~Pinned() { device->unpin(memory()); }
  std::span<std::byte> memory() const { return {ring->mapping().data(), ring->mapping().size()}; }

  const std::shared_ptr<Device> device;
  const std::shared_ptr<Ring> ring;
  const uint32_t loan;  // 0 for the rank's own
};

}  // namespace

struct DeviceCopier::Shared {
  Shared(std::shared_ptr<Device> device, std::shared_ptr<ControlTable> control_table,
         std::shared_ptr<DeviceProgress> device_progress, std::shared_ptr<Ring> ring,
         Tensors tensors)
      : device(std::move(device)),
        control_table(std::move(control_table)),
        device_progress(std::move(device_progress)),
        ring(std::move(ring)),
        own(this->device, this->ring, 0),
        tensors(std::move(tensors)) {}

  std::shared_ptr<Pinned> current_shared_staging() {
    std::lock_guard lock(shared_staging_mutex);
    return shared_staging;
  }

  const std::shared_ptr<Device> device;
  const std::shared_ptr<ControlTable> control_table;
  const std::shared_ptr<DeviceProgress> device_progress;
  const std::shared_ptr<Ring> ring;
  const Pinned own;
  const Tensors tensors;
  std::mutex shared_staging_mutex;
  std::shared_ptr<Pinned> shared_staging;
  std::array<std::atomic<uint32_t>, kControlEntryCount> writes{};
  std::atomic<bool> stopping = false;
};

class DeviceCopier::Pump {
 public:
  Pump(std::shared_ptr<Shared> shared, Direction direction)
      : shared_(std::move(shared)),
        device_(*shared_->device),
        ring_(*shared_->ring),
        direction_(direction),
        queue_(ring_.queue(direction)),
        stream_(device_.create_stream()),
        // A CPU copies during the call, so a batch would only delay its first order's end.
        orders_max_(device_.synchronous() ? 1 : std::max(ring_.slots() / 12, 1u)),
        batches_max_(device_.synchronous() ? 1 : kBatchesMax) {}
  ~Pump() { device_.destroy_stream(stream_); }

  void run() {
    try {
      while (step()) {
      }
    } catch (const std::exception& error) {
      shared_->device_progress->set_fault(error.what());
      abandon();
    }
    queue_.retired.store(1);
  }

 private:
  struct Lease {
    uint32_t control_entry;
    uint64_t generation;
  };
  struct Batch {
    uint32_t taken = 0;
    std::shared_ptr<Pinned> shared_staging;
    std::vector<Order*> orders;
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
    batch.shared_staging =
        shared_->current_shared_staging();  // so it is no older than these orders
    for (; taken_ != posted && batch.taken < orders_max_; ++taken_, ++batch.taken) {
      const uint32_t name = queue_.slots[taken_ % Ring::kSlotsMax].load();
      const uint32_t loan = name >> Ring::kLoanShift, slot = name - (loan << Ring::kLoanShift);
      if (loan == 0) {
        if (slot >= ring_.slots()) throw std::out_of_range("the daemon named no slot of the ring");
        add_order(batch, ring_, slot, now);
      } else if (batch.shared_staging &&
                 loan == batch.shared_staging->loan) {  // or else its daemon is gone
        if (direction_ != Direction::kToHost || slot >= batch.shared_staging->ring->all_slots()) {
          throw std::out_of_range("the daemon named no slot of the shared staging");
        }
        add_order(batch, *batch.shared_staging->ring, slot, now);
      }
    }
    if (!copies_.empty()) device_.copy(stream_, direction_, copies_);
    batch.end = device_.record(stream_);
    if (!batch.end) throw std::runtime_error("the device copier's own stream is being captured");
  }

  void add_order(Batch& batch, const Ring& ring, uint32_t slot, int64_t now) {
    Order& order = ring.order(direction_, slot);
    order.started_ns = now;
    batch.orders.push_back(&order);
    const Lease lease{order.control_entry, order.generation};
    const ControlEntry& control_entry = shared_->control_table->control_entry(lease.control_entry);
    // We count and then look, while the engine revokes and then looks. One sees the other.
    if (direction_ == Direction::kToDevice) {
      shared_->writes[lease.control_entry].fetch_add(1);
      batch.written.push_back(lease);
    }
    if (!control_entry.holds(lease.generation)) return;
    std::byte* host = ring.slot(direction_, slot);
    uint64_t room = ring.slot_bytes();
    for (const Run run : std::span(order.runs, std::min(order.run_count, Order::kRunsMax))) {
      const uint64_t bytes = run.all_bytes();
      if (bytes > room) throw std::out_of_range("the daemon asked for more than a slot holds");
      shared_->tensors.locate(run, host, copies_);
      host += bytes;
      room -= bytes;
    }
  }

  void finish() {
    const Batch& batch = batches_.front();
    batch.end->wait();
    const int64_t now = now_ns();
    for (Order* order : batch.orders) order->finished_ns = now;
    let_go(batch);
    queue_.done.fetch_add(batch.taken);
    batches_.pop_front();
    shared_->device_progress->wake();
  }

  // No order counts as done from here on. A device that cannot even be waited for copies no more.
  void abandon() {
    try {
      if (const auto end = device_.record(stream_)) end->wait();
    } catch (const std::exception&) {
    }
    for (const Batch& batch : batches_) let_go(batch);
    batches_.clear();
  }

  void let_go(const Batch& batch) {
    for (const Lease& lease : batch.written) {
      ControlEntry& control_entry = shared_->control_table->control_entry(lease.control_entry);
      if (shared_->writes[lease.control_entry].fetch_sub(1) == 1 &&
          !control_entry.holds(lease.generation)) {
        control_entry.announce_end();
      }
    }
  }

  const std::shared_ptr<Shared> shared_;
  Device& device_;
  const Ring& ring_;
  const Direction direction_;
  Ring::Queue& queue_;
  const Stream stream_;
  const size_t orders_max_;
  const size_t batches_max_;
  uint32_t taken_ = 0;
  std::deque<Batch> batches_;
  std::vector<Copy> copies_;
};

DeviceCopier::DeviceCopier(std::shared_ptr<Device> device,
                           std::shared_ptr<ControlTable> control_table,
                           std::shared_ptr<DeviceProgress> device_progress,
                           std::shared_ptr<Ring> ring, Tensors tensors)
    : shared_(std::make_shared<Shared>(std::move(device), std::move(control_table),
                                       std::move(device_progress), std::move(ring),
                                       std::move(tensors))) {
  auto gather = std::make_shared<Pump>(shared_, Direction::kToHost);
  auto scatter = std::make_shared<Pump>(shared_, Direction::kToDevice);
  threads_.start("kvxferd-gather", [pump = std::move(gather)] { pump->run(); });
  try {
    threads_.start("kvxferd-scatter", [pump = std::move(scatter)] { pump->run(); });
  } catch (...) {
    close(0);  // or the first thread would keep the ring pinned for good
    throw;
  }
}

uint32_t DeviceCopier::borrow(std::shared_ptr<Ring> shared_staging) {
  const auto old =
      shared_->current_shared_staging();  // unpinned after the unlock, if no batch has it
  const uint32_t loan = (old ? old->loan : 0) % UINT16_MAX + 1;
  auto pinned = std::make_shared<Pinned>(shared_->device, std::move(shared_staging), loan);
  std::lock_guard lock(shared_->shared_staging_mutex);
  shared_->shared_staging = std::move(pinned);
  return loan;
}

bool DeviceCopier::writes(uint32_t control_entry) const {
  return shared_->writes.at(control_entry).load() > 0;
}

bool DeviceCopier::close(int64_t timeout_ns) {
  if (threads_.inherited()) return true;
  shared_->stopping = true;
  for (const Direction direction : {Direction::kToHost, Direction::kToDevice}) {
    shared_->ring->queue(direction).doorbell.ring_loudly();
  }
  return threads_.join(timeout_ns);
}

}  // namespace kvxferd
