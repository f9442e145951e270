// An attached rank as the daemon's native threads see it. Its open streams keep it alive.
#pragma once

#include <memory>
#include <optional>

#include "dataplane/common/data_plane.h"
#include "dataplane/common/rank_lock.h"
#include "dataplane/gate/demand.h"
#include "dataplane/gate/rank_gate.h"
#include "dataplane/staging/from_peer.h"
#include "dataplane/staging/to_device.h"
#include "dataplane/staging/to_host.h"

namespace kvxferd {

struct MovedBytes {
  uint64_t sent = 0, received = 0, saved = 0, loaded = 0;
};

struct AttachedRank {
  // With a ring, the rank is staged and its cache has no mapping.
  AttachedRank(const std::shared_ptr<DataPlane>& shared, uint64_t id,
               const std::shared_ptr<KvCache>& cache,
               const std::shared_ptr<DeviceProgress>& progress, const GateRules& rules,
               const std::shared_ptr<Ring>& ring)
      : data_plane(shared),
        id(id),
        cache(cache),
        progress(progress),
        gate(id, *progress, rules, shared->stats, shared->trace) {
    if (cache->mapped() == (ring != nullptr)) {
      throw std::invalid_argument("a KV cache is either mapped or staged");
    }
    if (!ring) return;
    to_host.emplace(id, ring, progress, shared->stats, &shared->trace);
    to_device.emplace(id, ring, progress, shared->events, shared->stats, shared->trace);
  }

  const std::shared_ptr<DataPlane> data_plane;
  const uint64_t id;
  const std::shared_ptr<KvCache> cache;
  const std::shared_ptr<DeviceProgress> progress;  // waking it wakes the rank's thread
  const std::shared_ptr<RankLock> lock = std::make_shared<RankLock>();  // outlives a closed stream

  // Other ranks of its DP group read these.

  Demand& demand(Traffic traffic) { return demands[static_cast<size_t>(traffic)]; }
  const Demand& demand(Traffic traffic) const { return demands[static_cast<size_t>(traffic)]; }

  uint32_t dp = 0;           // its number in its DP group
  uint64_t token_bytes = 0;  // in an average layer
  std::array<Demand, kTrafficKinds> demands{};
  RankGate gate;

  // The rest needs the rank's lock.

  MovedBytes moved;
  std::optional<ToHostStaging> to_host;
  std::optional<ToDeviceStaging> to_device;
  // These three come together, once the rank has a direct path.
  std::shared_ptr<DirectRing> direct_ring;
  std::optional<ToHostStaging> to_peer;
  std::optional<FromPeerStaging> from_peer;
};

}  // namespace kvxferd
