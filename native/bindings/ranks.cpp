// The daemon's thread for each rank, and the DP groups.
#include "bindings/common.h"
#include "ranks/rank_thread.h"

namespace kvxferd {
namespace {

// A method of the rank's PoolCopier, as one of its thread.
template <typename... Arguments>
auto on_pool_copier(void (PoolCopier::*method)(Arguments...)) {
  return [method](RankThread& thread, Arguments... arguments) {
    (thread.pool_copier().*method)(std::move(arguments)...);
  };
}

}  // namespace

void bind_ranks(py::module_& m) {
  const auto make_group = [](bool equal_shares, OrNone<Ring> ring, bool across_nodes) {
    return std::make_shared<DpGroup>(equal_shares, ring.value_or(nullptr), across_nodes);
  };
  Shared<DpGroup>(m, "DpGroup")
      .def(py::init(make_group), "equal_shares"_a, "shared_staging"_a, "across_nodes"_a)
      .def("drop_shared_staging", &DpGroup::drop_shared_staging)
      .def("reclaim", &DpGroup::reclaim);

  using S = const RankStatistics&;
  py::class_<RankStatistics>(m, "RankStatistics")
      .def_property_readonly("step_at", [](S s) { return s.counts.at_ns * 1e-9; })
      .def_property_readonly("own_tokens", [](S s) { return s.counts.own_tokens; })
      .def_property_readonly("dp_tokens", [](S s) { return s.counts.dp_tokens; })
      .def(
          "decodes", [](S s, uint32_t dp) { return s.counts.decodes(dp); }, "dp"_a)
      .def_readonly("in_step", &RankStatistics::in_step)
      .def_readonly("window_bytes", &RankStatistics::window_bytes)
      .def_readonly("staging_bytes", &RankStatistics::staging_bytes)
      .def_readonly("waiting_bytes", &RankStatistics::waiting_bytes)
      .def_property_readonly("moved_bytes", [](S s) {
        return std::array{s.moved.sent, s.moved.received, s.moved.saved, s.moved.loaded};
      });

  using C = const Copying&;
  py::class_<Copying>(m, "Copying")
      .def_property_readonly("fault", [](C c) -> std::optional<py::bytes> { return c.fault; })
      .def_property_readonly("to_host_silence", [](C c) { return c.to_host_silence_ns * 1e-9; })
      .def_property_readonly("to_device_silence", [](C c) { return c.to_device_silence_ns * 1e-9; })
      .def_readonly("paused", &Copying::paused);

  py::class_<RankThread>(m, "RankThread")
      .def(py::init<std::shared_ptr<AttachedRank>>(), "rank"_a)
      .def("close", &RankThread::close)
      .def("poke", &RankThread::poke)
      .def("set_rules", &RankThread::set_rules, "rules"_a)
      .def("do_without_attention", &RankThread::do_without_attention)
      .def("follow_trace", &RankThread::follow_trace)
      .def("stagger", &RankThread::stagger, "index"_a, "count"_a)
      .def("join", &RankThread::join, "dp_group"_a, "dp"_a, "token_bytes"_a)
      .def("use_shared_staging", &RankThread::use_shared_staging, "id"_a)
      .def("use_direct_ring", &RankThread::use_direct_ring, "ring"_a)
      .def("statistics", &RankThread::statistics)
      .def("watch", &RankThread::watch, "sequence"_a)
      .def("ring_bytes", &RankThread::ring_bytes)
      .def("copying", &RankThread::copying)
      .def("take_resumed", &RankThread::take_resumed)
      .def("save", on_pool_copier(&PoolCopier::save), "id"_a, "stream"_a, "plan"_a, "entries"_a)
      .def("forget_save", on_pool_copier(&PoolCopier::forget_save), "id"_a)
      .def("load", on_pool_copier(&PoolCopier::load), "stream"_a, "entries"_a, "layers_present"_a)
      .def("supply", on_pool_copier(&PoolCopier::supply), "stream"_a, "layers_present"_a);
}

}  // namespace kvxferd
