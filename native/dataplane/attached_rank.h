// An attached rank as the daemon's native threads see it. Its open streams keep it alive.
#pragma once

#include <memory>
#include <optional>

#include "dataplane/plan.h"
#include "dp/demand.h"
#include "dp/dp_group.h"
#include "gate/gatekeeper.h"
#include "staging/gathers.h"
#include "staging/scatters.h"

namespace kvxferd {

struct MovedBytes {
  uint64_t sent = 0, received = 0, saved = 0, loaded = 0;
};

struct AttachedRank {
  // With a ring, the rank is staged and its pool has no mapping.
  AttachedRank(std::shared_ptr<DataPlane> data_plane, uint64_t id, std::shared_ptr<Pool> pool,
               std::shared_ptr<DeviceProgress> device_progress, const GateRules& rules,
               std::shared_ptr<Ring> ring)
      : data_plane(std::move(data_plane)),
        id(id),
        pool(std::move(pool)),
        device_progress(std::move(device_progress)),
        keeper(*this->data_plane, id, this->device_progress, rules) {
    if (this->pool->mapped() == (ring != nullptr)) {
      throw std::invalid_argument("a pool is either mapped or staged");
    }
    if (!ring) return;
    gathers.emplace(*this->data_plane, id, ring, this->device_progress);
    scatters.emplace(*this->data_plane, id, ring, this->device_progress);
  }

  const std::shared_ptr<DataPlane> data_plane;
  const uint64_t id;
  const std::shared_ptr<Pool> pool;
  const std::shared_ptr<DeviceProgress> device_progress;

  // These need the data plane's lock.
  Demand& demand(Traffic traffic) { return demands[static_cast<size_t>(traffic)]; }
  const Demand& demand(Traffic traffic) const { return demands[static_cast<size_t>(traffic)]; }

  DpMember dp_member;
  std::array<Demand, kTrafficKinds> demands{};
  MovedBytes moved;
  Gatekeeper keeper;
  std::optional<Gathers> gathers;
  std::optional<Scatters> scatters;
};

}  // namespace kvxferd
