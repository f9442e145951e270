// The native half of a transport, which opens the data connections of one link. The other half,
// with its abilities and its part in the greeting, is kvxferd/_daemon/transports/base.py.
//
// SendConnection and ReceiveConnection move frames over the socket. A transport that holds, encodes
// or fetches a payload in another way derives from them.
#pragma once

#include <memory>

#include "dataplane/worker.h"

namespace kvxferd {

class Link;

// A socket that has authenticated and joined a link, and the thread that is to serve it.
struct Joined {
  std::shared_ptr<Worker> worker;
  Fd socket;
  std::shared_ptr<Link> link;
};

// The link keeps it alive, and each data connection keeps the link alive.
class Transport {
 public:
  virtual ~Transport() = default;

  virtual std::shared_ptr<DataConnection> open_sending(Joined joined) = 0;
  virtual std::shared_ptr<DataConnection> open_receiving(Joined joined) = 0;
};

}  // namespace kvxferd
