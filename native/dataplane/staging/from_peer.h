// Has a rank's engine read the frames that sources describe on the direct path, and unpack them.
//
// A frame waits here for a slot, and never holds up its data connection. Its source has only a few
// frames out for each route, which bounds the queue. A frame that is not read, or fails its
// checksum, turns its route off, and its bytes are asked for again. So does one that is overdue,
// whose receipt then goes at once: a source may take a lack of receipts for a stalled link. Needs
// the rank's lock.
#pragma once

#include <list>
#include <memory>
#include <optional>
#include <vector>

#include "dataplane/common/events.h"
#include "dataplane/common/stats.h"
#include "dataplane/common/trace.h"
#include "shm/direct_ring.h"

namespace kvxferd {

// The receiving end of a route: one sending rank, as one receiving rank reads it.
struct DirectSource {
  const uint64_t id;    // by which the engine knows it
  const uint64_t rank;  // the id of the attached rank that reads
  const uint32_t slots;
  const int64_t overdue_ns;  // the rank has so long for each frame
  std::atomic<uint32_t> frame_bytes_max = 0;
  std::atomic<bool> on = false;
};

// The payload of a frame on the direct path. docs/protocol.md is the reference.
struct SlotDescriptor {
  uint32_t number;  // of the frame on its data connection, for the receipt
  uint32_t slot;
  uint32_t bytes;
  uint32_t checksum;
};

// Tells a source that it may use a frame's slot again.
class Receipts {
 public:
  virtual ~Receipts() = default;
  virtual void add(uint32_t number, Wakeups& wakeups) = 0;
  // If so, the source has taken back all the slots that it described.
  virtual bool connection_ended() const = 0;
};

struct DescribedFrame {
  enum class Verdict { kWrite, kStale, kLater };

  // What the direct path needs of an inbound stream. Each frame that it adds ends in finish().
  class Stream {
   public:
    virtual ~Stream() = default;
    virtual Lease lease() const = 0;
    // Moves the front of the frame's pieces into `kv`. After kWrite comes unpacked().
    virtual Verdict admit(DescribedFrame& frame, const Capacity& capacity, Selection& kv,
                          Wakeups& wakeups) = 0;
    // If not `well`, the pieces are as if they had never come.
    virtual void unpacked(const DescribedFrame& frame, std::span<const Piece> pieces, bool well,
                          int64_t now, Wakeups& wakeups) = 0;
    // If `lost`, some of its bytes are to be asked for again.
    virtual void finish(const DescribedFrame& frame, bool lost, Wakeups& wakeups) = 0;
  };

  std::shared_ptr<Stream> stream;
  std::shared_ptr<DirectSource> source;
  std::shared_ptr<Receipts> receipts;
  Origin origin;
  uint64_t link;
  uint64_t transfer;
  uint64_t attempt;
  SlotDescriptor descriptor;
  std::vector<Piece> pieces;  // those not yet admitted
  int64_t due_ns = kNever;    // for its receipt, until that has gone
};

class FromPeerStaging {
 public:
  // `collector` is the thread that calls collect().
  FromPeerStaging(uint64_t rank, std::shared_ptr<DirectRing> ring,
                  std::shared_ptr<Sleeper> collector, Events& events, Trace& trace);

  void add(DescribedFrame frame, int64_t now, Wakeups& wakeups);
  // Counts what the engine has finished. Returns when to call again.
  int64_t collect(int64_t now, Wakeups& wakeups);
  void close(Wakeups& wakeups);
  // For how long the oldest command has been with the engine.
  int64_t silence_ns(int64_t now) const;

 private:
  struct Use {
    DescribedFrame frame;
    bool read = false;          // the slot has the frame
    std::vector<Piece> pieces;  // of the posted command
    int64_t posted_ns = 0;      // 0 while none is posted
  };

  std::optional<uint32_t> slot_for(const DescribedFrame& frame) const;
  void serve(int64_t now, Wakeups& wakeups);
  void go_on(uint32_t slot, int64_t now, Wakeups& wakeups);
  void take_outcome(uint32_t slot, ReadCommand::State outcome, int64_t now, Wakeups& wakeups);
  void free(uint32_t slot, bool lost, Wakeups& wakeups);
  int64_t review(DescribedFrame& frame, int64_t now, Wakeups& wakeups);
  void turn_off(DirectSource& source, const char* why, Wakeups& wakeups);
  static void send_receipt(DescribedFrame& frame, Wakeups& wakeups);
  static void finish(DescribedFrame& frame, bool lost, Wakeups& wakeups);

  const uint64_t rank_;
  const std::shared_ptr<DirectRing> ring_;
  const std::shared_ptr<Sleeper> reader_;
  const std::shared_ptr<Sleeper> collector_;
  Events& events_;
  Trace& trace_;
  std::vector<std::optional<Use>> uses_;  // by slot
  std::list<DescribedFrame> waiting_;
  int64_t review_ns_ = kNever;  // when collect() is to be called next
  Selection scratch_;
};

}  // namespace kvxferd
