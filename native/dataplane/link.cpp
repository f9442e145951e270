#include "dataplane/link.h"

#include <algorithm>

#include "transports/mooncake/connections.h"

namespace kvxferd {

void Link::use_fabric(std::shared_ptr<Outbox> outbox, std::shared_ptr<Inbox> inbox) {
  if (carriage_ != Carriage::kChecked) throw std::invalid_argument("Mooncake needs checksums");
  outbox_ = std::move(outbox);
  inbox_ = std::move(inbox);
}

Origin Link::origin() const {
  return local() ? Origin::kThisHost : inbox_ ? Origin::kFabric : Origin::kNetwork;
}

void Link::add_send_connection(Workers& workers, int socket, std::shared_ptr<TlsSession> tls) {
  const auto self = shared_from_this();
  adopt(outbox_
            ? std::make_shared<NotingConnection>(workers.next(), Fd::copy_of(socket), self, outbox_)
            : std::make_shared<SendConnection>(workers.next(), Fd::copy_of(socket), self),
        tls);
}

void Link::add_receive_connection(Workers& workers, int socket, std::shared_ptr<TlsSession> tls) {
  const auto self = shared_from_this();
  adopt(inbox_
            ? std::make_shared<ReadingConnection>(workers.next(), Fd::copy_of(socket), self, inbox_)
            : std::make_shared<ReceiveConnection>(workers.next(), Fd::copy_of(socket), self),
        tls);
}

void Link::adopt(const std::shared_ptr<DataConnection>& data_connection,
                 std::shared_ptr<TlsSession> tls) {
  data_connection->encrypt_with(std::move(tls));
  {
    std::lock_guard lock(data_plane_->mutex);
    if (ended_) return;
    data_connections_.push_back(data_connection);
  }
  data_connection->wake();
}

void Link::add_share(uint64_t id, std::shared_ptr<Share> share) {
  std::lock_guard lock(data_plane_->mutex);
  shares[id].swap(share);
}

void Link::drop_share(uint64_t id) {
  decltype(shares)::node_type unmapped_after_the_unlock;
  std::lock_guard lock(data_plane_->mutex);
  unmapped_after_the_unlock = shares.extract(id);
}

void Link::drop_data_connections() {
  decltype(data_connections_) data_connections;
  std::unique_lock lock(data_plane_->mutex);
  data_connections.swap(data_connections_);
  idle_data_connections_.clear();
  data_connection_failed_ = false;
  lock.unlock();
  for (const auto& data_connection : data_connections) data_connection->close();
}

std::vector<Unfinished> Link::find_gaps() {
  std::vector<Unfinished> found;
  std::lock_guard lock(data_plane_->mutex);
  for (const auto& [stream, receive] : inbound) {
    if (auto part = receive->find_gaps(id(), stream)) found.push_back(std::move(*part));
  }
  std::ranges::sort(found, {}, &Unfinished::stream);
  return found;
}

void Link::close() {
  decltype(shares) unmapped_after_the_unlock;
  {
    std::lock_guard lock(data_plane_->mutex);
    ended_ = true;
    unmapped_after_the_unlock.swap(shares);
    queue_ = {};
    inbound.clear();
  }
  drop_data_connections();
}

void Link::report(const DataConnection& data_connection, EventKind kind,
                  const std::string& detail) {
  Wakeups wakeups;
  std::lock_guard lock(data_plane_->mutex);
  if (has(data_connection) && !std::exchange(data_connection_failed_, true))
    data_plane_->events.report({kind, id(), detail}, wakeups);
}

bool Link::data_connection_has_failed() const {
  std::lock_guard lock(data_plane_->mutex);
  return data_connection_failed_;
}

bool Link::has(const DataConnection& data_connection) const {
  return std::ranges::any_of(data_connections_,
                             [&](const auto& known) { return known.get() == &data_connection; });
}

// Each stream that joins the queue brings in one more data connection, so none is idle while a
// stream waits.
void Link::enqueue(std::shared_ptr<Outbound> stream, Wakeups& wakeups) {
  if (ended_) return;
  const uint64_t length = stream->queue_length();
  queue_.push(std::move(stream), length);
  if (idle_data_connections_.empty()) return;
  wakeups.add(std::move(idle_data_connections_.back()));
  idle_data_connections_.pop_back();
}

uint64_t Link::next_backlog_bytes() const {
  return queue_.empty() ? 0 : queue_.shortest()->backlog_bytes();
}

std::shared_ptr<Outbound> Link::dequeue(const std::shared_ptr<DataConnection>& data_connection) {
  std::erase(idle_data_connections_, data_connection);
  if (!has(*data_connection))
    return nullptr;  // what it claimed now would be lost without being missed
  if (queue_.empty()) {
    idle_data_connections_.push_back(data_connection);
    return nullptr;
  }
  return queue_.pop();
}

}  // namespace kvxferd
