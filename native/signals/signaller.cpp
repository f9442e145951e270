#include "signals/signaller.h"

#include <sys/msg.h>
#include <unistd.h>

#include <algorithm>
#include <stdexcept>

namespace kvxferd {

namespace {
// The sender waits for at most twice this, once, when the daemon falls silent.
constexpr int64_t kTimeoutNs = 50'000'000;
constexpr int64_t kDrainIntervalNs = 1'000'000;
}  // namespace

Signaller::Signaller(int queue, uint64_t step, uint32_t layers, const Chunks& chunks)
    : queue_(queue), layers_(layers) {
  if (layers > kLayersMax) throw std::invalid_argument("a step has too many layers");
  unsent_.reserve(layers);
  message_.type = kStepTypeBase + step;
  message_.count = std::min<size_t>(chunks.size(), kChunksMax);
  std::copy_n(chunks.begin(), message_.count, message_.chunks);
}

bool Signaller::signal(uint64_t layer) noexcept {
  if (finished_ || layer >= layers_) return false;
  if (!called_[layer]) unsent_.push_back(layer);
  called_[layer] = true;
  const size_t bytes = LayerMessage::payload_bytes(message_.count);
  auto next = unsent_.begin();
  for (; next != unsent_.end(); ++next, ++sent_) {
    message_.layer = *next;
    if (msgsnd(queue_, &message_, bytes, IPC_NOWAIT) != 0) break;
  }
  unsent_.erase(unsent_.begin(), next);
  return true;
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
