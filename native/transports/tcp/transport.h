// Each frame crosses the socket whole.
#pragma once

#include "dataplane/receive_connection.h"
#include "dataplane/send_connection.h"

namespace kvxferd {

class TcpTransport final : public Transport {
 public:
  std::shared_ptr<DataConnection> open_sending(Joined joined) override {
    return std::make_shared<Sender>(std::move(joined));
  }
  std::shared_ptr<DataConnection> open_receiving(Joined joined) override {
    return std::make_shared<ReceiveConnection>(std::move(joined));
  }

 private:
  struct Sender final : SendConnection {
    using SendConnection::SendConnection;
    bool coalesces() const override { return true; }
  };
};

}  // namespace kvxferd
