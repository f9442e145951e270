// The memories that a client and its daemon share.
#include "bindings/common.h"
#include "shm/control_table.h"
#include "shm/device_progress.h"
#include "shm/direct_ring.h"

namespace kvxferd {
namespace {

// A method of ControlEntry, as one of the table that takes the entry's index first.
template <typename Result, typename... Arguments>
auto on_entry(Result (ControlEntry::*method)(Arguments...)) {
  return [method](ControlTable& table, uint32_t index, Arguments... arguments) {
    return (table.entry(index).*method)(arguments...);
  };
}

bool is_complete(ControlTable& table, uint32_t index) { return table.entry(index).complete(); }

bool has_layer(ControlTable& table, uint32_t index, uint32_t layer) {
  return layer < kLayersMax && table.entry(index).has_layer(layer);
}

uint32_t count_changes(ControlTable& table, uint32_t index, bool per_layer) {
  if (per_layer) table.entry(index).watch_layers();
  return table.entry(index).changes(per_layer).load();
}

// Sleeps while the count of changes is `seen`, for so long at most. Returns is_complete().
bool await_change(ControlTable& table, uint32_t index, bool per_layer, uint32_t seen,
                  double seconds) {
  futex_wait(table.entry(index).changes(per_layer), seen, to_ns(seconds));
  return is_complete(table, index);
}

bool has_passed(DeviceProgress& progress, uint64_t sequence) {
  return progress.passed_sequence() >= sequence;
}

}  // namespace

void bind_shm(py::module_& m) {
  m.def("prefer_node", &prefer_node, "node"_a);
  m.def("start_unmapper", &start_unmapper);
  Shared<Mapping>(m, "Mapping", py::buffer_protocol())
      .def(py::init([](int fd) { return std::make_shared<Mapping>(fd, Access::kWrite); }), "fd"_a)
      .def("prefer_node", &Mapping::prefer_node, "node"_a)
      .def("prefer_huge_pages", &Mapping::prefer_huge_pages, WithoutGil())
      .def("populate", &Mapping::populate, "offset"_a, "size"_a, WithoutGil())
      .def_buffer([](Mapping& mapping) {
        return py::buffer_info(reinterpret_cast<uint8_t*>(mapping.data()), mapping.size());
      });

  m.attr("CONTROL_TABLE_BYTES") = ControlTable::kBytes;
  m.attr("CONTROL_ENTRY_COUNT") = kControlEntryCount;
  m.attr("LAYERS_MAX") = kLayersMax;
  const auto map_table = [](int fd) { return std::make_shared<ControlTable>(fd, Access::kWrite); };
  Shared<ControlTable>(m, "ControlTable")
      .def(py::init(map_table), "fd"_a)
      .def("open", on_entry(&ControlEntry::open), "entry"_a, "generation"_a)
      .def("reissue", on_entry(&ControlEntry::reissue), "entry"_a, "generation"_a)
      .def("revoke", on_entry(py::overload_cast<>(&ControlEntry::revoke)), "entry"_a)
      .def("await_layers", on_entry(&ControlEntry::await_layers), "entry"_a, "layers"_a)
      .def("expect_load", on_entry(&ControlEntry::expect_load), "entry"_a)
      .def("announce_end", on_entry(&ControlEntry::announce_end), "entry"_a)
      .def("complete", &is_complete, "entry"_a)
      .def("has_layer", &has_layer, "entry"_a, "layer"_a)
      .def("changes", &count_changes, "entry"_a, "per_layer"_a)
      .def("wait", &await_change, "entry"_a, "per_layer"_a, "seen"_a, "seconds"_a, WithoutGil());

  m.attr("DEVICE_PROGRESS_BYTES") = DeviceProgress::kBytes;
  Shared<DeviceProgress>(m, "DeviceProgress")
      .def(py::init<int>(), "fd"_a)
      .def("nudge", &DeviceProgress::nudge)
      .def("has_passed", &has_passed, "sequence"_a);

  py::enum_<Ring::Use>(m, "RingUse")
      .value("OWN", Ring::Use::kOwn)
      .value("SHARED_STAGING", Ring::Use::kSharedStaging);
  m.def("ring_file_bytes", &Ring::file_bytes, "ring_bytes"_a, "use"_a);
  Shared<Ring> ring(m, "Ring");
  ring.def(py::init<int, uint64_t, Ring::Use>(), "fd"_a, "ring_bytes"_a, "use"_a);
  def_mapping(ring, &Ring::mapping);
  py::class_<DirectRing, Ring, std::shared_ptr<DirectRing>>(m, "DirectRing")
      .def(py::init<int, uint64_t>(), "fd"_a, "ring_bytes"_a)
      .def_static("file_bytes", &DirectRing::file_bytes, "ring_bytes"_a)
      .def_property_readonly("slots", &DirectRing::slots)
      .def_property_readonly("slot_bytes", &DirectRing::slot_bytes)
      .def_property_readonly("registered_bytes", &DirectRing::registered_bytes)
      .def_property_readonly("device_bytes", &DirectRing::device_bytes);
}

}  // namespace kvxferd
