// On one host, a frame that names a share lists where its KV lies in there, and the receiver copies
// straight from the sending engine's cache. A frame that names none holds its KV.
#pragma once

#include <mutex>
#include <unordered_map>

#include "dataplane/transport.h"
#include "shm/control_table.h"

namespace kvxferd {

// A sending engine's memory, as the receiving daemon sees it.
struct Share {
  Share(int cache_fd, int control_table_fd)
      : cache(cache_fd, Access::kRead), control_table(control_table_fd, Access::kRead) {}

  Mapping cache;
  ControlTable control_table;
};

class ShmTransport final : public Transport {
 public:
  std::shared_ptr<DataConnection> open_sending(Joined joined) override;
  std::shared_ptr<DataConnection> open_receiving(Joined joined) override;

  void add_share(uint64_t id, std::shared_ptr<Share> share);
  void drop_share(uint64_t id);

 private:
  class Sender;
  class Receiver;

  mutable std::mutex mutex_;
  std::unordered_map<uint64_t, std::shared_ptr<Share>> shares_;
};

}  // namespace kvxferd
