#include "engine/timeline.h"

#include <condition_variable>
#include <deque>
#include <mutex>

#include "engine/phases.h"

namespace kvxferd {
namespace {

// Beyond this, calls that only hasten something are left out.
constexpr size_t kHintsMax = 1 << 14;

}  // namespace

class Timeline::Shared {
 public:
  using Action = std::function<void()>;

  Shared(std::shared_ptr<Device> device, std::shared_ptr<DeviceProgress> progress)
      : synchronous(device->synchronous()),
        device_(std::move(device)),
        progress_(std::move(progress)) {}

  // Acts after all earlier calls.
  template <typename Act>
  void then(Act act) {
    std::lock_guard lock(mutex_);
    synchronous ? act() : push(nullptr, std::move(act));
  }

  template <typename Act>
  void hint(Stream stream, Act act) {
    if (synchronous) return then(std::move(act));
    auto event = record_event(stream);
    std::lock_guard lock(mutex_);
    if (event && entries_.size() < kHintsMax) push(std::move(event), std::move(act));
  }

  std::optional<uint64_t> record(Stream stream) {
    if (synchronous) return 0;
    auto event = record_event(stream);
    std::lock_guard lock(mutex_);
    if (!event && !stopped_) return std::nullopt;
    push(std::move(event), [this, sequence = ++last_sequence_] { progress_->pass(sequence); });
    return last_sequence_;
  }

  void publish(std::optional<Phase> phase) {
    if (!phase) return;
    phase->at_ns = now_ns();
    progress_->publish(*phase);
  }

  const std::atomic<Interest>& interest() const { return progress_->interest(); }

  void announce(StepCounts& counts) {
    counts.at_ns = now_ns();
    progress_->dp_metadata().write(counts);
  }

  void run() {
    std::unique_lock lock(mutex_);
    for (;;) {
      changed_.wait(lock, [&] { return stopped_ || !entries_.empty(); });
      if (stopped_) return;
      Entry entry = std::move(entries_.front());
      entries_.pop_front();
      lock.unlock();
      try {
        if (entry.event) entry.event->wait();
        entry.action();
      } catch (const std::exception& error) {
        fail(error);
      }
      entry = {};
      lock.lock();
    }
  }

  // It allocates nothing, since it also follows a lack of memory.
  void stop() {
    std::unique_lock lock(mutex_);
    stopped_ = true;
    changed_.notify_one();
    while (!entries_.empty()) {
      Entry entry = std::move(entries_.front());
      entries_.pop_front();
      lock.unlock();
      entry = {};
      lock.lock();
    }
  }

  const bool synchronous;
  Phases phases;  // for actions only, which never run side by side
  std::atomic<uint64_t> steps_begun = 0;

 private:
  struct Entry {
    std::unique_ptr<DeviceEvent> event;
    Action action;
  };

  std::unique_ptr<DeviceEvent> record_event(Stream stream) {
    try {
      return device_->record(stream);
    } catch (const std::exception& error) {
      fail(error);
      return nullptr;
    }
  }

  void push(std::unique_ptr<DeviceEvent> event, Action action) {
    if (stopped_) return;
    entries_.push_back({std::move(event), std::move(action)});
    changed_.notify_one();
  }

  void fail(const std::exception& error) {
    progress_->set_fault(error.what());
    stop();
  }

  const std::shared_ptr<Device> device_;
  const std::shared_ptr<DeviceProgress> progress_;
  std::mutex mutex_;
  std::condition_variable changed_;
  std::deque<Entry> entries_;
  uint64_t last_sequence_ = 0;
  bool stopped_ = false;
};

Timeline::Timeline(std::shared_ptr<Device> device, std::shared_ptr<DeviceProgress> progress)
    : shared_(std::make_shared<Shared>(std::move(device), std::move(progress))) {
  if (!synchronous()) thread_.start("kvxferd-events", [shared = shared_] { shared->run(); });
}

bool Timeline::synchronous() const { return shared_->synchronous; }

const std::atomic<Interest>& Timeline::interest() const { return shared_->interest(); }

std::optional<uint64_t> Timeline::record(Stream stream) {
  return thread_.inherited() ? 0 : shared_->record(stream);
}

void Timeline::begin_step(uint64_t step, StepCounts counts) {
  if (thread_.inherited()) return;
  Shared& shared = *shared_;
  ++shared.steps_begun;
  shared.then([&shared, step, counts = std::move(counts)]() mutable {
    shared.announce(counts);
    shared.publish(shared.phases.begin(step));
  });
}

std::optional<uint64_t> Timeline::end_step(Stream stream, uint64_t step) {
  if (thread_.inherited()) return 0;
  Shared& shared = *shared_;
  const auto sequence = shared.record(stream);
  shared.then([&shared, step] { shared.publish(shared.phases.end(step)); });
  return sequence;
}

void Timeline::layer_written(Stream stream, std::shared_ptr<Signaller> signaller, uint32_t layer) {
  if (thread_.inherited()) return;
  shared_->hint(stream, [signaller = std::move(signaller), layer] { signaller->signal(layer); });
}

void Timeline::attention(Stream stream, uint64_t step, uint32_t layer, bool starts) {
  written_and_attention(stream, nullptr, step, layer, starts);
}

void Timeline::written_and_attention(Stream stream, std::shared_ptr<Signaller> signaller,
                                     uint64_t step, uint32_t layer, bool starts) {
  if (step == 0 || layer >= kLayersMax) throw std::invalid_argument("no such step or layer");
  if (thread_.inherited()) return;
  Shared& shared = *shared_;
  shared.hint(stream, [&shared, step, layer, starts, signaller = std::move(signaller)] {
    if (signaller) signaller->signal(layer);
    Phases& phases = shared.phases;
    shared.publish(starts ? phases.attention_start(step, layer)
                          : phases.attention_end(step, layer));
  });
}

void Timeline::barrier(int queue, uint64_t attachment, uint64_t runs) {
  if (thread_.inherited()) return;
  Shared& shared = *shared_;
  shared.then([&shared, begun = shared.steps_begun.load(), queue, attachment, runs] {
    if (shared.steps_begun == begun) send_barrier(queue, attachment, runs);
  });
}

bool Timeline::close(int64_t timeout_ns) {
  if (thread_.inherited()) return true;
  shared_->stop();
  return thread_.join(timeout_ns);
}

}  // namespace kvxferd
