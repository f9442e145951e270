// The engine's end of the ring: a thread for each direction, which copies on a stream of its own
// what the daemon orders. It knows nothing of requests, and never takes the GIL.
#pragma once

#include <memory>
#include <vector>

#include "base/board.h"
#include "base/pulse.h"
#include "base/ring.h"
#include "engine/background.h"
#include "engine/tensors.h"

namespace kvxferd {

class Mover {
 public:
  Mover(std::shared_ptr<Device> device, std::shared_ptr<Board> board, std::shared_ptr<Pulse> pulse,
        std::shared_ptr<Ring> ring, Tensors tensors);
  ~Mover() { close(0); }

  // Pins the commons, in place of an earlier daemon's. Returns the number by which orders name it.
  uint32_t borrow(std::shared_ptr<Ring> commons);
  // The fence: once a cell's lease is revoked and this is false, nothing writes its blocks. When it
  // turns false after a revocation, the cell announces its end.
  bool writes(uint32_t cell) const;
  // Returns whether the threads ended in time. Until they have, the tensors must stay.
  bool close(int64_t timeout_ns);

 private:
  struct Shared;
  class Pump;

  const std::shared_ptr<Shared> shared_;
  Background threads_;
};

}  // namespace kvxferd
