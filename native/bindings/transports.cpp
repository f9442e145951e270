// Links, their data threads, and the transports' native ends.
#include "bindings/records.h"
#include "dataplane/link.h"
#include "transports/mooncake/inbox.h"
#include "transports/mooncake/outbox.h"

namespace kvxferd {

KVXFERD_AS_TUPLE(Unfinished, transfer, stream, attempt, gaps)

namespace {

template <auto kAdd>
void add_connection(Link& link, Workers& workers, int fd, OrNone<TlsSession> tls) {
  (link.*kAdd)(workers, fd, tls.value_or(nullptr));
}

}  // namespace

void bind_transports(py::module_& m) {
  py::class_<Workers>(m, "Workers")
      .def(py::init<uint32_t>(), "count"_a)
      .def("poke", &Workers::poke)
      .def("stop", &Workers::stop, WithoutGil());

  m.attr("FRAME_SLOT_BYTES") = FrameSlots::kBytesEach;
  Shared<Outbox>(m, "Outbox")
      .def(py::init<std::shared_ptr<Mapping>>(), "memory"_a)
      .def("served_by", &Outbox::served_by, "engine"_a, "address"_a)
      .def("review", [](Outbox& self, double s) { self.review(to_ns(s)); }, "seconds"_a);
  Shared<Inbox>(m, "Inbox")
      .def(py::init<std::shared_ptr<Mapping>>(), "memory"_a)
      .def("use_reader", &Inbox::use_reader, "workers"_a, "fd"_a)
      .def("review", [](Inbox& self, double s) { return self.review(to_ns(s)); }, "seconds"_a);

  Shared<Share> share(m, "Share");
  share.def(py::init<int, int>(), "pool_fd"_a, "control_table_fd"_a);
  def_mapping(share, &Share::pool);

  py::enum_<Carriage>(m, "Carriage")
      .value("CHECKED", Carriage::kChecked)
      .value("UNCHECKED", Carriage::kUnchecked)
      .value("REFERENCE", Carriage::kReference);
  Shared<Link>(m, "Link")
      .def(py::init<std::shared_ptr<DataPlane>, uint64_t, Carriage, int>(), "data_plane"_a, "id"_a,
           "carriage"_a, "version"_a)
      .def_property_readonly("resumable", &Link::resumable)
      .def("moved_at", [](const Link& link) { return link.moved_ns * 1e-9; })
      .def("data_connection_has_failed", &Link::data_connection_has_failed)
      .def("drop_data_connections", &Link::drop_data_connections)
      .def("find_gaps", &Link::find_gaps)
      .def("use_fabric", &Link::use_fabric, "outbox"_a, "inbox"_a)
      .def("add_send_connection", &add_connection<&Link::add_send_connection>, "workers"_a, "fd"_a,
           "tls"_a)
      .def("add_receive_connection", &add_connection<&Link::add_receive_connection>, "workers"_a,
           "fd"_a, "tls"_a)
      .def("add_share", &Link::add_share, "id"_a, "share"_a)
      .def("drop_share", &Link::drop_share, "id"_a, WithoutGil())
      .def("close", &Link::close, WithoutGil());
}

}  // namespace kvxferd
