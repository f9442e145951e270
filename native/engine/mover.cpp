#include "engine/mover.h"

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

struct Mover::Shared {
  Shared(std::shared_ptr<Device> device, std::shared_ptr<Board> board, std::shared_ptr<Pulse> pulse,
         std::shared_ptr<Ring> ring, Tensors tensors)
      : device(std::move(device)),
        board(std::move(board)),
        pulse(std::move(pulse)),
        ring(std::move(ring)),
        own(this->device, this->ring, 0),
        tensors(std::move(tensors)) {}

  std::shared_ptr<Pinned> current_commons() {
    std::lock_guard lock(commons_mutex);
    return commons;
  }

  const std::shared_ptr<Device> device;
  const std::shared_ptr<Board> board;
  const std::shared_ptr<Pulse> pulse;
  const std::shared_ptr<Ring> ring;
  const Pinned own;
  const Tensors tensors;
  std::mutex commons_mutex;
  std::shared_ptr<Pinned> commons;
  std::array<std::atomic<uint32_t>, kCellCount> writes{};
  std::atomic<bool> stopping = false;
};

class Mover::Pump {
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
      shared_->pulse->set_fault(error.what());
      abandon();
    }
    queue_.retired.store(1);
  }

 private:
  struct Lease {
    uint32_t cell;
    uint64_t ticket;
  };
  struct Batch {
    uint32_t taken = 0;
    std::shared_ptr<Pinned> commons;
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
    batch.commons = shared_->current_commons();  // so it is no older than these orders
    for (; taken_ != posted && batch.taken < orders_max_; ++taken_, ++batch.taken) {
      const uint32_t name = queue_.slots[taken_ % Ring::kSlotsMax].load();
      const uint32_t loan = name >> Ring::kLoanShift, slot = name - (loan << Ring::kLoanShift);
      if (loan == 0) {
        if (slot >= ring_.slots()) throw std::out_of_range("the daemon named no slot of the ring");
        add_order(batch, ring_, slot, now);
      } else if (batch.commons && loan == batch.commons->loan) {  // or else its daemon is gone
        if (direction_ != Direction::kToHost || slot >= batch.commons->ring->all_slots()) {
          throw std::out_of_range("the daemon named no slot of the commons");
        }
        add_order(batch, *batch.commons->ring, slot, now);
      }
    }
    if (!copies_.empty()) device_.copy(stream_, direction_, copies_);
    batch.end = device_.record(stream_);
    if (!batch.end) throw std::runtime_error("the mover's own stream is being captured");
  }

  void add_order(Batch& batch, const Ring& ring, uint32_t slot, int64_t now) {
    Order& order = ring.order(direction_, slot);
    order.started_ns = now;
    batch.orders.push_back(&order);
    const Lease lease{order.cell, order.ticket};
    const Cell& cell = shared_->board->cell(lease.cell);
    // We count and then look, while the engine revokes and then looks. One sees the other.
    if (direction_ == Direction::kToDevice) {
      shared_->writes[lease.cell].fetch_add(1);
      batch.written.push_back(lease);
    }
    if (!cell.holds(lease.ticket)) return;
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
    shared_->pulse->wake();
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
      Cell& cell = shared_->board->cell(lease.cell);
      if (shared_->writes[lease.cell].fetch_sub(1) == 1 && !cell.holds(lease.ticket)) {
        cell.announce_end();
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

Mover::Mover(std::shared_ptr<Device> device, std::shared_ptr<Board> board,
             std::shared_ptr<Pulse> pulse, std::shared_ptr<Ring> ring, Tensors tensors)
    : shared_(std::make_shared<Shared>(std::move(device), std::move(board), std::move(pulse),
                                       std::move(ring), std::move(tensors))) {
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

uint32_t Mover::borrow(std::shared_ptr<Ring> commons) {
  const auto old = shared_->current_commons();  // unpinned after the unlock, if no batch has it
  const uint32_t loan = (old ? old->loan : 0) % UINT16_MAX + 1;
  auto pinned = std::make_shared<Pinned>(shared_->device, std::move(commons), loan);
  std::lock_guard lock(shared_->commons_mutex);
  shared_->commons = std::move(pinned);
  return loan;
}

bool Mover::writes(uint32_t cell) const { return shared_->writes.at(cell).load() > 0; }

bool Mover::close(int64_t timeout_ns) {
  if (threads_.inherited()) return true;
  shared_->stopping = true;
  for (const Direction direction : {Direction::kToHost, Direction::kToDevice}) {
    shared_->ring->queue(direction).doorbell.ring_loudly();
  }
  return threads_.join(timeout_ns);
}

}  // namespace kvxferd
