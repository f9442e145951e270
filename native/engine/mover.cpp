#include "engine/mover.h"

#include <array>
#include <deque>

namespace kvxferd {
namespace {

// One batch runs while the next is queued behind it, so the device's copy engine never waits for
// us.
constexpr size_t kBatchesMax = 2;
constexpr int64_t kSleepNs = 60'000'000'000;

}  // namespace

struct Mover::Shared {
  Shared(std::shared_ptr<Device> device, std::shared_ptr<Board> board, std::shared_ptr<Pulse> pulse,
         std::shared_ptr<Ring> ring, Tensors tensors)
      : device(std::move(device)),
        board(std::move(board)),
        pulse(std::move(pulse)),
        ring(std::move(ring)),
        tensors(std::move(tensors)) {
    this->device->pin(memory());
  }
  ~Shared() { device->unpin(memory()); }
  std::span<std::byte> memory() const { return {ring->mapping().data(), ring->mapping().size()}; }

  const std::shared_ptr<Device> device;
  const std::shared_ptr<Board> board;
  const std::shared_ptr<Pulse> pulse;
  const std::shared_ptr<Ring> ring;
  const Tensors tensors;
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
  }

 private:
  struct Lease {
    uint32_t cell;
    uint64_t ticket;
  };
  struct Batch {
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
    for (; taken_ != queue_.posted.load() && batch.orders.size() < orders_max_; ++taken_) {
      const uint32_t slot = queue_.slots[taken_ % Ring::kSlotsMax].load();
      if (slot >= ring_.slots()) throw std::out_of_range("the daemon named no slot of the ring");
      Order& order = ring_.order(direction_, slot);
      order.started_ns = now;
      batch.orders.push_back(&order);
      const Lease lease{order.cell, order.ticket};
      const Cell& cell = shared_->board->cell(lease.cell);
      // We count and then look, while the engine revokes and then looks. One sees the other.
      if (direction_ == Direction::kToDevice) {
        shared_->writes[lease.cell].fetch_add(1);
        batch.written.push_back(lease);
      }
      if (cell.holds(lease.ticket)) add_copies(order, ring_.slot(direction_, slot));
    }
    if (!copies_.empty()) device_.copy(stream_, direction_, copies_);
    batch.end = device_.record(stream_);
    if (!batch.end) throw std::runtime_error("the mover's own stream is being captured");
  }

  void add_copies(const Order& order, std::byte* host) {
    uint64_t room = ring_.slot_bytes();
    for (const Run run : std::span(order.runs, std::min(order.run_count, Order::kRunsMax))) {
      if (run.bytes > room) throw std::out_of_range("the daemon asked for more than a slot holds");
      shared_->tensors.locate(run, host, copies_);
      host += run.bytes;
      room -= run.bytes;
    }
  }

  void finish() {
    const Batch& batch = batches_.front();
    batch.end->wait();
    const int64_t now = now_ns();
    for (Order* order : batch.orders) order->finished_ns = now;
    let_go(batch);
    queue_.done.fetch_add(batch.orders.size());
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
  threads_.start("kvxferd-scatter", [pump = std::move(scatter)] { pump->run(); });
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
