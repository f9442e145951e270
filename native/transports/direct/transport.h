// TCP, on which a frame that names a route holds no KV. It describes a slot in the sending engine's
// device memory, which the receiving engine reads. A receipt goes back when that is over.
#pragma once

#include <mutex>
#include <unordered_map>

#include "dataplane/common/data_plane.h"
#include "dataplane/staging/from_peer.h"
#include "dataplane/transport.h"

namespace kvxferd {

class DirectTransport final : public Transport {
 public:
  // The KV of described frames is counted under `name`, and that of the others as the link says.
  DirectTransport(DataPlane& data_plane, const std::string& name)
      : sent_bytes_(data_plane.stats.sent_bytes[name]),
        received_bytes_(data_plane.stats.received_bytes[name]) {}

  std::shared_ptr<DataConnection> open_sending(Joined joined) override;
  std::shared_ptr<DataConnection> open_receiving(Joined joined) override;

  void add_route(uint64_t number, std::shared_ptr<DirectSource> source);
  void drop_route(uint64_t number);

 private:
  class Sender;
  class Receiver;

  std::shared_ptr<DirectSource> source_of(uint64_t route) const;

  Counter& sent_bytes_;
  Counter& received_bytes_;
  mutable std::mutex mutex_;
  std::unordered_map<uint64_t, std::shared_ptr<DirectSource>> sources_;  // by route
};

}  // namespace kvxferd
