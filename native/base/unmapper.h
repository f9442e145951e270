// Unmapping a pool takes about 0.1 s for each GiB, and whichever thread drops its last owner would
// have to do it. In the daemon, that is the event loop or a thread that moves KV.
#pragma once

#include <cstddef>

namespace kvxferd {

// From now on, a thread of its own unmaps what is large. It lasts as long as the process.
void start_unmapper();

// Unmaps now, or has that thread do it.
void unmap(std::byte* data, size_t bytes) noexcept;

}  // namespace kvxferd
