// An attached rank and its streams, for the daemon.
#include "bindings/common.h"
#include "resident/scheduler.h"

namespace kvxferd {
namespace {

using ExtentRows = std::vector<std::tuple<uint64_t, uint64_t>>;
using SiteRows = std::vector<std::tuple<uint64_t, uint32_t, uint32_t>>;
using SpanRows = std::vector<
    std::tuple<uint32_t, uint32_t, uint64_t, uint32_t, uint32_t, uint32_t, uint32_t, uint32_t>>;
using CourseRows = std::vector<std::tuple<uint32_t, uint32_t, SpanRows>>;

Plan make_plan(uint32_t first_layer, std::vector<uint16_t> layer_kinds,
               const std::vector<CourseRows>& rows) {
  std::vector<std::vector<Course>> kinds;
  for (const CourseRows& kind : rows) {
    auto& courses = kinds.emplace_back();
    for (const auto& [tokens, block_tokens, spans] : kind) {
      courses.emplace_back(tokens, block_tokens, records<Span>(spans));
    }
  }
  return Plan(first_layer, std::move(layer_kinds), std::move(kinds));
}

Shelf make_shelf(std::shared_ptr<Mapping> memory, const std::vector<ExtentRows>& entries,
                 const std::vector<std::tuple<uint64_t, uint32_t>>& layers,
                 const std::vector<std::vector<ExtentRows>>& rows) {
  std::vector<std::vector<Shelf::Extents>> kinds;
  for (const auto& kind : rows) kinds.push_back(nested_records<Shelf::Extent>(kind));
  return Shelf(std::move(memory), nested_records<Shelf::Extent>(entries),
               records<Shelf::Layer>(layers), kinds);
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
    for (const Gap& gap : part.gaps) gaps.append(py::make_tuple(gap.layer, gap.strand, gap.offset));
    rows.append(py::make_tuple(link, part.stream, part.attempt, gaps));
  }
  return rows;
}

void bind_places(py::module_& m) {
  Shared<Pool>(m, "Pool")
      .def(py::init([](std::optional<int> fd, std::shared_ptr<Board> board,
                       const std::vector<uint32_t>& blocks, const std::vector<SiteRows>& sites) {
        return std::make_shared<Pool>(fd, std::move(board), blocks, nested_records<Site>(sites));
      }))
      .def_property_readonly("size", [](Pool& pool) { return pool.mapping().size(); })
      .def(
          "populate",
          [](Pool& pool, size_t at, size_t bytes) { pool.mapping().populate(at, bytes); },
          WithoutGil());
  py::class_<Plan>(m, "Plan").def(py::init(&make_plan));
  py::class_<Shelf>(m, "Shelf").def(py::init(&make_shelf));
}

void bind_streams(py::module_& m) {
  Shared<Outbound>(m, "Outbound")
      .def(
          py::init<std::shared_ptr<Resident>, Traffic, uint32_t, uint64_t, BlockTables, uint32_t>())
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
      .def(py::init<std::shared_ptr<Resident>, uint64_t, uint32_t, uint64_t, BlockTables, Plan>())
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

void bind_crews(py::module_& m) {
  Shared<Crew>(m, "Crew")
      .def(py::init([](bool equal_shares, std::shared_ptr<Ring> ring) {
        return std::make_shared<Crew>(equal_shares,
                                      ring ? std::make_shared<Commons>(ring) : nullptr);
      }))
      .def("drop_commons",
           [](Crew& crew, Hub& hub) {
             std::shared_ptr<Commons> freed_after_the_unlock;
             std::lock_guard lock(hub.mutex);
             freed_after_the_unlock.swap(crew.commons);
           })
      .def("reclaim", [](Crew& crew, Hub& hub) {
        std::lock_guard lock(hub.mutex);
        if (crew.commons) crew.commons->reclaim();
      });
  using S = const Standing&;
  py::class_<Standing>(m, "Standing")
      .def_property_readonly("step_at", [](S s) { return s.counts.at_ns * 1e-9; })
      .def_property_readonly("own_tokens", [](S s) { return s.counts.own_tokens; })
      .def_property_readonly("dp_tokens", [](S s) { return s.counts.dp_tokens; })
      .def("decodes", [](S s, uint32_t dp) { return s.counts.decodes(dp); })
      .def_readonly("in_step", &Standing::in_step)
      .def_readonly("window_bytes", &Standing::window_bytes)
      .def_readonly("staging_bytes", &Standing::staging_bytes)
      .def_readonly("waiting_bytes", &Standing::waiting_bytes)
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
      .def_readonly("holds_up_a_lane", &Copying::holds_up_a_lane);
  py::class_<Scheduler>(m, "Scheduler")
      .def(py::init<std::shared_ptr<Resident>>())
      .def("close", &Scheduler::close)
      .def("poke", &Scheduler::poke)
      .def("set_rules", &Scheduler::set_rules)
      .def("seat", &Scheduler::seat)
      .def("join", [](Scheduler& scheduler, std::shared_ptr<Crew> crew, uint32_t dp,
                      uint64_t token_bytes) { scheduler.join(std::move(crew), {dp, token_bytes}); })
      .def("use_commons", &Scheduler::use_commons)
      .def("standing", &Scheduler::standing)
      .def("watch", &Scheduler::watch)
      .def("ring_bytes", &Scheduler::ring_bytes)
      .def("copying", &Scheduler::copying)
      .def("take_resumed", &Scheduler::take_resumed)
      .def("save",
           [](Scheduler& scheduler, uint64_t id, const std::shared_ptr<Outbound>& stream, Plan plan,
              Shelf shelf) {
             scheduler.copier().save(id, stream, std::move(plan), std::move(shelf));
           })
      .def("forget_save",
           [](Scheduler& scheduler, uint64_t id) { scheduler.copier().forget_save(id); })
      .def("load",
           [](Scheduler& scheduler, std::shared_ptr<Inbound> stream, Shelf shelf,
              uint32_t layers_present) {
             scheduler.copier().load(std::move(stream), std::move(shelf), layers_present);
           })
      .def("supply", [](Scheduler& scheduler, const Inbound& stream, uint32_t layers_present) {
        scheduler.copier().supply(stream, layers_present);
      });
}

}  // namespace

void bind_residents(py::module_& m) {
  py::enum_<Traffic>(m, "Traffic").value("SAVE", Traffic::kSave).value("SEND", Traffic::kSend);
  py::class_<GateRules>(m, "GateRules")
      .def(py::init([](std::array<bool, kTrafficKinds> gated, uint64_t window_bytes,
                       uint32_t prefetch_layers, double prefetch_share, double stagger,
                       double deadline) {
        return GateRules{gated,          window_bytes,   prefetch_layers,
                         prefetch_share, to_ns(stagger), to_ns(deadline)};
      }));
  bind_places(m);
  Shared<Resident>(m, "Resident")
      .def(py::init<std::shared_ptr<Hub>, uint64_t, std::shared_ptr<Pool>, std::shared_ptr<Pulse>,
                    GateRules, std::shared_ptr<Ring>>());
  bind_streams(m);
  bind_crews(m);
  bind_scheduler(m);
}

}  // namespace kvxferd
