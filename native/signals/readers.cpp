#include "signals/readers.h"

#include <pthread.h>
#include <sys/msg.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <chrono>
#include <csignal>
#include <cstring>

#include "dataplane/worker.h"

namespace kvxferd {

using namespace std::chrono_literals;

namespace {

// Ends a blocking msgrcv, which has no timeout. A message could not be relied on for that: the
// queue's owner may have left no room for one, or no right to send it.
constexpr int kInterrupt = SIGURG;

void allow_interrupts() {
  struct sigaction action{};
  action.sa_handler = [](int) {};
  action.sa_flags = SA_RESTART;  // which msgrcv ignores
  sigaction(kInterrupt, &action, nullptr);
  sigset_t only;
  sigemptyset(&only);
  sigaddset(&only, kInterrupt);
  pthread_sigmask(SIG_UNBLOCK, &only, nullptr);
}

}  // namespace

QueueReader::QueueReader(std::shared_ptr<Steps> steps, std::shared_ptr<ControlTable> control_table,
                         int queue, uint64_t attachment)
    : steps_(std::move(steps)),
      control_table_(std::move(control_table)),
      queue_(queue),
      attachment_(attachment) {
  thread_ = start_thread("kvxferd-queue", [this] {
    allow_interrupts();
    run();
    stopped_.set_value();
  });
}

void QueueReader::close() {
  if (stopping_.exchange(true)) return;
  // The signal may come just before the call, hence the loop.
  const auto stopped = stopped_.get_future();
  do {
    pthread_kill(thread_.native_handle(), kInterrupt);
  } while (stopped.wait_for(1ms) != std::future_status::ready);
  thread_.join();
}

void QueueReader::run() {
  while (!stopping_ && error_ == 0) {
    const InlineTurns turns;
    // Signals that come together share their frames.
    for (uint32_t count = 0; count < kLayersMax && take_next(count > 0 ? IPC_NOWAIT : 0);) ++count;
  }
}

// Returns whether there was a message.
bool QueueReader::take_next(int flags) {
  // The spare bytes show that a message was too long; MSG_NOERROR takes it off the queue anyway.
  struct {
    LayerMessage message;
    char spare[8];
  } buffer;
  const ssize_t bytes =
      msgrcv(queue_, &buffer, sizeof buffer - sizeof(long), 0, MSG_NOERROR | flags);
  if (bytes < 0) {
    if (errno != EINTR && errno != ENOMSG) error_ = errno;
    return false;
  }
  control_table_->messages_read().fetch_add(1, std::memory_order_relaxed);
  take(buffer.message, bytes);
  return true;
}

void QueueReader::take(const LayerMessage& message, size_t bytes) {
  if (message.type == kWakeType && bytes == 0) return;
  if (message.type == BarrierMessage::kType && bytes == BarrierMessage::kPayloadBytes) {
    BarrierMessage barrier;
    std::memcpy(&barrier, &message, sizeof barrier);
    if (barrier.attachment == attachment_) steps_->barrier(barrier.runs);
    return;
  }
  auto chunks = parse_chunks(message, bytes);
  const bool foreign = attachment_ != 0;
  if (!chunks || (!foreign && message.type < kStepTypeBase)) return steps_->count_malformed();
  if (foreign) {
    steps_->foreign_signal(message.layer, std::move(*chunks));
  } else {
    steps_->own_signal(message.type - kStepTypeBase, message.layer);
  }
}

CounterReader::CounterReader(std::shared_ptr<Steps> steps, int step_fd, int layer_fd)
    : steps_(std::move(steps)), step_fd_(Fd::copy_of(step_fd)), layer_fd_(Fd::copy_of(layer_fd)) {
  thread_ = start_thread("kvxferd-counter", [this] { run(); });
}

void CounterReader::follow(uint64_t step, int32_t value, int32_t first_layer) {
  std::lock_guard lock(mutex_);
  target_ = {step, value, first_layer, 0};
  changed_.notify_one();
}

void CounterReader::unfollow(uint64_t step) {
  std::lock_guard lock(mutex_);
  if (target_ && target_->step == step) target_.reset();
}

void CounterReader::close() {
  {
    std::lock_guard lock(mutex_);
    if (std::exchange(stopping_, true)) return;
    changed_.notify_one();
  }
  thread_.join();
}

void CounterReader::run() {
  std::unique_lock lock(mutex_);
  while (!stopping_) {
    if (target_) {
      poll(*target_);
      changed_.wait_for(lock, 100us);
    } else {
      changed_.wait(lock);
    }
  }
}

// The engine resets the layer before it raises the step. So a layer read after the expected step
// belongs to that pass or to a later one, and a later pass means that this one is over. The files
// are read, not mapped: the engine truncates them, and they cannot be sealed.
void CounterReader::poll(Target& target) {
  int32_t value, layer;
  if (pread(step_fd_.get(), &value, 4, 0) != 4 || value != target.value) return;
  if (pread(layer_fd_.get(), &layer, 4, 0) != 4) return;
  const int64_t layers = std::min<int64_t>(int64_t{layer} + 1 - target.first_layer, kLayersMax);
  if (layers <= target.layers_seen) return;
  target.layers_seen = layers;
  steps_->counter_reached({target.step, static_cast<uint32_t>(layers)});
}

}  // namespace kvxferd
