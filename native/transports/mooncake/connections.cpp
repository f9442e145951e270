#include "transports/mooncake/connections.h"

#include <sys/epoll.h>

#include <cerrno>
#include <cstring>

namespace kvxferd {
namespace {

constexpr const char* kUnread =
    "Mooncake could not read a frame: check the source's mooncake.host, and that its ports are "
    "open";

// Takes the result of a call that receives. Returns whether it brought bytes.
bool brought_bytes(ssize_t got) {
  if (got == 0) throw std::runtime_error("the peer closed a data connection");
  if (got < 0 && errno != EAGAIN) throw_errno("receiving on a data connection");
  return got > 0;
}

}  // namespace

NotingConnection::NotingConnection(std::shared_ptr<Worker> worker, Fd socket,
                                   std::shared_ptr<Link> link, std::shared_ptr<Outbox> outbox)
    : SendConnection(std::move(worker), std::move(socket), std::move(link), EPOLLIN),
      outbox_(std::move(outbox)) {}

NotingConnection::~NotingConnection() {
  for (const uint32_t slot : slots_) outbox_->give_back(slot);
}

DataConnection::Next NotingConnection::turn() {
  std::array<std::byte, kNotedFramesMax + 1> receipts;
  if (ssize_t count = receive_some(receipts); brought_bytes(count)) {
    if (static_cast<size_t>(count) + sending() > slots_.size()) {
      throw std::runtime_error("the peer has read a frame that there never was");
    }
    for (; count > 0; --count, slots_.pop_front()) outbox_->give_back(slots_.front());
  }
  if (!slots_.empty() && outbox_->overdue(slots_.front())) {
    throw std::runtime_error("the peer has stopped reading frames");
  }
  return SendConnection::turn();
}

std::byte* NotingConnection::take_room() {
  if (slots_.size() == kNotedFramesMax) return nullptr;
  const auto slot = outbox_->take(shared_from_this(), !slots_.empty());
  return slot ? outbox_->data(slots_.emplace_back(*slot)) : nullptr;
}

void NotingConnection::give_back_room(bool sent) {
  if (sent) return;
  outbox_->give_back(slots_.back());
  slots_.pop_back();
}

std::span<const std::byte> NotingConnection::on_the_wire(std::span<const std::byte> frame) {
  note_.magic = kNoteMagic;
  note_.place = outbox_->place_of(frame.data() + sizeof note_.header);
  note_.crc = note_.expected_crc();
  std::memcpy(&note_.header, frame.data(), sizeof note_.header);
  return std::as_bytes(std::span(&note_, 1));
}

ReadingConnection::ReadingConnection(std::shared_ptr<Worker> worker, Fd socket,
                                     std::shared_ptr<Link> link, std::shared_ptr<Inbox> inbox)
    : ReceiveConnection(std::move(worker), std::move(socket), std::move(link)),
      inbox_(std::move(inbox)) {}

ReadingConnection::~ReadingConnection() {
  for (const uint32_t slot : slots_) inbox_->leave(slot);
}

DataConnection::Next ReadingConnection::turn() {
  if (!take_notes()) return Next::kClose;
  while (slots_.size() < notes_.size()) {
    const auto slot = inbox_->begin(notes_[slots_.size()], shared_from_this(), !slots_.empty());
    if (!slot) break;
    slots_.push_back(*slot);
  }
  if (slots_.empty()) return Next::kSleep;
  if (!delivering()) {
    const Inbox::State state = inbox_->state(slots_.front());
    if (state == Inbox::State::kReading) return Next::kSleep;
    if (state != Inbox::State::kRead) throw std::runtime_error(kUnread);
    const std::byte receipt{};
    if (send_some({&receipt, 1}) < 0) throw_errno("acknowledging a frame");
    if (!open(notes_.front().header, inbox_->data(slots_.front()))) return Next::kClose;
  }
  if (!deliver()) return Next::kSleep;
  inbox_->leave(slots_.front());
  slots_.pop_front();
  notes_.pop_front();
  return Next::kAgain;
}

// Returns false if the data connection has lost its framing.
bool ReadingConnection::take_notes() {
  while (notes_.size() < kNotedFramesMax) {
    const auto room = std::as_writable_bytes(std::span(&coming_, 1)).subspan(coming_bytes_);
    const ssize_t got = receive_some(room);
    if (!brought_bytes(got)) break;
    if ((coming_bytes_ += got) < sizeof coming_) continue;
    if (coming_.magic != kNoteMagic || coming_.crc != coming_.expected_crc()) {
      return lose_framing("the note of a frame is damaged");
    }
    if (!check(coming_.header)) return false;
    notes_.push_back(coming_);
    coming_bytes_ = 0;
  }
  return true;
}

}  // namespace kvxferd
