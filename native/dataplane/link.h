// The data connections between a sending and a receiving daemon, and the streams that use them.
#pragma once

#include <memory>
#include <string>
#include <vector>

#include "dataplane/common/data_plane.h"
#include "dataplane/common/shortest_first.h"
#include "dataplane/compression.h"
#include "dataplane/inbound.h"
#include "dataplane/outbound.h"
#include "dataplane/transport.h"

namespace kvxferd {

struct LinkOptions {
  std::string transport;  // the name under which its bytes are counted
  bool checksums;         // over each frame's payload too; the header and pieces always have one
  bool resumable;         // so a damaged frame is fetched again
};

class Link final : public Outlet, public Inlet, public std::enable_shared_from_this<Link> {
 public:
  Link(std::shared_ptr<DataPlane> data_plane, uint64_t id, std::shared_ptr<Transport> transport,
       LinkOptions options);

  // Both take a copy of the descriptor.
  void add_send_connection(Workers& workers, int socket, std::shared_ptr<TlsSession> tls = nullptr);
  void add_receive_connection(Workers& workers, int socket,
                              std::shared_ptr<TlsSession> tls = nullptr);

  // Its streams stay, and go on when it has new data connections.
  void drop_data_connections();
  // For each part that is still to come on this link. From now on they may get bytes twice.
  std::vector<Unfinished> find_gaps();
  void close();

  DataPlane& data_plane() const { return *data_plane_; }

  // Tells Python that the present data connections are of no more use, once for each set of them.
  void report(const DataConnection& connection, EventKind kind, const std::string& detail);
  bool has_failed() const;

  void enqueue(std::shared_ptr<Outbound> stream, Wakeups& wakeups) override;
  uint64_t frame_bytes_max() const override {
    return data_plane_->send_rate.frame_bytes(kPayloadBytesMax);
  }
  // The next stream with bytes to give. Returns null if there is none, and then wakes an idle
  // `connection` when there is.
  std::shared_ptr<Outbound> dequeue(const std::shared_ptr<DataConnection>& connection,
                                    bool is_idle);
  // What the stream that is likely to go next has ready, or 0. It takes that rank's lock.
  uint64_t next_backlog_bytes() const;
  // Whether each further data connection has a stream to take, and the next is at most so long.
  bool has_others_waiting(uint64_t length_max) const;
  // How many data connections it has, or 0 if it has dropped this one.
  size_t count_with(const DataConnection& connection) const;

  const LinkOptions options;
  Counter& sent_bytes;
  Counter& received_bytes;
  Counter& sent_wire_bytes;
  Counter& received_wire_bytes;
  // Of the frames that it sends. Both daemons have agreed to it.
  std::atomic<Compression> compression = Compression::kNever;

 private:
  bool has(const DataConnection& connection) const;
  void adopt(const std::shared_ptr<DataConnection>& connection, std::shared_ptr<TlsSession> tls);

  const std::shared_ptr<DataPlane> data_plane_;
  const std::shared_ptr<Transport> transport_;
  bool ended_ = false;
  bool failed_ = false;
  std::vector<std::shared_ptr<DataConnection>> connections_;
  std::vector<std::shared_ptr<DataConnection>> idle_connections_;
  ShortestFirst<std::shared_ptr<Outbound>> queue_;
};

}  // namespace kvxferd
