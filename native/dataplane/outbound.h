// One attempt of one rank's send or save. It hears that layers are written, and takes their bytes
// past the gate, and for a staged rank through the ring, to its outlet.
#pragma once

#include <deque>
#include <list>
#include <memory>
#include <optional>
#include <span>
#include <vector>

#include "dataplane/attached_rank.h"
#include "dataplane/backlog.h"

namespace kvxferd {

class Outbound;

// Where a stream's bytes go: a link to another daemon, or the prefix pool.
class Outlet {
 public:
  virtual ~Outlet() = default;

  // These are called with the rank's lock. A stream with bytes to give queues for each frame.
  virtual void enqueue(std::shared_ptr<Outbound> stream, Wakeups& wakeups) = 0;
  virtual uint64_t frame_bytes_max() const = 0;

  std::atomic<int64_t> moved_ns = 0;  // when bytes last passed it
};

// The direct path from one rank to one rank of a link's peer. A stream that has a route takes it
// for each frame that it stages while the route is on.
struct DirectRoute {
  explicit DirectRoute(uint64_t number) : number(number) {}

  const uint64_t number;                      // what its frames name as their share
  std::atomic<uint32_t> frame_bytes_max = 0;  // 0 while it is off
};

// A frame whose content is chosen but not yet read.
struct Draft {
  // Calls `copy`, which reads the runs. Returns whether the engine owned the blocks throughout, and
  // so also while the device copier read them.
  template <typename Copy>
  bool read(Copy copy) const {
    ControlEntry& entry = rank->cache->control_table().entry(header.control_entry);
    if (!entry.pin(header.attempt)) return false;
    copy();
    return entry.unpin(header.attempt);
  }

