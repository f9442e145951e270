#include "dataplane/link.h"

#include <algorithm>

namespace kvxferd {

Link::Link(std::shared_ptr<DataPlane> data_plane, uint64_t id, std::shared_ptr<Transport> transport,
           LinkOptions options)
    : Inlet(id),
      options(options),
      sent_bytes(data_plane->stats.sent_bytes[options.transport]),
      received_bytes(data_plane->stats.received_bytes[options.transport]),
      sent_wire_bytes(data_plane->stats.sent_wire_bytes[options.transport]),
      received_wire_bytes(data_plane->stats.received_wire_bytes[options.transport]),
      data_plane_(std::move(data_plane)),
      transport_(std::move(transport)) {}

void Link::add_send_connection(Workers& workers, int socket, std::shared_ptr<TlsSession> tls) {
  adopt(transport_->open_sending({workers.next(), Fd::copy_of(socket), shared_from_this()}), tls);
}

void Link::add_receive_connection(Workers& workers, int socket, std::shared_ptr<TlsSession> tls) {
  adopt(transport_->open_receiving({workers.next(), Fd::copy_of(socket), shared_from_this()}), tls);
}

void Link::adopt(const std::shared_ptr<DataConnection>& connection,
                 std::shared_ptr<TlsSession> tls) {
  connection->encrypt_with(std::move(tls));
  {
    std::lock_guard lock(mutex_);
    if (ended_) return;
    connections_.push_back(connection);
  }
  connection->wake();
}

void Link::drop_data_connections() {
  decltype(connections_) connections;
  std::unique_lock lock(mutex_);
  connections.swap(connections_);
  idle_connections_.clear();
  failed_ = false;
  lock.unlock();
  for (const auto& connection : connections) connection->close();
}

std::vector<Unfinished> Link::find_gaps() {
  std::vector<Unfinished> found;
  std::unique_lock lock(mutex_);
  const auto streams = streams_;
  lock.unlock();
  for (const auto& [stream, receive] : streams) {
    if (auto part = receive->find_gaps(id(), stream)) found.push_back(std::move(*part));
  }
  std::ranges::sort(found, {}, &Unfinished::stream);
  return found;
}

void Link::close() {
  {
    std::lock_guard lock(mutex_);
    ended_ = true;
    queue_ = {};
    streams_.clear();
  }
  drop_data_connections();
}

void Link::report(const DataConnection& connection, EventKind kind, const std::string& detail) {
  Wakeups wakeups;
  std::lock_guard lock(mutex_);
  if (has(connection) && !std::exchange(failed_, true))
    data_plane_->events.report({kind, id(), detail}, wakeups);
}

bool Link::has_failed() const {
  std::lock_guard lock(mutex_);
  return failed_;
}

bool Link::has(const DataConnection& connection) const {
  return std::ranges::any_of(connections_,
                             [&](const auto& known) { return known.get() == &connection; });
}

// Each stream that joins the queue brings in one more data connection, so none is idle while a
// stream waits.
void Link::enqueue(std::shared_ptr<Outbound> stream, Wakeups& wakeups) {
  std::lock_guard lock(mutex_);
  if (ended_) return;
  const uint64_t length = stream->queue_length();
  queue_.push(std::move(stream), length);
  if (idle_connections_.empty()) return;
  wakeups.add(idle_connections_.back());
  if (holds_wakeups()) {  // so another thread must still find it, and may wake it sooner
    std::ranges::rotate(idle_connections_, idle_connections_.end() - 1);
  } else {
    idle_connections_.pop_back();
  }
}

uint64_t Link::next_backlog_bytes() const {
  std::unique_lock lock(mutex_);
  if (queue_.empty()) return 0;
  const std::shared_ptr<Outbound> stream = queue_.next();
  lock.unlock();
  std::lock_guard ranks(stream->mutex());
  return stream->backlog_bytes();
}

bool Link::has_others_waiting(uint64_t length_max) const {
  std::lock_guard lock(mutex_);
  return !queue_.empty() && queue_.size() + 1 >= connections_.size() &&
         queue_.shortest() <= length_max;
}

size_t Link::count_with(const DataConnection& connection) const {
  std::lock_guard lock(mutex_);
  return has(connection) ? connections_.size() : 0;
}

std::shared_ptr<Outbound> Link::dequeue(const std::shared_ptr<DataConnection>& connection,
                                        bool is_idle) {
  std::lock_guard lock(mutex_);
  std::erase(idle_connections_, connection);
  if (!has(*connection)) return nullptr;
  if (queue_.empty()) {
    if (is_idle) idle_connections_.push_back(connection);
    return nullptr;
  }
  return queue_.pop();
}

}  // namespace kvxferd
