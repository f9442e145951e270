// kvxferd._native. Its stub, kvxferd/_native.pyi, documents the Python view.
#include <system_error>
#include <tuple>

#include "base/unmapper.h"
#include "bindings/common.h"
#include "dataplane/link.h"
#include "dataplane/outbound.h"
#include "signals/client.h"
#include "signals/readers.h"
#include "transports/mooncake/inbox.h"
#include "transports/mooncake/outbox.h"

namespace kvxferd {
namespace {

using ChunkRows = std::vector<std::tuple<int32_t, int32_t, int32_t>>;
using BindingRows = std::vector<std::tuple<std::shared_ptr<Outbound>, uint32_t>>;

py::tuple take_spans(DataPlane& data_plane) {
  std::unique_lock lock(data_plane.mutex);
  const auto [spans, dropped] = data_plane.trace.take();
  lock.unlock();
  py::list rows;
  for (const TraceSpan& span : spans) {
    rows.append(py::make_tuple(static_cast<int>(span.kind), span.attached, span.layer, span.bytes,
                               span.began_ns, span.ended_ns));
  }
  return py::make_tuple(rows, dropped);
}

py::list find_gaps(Link& link) {
  py::list parts;
  for (const Unfinished& part : link.find_gaps()) {
    py::list gaps;
    for (const Gap& gap : part.gaps)
      gaps.append(py::make_tuple(gap.layer, gap.segment, gap.offset));
    parts.append(py::make_tuple(part.transfer, part.stream, part.attempt, gaps));
  }
  return parts;
}

void bind_mapping(py::module_& m) {
  Shared<Mapping>(m, "Mapping", py::buffer_protocol())
      .def(py::init([](int fd) { return std::make_shared<Mapping>(fd, Access::kWrite); }))
      .def("prefer_node", &Mapping::prefer_node)
      .def("prefer_huge_pages", &Mapping::prefer_huge_pages, WithoutGil())
      .def("populate", &Mapping::populate, WithoutGil())
      .def_buffer([](Mapping& mapping) {
        return py::buffer_info(reinterpret_cast<uint8_t*>(mapping.data()), mapping.size());
      });
}

void bind_shared_memory(py::module_& m) {
  m.attr("CONTROL_TABLE_BYTES") = ControlTable::kBytes;
  m.attr("CONTROL_ENTRY_COUNT") = kControlEntryCount;
  m.attr("LAYERS_MAX") = kLayersMax;
  Shared<ControlTable>(m, "ControlTable")
      .def(py::init([](int fd) { return std::make_shared<ControlTable>(fd, Access::kWrite); }))
      .def("open", [](ControlTable& b, uint32_t control_entry,
                      uint64_t generation) { b.control_entry(control_entry).open(generation); })
      .def("reissue",
           [](ControlTable& b, uint32_t control_entry, uint64_t generation) {
             b.control_entry(control_entry).reissue(generation);
           })
      .def("revoke", [](ControlTable& b,
                        uint32_t control_entry) { return b.control_entry(control_entry).revoke(); })
      .def("complete",
           [](ControlTable& b, uint32_t control_entry) {
             return b.control_entry(control_entry).complete();
           })
      .def("has_layer",
           [](ControlTable& b, uint32_t control_entry, uint32_t layer) {
             return layer < kLayersMax && b.control_entry(control_entry).has_layer(layer);
           })
      .def("await_layers",
           [](ControlTable& b, uint32_t control_entry, uint32_t layers) {
             b.control_entry(control_entry).await_layers(layers);
           })
      .def("expect_load",
           [](ControlTable& b, uint32_t control_entry) {
             b.control_entry(control_entry).expect_load();
           })
      .def("announce_end",
           [](ControlTable& b, uint32_t control_entry) {
             b.control_entry(control_entry).announce_end();
           })
      .def("changes",
           [](ControlTable& b, uint32_t control_entry, bool per_layer) {
             return b.control_entry(control_entry).changes(per_layer).load();
           })
      .def(
          "wait",
          [](ControlTable& b, uint32_t control_entry, bool per_layer, uint32_t seen,
             double seconds) {
            futex_wait(b.control_entry(control_entry).changes(per_layer), seen, to_ns(seconds));
            return b.control_entry(control_entry).complete();
          },
          WithoutGil());
  m.attr("DEVICE_PROGRESS_BYTES") = DeviceProgress::kBytes;
  Shared<DeviceProgress>(m, "DeviceProgress")
      .def(py::init<int>())
      .def("wake", &DeviceProgress::wake)
      .def("nudge", &DeviceProgress::nudge)
      .def("has_passed", [](DeviceProgress& device_progress, uint64_t mark) {
        return device_progress.marks_passed() >= mark;
      });
  py::enum_<Ring::Use>(m, "RingUse")
      .value("OWN", Ring::Use::kOwn)
      .value("OWN_WITHOUT_REPEATS", Ring::Use::kOwnWithoutRepeats)
      .value("SHARED_STAGING", Ring::Use::kSharedStaging);
  m.def("ring_file_bytes", &Ring::file_bytes);
  Shared<Ring>(m, "Ring")
      .def(py::init<int, uint64_t, Ring::Use>())
      .def_property_readonly("size", [](Ring& ring) { return ring.mapping().size(); })
      .def(
          "populate",
          [](Ring& ring, size_t at, size_t bytes) { ring.mapping().populate(at, bytes); },
          WithoutGil());
}

void bind_data_plane(py::module_& m) {
  py::enum_<EventKind>(m, "EventKind")
      .value("COMPLETE", EventKind::kComplete)
      .value("DAMAGED", EventKind::kDamaged)
      .value("INVALID", EventKind::kInvalid)
      .value("LINK_CLOSED", EventKind::kLinkClosed)
      .value("LINK_DAMAGED", EventKind::kLinkDamaged)
      .value("SAVED", EventKind::kSaved)
      .value("PASSED", EventKind::kPassed);
  Shared<DataPlane>(m, "DataPlane")
      .def(py::init<uint64_t, uint64_t, bool>())
      .def("descriptors",
           [](DataPlane& data_plane) {
             return py::make_tuple(data_plane.python->bell.fd(),
                                   data_plane.python_soon->alarm.fd());
           })
      .def("set_rates", &DataPlane::set_rates)
      .def("stats", &DataPlane::read_stats)
      .def("trace", [](DataPlane& data_plane, bool on) { data_plane.trace.turn(on); })
      .def("take_spans", &take_spans)
      .def("take_events", [](DataPlane& data_plane) {
        py::list out;
        for (const Event& event : data_plane.take_events()) {
          out.append(py::make_tuple(event.kind, event.subject, event.detail));
        }
        return out;
      });
  py::class_<Workers>(m, "Workers")
      .def(py::init<uint32_t>())
      .def("poke", &Workers::poke)
      .def("stop", &Workers::stop, WithoutGil());
}

void bind_links(py::module_& m) {
  py::enum_<Carriage>(m, "Carriage")
      .value("CHECKED", Carriage::kChecked)
      .value("UNCHECKED", Carriage::kUnchecked)
      .value("REFERENCE", Carriage::kReference);
  Shared<Share>(m, "Share")
      .def(py::init<int, int>())
      .def_property_readonly("size", [](Share& share) { return share.pool.size(); })
      .def(
          "populate", [](Share& share, size_t at, size_t bytes) { share.pool.populate(at, bytes); },
          WithoutGil());
  Shared<Link>(m, "Link")
      .def(py::init<std::shared_ptr<DataPlane>, uint64_t, Carriage, int>())
      .def_property_readonly("resumable", &Link::resumable)
      .def("moved_at", [](const Link& link) { return link.moved_ns * 1e-9; })
      .def("data_connection_has_failed", &Link::data_connection_has_failed)
      .def("drop_data_connections", &Link::drop_data_connections)
      .def("find_gaps", &find_gaps)
      .def("use_fabric", &Link::use_fabric)
      .def("add_send_connection", &Link::add_send_connection)
      .def("add_receive_connection", &Link::add_receive_connection)
      .def("add_share", &Link::add_share)
      .def("drop_share", &Link::drop_share, WithoutGil())
      .def("close", &Link::close, WithoutGil());
}

void bind_signals(py::module_& m) {
  Shared<Steps>(m, "Steps")
      .def(py::init<std::shared_ptr<DataPlane>>())
      .def("declare",
           [](Steps& steps, uint64_t step, uint32_t layers, const BindingRows& bindings,
              uint64_t run, const ChunkRows& chunks) {
             steps.declare(step, layers, records<Binding>(bindings), run, records<Chunk>(chunks));
           })
      .def("end", &Steps::end)
      .def("in_doubt", &Steps::in_doubt);
  py::class_<QueueReader>(m, "QueueReader")
      .def(py::init<std::shared_ptr<Steps>, std::shared_ptr<ControlTable>, int, uint64_t>())
      .def("error", &QueueReader::error)
      .def("close", &QueueReader::close, WithoutGil());
  py::class_<CounterReader>(m, "CounterReader")
      .def(py::init<std::shared_ptr<Steps>, int, int>())
      .def("follow", &CounterReader::follow)
      .def("unfollow", &CounterReader::unfollow)
      .def("close", &CounterReader::close, WithoutGil());
  Shared<Signaller>(m, "Signaller")
      .def(py::init([](int queue, uint64_t step, uint32_t layers, const ChunkRows& chunks) {
        return std::make_shared<Signaller>(queue, step, layers, records<Chunk>(chunks));
      }))
      .def("signal", &Signaller::signal)
      .def("finish", &Signaller::finish);
  py::class_<QueueGuard>(m, "QueueGuard")
      .def(py::init<std::shared_ptr<ControlTable>, int>())
      .def("close", &QueueGuard::close, WithoutGil());
}

}  // namespace
}  // namespace kvxferd

PYBIND11_MODULE(_native, m) {
  using namespace kvxferd;
  py::register_local_exception_translator([](std::exception_ptr thrown) {
    try {
      if (thrown) std::rethrow_exception(thrown);
    } catch (const std::system_error& error) {
      py::set_error(PyExc_OSError, py::make_tuple(error.code().value(), error.what()));
    }
  });
  m.def("kernels",
        [] { return std::pair(crc_kernels().front().name, store_kernels().front().name); });
  m.def("prefer_node", &prefer_node);
  m.def("start_unmapper", &start_unmapper);
  bind_mapping(m);
  bind_devices(m);
  bind_shared_memory(m);
  bind_stats(m);
  bind_data_plane(m);
  bind_tls(m);
  bind_links(m);
  bind_ranks(m);
  bind_cluster(m);
  bind_signals(m);
  bind_engine(m);
  bind_gather(m);
  bind_metadata(m);
}