  FrameHeader header;
  Selection kv;
  uint32_t first_layer;     // of the plan
  const std::byte* source;  // what the runs count from: the cache, or a slot of the ring
  std::shared_ptr<AttachedRank> rank;
  std::shared_ptr<StagedFrame> staged;      // null for a mapped cache
  std::optional<SlotDescriptor> described;  // on the direct path, in place of `source`
  int64_t began_ns;                         // for the trace
};

class Outbound final : public GatedStream,
                       public StagedStream,
                       public std::enable_shared_from_this<Outbound> {
 public:
  // Tokens [0, written) are final in every layer.
  Outbound(std::shared_ptr<AttachedRank> rank, Traffic traffic, uint32_t control_entry,
           uint64_t generation, BlockTables tables, uint32_t written);

  // A further stream of the same blocks, for another receiving rank. It follows this one's table,
  // layers, holds and close.
  std::shared_ptr<Outbound> branch();
  void extend(const BlockTables& added);
  // Nothing more is read from hold() until its release().
  void hold();
  void release();
  // Answers one ControlEntry::expect_load(). Call when that load holds the layers that it has yet
  // to fill.
  void hear_of_load();
  // The outlet knows the stream as `transfer` and, by reference, the cache as `share`.
  void start(std::shared_ptr<Outlet> outlet, uint64_t transfer, uint64_t share, Plan plan,
             std::shared_ptr<DirectRoute> route = nullptr);
  // Gives its bytes again from each of these on, or all of them if the receiver has not heard of
  // this attempt. Throws at a gap that lies in none of its streams.
  void rewind(uint64_t attempt, const std::vector<Gap>& gaps);
  // The fence: on return no thread of this daemon reads the blocks, and whatever the device copier
  // or a daemon on the same host reads is discarded. It waits for one copy at most, and no I/O.
  void close();
  // The same, for a send that has succeeded. It counts the time since its last layer.
  void close_delivered();

  Progress progress() const;
  // What it waits for, in the words of `kvxferd status`, and the layer where that is the engine.
  std::pair<const char*, std::optional<uint32_t>> obstacle() const;
  // Whether its outlet has taken every byte.
  bool drained() const;
  // When a layer was last written, or when the attempt began.
  int64_t written_ns() const;
  // Tokens [0, tokens) of these layers are final.
  void layers_written(std::span<const uint32_t> layers, uint32_t tokens, int64_t now,
                      Wakeups& wakeups);

  // The rest needs the rank's lock, which is this.
  std::mutex& mutex() const { return lock_->mutex; }

  // A hold on one layer, for a load that is filling it.
  void hold_layer(uint32_t layer);
  void release_layer(uint32_t layer, int64_t now, Wakeups& wakeups);

  // For the outlet. Chooses the next frame and queues the stream again if more is ready. After
  // true, the caller reads the runs and calls finish_read().
  bool claim(Draft& draft, uint64_t bytes_max, int64_t now, Wakeups& wakeups);
  void finish_read(Draft& draft, int64_t now, Wakeups& wakeups);
  // Shorter ones go first.
  uint64_t queue_length() const override {
    return data_plane_->short_first ? backlog_->plan().bytes() : 0;
  }
  uint64_t backlog_bytes() const { return backlog_->waiting_bytes() + staging_bytes_; }
  bool has_its_last_bytes() const { return backlog_ && backlog_->all_ready(); }

 private:
  struct Layer {
    uint32_t written_tokens;
    uint32_t holds = 0;
    bool due = false;
    int64_t signalled_ns = 0;  // 0 once its first bytes are chosen
    Wait wait = {};
  };

  bool can_wait() const override { return rank_ && !awaited(); }
  void resume(int64_t now, Wakeups& wakeups) override;
  Lease lease() const override { return lease_; }
  bool choose_to_stage(const ToHostStaging& staging, Selection& kv, Capacity capacity, int64_t now,
                       Wakeups& wakeups) override;
  bool take_staged(std::shared_ptr<StagedFrame> frame, int64_t now, Wakeups& wakeups) override;

  bool awaited() const { return entry_.awaited_layers() > 0; }
  bool all_claimed() const { return backlog_->all_chosen() && staging_bytes_ == 0; }
  bool has_work() const { return !evicted_.empty() || (!due_layers_.empty() && !parked_); }

  void mark_written(std::span<const uint32_t> layers, uint32_t tokens, int64_t now,
                    Wakeups& wakeups);
  void offer(uint32_t layer, int64_t now);
  void offer_all(int64_t now, Wakeups& wakeups);
  void make_due(uint32_t layer, int64_t now);
  bool goes_direct() const { return route_ && route_->frame_bytes_max > 0 && rank_->to_peer; }
  void proceed(int64_t now, Wakeups& wakeups);
  void queue_at_outlet(int64_t now, Wakeups& wakeups);
  void choose(Selection& kv, const Capacity& capacity, int64_t now, Wakeups& wakeups);
  bool claim_staged(Draft& draft, int64_t now, Wakeups& wakeups);

  const std::shared_ptr<DataPlane> data_plane_;
  const std::shared_ptr<RankLock> lock_;
  std::shared_ptr<AttachedRank> rank_;  // null once closed
  ControlEntry& entry_;                 // mapped for as long as the rank is
  const Traffic traffic_;
  const Lease lease_;
  BlockTables tables_;
  std::vector<Layer> layers_;
  int64_t written_ns_;
  std::vector<std::shared_ptr<Outbound>> branches_;  // only Python's thread adds to them

  std::shared_ptr<Outlet> outlet_;  // from start() until close()
  std::optional<Backlog> backlog_;  // from start() on
  uint64_t transfer_ = 0;
  uint64_t share_ = 0;
  std::deque<uint32_t> due_layers_;
  bool queued_ = false;    // at the outlet
  bool parked_ = false;    // at the gate
  uint32_t readers_ = 0;   // threads between claim() and finish_read()
  int64_t active_ns_ = 0;  // the last claim, or when the stream began to wait for its outlet

  // Staged only. Both lists are short, and cost a mapped stream no memory.
  std::shared_ptr<DirectRoute> route_;
  bool wants_slot_ = false;
  uint64_t staging_bytes_ = 0;  // chosen, and not yet claimed
  std::list<std::shared_ptr<StagedFrame>> staged_;
  std::list<Piece> evicted_;  // to be staged again
};

}  // namespace kvxferd
