// The prefix pool's indexes and entries, and the same entries as objects of a tier.
#include "bindings/common.h"
#include "prefix/disk_index.h"
#include "prefix/disk_reader.h"
#include "prefix/host_index.h"
#include "prefix/store_objects.h"

namespace kvxferd {

KVXFERD_AS_TUPLE(Extent, offset, bytes)
KVXFERD_AS_TUPLE(EntryPlan::Layer, offsets, kind)
KVXFERD_AS_TUPLE(EntryPlan::Segment, group, extents)
KVXFERD_AS_TUPLE(Stretch, first_entry, end_entry, first_record, end_record, at)
KVXFERD_AS_TUPLE(BatchRun, file, first_page, first_row, batch_blocks, position, blocks)
KVXFERD_AS_TUPLE(DiskReader::Range, fd, offset, bytes, at)

namespace {

using Bytes = const py::bytes&;

Key key_in(Bytes packed) { return Key::only_in(packed); }

void bind_entries(py::module_& m) {
  Shared<Places>(m, "Places").def("__len__", &Places::count);
  Shared<EntryPlan>(m, "EntryPlan")
      .def(py::init<std::vector<EntryPlan::Layer>, std::vector<std::vector<EntryPlan::Segment>>>(),
           "layers"_a, "kinds"_a);
  const auto make_entries = [](std::shared_ptr<Mapping> memory, std::shared_ptr<EntryPlan> plan,
                               const std::vector<OrNone<Places>>& groups) {
    std::vector<std::shared_ptr<Places>> places;
    for (const auto& group : groups) places.push_back(group.value_or(nullptr));
    return PoolEntries(std::move(memory), std::move(plan), std::move(places));
  };
  py::class_<PoolEntries>(m, "PoolEntries")
      .def(py::init(make_entries), "memory"_a, "plan"_a, "groups"_a);
  const auto make_objects = [](PoolEntries entries, std::vector<uint32_t> layers, Bytes format,
                               Bytes keys, std::shared_ptr<Mapping> staging) {
    return StoreObjects(std::move(entries), std::move(layers), key_in(format), keys, staging);
  };
  py::class_<StoreObjects>(m, "StoreObjects")
      .def(py::init(make_objects), "entries"_a, "layers"_a, "format"_a, "keys"_a, "staging"_a)
      .def("pack", &StoreObjects::pack, "stretches"_a, WithoutGil())
      .def("unpack", &StoreObjects::unpack, "stretches"_a, WithoutGil());
}

void bind_host_index(py::module_& m) {
  Shared<HeadBits>(m, "Heads").def(py::init([](Bytes bits) { return HeadBits{bits}; }), "bits"_a);
  Shared<Scope>(m, "Scope")
      .def_readonly("entry_bytes", &Scope::entry_bytes)
      .def_readonly("entries", &Scope::entries)
      .def_readonly("reservations", &Scope::reservations)
      .def_readwrite("flushed", &Scope::flushed);
  py::class_<Reservation>(m, "Reservation")
      .def(py::init<std::shared_ptr<Scope>, Heads, uint32_t, uint32_t>(), "scope"_a, "heads"_a,
           "first_depth"_a = 0, "fetch"_a = 0)
      .def_readonly("places", &Reservation::places)
      .def_readwrite("keys", &Reservation::keys)
      .def_readonly("full", &Reservation::full);
  py::class_<Snapshot>(m, "Snapshot")
      .def_readonly("places", &Snapshot::places)
      .def_property_readonly("keys", [](const Snapshot& self) { return py::bytes(self.keys); });

  using Index = HostIndex&;
  const auto new_scope = [](Index self, Bytes label, uint64_t bytes, size_t heads, bool chained) {
    return self.new_scope(label, bytes, heads, chained);
  };
  const auto find = [](Index self, const Scope& scope, Bytes keys, const Heads& heads, bool use) {
    return py::bytes(self.find(scope, keys, heads, use));
  };
  const auto ancestors = [](Index self, const Scope& scope, Bytes key, size_t count) {
    return py::bytes(self.ancestors(scope, key_in(key), count));
  };
  const auto follow = [](Index self, Reservation& held, Bytes key) {
    self.follow(held, key_in(key));
  };
  const auto read = [](Index self, Reservation& held, Bytes keys) {
    auto [found, fetches] = self.read(held, keys);
    return std::pair(py::bytes(found), std::move(fetches));
  };
  const auto write = [](Index self, Reservation& held, Bytes keys, size_t evictions_max) {
    return self.write(held, keys, evictions_max);
  };
  const auto commit = [](Index self, Reservation& held, const Heads& wanted, size_t count) {
    return std::optional<py::bytes>(self.commit(held, wanted, count));
  };
  const auto snapshot = [](Index self, const Scope& scope, Bytes keys, const Heads& heads) {
    return self.snapshot(scope, keys, heads);
  };
  const auto take_losses = [](Index self) {
    std::vector<std::pair<py::bytes, py::bytes>> losses;
    for (const auto& [label, keys] : self.take_losses()) losses.emplace_back(label, keys);
    return losses;
  };
  py::class_<HostIndex>(m, "HostIndex")
      .def(py::init<uint64_t, size_t>(), "size"_a, "entries_max"_a)
      .def("new_scope", new_scope, "label"_a, "entry_bytes"_a, "head_bytes"_a, "chained"_a)
      .def("find", find, "scope"_a, "keys"_a, "heads"_a, "use"_a)
      .def("ancestors", ancestors, "scope"_a, "key"_a, "count"_a)
      .def("follow", follow, "reservation"_a, "parent"_a)
      .def("read", read, "reservation"_a, "keys"_a)
      .def("write", write, "reservation"_a, "keys"_a, "evictions_max"_a)
      .def("commit", commit, "reservation"_a, "wanted"_a, "count"_a)
      .def("release", &HostIndex::release, "reservation"_a, "count"_a)
      .def("snapshot", snapshot, "scope"_a, "keys"_a, "heads"_a)
      .def("unchanged", &HostIndex::unchanged, "snapshot"_a)
      .def("sweep", &HostIndex::sweep, "first"_a, "end"_a)
      .def("take_losses", take_losses)
      .def_property_readonly("numbers_used", &HostIndex::numbers_used)
      .def_property_readonly("used_bytes", &HostIndex::used_bytes)
      .def_property_readonly("entries", &HostIndex::entries)
      .def_readonly("size", &HostIndex::size)
      .def_readonly("evictions", &HostIndex::evictions)
      .def_readonly("uses", &HostIndex::uses)
      .def_readwrite("reports_losses", &HostIndex::reports_losses);
  const auto expand = [](Bytes keys, uint32_t count) { return py::bytes(block_keys(keys, count)); };
  m.def("block_keys", expand, "keys"_a, "blocks_per_key"_a);
}

void bind_disk_index(py::module_& m) {
  using Index = DiskIndex&;
  const auto rows = [](Bytes format, Bytes keys, uint32_t first_page, uint32_t end_page) {
    return py::bytes(DiskIndex::rows(key_in(format), keys, first_page, end_page));
  };
  const auto add = [](Index self, uint32_t file, Bytes format, Bytes rows, uint64_t pages) {
    return self.add(file, key_in(format), rows, pages);
  };
  const auto forget = [](Index self, uint32_t file, size_t first_row, size_t end_row) {
    return py::bytes(self.forget(file, first_row, end_row));
  };
  const auto find = [](Index self, Bytes format, Bytes keys) {
    auto [found, files] = self.find(key_in(format), keys);
    return std::pair(py::bytes(found), std::move(files));
  };
  const auto locate = [](Index self, Bytes format, Bytes keys) {
    return self.locate(key_in(format), keys);
  };
  py::class_<DiskIndex>(m, "DiskIndex")
      .def(py::init())
      .def_static("rows", rows, "format"_a, "keys"_a, "first_page"_a, "end_page"_a)
      .def("add", add, "file"_a, "format"_a, "rows"_a, "pages"_a)
      .def("forget", forget, "file"_a, "first_row"_a, "end_row"_a)
      .def("close", &DiskIndex::close, "file"_a)
      .def("find", find, "format"_a, "keys"_a)
      .def("locate", locate, "format"_a, "keys"_a)
      .def("rows_of", &DiskIndex::rows_of, "file"_a)
      .def_property_readonly("blocks", &DiskIndex::blocks);
}

void bind_disk_reader(py::module_& m) {
  const auto read = [](DiskReader& self, const std::vector<DiskReader::Range>& ranges,
                       const Mapping& memory) {
    return self.read(ranges, {memory.data(), memory.size()});
  };
  py::class_<DiskReader>(m, "DiskReader")
      .def(py::init())
      .def("read", read, "ranges"_a, "memory"_a, WithoutGil());
}

}  // namespace

void bind_prefix(py::module_& m) {
  bind_entries(m);
  bind_host_index(m);
  bind_disk_index(m);
  bind_disk_reader(m);
}

}  // namespace kvxferd
