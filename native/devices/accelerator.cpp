#include <future>
#include <map>
#include <mutex>
#include <stdexcept>
#include <utility>

#include "devices/bounce.h"
#include "devices/frame_packer.h"

namespace kvxferd {
namespace {

constexpr size_t kSpareEventsMax = 1024;
// Marks a stream from behind_task_queue(). No address has this bit.
constexpr Stream kBehindTaskQueue = Stream{1} << 62;

class Accelerator final : public Device, public std::enable_shared_from_this<Accelerator> {
 public:
  explicit Accelerator(std::unique_ptr<Driver> driver) : driver_(std::move(driver)) {
    spare_events_.reserve(kSpareEventsMax);
  }

  ~Accelerator() override {
    for (Driver::Event event : spare_events_) destroy_event(event);
  }

  bool synchronous() const override { return false; }
  std::vector<Fallback> fallbacks() const override { return driver_->fallbacks(); }

  void pin(std::span<std::byte> memory) override {
    const Entered driver = enter();
    try {
      driver->pin(memory);
    } catch (const Lack& lack) {
      const OwnedEvent unless_the_device_has_failed(*driver_);
      driver->note("pinning", lack);
    }
  }

  void unpin(std::span<std::byte> memory) noexcept override {
    release(*driver_, [&] { driver_->unpin(memory); });
  }

  Stream create_plain_stream() override { return enter()->create_stream(); }

  // Packing is set up now, since that can wait for every stream, and later the memory may be gone.
  Stream create_stream() override {
    const Entered driver = enter();
    const Stream stream = driver->create_stream();
    try {
      auto bounce = std::make_shared<Bounce>(*driver_, stream);
      const std::lock_guard lock(mutex_);
      bounces_[stream] = std::move(bounce);
    } catch (const std::runtime_error& error) {
      driver->note("packing", lack_of(error));
    }
    return stream;
  }

  void destroy_stream(Stream stream) noexcept override {
    const auto bounce = bounce_of(stream);
    if (bounce) {
      release(*driver_, [&] { driver_->synchronize(stream); });
      const std::lock_guard lock(mutex_);
      bounces_.erase(stream);
    }
    release(*driver_, [&] { driver_->destroy_stream(stream); });
  }

  std::optional<Stream> behind_task_queue(Stream stream) const override {
    return driver_->has_task_queue() ? std::optional(stream | kBehindTaskQueue) : std::nullopt;
  }

  std::unique_ptr<DeviceEvent> record(Stream marked) override {
    const Stream stream = marked & ~kBehindTaskQueue;
    std::shared_ptr<Borrowed> event;
    {
      const Entered driver = enter();
      if (driver->capturing(stream)) return nullptr;
      const Driver::Event spare = take_spare();
      event =
          std::make_shared<Borrowed>(shared_from_this(), spare ? spare : driver->create_event());
      if (stream == marked) {
        driver->record(event->handle, stream);
        return std::make_unique<Point>(std::move(event));
      }
    }
    const auto task =
        std::make_shared<std::packaged_task<void()>>([weak = std::weak_ptr(event), stream] {
          if (const auto wanted = weak.lock())
            wanted->device->enter()->record(wanted->handle, stream);
        });
    auto point = std::make_unique<Point>(std::move(event), task->get_future().share());
    driver_->enqueue([task] { (*task)(); });
    return point;
  }

  void copy(Stream stream, Direction direction, std::span<const Copy> copies) override {
    if (stream & kBehindTaskQueue) throw std::logic_error("a copy would overtake the task queue");
    const Entered driver = enter();
    const auto bounce = bounce_of(stream);
    bounce ? bounce->copy(direction, copies) : driver->copy_plainly(stream, direction, copies);
  }

  std::unique_ptr<DeviceMemory> allocate(size_t bytes) override {
    const Entered driver = enter();
    return allocate_registrable(shared_driver(), bytes);
  }
  std::unique_ptr<Packer> open_packer(Stream stream) override {
    const Entered driver = enter();
    return open_frame_packer(shared_driver(), stream);
  }
  std::string checksum_name() const override { return driver_->checksum_name(); }
  void enter(const std::function<void()>& body) override {
    const Entered driver = enter();
    body();
  }

 private:
  // A spare event may still stand for its old point. Nobody sees it before it is recorded again.
  struct Borrowed {
    Borrowed(std::shared_ptr<Accelerator> device, Driver::Event handle)
        : device(std::move(device)), handle(handle) {}
    ~Borrowed() { device->keep_spare(handle); }

    const std::shared_ptr<Accelerator> device;
    const Driver::Event handle;
  };

  class Point final : public DeviceEvent {
   public:
    // With `recorded`, the task queue has yet to record it.
    explicit Point(std::shared_ptr<Borrowed> event, std::shared_future<void> recorded = {})
        : event_(std::move(event)), recorded_(std::move(recorded)) {}

    bool reached() override {
      using namespace std::chrono_literals;
      if (recorded_.valid() && recorded_.wait_for(0s) != std::future_status::ready) return false;
      await_record();
      return event_->device->enter()->reached(event_->handle);
    }

    void wait() override {
      await_record();
      event_->device->enter()->wait(event_->handle);
    }

   private:
    void await_record() const {
      try {
        if (recorded_.valid()) recorded_.get();
      } catch (const std::future_error&) {
        throw std::runtime_error("the task queue has dropped an event, after an operator's error");
      }
    }

    const std::shared_ptr<Borrowed> event_;
    const std::shared_future<void> recorded_;
  };

  Entered enter() { return Entered(*driver_); }
  std::shared_ptr<Driver> shared_driver() { return {shared_from_this(), driver_.get()}; }

  std::shared_ptr<Bounce> bounce_of(Stream stream) {
    const std::lock_guard lock(mutex_);
    const auto found = bounces_.find(stream);
    return found == bounces_.end() ? nullptr : found->second;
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
    destroy_event(event);
  }

  void destroy_event(Driver::Event event) noexcept {
    release(*driver_, [&] { driver_->destroy_event(event); });
  }

  const std::unique_ptr<Driver> driver_;
  std::mutex mutex_;
  std::vector<Driver::Event> spare_events_;
  std::map<Stream, std::shared_ptr<Bounce>> bounces_;
};

}  // namespace

std::shared_ptr<Device> make_accelerator(std::unique_ptr<Driver> driver) {
  return std::make_shared<Accelerator>(std::move(driver));
}

}  // namespace kvxferd
