// One rank's receive or load. It brings checked frames into its blocks, counts every byte, and
// wakes the engine when a layer or the whole transfer is there.
#pragma once

#include <map>
#include <memory>
#include <span>
#include <unordered_map>
#include <vector>

#include "dataplane/attached_rank.h"
#include "dataplane/inbound_part.h"

namespace kvxferd {

class Inbound;
class Outbound;

// Where frames come from: the receiving end of a link.
class Inlet {
 public:
  explicit Inlet(uint64_t id) : id_(id) {}
  uint64_t id() const { return id_; }

  // Streams go by the transfer that their frames name. Thread-safe.
  void add_stream(uint64_t transfer, std::shared_ptr<Inbound> stream) {
    std::lock_guard lock(mutex_);
    streams_[transfer] = std::move(stream);
  }
  void remove_stream(uint64_t transfer) {
    std::lock_guard lock(mutex_);
    streams_.erase(transfer);
  }
  std::shared_ptr<Inbound> find_stream(uint64_t transfer) const {
    std::lock_guard lock(mutex_);
    const auto found = streams_.find(transfer);
    return found == streams_.end() ? nullptr : found->second;
  }

 protected:
  mutable std::mutex mutex_;  // the link's lock
  std::unordered_map<uint64_t, std::shared_ptr<Inbound>> streams_;

 private:
  const uint64_t id_;
};

// A frame that has passed its checksum, with the memory that its KV lies in.
struct Delivery {
  // Asking before a copy keeps another request's KV out of the blocks; asking after makes it sure.
  bool sender_owns() const { return !sender_control_entry || sender_control_entry->holds(attempt); }

