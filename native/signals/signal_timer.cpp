#include "signals/signal_timer.h"

#include <poll.h>
#include <unistd.h>

namespace kvxferd {

// The timer goes on for so many rounds without work, so that a slow step sets it only once.
constexpr int kIdleRoundsMax = 4;

SignalTimer::SignalTimer() : owner_(getpid()) {
  thread_ = start_thread("kvxferd-signals", [this] { run(); });
}

void SignalTimer::watch(const std::shared_ptr<Signaller>& signaller, uint64_t layer_bytes) {
  if (layer_bytes >= Signaller::kFewBytes) return;
  std::lock_guard lock(mutex_);
  std::erase_if(signallers_, [](const auto& each) { return each.expired(); });
  signallers_.push_back(signaller);
  signaller->hold_back(alarm_, layer_bytes);
}

void SignalTimer::close() {
  if (stopping_.exchange(true)) return;
  if (getpid() != owner_) return thread_.detach();  // a forked child has no such thread
  stop_.notify();
  thread_.join();
}

void SignalTimer::run() {
  pollfd watched[] = {{alarm_->timer.fd(), POLLIN, 0}, {stop_.fd(), POLLIN, 0}};
  for (int idle_rounds = 0;;) {
    poll(watched, 2, -1);
    if (stopping_) return;
    alarm_->timer.clear();
    alarm_->is_set = false;  // before the look, so that a later signal sets it again
    idle_rounds = send_held() ? 0 : idle_rounds + 1;
    if (idle_rounds < kIdleRoundsMax) {
      alarm_->set();
    } else {
      idle_rounds = 0;
    }
  }
}

// Returns whether there were any. It allocates nothing, and so cannot throw in the engine. It goes
// from the end, since `watch` moves a signaller only towards the front.
bool SignalTimer::send_held() {
  bool found = false;
  std::unique_lock lock(mutex_);
  for (size_t left = signallers_.size(); (left = std::min(left, signallers_.size())) > 0; --left) {
    auto signaller = signallers_[left - 1].lock();
    lock.unlock();
    if (signaller) found |= signaller->send_unsent();
    signaller.reset();
    lock.lock();
  }
  return found;
}

}  // namespace kvxferd
