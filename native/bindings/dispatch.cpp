// What the daemon does alike for every control message: find its handler, count it, and keep it.
#include <deque>

#include "bindings/framing.h"
#include "dataplane/worker.h"

namespace kvxferd {
namespace {

using Kinds = py::typing::Iterable<py::object>;             // types of messages
using Handlers = py::typing::Dict<py::object, py::object>;  // by type

// What lets a link outlive its connection: no message on it is lost or heard twice. Each end counts
// the messages that it has heard, and keeps its own until the other has counted them.
class ReplayLog {
 public:
  explicit ReplayLog(const Kinds& uncounted) : uncounted_(uncounted) {}

  void say(const py::object& message, MessageWriter& writer) {
    kept_.push_back(message);
    if (live_) writer.write(message);
  }
  size_t unconfirmed() const { return kept_.size(); }
  void confirm(uint64_t count) {
    if (count < confirmed_ || count - confirmed_ > kept_.size()) {
      throw std::invalid_argument("a peer counted messages that were never sent, or lost some");
    }
    kept_.erase(kept_.begin(), kept_.begin() + (count - confirmed_));
    confirmed_ = count;
  }

  void hear(py::handle kind) { heard_ += !uncounted_.contains(kind); }
  bool has_news() const { return reported_ < heard_; }
  uint64_t report() { return reported_ = heard_; }

  // False from a break until the other end has said what it heard.
  bool live() const { return live_; }
  void interrupt() { live_ = false; }
  // For the first count on a new connection. Returns what to send again.
  std::deque<py::object> resume(uint64_t count) {
    confirm(count);
    live_ = true;
    return kept_;
  }

 private:
  const py::frozenset uncounted_;
  std::deque<py::object> kept_;
  uint64_t confirmed_ = 0, heard_ = 0, reported_ = 0;
  bool live_ = true;
};

// About a millisecond's work, for which a data thread may lie idle.
constexpr int kMessagesPerWakeup = 32;

struct HeldWakeups {
  HeldWakeups() { hold_wakeups(); }
  ~HeldWakeups() { release_wakeups(); }
};

// Passes `first` and some of `more` to the handlers of their types, and wakes the data threads once
// for all. A handler that empties `handlers` is the last to be called.
void dispatch(py::object first, const py::typing::Iterator<py::object>& more,
              const Handlers& handlers, OrNone<ReplayLog> replay_log) {
  HeldWakeups held;
  py::object message = std::move(first);
  for (int count = 1; message; ++count) {
    const py::handle kind = py::type::handle_of(message);
    if (replay_log) (*replay_log)->hear(kind);
    const py::object handler = handlers[kind];
    call_with(handler, message);
    if (count == kMessagesPerWakeup || handlers.empty()) return;
    message = py::reinterpret_steal<py::object>(PyIter_Next(more.ptr()));
  }
  if (PyErr_Occurred()) throw py::error_already_set();
}

}  // namespace

void bind_dispatch(py::module_& m) {
  Shared<ReplayLog>(m, "ReplayLog")
      .def(py::init<Kinds>(), "uncounted"_a)
      .def("say", &ReplayLog::say, "message"_a, "writer"_a)
      .def("confirm", &ReplayLog::confirm, "count"_a)
      .def("report", &ReplayLog::report)
      .def("interrupt", &ReplayLog::interrupt)
      .def("resume", &ReplayLog::resume, "count"_a)
      .def_property_readonly("unconfirmed", &ReplayLog::unconfirmed)
      .def_property_readonly("has_news", &ReplayLog::has_news)
      .def_property_readonly("live", &ReplayLog::live);
  m.def("dispatch", &dispatch, "first"_a, "more"_a, "handlers"_a, "replay_log"_a);
}

}  // namespace kvxferd
