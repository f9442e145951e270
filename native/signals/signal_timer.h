// Sends the signals that an engine has held back, so that none waits long for the next layer.
#pragma once

#include <sys/types.h>

#include <atomic>
#include <memory>
#include <mutex>
#include <thread>
#include <vector>

#include "signals/signaller.h"

namespace kvxferd {

// A native thread, since a Python one would need the engine's GIL. It sleeps while no step signals.
class SignalTimer {
 public:
  SignalTimer();
  ~SignalTimer() { close(); }

  // Lets a new signaller hold back layers of about so many bytes each.
  void watch(const std::shared_ptr<Signaller>& signaller, uint64_t layer_bytes);
  void close();

 private:
  void run();
  bool send_held();

  const std::shared_ptr<SignalAlarm> alarm_ = std::make_shared<SignalAlarm>();
  const pid_t owner_;
  std::mutex mutex_;  // never held across a system call
  std::vector<std::weak_ptr<Signaller>> signallers_;
  std::atomic<bool> stopping_ = false;
  const EventFd stop_;
  std::thread thread_;
};

}  // namespace kvxferd
