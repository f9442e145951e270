// Brings the frames of a staged rank's sends and saves from its device into the ring.
//
// A slot holds one frame of final bytes, and waits only for its outlet, never for another frame or
// layer. So interleaved requests cannot deadlock. An outlet may have only a few frames staged. When
// slots run out, the frames that a slow outlet has left unclaimed are evicted and staged again
// later, so it delays only itself. Beyond those few, frames go into slots borrowed from shared
// staging, as far as the rank's budget allows. Needs the rank's lock.
//
// The direct path's outgoing slots work the same way, though they lie on the device.
#pragma once

#include <functional>
#include <map>
#include <memory>
#include <optional>

#include "dataplane/common/shortest_first.h"
#include "dataplane/common/stats.h"
#include "dataplane/common/trace.h"
#include "dataplane/staging/slots.h"

namespace kvxferd {

class StagedStream;
class ToHostStaging;

// Whom frames are staged for: an outlet, or a route of the direct path.
using Consumer = std::shared_ptr<const void>;

// One frame's KV on its way through the ring.
struct StagedFrame {
  Selection kv;
  ToHostStaging* staging = nullptr;
  Consumer consumer;
  std::weak_ptr<StagedStream> stream;
  std::optional<uint32_t> slot;  // none once it has been evicted
  bool borrowed = false;
  bool described = false;          // to a peer, whose receipt releases it
  int64_t unclaimed_since_ns = 0;  // 0 while the device copier or the outlet works on it
};

// What the ring needs of an outbound stream.
class StagedStream {
 public:
  virtual ~StagedStream() = default;
  virtual Lease lease() const = 0;
  virtual uint64_t queue_length() const = 0;
  // Chooses the next frame, which may be empty. Returns whether to ask again.
  virtual bool choose_to_stage(const ToHostStaging& staging, Selection& kv, Capacity capacity,
                               int64_t now, Wakeups& wakeups) = 0;
  // The frame is in its slot. Returns false if the stream has no more use for it.
  virtual bool take_staged(std::shared_ptr<StagedFrame> frame, int64_t now, Wakeups& wakeups) = 0;
};

class ToHostStaging {
 public:
  // `collector` is the thread that calls collect(). Without a trace, copies get no spans.
  ToHostStaging(uint64_t rank, std::shared_ptr<Ring> ring, std::shared_ptr<Sleeper> collector,
                Stats& stats, Trace* trace);

  // The stream has bytes to stage.
  void request(std::shared_ptr<StagedStream> stream, const Consumer& consumer, int64_t now,
               Wakeups& wakeups);
  // On the direct path, the outlet has taken the frame, which keeps its slot until release().
  void await_receipt(StagedFrame& frame, int64_t now);
  // Since when the consumer has owed receipts and given none.
  std::optional<int64_t> unanswered_since(const Consumer& consumer) const;
  // The outlet has had this frame, or never will.
  void release(StagedFrame& frame, int64_t now, Wakeups& wakeups);
  // Hands over what the device copier has finished. Returns when to call again.
  int64_t collect(int64_t now, Wakeups& wakeups);
  // The rank leaves. It gives back what it can of the shared staging.
  void close(Wakeups& wakeups);

  Slots slots;
  std::function<uint64_t()> budget;  // of the shared staging

 private:
  // The streams of one outlet that wait for a slot.
  struct Queue {
    bool idle() const { return staged == 0 && streams.empty(); }

    ShortestFirst<std::shared_ptr<StagedStream>> streams;
    uint32_t staged = 0;     // frames in the ring's own slots that the outlet has not released
    uint32_t described = 0;  // those of them that wait for a receipt
    int64_t answered_ns = 0;
    uint64_t served_at = 0;
  };
  using Queues = std::map<Consumer, Queue>;

  Queues::iterator next_queue(bool any);
  bool may_borrow() const { return slots.borrowed_bytes() < budget(); }
  void stage(Queues::iterator queue, uint32_t slot, int64_t now, Wakeups& wakeups);
  void serve(int64_t now, Wakeups& wakeups);
  int64_t evict(int64_t now);

  const uint64_t rank_;
  const std::shared_ptr<Sleeper> collector_;
  Stats& stats_;
  Trace* const trace_;
  Queues queues_;
  std::map<uint32_t, std::shared_ptr<StagedFrame>> by_slot_;
  uint64_t turn_ = 0;
  bool short_of_slots_ = false;
};

}  // namespace kvxferd
