// A rank's KV cache, plans over it, and the streams that carry them out.
#include "bindings/records.h"
#include "dataplane/link.h"
#include "signals/outbound_table.h"

namespace kvxferd {

KVXFERD_AS_TUPLE(Repeat, link, stream, attempt, gaps)
KVXFERD_AS_TUPLE(Site, offset, block_bytes, group)
KVXFERD_AS_TUPLE(Span, first_block, blocks, offset, run_bytes, runs, run_stride, rows, row_stride)

inline auto as_tuple(const Progress& p) { return std::tuple(p.ready, p.at_ns * 1e-9); }

namespace {

using SegmentRows = std::vector<std::tuple<uint32_t, uint32_t, std::vector<Span>>>;

Plan make_plan(uint32_t first_layer, std::vector<uint16_t> layer_kinds,
               std::vector<SegmentRows> rows) {
  std::vector<std::vector<SegmentPlan>> kinds;
  for (SegmentRows& kind : rows) {
    auto& segments = kinds.emplace_back();
    for (auto& row : kind) segments.push_back(std::make_from_tuple<SegmentPlan>(std::move(row)));
  }
  return Plan(first_layer, std::move(layer_kinds), std::move(kinds));
}

GateRules make_rules(std::array<bool, kTrafficKinds> gated, uint64_t window_bytes,
                     uint32_t prefetch_layers, double prefetch_share, double stagger,
                     double deadline) {
  return {gated, window_bytes, prefetch_layers, prefetch_share, to_ns(stagger), to_ns(deadline)};
}

auto attach(std::shared_ptr<DataPlane> data_plane, uint64_t id, std::shared_ptr<KvCache> cache,
            std::shared_ptr<DeviceProgress> progress, GateRules rules, OrNone<Ring> ring) {
  return std::make_shared<AttachedRank>(data_plane, id, cache, progress, rules,
                                        ring.value_or(nullptr));
}

void start_on(Outbound& self, std::shared_ptr<Link> link, uint64_t id, uint64_t share, Plan plan) {
  self.start(std::move(link), id, share, std::move(plan));
}

void start_direct(Outbound& self, std::shared_ptr<Link> link, uint64_t id, Plan plan,
                  std::shared_ptr<DirectRoute> route) {
  self.start(std::move(link), id, 0, std::move(plan), std::move(route));
}

OrNone<Outbound> find_outbound(const OutboundTable& table, uint64_t handle) {
  if (auto stream = table.find(handle)) return stream;
  return {};
}

void listen_to(Inbound& self, std::shared_ptr<Link> link) { self.listen(link); }

bool add_part_on(Inbound& self, std::shared_ptr<Link> link, uint64_t id, Plan plan) {
  return self.add_part(link, id, std::move(plan));
}

}  // namespace

void bind_streams(py::module_& m) {
  Shared<KvCache> cache(m, "KvCache");
  cache.def(py::init<std::optional<int>, std::shared_ptr<ControlTable>, std::vector<uint32_t>,
                     std::vector<std::vector<Site>>>(),
            "fd"_a, "control_table"_a, "blocks"_a, "sites"_a);
  def_mapping(cache, &KvCache::mapping);
  py::class_<Plan>(m, "Plan").def(py::init(&make_plan), "first_layer"_a, "layer_kinds"_a,
                                  "kinds"_a);
  py::class_<GateRules>(m, "GateRules")
      .def(py::init(&make_rules), "loads_saves_sends"_a, "window_bytes"_a, "prefetch_layers"_a,
           "prefetch_share"_a, "stagger_seconds"_a, "deadline_seconds"_a);
  Shared<AttachedRank>(m, "AttachedRank")
      .def(py::init(&attach), "data_plane"_a, "id"_a, "cache"_a, "progress"_a, "rules"_a, "ring"_a);

  py::enum_<Traffic>(m, "Traffic").value("SAVE", Traffic::kSave).value("SEND", Traffic::kSend);
  Shared<Outbound>(m, "Outbound")
      .def("extend", &Outbound::extend, "tables"_a)
      .def("branch", &Outbound::branch)
      .def("rewind", &Outbound::rewind, "attempt"_a, "gaps"_a)
      .def("obstacle", &Outbound::obstacle)
      .def("drained", &Outbound::drained)
      .def("release", &Outbound::release)
      .def("hear_of_load", &Outbound::hear_of_load)
      .def("start", &start_on, "link"_a, "transfer"_a, "share"_a, "plan"_a)
      .def("start_direct", &start_direct, "link"_a, "transfer"_a, "plan"_a, "route"_a)
      .def("close", &Outbound::close)
      .def("progress", &Outbound::progress)
      .def("written_at", [](const Outbound& self) { return self.written_ns() * 1e-9; });
  py::class_<OutboundTable>(m, "OutboundTable")
      .def(py::init<std::shared_ptr<AttachedRank>>(), "rank"_a)
      .def("open", &OutboundTable::open, "traffic"_a, "handle"_a, "control_entry"_a, "tables"_a,
           "written"_a, "held"_a)
      .def("restart", &OutboundTable::restart, "handle"_a, "generation"_a)
      .def("close", &OutboundTable::close, "handle"_a, "delivered"_a)
      .def("find", &find_outbound, "handle"_a)
      .def("__len__", &OutboundTable::size);
  Shared<Inbound>(m, "Inbound")
      .def(py::init<std::shared_ptr<AttachedRank>, uint64_t, uint32_t, uint64_t, BlockTables,
                    Plan>(),
           "rank"_a, "id"_a, "control_entry"_a, "generation"_a, "tables"_a, "plan"_a)
      .def("listen", &listen_to, "link"_a)
      .def("add_part", &add_part_on, "link"_a, "id"_a, "plan"_a)
      .def("obstacle", &Inbound::obstacle)
      .def("take_dropped", &Inbound::take_dropped)
      .def("last_bytes", &Inbound::last_bytes)
      .def("precede", &Inbound::precede, "reader"_a)
      .def("close", &Inbound::close)
      .def("complete", &Inbound::complete)
      .def("progress", &Inbound::progress);
}

}  // namespace kvxferd
