#include "signals/signaller.h"

#include <sys/msg.h>
#include <unistd.h>

#include <algorithm>
#include <bit>
#include <stdexcept>

namespace kvxferd {

namespace {
// The sender waits for at most twice this, once, when the daemon falls silent.
constexpr int64_t kTimeoutNs = 50'000'000;
constexpr int64_t kDrainIntervalNs = 1'000'000;
}  // namespace

Signaller::Signaller(int queue, uint64_t step, uint32_t layers, Chunks chunks)
    : queue_(queue), layers_(layers), step_(step), chunks_(std::move(chunks)) {
  if (layers > kLayersMax) throw std::invalid_argument("a step has too many layers");
  chunks_.resize(std::min<size_t>(chunks_.size(), kChunksMax));
}

void Signaller::hold_back(std::shared_ptr<SignalAlarm> alarm, uint64_t layer_bytes) {
  alarm_ = std::move(alarm);
  layer_bytes_ = layer_bytes;
}

bool Signaller::signal(uint64_t layer) noexcept {
  if (finished_ || layer >= layers_) return false;
  if (!called_[layer]) {
    called_[layer] = true;
    ++called_count_;
    unsent_[layer / 64].fetch_or(uint64_t{1} << layer % 64);
  }
  if (!may_wait(layer)) send_unsent();
  if (alarm_ && sent_ != called_count_) alarm_->set();
  return true;
}

// Whatever goes with the last layer is exposed time, so little may wait for that one.
bool Signaller::may_wait(uint32_t layer) const {
  const uint32_t to_come = layers_ - std::max(called_count_, layer + 1);
  const uint64_t held_bytes = (called_count_ - sent_) * layer_bytes_;
  return alarm_ && to_come > 0 && held_bytes < (to_come > 1 ? kHeldBytesMax : kFewBytes);
}

bool Signaller::send_unsent() noexcept {
  bool found = false;
  LayerMessage message;
  for (uint32_t first = 0; first < layers_ && !finished_; first += 64) {
    std::atomic<uint64_t>& word = unsent_[first / 64];
    for (uint64_t taken = word.exchange(0); taken != 0; taken &= taken - 1, ++sent_) {
      if (!std::exchange(found, true)) {
        message.type = kStepTypeBase + step_;
        message.count = chunks_.size();
        std::ranges::copy(chunks_, message.chunks);
      }
      message.layer = first + std::countr_zero(taken);
      if (msgsnd(queue_, &message, LayerMessage::payload_bytes(message.count), IPC_NOWAIT) != 0) {
        word.fetch_or(taken);
        return true;
      }
    }
  }
  return found;
}

bool send_barrier(int queue, uint64_t attachment, uint64_t runs) {
  const BarrierMessage barrier{BarrierMessage::kType, attachment, runs};
  return msgsnd(queue, &barrier, BarrierMessage::kPayloadBytes, IPC_NOWAIT) == 0;
}

QueueGuard::QueueGuard(std::shared_ptr<ControlTable> control_table, int queue)
    : control_table_(std::move(control_table)), queue_(queue), owner_(getpid()) {
  thread_ = start_thread("kvxferd-guard", [this] { run(); });
}

void QueueGuard::close() {
  if (stopping_.exchange(1)) return;
  if (getpid() != owner_) return thread_.detach();  // a forked child has no such thread
  futex_wake(stopping_);
  thread_.join();
}

void QueueGuard::run() {
  uint64_t read_before = 0;
  bool backed_up = false, draining = false;
  for (;;) {
    futex_wait(stopping_, 0, draining ? kDrainIntervalNs : kTimeoutNs);
    if (stopping_) return;
    const uint64_t read = control_table_->messages_read().load();
    // Draining ends by itself: a reader that is back in msgrcv gets the next message first.
    draining = (draining || backed_up) && read == read_before;
    if (draining) drain();
    backed_up = !draining && queue_has_messages();
    read_before = read;
  }
}

bool QueueGuard::queue_has_messages() const {
  msqid_ds status;
  return msgctl(queue_, IPC_STAT, &status) == 0 && status.msg_qnum > 0;
}

void QueueGuard::drain() const {
  long type;
  for (int i = 0; i < 1024 && msgrcv(queue_, &type, 0, 0, IPC_NOWAIT | MSG_NOERROR) >= 0; ++i) {
  }
}

}  // namespace kvxferd
