// One rank's receive or load: brings checked frames into its blocks and counts every byte.
#pragma once

#include <map>
#include <memory>
#include <span>
#include <vector>

#include "dataplane/attached_rank.h"
#include "dataplane/coverage.h"
#include "dataplane/link.h"

namespace kvxferd {

// A frame that has passed its checksum, with the memory that its KV lies in.
struct Delivery {
  // Asking before a copy keeps another request's KV out of the blocks; asking after makes it
  // certain.
  bool sender_owns() const { return !sender_control_entry || sender_control_entry->holds(attempt); }

  Origin origin;
  uint64_t link;
  uint64_t transfer;  // names the part, if it is one
  uint64_t attempt;
  std::span<Piece> pieces;
  Source source;
  const ControlEntry*
      sender_control_entry;   // by reference: says whether the sender still owns those runs
  bool repeatable = false;    // its source understands `missing`
  bool brought_news = false;  // and not only bytes that had come
};

// What to ask the source on this link for.
struct Repeat {
  uint64_t link;
  Unfinished part;
};

class Inbound : public std::enable_shared_from_this<Inbound> {
 public:
  Inbound(std::shared_ptr<AttachedRank> attached, uint64_t id, uint32_t control_entry,
          uint64_t generation, BlockTables tables, Plan plan);

  // Takes frames from this link. Of several, the first to deliver is the only one heard.
  void listen(const std::shared_ptr<Link>& link);
  // Expects some of its bytes under another id and plan. The caller sees to it that no two parts
  // overlap. Returns false if the whole has begun to come; from true on, the whole is not heard.
  bool add_part(const std::shared_ptr<Link>& link, uint64_t id, Plan plan);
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

  // These take the data plane's lock. A delivery may have to wait for the ring: then it is cut down
  // to what is left, the result is false, and `caller` is woken to try again. `scratch` is the
  // caller's.
  bool deliver(Delivery& delivery, Selection& scratch, const std::shared_ptr<Sleeper>& caller);
  // Returns whether a damaged frame is worth fetching again: not if it has been, to no avail.
  bool bear_damage();
  void reject(EventKind kind, const std::string& detail);

  // The rest needs the data plane's lock.

  bool closed() const { return !attached_; }
  uint32_t awaited_layers() const { return control_entry().awaited_layers(); }
  // Of the part that comes on this link under this id, if it has not come on another.
  std::optional<Unfinished> find_gaps(uint64_t link, uint64_t stream);
  // The device copier has copied these.
  void landed(const Landing& landing, int64_t now, Wakeups& wakeups);

 private:
  enum class Verdict { kWrite, kStale, kLater };

  // What one sending rank provides.
  struct Part {
    bool waits_for_device_copier() const { return landing > 0 || dropped_attempt > 0; }

    Plan plan;
    uint64_t link = 0;
    uint64_t attempt = 0;
    std::vector<Coverage> admitted = {};       // per layer of the plan, and segment
    std::vector<uint64_t> written_bytes = {};  // per layer of the plan, in this attempt
    uint32_t writers = 0;                      // our threads that copy to the blocks or to a slot
    uint32_t landing = 0;                      // slots that the device copier has yet to copy
    uint64_t dropped_attempt = 0;              // the latest with frames to ask for again, if any
    bool repeatable = false;
  };

  Part& part_of(uint64_t transfer);
  std::vector<std::pair<uint64_t, Part*>> all_head_bits();
  Unfinished gaps_of(const Part& part, uint64_t stream) const;
  ControlEntry& control_entry() const {
    return attached_->pool->control_table().control_entry(control_entry_);
  }
  bool accepting() const { return attached_ && !reported_; }

  Verdict screen(const Delivery& delivery, std::unique_lock<std::mutex>& lock);
  void begin_attempt(Part& part, uint64_t attempt);
  bool refuse(Delivery& delivery, Wakeups& wakeups);
  bool admit(Delivery& delivery, const Capacity& capacity, Selection& kv, Wakeups& wakeups);
  bool copy(Delivery& delivery, const Selection& kv, std::byte* to, std::span<const Run> runs,
            std::unique_lock<std::mutex>& lock);
  void write(Delivery& delivery, Selection& kv, std::unique_lock<std::mutex>& lock,
             Wakeups& wakeups);
  void stage(Delivery& delivery, uint32_t slot, Selection& kv, std::unique_lock<std::mutex>& lock,
             Wakeups& wakeups);
  void drop(Delivery& delivery);
  void count(AttachedRank& attached, Part& part, std::span<const Piece> pieces, Origin origin,
             int64_t now, Wakeups& wakeups);

  const std::shared_ptr<DataPlane> data_plane_;
  const uint64_t id_;
  std::shared_ptr<AttachedRank> attached_;  // null once closed
  const uint32_t control_entry_;
  const uint64_t generation_;
  const BlockTables tables_;
  Part whole_;
  std::map<uint64_t, Part> parts_;
  std::vector<std::pair<std::weak_ptr<Link>, uint64_t>> links_;  // and our id on each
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
