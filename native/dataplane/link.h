// The data connections between one sending daemon and one receiving daemon, and the streams that
// use them.
#pragma once

#include <memory>
#include <unordered_map>
#include <vector>

#include "dataplane/common/data_plane.h"
#include "dataplane/common/shortest_first.h"
#include "dataplane/inbound.h"
#include "dataplane/outlet.h"
#include "dataplane/worker.h"
#include "shm/control_table.h"

namespace kvxferd {

class Inbox;
class Outbox;

// How KV crosses a link.
enum class Carriage {
  kChecked,    // in the frames, with a checksum
  kUnchecked,  // in the frames; only the header and the pieces have one
  kReference,  // on one host: the frames point into a share, or name none and hold the KV
};

// A sending engine's memory as a daemon on the same host sees it.
struct Share {
  Share(int pool_fd, int control_table_fd)
      : pool(pool_fd, Access::kRead), control_table(control_table_fd, Access::kRead) {}

  Mapping pool;
  ControlTable control_table;
};

class Link final : public Outlet, public Inlet, public std::enable_shared_from_this<Link> {
 public:
  Link(std::shared_ptr<DataPlane> data_plane, uint64_t id, Carriage carriage, int version = 3)
      : Inlet(id), data_plane_(std::move(data_plane)), carriage_(carriage), version_(version) {}

  // Before its first data connection. Its data connections then carry only notes, and Mooncake the
  // frames.
  void use_fabric(std::shared_ptr<Outbox> outbox, std::shared_ptr<Inbox> inbox);
  // Both take a copy of the descriptor.
  void add_send_connection(Workers& workers, int socket, std::shared_ptr<TlsSession> tls = nullptr);
  void add_receive_connection(Workers& workers, int socket,
                              std::shared_ptr<TlsSession> tls = nullptr);

  void add_share(uint64_t id, std::shared_ptr<Share> share);
  void drop_share(uint64_t id);
  // Its streams stay, and go on when it has new data connections.
  void drop_data_connections();
  // For each part that is still to come on this link. From now on they may get bytes twice.
  std::vector<Unfinished> find_gaps();
  void close();

  DataPlane& data_plane() const { return *data_plane_; }
  Carriage carriage() const { return carriage_; }
  Origin origin() const;
  bool local() const { return carriage_ == Carriage::kReference; }
  bool resumable() const { return version_ >= 3 && !local(); }
  bool by_reference(const FrameHeader& header) const { return local() && header.share != 0; }
  // How many bytes of a frame's body its checksum covers.
  size_t checked_bytes(const FrameHeader& header) const {
    const bool all = carriage_ == Carriage::kChecked || by_reference(header);
    return header.pieces_bytes() + (all ? header.payload_bytes : 0);
  }

  // Tells Python that the present data connections are of no more use, once for each set of them.
  void report(const DataConnection& data_connection, EventKind kind, const std::string& detail);
  bool data_connection_has_failed() const;

  // The rest needs the data plane's lock.

  void enqueue(std::shared_ptr<Outbound> stream, Wakeups& wakeups) override;
  uint64_t frame_bytes_max() const override {
    return data_plane_->send_rate.frame_bytes(kPayloadBytesMax);
  }
  bool takes_repeats() const override { return version_ >= 3 || !local(); }
  // Returns null if none has any, and then wakes `data_connection` when one does.
  std::shared_ptr<Outbound> dequeue(const std::shared_ptr<DataConnection>& data_connection);
  // What the stream that is likely to go next has ready, or 0.
  uint64_t next_backlog_bytes() const;
  size_t data_connection_count() const { return data_connections_.size(); }

  std::unordered_map<uint64_t, std::shared_ptr<Share>> shares;

 private:
  bool has(const DataConnection& data_connection) const;
  void adopt(const std::shared_ptr<DataConnection>& data_connection,
             std::shared_ptr<TlsSession> tls);

  const std::shared_ptr<DataPlane> data_plane_;
  const Carriage carriage_;
  const int version_;  // of the protocol
  std::shared_ptr<Outbox> outbox_;
  std::shared_ptr<Inbox> inbox_;
  bool ended_ = false;
  bool data_connection_failed_ = false;
  std::vector<std::shared_ptr<DataConnection>> data_connections_;
  std::vector<std::shared_ptr<DataConnection>> idle_data_connections_;
  ShortestFirst<std::shared_ptr<Outbound>> queue_;
};

}  // namespace kvxferd
