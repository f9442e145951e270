// What happened when, for `kvxferd trace`. Thread-safe, and takes its lock only while it is on.
#pragma once

#include <atomic>
#include <mutex>
#include <span>
#include <utility>
#include <vector>

#include "dataplane/common/plan.h"

namespace kvxferd {

enum class SpanKind { kStep, kAttention, kLoad, kSave, kSend, kReceive, kToHost, kToDevice };

struct TraceSpan {
  SpanKind kind;
  uint64_t rank;  // the id of an attached rank
  uint32_t layer;
  uint32_t bytes;
  int64_t began_ns;
  int64_t ended_ns;
};

class Trace {
 public:
  // Between two takes. What does not fit is counted.
  static constexpr size_t kSpansMax = 1 << 15;

  bool on() const { return on_.load(std::memory_order_relaxed); }
  void turn(bool on) { on_ = on; }

  void add(const TraceSpan& span) {
    if (!on()) return;
    std::lock_guard lock(mutex_);
    if (spans_.size() < kSpansMax) return spans_.push_back(span);
    ++dropped_;
  }
  // One span for each layer of a frame.
  void add(SpanKind kind, uint64_t rank, std::span<const Piece> pieces, int64_t began_ns,
           int64_t ended_ns) {
    if (!on()) return;
    uint32_t bytes = 0;
    for (size_t i = 0; i < pieces.size(); ++i) {
      bytes += pieces[i].bytes;
      if (i + 1 < pieces.size() && pieces[i + 1].layer == pieces[i].layer) continue;
      add({kind, rank, pieces[i].layer, std::exchange(bytes, 0), began_ns, ended_ns});
    }
  }

  // The spans since the last call, and how many more were dropped.
  std::pair<std::vector<TraceSpan>, uint64_t> take() {
    std::lock_guard lock(mutex_);
    return {std::exchange(spans_, {}), std::exchange(dropped_, 0)};
  }

 private:
  std::atomic<bool> on_ = false;
  std::mutex mutex_;
  std::vector<TraceSpan> spans_;
  uint64_t dropped_ = 0;
};

}  // namespace kvxferd
