#include "transports/shm/transport.h"

#include <cstring>

#include "dataplane/receive_connection.h"
#include "dataplane/send_connection.h"

namespace kvxferd {

class ShmTransport::Sender final : public SendConnection {
 public:
  explicit Sender(Joined joined) : SendConnection(std::move(joined), kReferencedBytesMax) {}

 private:
  bool coalesces() const override { return true; }
  void write_payload(Draft& draft, std::byte* payload) override {
    FrameHeader& header = draft.header;
    if (header.share == 0) return SendConnection::write_payload(draft, payload);
    header.payload_bytes = draft.kv.runs.size() * sizeof(Run);
    std::memcpy(payload, draft.kv.runs.data(), header.payload_bytes);
    header.body_crc = crc32c(payload, header.payload_bytes, header.body_crc);
  }
};

class ShmTransport::Receiver final : public ReceiveConnection {
 public:
  Receiver(Joined joined, const ShmTransport& transport)
      : ReceiveConnection(std::move(joined)), transport_(transport) {}

 private:
  bool take_hold(const FrameHeader& header) override {
    if (header.share == 0) return true;
    std::lock_guard lock(transport_.mutex_);
    const auto found = transport_.shares_.find(header.share);
    if (found != transport_.shares_.end()) share_ = found->second;
    return share_ != nullptr;
  }
  void let_go() override { share_.reset(); }
  bool payload_is_checked() const override { return share_ != nullptr; }

  bool read_payload(const FrameHeader& header, const std::byte* payload, std::vector<Run>& runs,
                    Delivery& delivery) override {
    if (!share_) return ReceiveConnection::read_payload(header, payload, runs, delivery);
    if (header.payload_bytes % sizeof(Run) != 0) return false;
    if (header.control_entry >= kControlEntryCount) return false;
    runs.resize(header.payload_bytes / sizeof(Run));
    std::memcpy(runs.data(), payload, header.payload_bytes);
    for (const Run& run : runs) {
      if (run.bytes == 0 || !share_->cache.contains(run.offset, run.reach())) return false;
    }
    delivery.source = {share_->cache.data(), runs};
    delivery.sender_control_entry = &share_->control_table.entry(header.control_entry);
    return true;
  }

  const ShmTransport& transport_;
  std::shared_ptr<Share> share_;  // of the frame being delivered, if it names one
};

std::shared_ptr<DataConnection> ShmTransport::open_sending(Joined joined) {
  return std::make_shared<Sender>(std::move(joined));
}

std::shared_ptr<DataConnection> ShmTransport::open_receiving(Joined joined) {
  return std::make_shared<Receiver>(std::move(joined), *this);
}

void ShmTransport::add_share(uint64_t id, std::shared_ptr<Share> share) {
  std::lock_guard lock(mutex_);
  shares_[id].swap(share);
}

void ShmTransport::drop_share(uint64_t id) {
  decltype(shares_)::node_type unmapped_after_the_unlock;
  std::lock_guard lock(mutex_);
  unmapped_after_the_unlock = shares_.extract(id);
}

}  // namespace kvxferd
