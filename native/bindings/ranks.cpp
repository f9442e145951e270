// An attached rank and its streams, for the daemon.
#include "bindings/common.h"
#include "dataplane/rank_thread.h"

namespace kvxferd {
namespace {

using ExtentRows = std::vector<std::tuple<uint64_t, uint64_t>>;
using SiteRows = std::vector<std::tuple<uint64_t, uint32_t, uint32_t>>;
using SpanRows = std::vector<
    std::tuple<uint32_t, uint32_t, uint64_t, uint32_t, uint32_t, uint32_t, uint32_t, uint32_t>>;
using SegmentPlanRows = std::vector<std::tuple<uint32_t, uint32_t, SpanRows>>;

Plan make_plan(uint32_t first_layer, std::vector<uint16_t> layer_kinds,
               const std::vector<SegmentPlanRows>& rows) {
  std::vector<std::vector<SegmentPlan>> kinds;
  for (const SegmentPlanRows& kind : rows) {
    auto& segment_plans = kinds.emplace_back();
    for (const auto& [tokens, block_tokens, spans] : kind) {
      segment_plans.emplace_back(tokens, block_tokens, records<Span>(spans));
    }
  }
  return Plan(first_layer, std::move(layer_kinds), std::move(kinds));
}

PoolEntries make_pool_entries(std::shared_ptr<Mapping> memory,
                              const std::vector<ExtentRows>& entries,
                              const std::vector<std::tuple<uint64_t, uint32_t>>& layers,
                              const std::vector<std::vector<ExtentRows>>& rows) {
  std::vector<std::vector<PoolEntries::Extents>> kinds;
  for (const auto& kind : rows) kinds.push_back(nested_records<PoolEntries::Extent>(kind));
  return PoolEntries(std::move(memory), nested_records<PoolEntries::Extent>(entries),
                     records<PoolEntries::Layer>(layers), kinds);
}

template <typename Transfer>
std::pair<bool, double> progress_of(const Transfer& stream) {
  const Progress progress = stream.progress();
  return {progress.ready, progress.at_ns * 1e-9};
}

py::list repeat_rows(const std::vector<Repeat>& repeats) {
  py::list rows;
  for (const auto& [link, part] : repeats) {
    py::list gaps;
    for (const Gap& gap : part.gaps)
      gaps.append(py::make_tuple(gap.layer, gap.segment, gap.offset));
    rows.append(py::make_tuple(link, part.stream, part.attempt, gaps));
  }
  return rows;
}

void bind_places(py::module_& m) {
  Shared<Pool>(m, "Pool")
      .def(py::init([](std::optional<int> fd, std::shared_ptr<ControlTable> control_table,
                       const std::vector<uint32_t>& blocks, const std::vector<SiteRows>& sites) {
        return std::make_shared<Pool>(fd, std::move(control_table), blocks,
                                      nested_records<Site>(sites));
      }))
      .def_property_readonly("size", [](Pool& pool) { return pool.mapping().size(); })
      .def(
          "populate",
          [](Pool& pool, size_t at, size_t bytes) { pool.mapping().populate(at, bytes); },
          WithoutGil());
  py::class_<Plan>(m, "Plan").def(py::init(&make_plan));
  py::class_<PoolEntries>(m, "PoolEntries").def(py::init(&make_pool_entries));
}

void bind_streams(py::module_& m) {
  Shared<Outbound>(m, "Outbound")
      .def(py::init<std::shared_ptr<AttachedRank>, Traffic, uint32_t, uint64_t, BlockTables,
                    uint32_t>())
      .def("extend", &Outbound::extend)
      .def("branch", &Outbound::branch)
      .def("rewind",
           [](Outbound& stream, uint64_t attempt,
              const std::vector<std::tuple<uint32_t, uint32_t, uint64_t>>& gaps) {
             stream.rewind(attempt, records<Gap>(gaps));
           })
      .def("obstacle", &Outbound::obstacle)
      .def("drained", &Outbound::drained)
      .def("hold", &Outbound::hold)
      .def("release", &Outbound::release)
      .def("hear_of_load", &Outbound::hear_of_load)
      .def("start",
           [](Outbound& stream, std::shared_ptr<Link> link, uint64_t transfer, uint64_t share,
              Plan plan) { stream.start(std::move(link), transfer, share, std::move(plan)); })
      .def("close", &Outbound::close)
      .def("progress", &progress_of<Outbound>)
      .def("written_at", [](const Outbound& stream) { return stream.written_ns() * 1e-9; });
  Shared<Inbound>(m, "Inbound")
      .def(py::init<std::shared_ptr<AttachedRank>, uint64_t, uint32_t, uint64_t, BlockTables,
                    Plan>())
      .def("listen", &Inbound::listen)
      .def("add_part", &Inbound::add_part)
      .def("obstacle", &Inbound::obstacle)
      .def("take_dropped", [](Inbound& stream) { return repeat_rows(stream.take_dropped()); })
      .def("last_bytes", [](Inbound& stream) { return repeat_rows(stream.last_bytes()); })
      .def("precede", &Inbound::precede)
      .def("close", &Inbound::close)
      .def("complete", &Inbound::complete)
      .def("progress", &progress_of<Inbound>);
}

void bind_dp_groups(py::module_& m) {
  Shared<DpGroup>(m, "DpGroup")
      .def(py::init([](bool equal_shares, std::shared_ptr<Ring> ring) {
        return std::make_shared<DpGroup>(equal_shares,
                                         ring ? std::make_shared<SharedStaging>(ring) : nullptr);
      }))
      .def("drop_shared_staging",
           [](DpGroup& dp_group, DataPlane& data_plane) {
             std::shared_ptr<SharedStaging> freed_after_the_unlock;
             std::lock_guard lock(data_plane.mutex);
             freed_after_the_unlock.swap(dp_group.shared_staging);
           })
      .def("reclaim", [](DpGroup& dp_group, DataPlane& data_plane) {
        std::lock_guard lock(data_plane.mutex);
        if (dp_group.shared_staging) dp_group.shared_staging->reclaim();
      });
  using S = const RankStatistics&;
  py::class_<RankStatistics>(m, "RankStatistics")
      .def_property_readonly("step_at", [](S s) { return s.counts.at_ns * 1e-9; })
      .def_property_readonly("own_tokens", [](S s) { return s.counts.own_tokens; })
      .def_property_readonly("dp_tokens", [](S s) { return s.counts.dp_tokens; })
      .def("decodes", [](S s, uint32_t dp) { return s.counts.decodes(dp); })
      .def_readonly("in_step", &RankStatistics::in_step)
      .def_readonly("window_bytes", &RankStatistics::window_bytes)
      .def_readonly("staging_bytes", &RankStatistics::staging_bytes)
      .def_readonly("waiting_bytes", &RankStatistics::waiting_bytes)
      .def_property_readonly("moved_bytes", [](S s) {
        return std::array{s.moved.sent, s.moved.received, s.moved.saved, s.moved.loaded};
      });
}

void bind_scheduler(py::module_& m) {
  using C = const Copying&;
  py::class_<Copying>(m, "Copying")
      .def_property_readonly("fault", [](C c) -> std::optional<py::bytes> { return c.fault; })
      .def_property_readonly("to_host_silence", [](C c) { return c.to_host_silence_ns * 1e-9; })
      .def_property_readonly("to_device_silence", [](C c) { return c.to_device_silence_ns * 1e-9; })
      .def_readonly("paused", &Copying::paused)
      .def_readonly("holds_up_a_data_connection", &Copying::holds_up_a_data_connection);
  py::class_<RankThread>(m, "RankThread")
      .def(py::init<std::shared_ptr<AttachedRank>>())
      .def("close", &RankThread::close)
      .def("poke", &RankThread::poke)
      .def("set_rules", &RankThread::set_rules)
      .def("seat", &RankThread::seat)
      .def("join",
           [](RankThread& scheduler, std::shared_ptr<DpGroup> dp_group, uint32_t dp,
              uint64_t token_bytes) { scheduler.join(std::move(dp_group), {dp, token_bytes}); })
      .def("use_shared_staging", &RankThread::use_shared_staging)
      .def("standing", &RankThread::standing)
      .def("watch", &RankThread::watch)
      .def("ring_bytes", &RankThread::ring_bytes)
      .def("copying", &RankThread::copying)
      .def("take_resumed", &RankThread::take_resumed)
      .def("save",
           [](RankThread& scheduler, uint64_t id, const std::shared_ptr<Outbound>& stream,
              Plan plan, PoolEntries pool_entries) {
             scheduler.copier().save(id, stream, std::move(plan), std::move(pool_entries));
           })
      .def("forget_save",
           [](RankThread& scheduler, uint64_t id) { scheduler.copier().forget_save(id); })
      .def("load",
           [](RankThread& scheduler, std::shared_ptr<Inbound> stream, PoolEntries pool_entries,
              uint32_t layers_present) {
             scheduler.copier().load(std::move(stream), std::move(pool_entries), layers_present);
           })
      .def("supply", [](RankThread& scheduler, const Inbound& stream, uint32_t layers_present) {
        scheduler.copier().supply(stream, layers_present);
      });
}

}  // namespace

void bind_ranks(py::module_& m) {
  py::enum_<Traffic>(m, "Traffic").value("SAVE", Traffic::kSave).value("SEND", Traffic::kSend);
  py::class_<GateRules>(m, "GateRules")
      .def(py::init([](std::array<bool, kTrafficKinds> gated, uint64_t window_bytes,
                       uint32_t prefetch_layers, double prefetch_share, double stagger,
                       double deadline) {
        return GateRules{gated,          window_bytes,   prefetch_layers,
                         prefetch_share, to_ns(stagger), to_ns(deadline)};
      }));
  bind_places(m);
  Shared<AttachedRank>(m, "AttachedRank")
      .def(py::init<std::shared_ptr<DataPlane>, uint64_t, std::shared_ptr<Pool>,
                    std::shared_ptr<DeviceProgress>, GateRules, std::shared_ptr<Ring>>());
  bind_streams(m);
  bind_dp_groups(m);
  bind_scheduler(m);
}

}  // namespace kvxferd
