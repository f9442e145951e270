#include <mutex>
#include <stdexcept>
#include <utility>

#include "devices/driver.h"

namespace kvxferd {
namespace {

// Batches are bounded by what ACL takes in one call.
constexpr size_t kBatchRunsMax = 4096;
constexpr size_t kSpareEventsMax = 1024;

// Holds the device's context for as long as it lives: for one call, if it is a temporary.
class Entered {
 public:
  explicit Entered(Driver& driver) : driver_(driver), before_(driver.enter()) {}
  Entered(const Entered&) = delete;
  ~Entered() { driver_.leave(before_); }

  Driver* operator->() const { return &driver_; }

 private:
  Driver& driver_;
  Driver::ThreadState before_;
};

class Accelerator final : public Device, public std::enable_shared_from_this<Accelerator> {
 public:
  explicit Accelerator(std::unique_ptr<Driver> driver) : driver_(std::move(driver)) {
    spare_events_.reserve(kSpareEventsMax);
  }

  ~Accelerator() override {
    for (Driver::Event event : spare_events_) release(&Driver::destroy_event, event);
  }

  bool synchronous() const override { return false; }
  void pin(std::span<std::byte> memory) override { enter()->pin(memory); }
  void unpin(std::span<std::byte> memory) noexcept override { release(&Driver::unpin, memory); }
  Stream create_stream() override { return enter()->create_stream(); }
  void destroy_stream(Stream stream) noexcept override { release(&Driver::destroy_stream, stream); }

  std::unique_ptr<DeviceEvent> record(Stream stream) override {
    const Entered driver = enter();
    if (driver->capturing(stream)) return nullptr;
    const Driver::Event spare = take_spare();
    auto point =
        std::make_unique<Point>(shared_from_this(), spare ? spare : driver->create_event());
    driver->record(point->event, stream);
    return point;
  }

  void copy(Stream stream, Direction direction, std::span<const Copy> copies) override {
    const Entered driver = enter();
    Runs runs;
    for (const Copy& copy : copies) {
      if (copy.bytes == 0) continue;
      if (copy.rows > 1 && driver->try_pitched(stream, direction, copy)) continue;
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
  }

  std::unique_ptr<DeviceMemory> allocate(size_t) override {
    throw std::runtime_error("this device has no direct path");
  }
  std::unique_ptr<Packer> open_packer(Stream) override {
    throw std::runtime_error("this device has no direct path");
  }
  std::string checksum_name() const override { return "crc32c"; }
  void enter(const std::function<void()>& body) override {
    const Entered driver = enter();
    body();
  }

 private:
  // A spare event may still stand for its old point. Nobody sees it before it is recorded again.
  struct Point final : DeviceEvent {
    Point(std::shared_ptr<Accelerator> device, Driver::Event event)
        : device(std::move(device)), event(event) {}
    ~Point() override { device->keep_spare(event); }

    bool reached() override { return device->enter()->reached(event); }
    void wait() override { device->enter()->wait(event); }

    const std::shared_ptr<Accelerator> device;
    const Driver::Event event;
  };

  Entered enter() { return Entered(*driver_); }

  template <typename Resource>
  void release(void (Driver::*method)(Resource), Resource resource) noexcept {
    try {
      const Entered entered = enter();
      (*driver_.*method)(resource);
    } catch (const std::runtime_error&) {
      // The device has faulted or been shut down, and the resource goes with its context.
    }
  }

  void submit(Stream stream, Direction direction, Runs runs) {
    if (runs.sizes.size() > 1 && driver_->try_batch(stream, direction, runs)) return;
    for (size_t i = 0; i < runs.sizes.size(); ++i) {
      driver_->copy(stream, direction, runs.targets[i], runs.sources[i], runs.sizes[i]);
    }
  }

  Driver::Event take_spare() {
    const std::lock_guard lock(mutex_);
    if (spare_events_.empty()) return nullptr;
    const Driver::Event event = spare_events_.back();
    spare_events_.pop_back();
    return event;
  }

  void keep_spare(Driver::Event event) noexcept {
    if (const std::lock_guard lock(mutex_); spare_events_.size() < kSpareEventsMax) {
      spare_events_.push_back(event);
      return;
    }
    release(&Driver::destroy_event, event);
  }

  const std::unique_ptr<Driver> driver_;
  std::mutex mutex_;
  std::vector<Driver::Event> spare_events_;
};

}  // namespace

std::shared_ptr<Device> make_accelerator(std::unique_ptr<Driver> driver) {
  return std::make_shared<Accelerator>(std::move(driver));
}

}  // namespace kvxferd
