// A transport that the product does not know: it encodes each payload, as a codec would.
#include "rig.h"

using namespace kvxferd;

namespace {

class Inverting final : public Transport {
  struct Sender final : SendConnection {
    using SendConnection::SendConnection;
    void write_payload(Draft& draft, std::byte* payload) override {
      gather(payload, draft.source, draft.kv.runs);
      for (std::byte& byte : std::span(payload, draft.kv.bytes)) byte = ~byte;
      draft.header.payload_bytes = draft.kv.bytes;
      draft.header.body_crc = crc32c(payload, draft.kv.bytes, draft.header.body_crc);
    }
  };
  struct Receiver final : ReceiveConnection {
    using ReceiveConnection::ReceiveConnection;
    bool read_payload(const FrameHeader& header, const std::byte* payload, std::vector<Run>& runs,
                      Delivery& delivery) override {
      decoded.assign(payload, payload + header.payload_bytes);
      for (std::byte& byte : decoded) byte = ~byte;
      return ReceiveConnection::read_payload(header, decoded.data(), runs, delivery);
    }
    std::vector<std::byte> decoded;
  };

  std::shared_ptr<DataConnection> open_sending(Joined joined) override {
    return std::make_shared<Sender>(std::move(joined));
  }
  std::shared_ptr<DataConnection> open_receiving(Joined joined) override {
    return std::make_shared<Receiver>(std::move(joined));
  }
};

}  // namespace

TEST_CASE("a transport of the tests' own moves every byte") {
  for (const bool staged : {false, true}) {
    Pair pair({Way::kTcp, staged, staged});
    pair.relink(std::make_shared<Inverting>(), 2);
    pair.near.fill(1);
    const auto into = pair.receive(1);
    const auto out = pair.send(1, kTokens);
    pair.await_complete();
    REQUIRE(into->close());
    REQUIRE(pair.equal());
    out->close();
  }
}
