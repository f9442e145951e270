// What the native threads tell the daemon's Python. Thread-safe.
#pragma once

#include <mutex>
#include <string>
#include <vector>

#include "base/wakeups.h"

namespace kvxferd {

enum class EventKind {
  kComplete,     // a receive or a load has every byte
  kDamaged,      // a frame of a receive failed its checksum
  kInvalid,      // a frame of a receive contradicts its plan
  kLinkClosed,   // a data connection ended
  kLinkDamaged,  // a data connection lost its framing
  kSaved,        // a save's every byte is in the prefix pool
  kPassed,       // a rank's device has passed the watched number, or frames are to come again
  kRouteFailed,  // a read on the direct path has failed; the subject is a DirectSource
};

struct Event {
  EventKind kind;
  uint64_t subject;  // the id of a transfer, a link or an attached rank
  std::string detail;
};

class Events {
 public:
  // One becomes readable when there are events: the first at once, the second after a delay.
  std::pair<int, int> descriptors() const { return {now_->event.fd(), soon_->timer.fd()}; }

  void report(Event event, Wakeups& wakeups) {
    std::lock_guard lock(mutex_);
    events_.push_back(std::move(event));
    wakeups.add(now_);
  }
  // The same, where an engine is being woken too. Python, woken with it, may be given the same core
  // and keep it for longer than the last layer took.
  void report_after_the_engine(Event event, Wakeups& wakeups) {
    std::lock_guard lock(mutex_);
    if (events_.empty()) wakeups.add(soon_);  // or else Python is being woken already
    events_.push_back(std::move(event));
  }

  std::vector<Event> take() {
    now_->event.clear();
    soon_->timer.clear();
    std::lock_guard lock(mutex_);
    return std::exchange(events_, {});
  }

 private:
  struct Now final : Sleeper {
    void wake() override { event.notify(); }
    EventFd event;
  };
  struct Soon final : Sleeper {
    static constexpr int64_t kDelayNs = 200'000;  // for the engine to wake and return
    void wake() override { timer.set(now_ns() + kDelayNs); }
    TimerFd timer;
  };

  const std::shared_ptr<Now> now_ = std::make_shared<Now>();
  const std::shared_ptr<Soon> soon_ = std::make_shared<Soon>();
  std::mutex mutex_;
  std::vector<Event> events_;  // at most one per open transfer, link, route and attached rank
};

}  // namespace kvxferd
