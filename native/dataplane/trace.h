// What happened when, for `kvxferd trace`. Everything but on() needs the data plane's lock.
#pragma once

#include <atomic>
#include <cstdint>
#include <span>
#include <utility>
#include <vector>

#include "dataplane/frame.h"

namespace kvxferd {

enum class SpanKind : uint8_t {
  kStep,
  kAttention,
  kLoad,
  kSave,
  kSend,
  kReceive,
  kToHost,
  kToDevice,
};

struct TraceSpan {
  SpanKind kind;
  uint64_t attached;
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
    if (spans_.size() < kSpansMax) return spans_.push_back(span);
    ++dropped_;
  }
  // One span for each layer of a frame.
  void add(SpanKind kind, uint64_t attached, std::span<const Piece> pieces, int64_t began_ns,
           int64_t ended_ns) {
    if (!on()) return;
    uint32_t bytes = 0;
    for (size_t i = 0; i < pieces.size(); ++i) {
      bytes += pieces[i].bytes;
      if (i + 1 < pieces.size() && pieces[i + 1].layer == pieces[i].layer) continue;
      add({kind, attached, pieces[i].layer, std::exchange(bytes, 0), began_ns, ended_ns});
    }
  }

  std::pair<std::vector<TraceSpan>, uint64_t> take() {
    return {std::exchange(spans_, {}), std::exchange(dropped_, 0)};
  }

 private:
  std::atomic<bool> on_ = false;
  std::vector<TraceSpan> spans_;
  uint64_t dropped_ = 0;
};

}  // namespace kvxferd