  Origin origin;
  uint64_t link;
  uint64_t transfer;  // names the part, if it is one
  uint64_t attempt;
  std::span<Piece> pieces;
  Source source;
  const ControlEntry* sender_control_entry;  // if the source is the sender's own cache
  bool brought_news = false;                 // and not only bytes that had come
  int64_t awake_until_ns = 0;                // see LastLayer
};

// A part of a receive, in the attempt that it has heard of.
struct Unfinished {
  uint64_t transfer;
  uint64_t stream;
  uint64_t attempt;
  std::vector<Gap> gaps;
};

// What to ask the source on this link for.
struct Repeat {
  uint64_t link;
  uint64_t stream;
  uint64_t attempt;
  std::vector<Gap> gaps;
};

class Inbound final : public StagedWrite::Stream,
                      public DescribedFrame::Stream,
                      public std::enable_shared_from_this<Inbound> {
 public:
  Inbound(std::shared_ptr<AttachedRank> rank, uint64_t id, uint32_t control_entry,
          uint64_t generation, BlockTables tables, Plan plan);

  // Takes frames from this link. Of several, the first to deliver is the only one heard.
  void listen(const std::shared_ptr<Inlet>& link);
  // Expects some of its bytes under another id and plan. The caller sees to it that no two parts
  // overlap. Returns false if the whole has begun to come; from true on, the whole is not heard.
  bool add_part(const std::shared_ptr<Inlet>& link, uint64_t id, Plan plan);
  // The reader reads no layer before it is whole here, and none at all that never is.
  void precede(const std::shared_ptr<Outbound>& reader);
  // The fence: on return this daemon writes the blocks no more, and the device copier starts no
  // copy into them. Returns whether every byte had arrived.
  bool close();
  bool complete() const;
  Progress progress() const;
  // Whether bytes are waiting for the device copier, and the first layer that is not whole.
  std::pair<bool, std::optional<uint32_t>> obstacle() const;
  // What the parts lack that have lost frames to a pause of the device copier since the last call.
  std::vector<Repeat> take_dropped();
  // The last few bytes of each part that waits for the device copier. A source that has sent
  // everything and gets no answer takes the link for stalled, unless it is given something to send.
  std::vector<Repeat> last_bytes();

  // A delivery may have to wait for the ring: then it is cut down to what is left, the result is
  // false, and `caller` is woken to try again. `scratch` is the caller's.
  bool deliver(Delivery& delivery, Selection& scratch, const std::shared_ptr<Sleeper>& caller);
  // Has the rank's engine read the frame. Returns false if it is of no use.
  bool fetch(DescribedFrame frame);
  // Returns whether a damaged frame is worth fetching again: not if it has been, to no avail.
  bool bear_damage();
  void reject(EventKind kind, const std::string& detail);
  // Of the part that comes on this link under this id, if it has not come on another.
  std::optional<Unfinished> find_gaps(uint64_t link, uint64_t stream);

  // The rest needs the rank's lock.

  bool closed() const { return !rank_; }
  uint32_t awaited_layers() const { return entry_.awaited_layers(); }

 private:
  using Lock = std::unique_lock<std::mutex>;
  using Verdict = DescribedFrame::Verdict;

  InboundPart& part_of(uint64_t transfer);
  bool is_heard(const InboundPart& part, uint64_t link) const;
  bool accepting() const { return rank_ && !reported_; }

  Verdict screen(const Delivery& delivery, Lock& lock);
  Verdict screen(InboundPart& part, uint64_t link, uint64_t attempt);
  void begin_attempt(InboundPart& part, uint64_t attempt);
  bool admit(Delivery& delivery, const Capacity& capacity, Selection& kv, Wakeups& wakeups);
  bool admit(InboundPart& part, std::span<Piece>& pieces, uint64_t& skipped,
             const Capacity& capacity, Selection& kv, Wakeups& wakeups);
  bool copy(Delivery& delivery, const Selection& kv, std::byte* to, std::span<const Run> runs,
            Lock& lock);
  void write(Delivery& delivery, Selection& kv, Lock& lock, Wakeups& wakeups);
  void stage(Delivery& delivery, uint32_t slot, Selection& kv, Lock& lock, Wakeups& wakeups);
  void written(const StagedWrite& write, int64_t now, Wakeups& wakeups) override;
  void drop(Delivery& delivery);
  Lease lease() const override { return lease_; }
  Verdict admit(DescribedFrame& frame, const Capacity& capacity, Selection& kv,
                Wakeups& wakeups) override;
  void unpacked(const DescribedFrame& frame, std::span<const Piece> pieces, bool well, int64_t now,
                Wakeups& wakeups) override;
  void finish(const DescribedFrame& frame, bool lost, Wakeups& wakeups) override;
  void count_copied(InboundPart& part, std::span<const Piece> pieces, Origin origin, int64_t now,
                    Wakeups& wakeups);
  void count(AttachedRank& rank, InboundPart& part, std::span<const Piece> pieces, Origin origin,
             int64_t now, Wakeups& wakeups);

  const std::shared_ptr<DataPlane> data_plane_;
  const std::shared_ptr<RankLock> lock_;
  const uint64_t id_;
  std::shared_ptr<AttachedRank> rank_;  // null once closed
  ControlEntry& entry_;                 // mapped for as long as the rank is
  const Lease lease_;
  const BlockTables tables_;
  std::map<uint64_t, InboundPart> parts_;  // by their ids on the wire, the whole among them
  InboundPart* whole_;
  std::vector<std::pair<std::weak_ptr<Inlet>, uint64_t>> links_;  // and our id on each
  std::vector<std::weak_ptr<Outbound>> readers_;

  std::vector<uint64_t> missing_bytes_;  // per layer, until they are written
  uint32_t missing_layers_ = 0;
  std::shared_ptr<Sleeper> layer_waiters_, end_waiters_;
  bool reported_ = false;
  uint32_t damages_ = 0;  // since it last got new bytes
  bool resumed_ = false;  // so bytes that have come may come again
  int64_t moved_ns_;
};

}  // namespace kvxferd
