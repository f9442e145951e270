// Whether a data connection compresses its next frame. Pure: no socket, thread or clock.
#pragma once

#include <algorithm>
#include <cstdint>

namespace kvxferd {

enum class Compression : uint8_t { kNever, kAuto, kAlways };

// What the kernel says of a socket. The times are sums since it was opened.
struct SocketTimes {
  int64_t busy_ns = 0;            // it had bytes that were not yet acknowledged
  int64_t window_limited_ns = 0;  // the part of that in which the receiver's window was full
  uint64_t unsent_bytes = 0;
  uint64_t in_flight_bytes = 0;
  int64_t queueing_ns = 0;  // not a sum: how much longer than at best a round trip now takes
};

// For `auto`. It compares the time that frames have spent on the link with the time that this
// processor has spent on them.
class CompressionPolicy {
 public:
  // Whether to try the next frame.
  bool take_turn() { return link_is_slower_ && (skips_left_ == 0 || skips_left_-- == 0); }
  // After a try. Frames that do not shrink make it skip more and more.
  void tried(uint64_t kv_bytes, uint64_t payload_bytes) {
    const bool shrank = 16 * payload_bytes < 15 * kv_bytes;
    if (!shrank && kv_bytes < kTellingBytes) return;
    skips_left_ = skips_ = shrank ? 0 : std::min(2 * skips_ + 1, kSkipsMax);
  }

  void worked(int64_t ns) { work_ns_ += ns; }
  // What a frame takes at the configured rate.
  void capped(int64_t ns) { capped_ns_ += ns; }

  bool review_is_due(int64_t now) const { return now >= reviewed_ns_ + kReviewNs; }
  // Call just after a send.
  void review(int64_t now, const SocketTimes& socket) {
    reviewed_ns_ = now;
    // A socket is also busy while it only waits for a delayed acknowledgement.
    queued_ |= socket.unsent_bytes > 0;
    const int64_t busy = socket.busy_ns - seen_.busy_ns;
    if (std::max({busy, capped_ns_, work_ns_}) < kEvidenceNs) return;
    // A window is full if the receiver is slow, but also if all of it waits in a switch.
    const bool slow_receiver = socket.in_flight_bytes < kOpenWindowBytes &&
                               4 * (socket.window_limited_ns - seen_.window_limited_ns) > busy;
    // On a very slow link, whole frames wait there and none in the kernel. Delayed
    // acknowledgements lengthen a round trip too, but leave little in flight.
    const bool in_switch = socket.queueing_ns >= kLongQueueNs &&
                           (link_is_slower_ || socket.in_flight_bytes > kUnacknowledgedBytes);
    const bool held_up = in_switch || (queued_ && !slow_receiver);
    const int64_t link_ns = std::max(capped_ns_, held_up ? busy : 0);
    // Compressing adds work and shortens the link's time, so it has to start with some to spare.
    link_is_slower_ = link_is_slower_ ? 4 * link_ns > 5 * work_ns_ : 2 * link_ns > 5 * work_ns_;
    seen_ = socket;
    work_ns_ = capped_ns_ = 0;
    queued_ = false;
  }

 private:
  static constexpr int64_t kReviewNs = 2'000'000;
  static constexpr int64_t kEvidenceNs = 12'000'000;  // the kernel counts in ticks of up to 4 ms
  static constexpr uint64_t kOpenWindowBytes = 1 << 20;
  static constexpr int64_t kLongQueueNs = 5'000'000;
  static constexpr uint64_t kUnacknowledgedBytes = 128 << 10;  // two of the largest segments
  static constexpr uint64_t kTellingBytes = 4096;
  static constexpr uint32_t kSkipsMax = 63;

  bool link_is_slower_ = false;
  uint32_t skips_ = 0;
  uint32_t skips_left_ = 0;
  int64_t reviewed_ns_ = 0;
  bool queued_ = false;  // these three since `seen_`
  int64_t work_ns_ = 0;
  int64_t capped_ns_ = 0;
  SocketTimes seen_;
};

}  // namespace kvxferd
