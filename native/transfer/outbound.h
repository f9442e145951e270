// One attempt of one rank's send: which layers are written, and which bytes have gone.
#pragma once

#include <deque>
#include <memory>
#include <vector>

#include "transfer/frame.h"
#include "transfer/link.h"
#include "transfer/plan.h"

namespace kvxferd {

// A frame whose content is chosen but not yet read.
struct Draft {
  FrameHeader header;
  std::vector<Piece> pieces;
  std::vector<Run> runs;
  uint64_t kv_bytes;
  std::shared_ptr<Pool> pool;
};

class Outbound : public std::enable_shared_from_this<Outbound> {
 public:
  // Tokens [0, written) are final in every layer.
  Outbound(std::shared_ptr<Hub> hub, std::shared_ptr<Pool> pool, uint32_t cell, uint64_t ticket,
           BlockTable table, uint32_t written);

  void extend(const BlockTable& blocks);
  // The receiver has asked. It knows the stream as `transfer` and, by reference, the pool as
  // `share`.
  void start(std::shared_ptr<Link> link, uint64_t transfer, uint64_t share, Plan plan);
  // The fence: on return no thread of this daemon reads the blocks, and a reader on the same host
  // discards what it copies. It waits for one copy at most, never for a socket.
  void close();

  Progress progress() const;
  // When a layer was last marked, or when the attempt began.
  int64_t written_ns() const;

  // The rest needs the hub's lock.

  // Tokens [0, tokens) of this layer are final.
  void mark(uint32_t layer, uint32_t tokens, int64_t now, Wakeups& wakeups);
  // Chooses the next frame and queues the stream again if more is ready. After true, the caller
  // reads the runs and calls finish_read().
  bool claim(Draft& draft, uint64_t bytes_max, int64_t now, Wakeups& wakeups);
  void finish_read();
  uint64_t backlog_bytes() const { return ready_bytes_ - claimed_bytes_; }

 private:
  struct Layer {
    uint32_t written_tokens;
    uint32_t ready_blocks = 0;
    bool due = false;
    int64_t signalled_ns = 0;  // 0 once its first bytes are claimed
  };

  void offer(uint32_t layer, int64_t now, Wakeups& wakeups);
  bool claim_layer(uint32_t layer, Draft& draft, uint64_t bytes_max);

  const std::shared_ptr<Hub> hub_;
  std::shared_ptr<Pool> pool_;  // null once closed
  const uint32_t cell_;
  const uint64_t ticket_;
  BlockTable table_;
  std::vector<Layer> layers_;
  int64_t written_ns_;

  std::shared_ptr<Link> link_;  // null until started
  uint64_t transfer_ = 0;
  uint64_t share_ = 0;
  Plan plan_;
  std::vector<uint64_t> cursors_;  // per layer and plane: stream bytes claimed
  std::deque<uint32_t> due_layers_;
  bool queued_ = false;
  uint32_t readers_ = 0;
  uint64_t total_bytes_ = 0;
  uint64_t ready_bytes_ = 0;
  uint64_t claimed_bytes_ = 0;
  int64_t active_ns_ = 0;  // the last claim, or when a backlog began
};

}  // namespace kvxferd
