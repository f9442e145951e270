// A device whose copies run late, and single turns of the native threads in an engine. The device
// copier and the timeline keep their loops in their source files, so those are compiled here.
#include <cstring>

#include "bindings/common.h"
#include "engine/device_copier.cpp"
#include "engine/timeline.cpp"

namespace kvxferd {

uintptr_t watch(const std::atomic<uint32_t>& futex);  // in system_calls.cpp

namespace {

// Stream 0 is the engine's own, which device.py runs.
class LateDevice final : public Device {
 public:
  bool synchronous() const override { return false; }
  void pin(std::span<std::byte>) override {}
  void unpin(std::span<std::byte>) noexcept override {}
  Stream create_stream() override {
    streams_.emplace_back();
    return streams_.size() - 1;
  }
  void destroy_stream(Stream) noexcept override {}

  std::unique_ptr<DeviceEvent> record(Stream stream) override {
    return std::make_unique<Event>(streams_[stream]);
  }
  void copy(Stream stream, Direction direction, std::span<const Copy> copies) override {
    for (const Copy& copy : copies) streams_[stream].copies.emplace_back(direction, copy);
  }
  std::unique_ptr<DeviceMemory> allocate(size_t) override { throw std::logic_error("unused"); }
  std::unique_ptr<Packer> open_packer(Stream) override { throw std::logic_error("unused"); }
  std::string checksum_name() const override { return "crc32c"; }
  void enter(const std::function<void()>& body) override { body(); }
  void catch_up(Stream stream) { Event(streams_[stream]).wait(); }

 private:
  struct Queued {
    std::vector<std::pair<Direction, Copy>> copies;
    size_t done = 0;
  };

  struct Event final : DeviceEvent {
    explicit Event(Queued& queued) : queued(queued), count(queued.copies.size()) {}
    bool reached() override { return queued.done >= count; }
    void wait() override {
      static const auto cpu = open_cpu();
      for (; !reached(); ++queued.done) {
        const auto& [direction, copy] = queued.copies[queued.done];
        cpu->copy(0, direction, {&copy, 1});
      }
    }

    Queued& queued;
    const size_t count;
  };

  std::deque<Queued> streams_{1};
};

// One of a device copier's two threads.
class DeviceCopierThread {
 public:
  DeviceCopierThread(DeviceCopier& device_copier, bool to_device)
      : loop_(device_copier.shared_, to_device ? Direction::kToDevice : Direction::kToHost) {}

  uintptr_t watch_doorbell() {
    loop_.queue_.doorbell.asleep_ = 1;
    return watch(loop_.queue_.doorbell.rings_);
  }

  // A late device starts its copies at once if `prompt`, or else when they are waited for. Returns
  // whether another turn follows without a ring.
  bool turn(bool prompt) {
    if (has_work()) loop_.step();
    if (prompt && !loop_.device_.synchronous()) {
      for (const auto& stream : loop_.streams_) {
        static_cast<LateDevice&>(loop_.device_).catch_up(stream.handle);
      }
    }
    return has_work();
  }

 private:
  bool has_work() const { return loop_.taken_ != loop_.queue_.posted || !loop_.batches_.empty(); }

  DeviceCopier::CopyLoop loop_;
};

// One round of the timeline's thread, whose event has been reached.
void timeline_turn(Timeline& timeline) {
  auto& entries = timeline.shared_->entries_;
  const auto entry = std::move(entries.front());
  entries.pop_front();
  entry.action();
}

// Makes a ring as new, with slots small enough for the simulator's few bytes to fill them.
void renew_ring(Ring& ring, uint32_t slots, uint32_t slot_bytes) {
  ring.shape_.slots = slots;
  ring.shape_.slot_bytes = slot_bytes;
  if (!ring.mapping().contains(ring.shape_.commands_at(), 2 * slots * sizeof(CopyCommand))) {
    throw std::invalid_argument("the ring's file is too small");
  }
  std::byte* const start = ring.mapping().data();
  std::memset(start, 0xEE, ring.shape_.queues_at());
  std::memset(start + ring.shape_.queues_at(), 0, 2 * sizeof(Ring::Queue));
}

}  // namespace

void bind_engine_threads(py::module_& m) {
  m.def("open_late_device", [] { return std::shared_ptr<Device>(new LateDevice); });
  m.def("timeline_backlog", [](Timeline& timeline) { return timeline.shared_->entries_.size(); });
  m.def("timeline_turn", &timeline_turn);
  m.def("renew_ring", &renew_ring);
  py::class_<DeviceCopierThread>(m, "Pump")
      .def(py::init<DeviceCopier&, bool>())
      .def("watch_doorbell", &DeviceCopierThread::watch_doorbell)
      .def("turn", &DeviceCopierThread::turn);
}

}  // namespace kvxferd
