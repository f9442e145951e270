// Links, their data threads, and the native half of each transport.
#include "bindings/records.h"
#include "dataplane/link.h"
#include "transports/direct/bindings.h"
#include "transports/mooncake/bindings.h"
#include "transports/shm/bindings.h"
#include "transports/tcp/bindings.h"

namespace kvxferd {

KVXFERD_AS_TUPLE(Unfinished, transfer, stream, attempt, gaps)

namespace {

std::shared_ptr<Link> new_link(std::shared_ptr<DataPlane> data_plane, uint64_t id,
                               std::shared_ptr<Transport> transport, std::string name,
                               bool checksums, bool resumable) {
  return std::make_shared<Link>(data_plane, id, transport, LinkOptions{name, checksums, resumable});
}

template <auto kAdd>
void add_connection(Link& link, Workers& workers, int fd, OrNone<TlsSession> tls) {
  (link.*kAdd)(workers, fd, tls.value_or(nullptr));
}

}  // namespace

void bind_transports(py::module_& m) {
  py::class_<Workers>(m, "Workers")
      .def(py::init<uint32_t>(), "count"_a)
      .def("grow", &Workers::grow, "count"_a)
      .def("__len__", &Workers::size)
      .def("poke", &Workers::poke)
      .def("stop", &Workers::stop, WithoutGil());

  Shared<Transport>(m, "Transport");
  bind_tcp_transport(m);
  bind_shm_transport(m);
  bind_mooncake_transport(m);
  bind_direct_transport(m);

  py::enum_<Compression>(m, "Compression")
      .value("NEVER", Compression::kNever)
      .value("AUTO", Compression::kAuto)
      .value("ALWAYS", Compression::kAlways);
  Shared<Link>(m, "Link")
      .def(py::init(&new_link), "data_plane"_a, "id"_a, "transport"_a, "name"_a, "checksums"_a,
           "resumable"_a)
      .def("moved_at", [](const Link& link) { return link.moved_ns * 1e-9; })
      .def(
          "compress", [](Link& link, Compression when) { link.compression = when; }, "when"_a)
      .def("has_failed", &Link::has_failed)
      .def("drop_data_connections", &Link::drop_data_connections)
      .def("find_gaps", &Link::find_gaps)
      .def("add_send_connection", &add_connection<&Link::add_send_connection>, "workers"_a, "fd"_a,
           "tls"_a)
      .def("add_receive_connection", &add_connection<&Link::add_receive_connection>, "workers"_a,
           "fd"_a, "tls"_a)
      .def("close", &Link::close, WithoutGil());
}

}  // namespace kvxferd
