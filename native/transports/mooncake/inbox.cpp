#include "transports/mooncake/inbox.h"

#include <sys/epoll.h>
#include <sys/socket.h>

#include <cerrno>

namespace kvxferd {

class Inbox::Answers final : public DataConnection {
 public:
  Answers(std::shared_ptr<Worker> worker, Fd socket, std::weak_ptr<Inbox> inbox)
      : DataConnection(std::move(worker), std::move(socket), EPOLLIN), inbox_(std::move(inbox)) {}

 private:
  Next turn() override {
    ReadAnswer answer;
    const ssize_t got = receive_some(std::as_writable_bytes(std::span(&answer, 1)));
    if (got < 0 && errno == EAGAIN) return Next::kSleep;
    const auto inbox = inbox_.lock();
    if (got != sizeof answer || !inbox) return Next::kClose;
    inbox->answered(*this, answer);
    return Next::kAgain;
  }
  void fail(const std::string&) override {}  // review() finds the reads unanswered

  const std::weak_ptr<Inbox> inbox_;
};

void Inbox::use_reader(Workers& workers, int socket) {
  auto answers = std::make_shared<Answers>(workers.next(), Fd::copy_of(socket), weak_from_this());
  Wakeups wakeups;
  std::lock_guard lock(mutex_);
  socket_.emplace(Fd::copy_of(socket));
  if (answers_) answers_->close();
  wakeups.add(answers_ = std::move(answers));
  for (Read& read : reads_) {
    if (read.state != State::kFree && !read.wanted) free(read, wakeups);
    if (read.state == State::kReading) ask(read);
  }
}

bool Inbox::review(int64_t timeout_ns) {
  const int64_t now = now_ns();
  Wakeups wakeups;
  std::lock_guard lock(mutex_);
  bool stuck = false;
  size_t failed = 0;
  for (Read& read : reads_) {
    if (read.state == State::kReading && now - read.requested_ns > timeout_ns) {
      stuck = true;
      end(read, State::kFailed, wakeups);
    }
    failed += read.state == State::kFailed && !read.wanted;
  }
  return stuck || 4 * failed >= reads_.size();
}

std::optional<uint32_t> Inbox::begin(const FrameDescriptor& frame,
                                     const std::shared_ptr<Sleeper>& waiter, bool has_one) {
  std::lock_guard lock(mutex_);
  const auto slot = slots_.take(waiter, has_one);
  if (!slot) return std::nullopt;
  const uint32_t bytes = frame.header.frame_bytes() - sizeof frame.header;
  ask(reads_[*slot] = {State::kReading, true, {*slot, bytes, frame.place}, 0, waiter});
  return slot;
}

Inbox::State Inbox::state(uint32_t slot) {
  std::lock_guard lock(mutex_);
  return reads_[slot].state;
}

void Inbox::leave(uint32_t slot) {
  Wakeups wakeups;
  std::lock_guard lock(mutex_);
  reads_[slot].wanted = false;
  if (reads_[slot].at_rest()) free(reads_[slot], wakeups);
}

void Inbox::answered(const DataConnection& from, ReadAnswer answer) {
  Wakeups wakeups;
  std::lock_guard lock(mutex_);
  if (&from != answers_.get() || answer.slot >= reads_.size()) return;
  Read& read = reads_[answer.slot];
  if (read.state != State::kReading) return;
  const State failure = answer.outcome == answer.kNotBegun ? State::kNotBegun : State::kFailed;
  end(read, answer.outcome == answer.kRead ? State::kRead : failure, wakeups);
  if (read.at_rest() && !read.wanted) free(read, wakeups);
}

// A request that a dead or stuck reader does not take goes to the next one.
void Inbox::ask(Read& read) {
  read.requested_ns = now_ns();
  if (socket_)
    send(socket_->get(), &read.request, sizeof read.request, MSG_DONTWAIT | MSG_NOSIGNAL);
}

void Inbox::end(Read& read, State state, Wakeups& wakeups) {
  read.state = state;
  if (auto waiter = read.waiter.lock()) wakeups.add(std::move(waiter));
}

void Inbox::free(Read& read, Wakeups& wakeups) {
  slots_.give_back(read.request.slot, wakeups);
  read = {};
}

}  // namespace kvxferd
