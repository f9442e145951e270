// An attached rank as the daemon's native threads see it. Its open streams keep it alive.
#pragma once

#include <memory>
#include <optional>

#include "dp/crew.h"
#include "dp/demand.h"
#include "gate/gatekeeper.h"
#include "staging/gathers.h"
#include "staging/scatters.h"
#include "transfer/plan.h"

namespace kvxferd {

struct MovedBytes {
  uint64_t sent = 0, received = 0, saved = 0, loaded = 0;
};

struct Resident {
  // With a ring, the rank is staged and its pool has no mapping.
  Resident(std::shared_ptr<Hub> hub, uint64_t id, std::shared_ptr<Pool> pool,
           std::shared_ptr<Pulse> pulse, const GateRules& rules, std::shared_ptr<Ring> ring)
      : hub(std::move(hub)),
        id(id),
        pool(std::move(pool)),
        pulse(std::move(pulse)),
        keeper(*this->hub, id, this->pulse, rules) {
    if (this->pool->mapped() == (ring != nullptr)) {
      throw std::invalid_argument("a pool is either mapped or staged");
    }
    if (!ring) return;
    gathers.emplace(*this->hub, id, ring, this->pulse);
    scatters.emplace(*this->hub, id, ring, this->pulse);
  }

  const std::shared_ptr<Hub> hub;
  const uint64_t id;
  const std::shared_ptr<Pool> pool;
  const std::shared_ptr<Pulse> pulse;

  // These need the hub's lock.
  Demand& demand(Traffic traffic) { return demands[static_cast<size_t>(traffic)]; }
  const Demand& demand(Traffic traffic) const { return demands[static_cast<size_t>(traffic)]; }

  Berth berth;
  std::array<Demand, kTrafficKinds> demands{};
  MovedBytes moved;
  Gatekeeper keeper;
  std::optional<Gathers> gathers;
  std::optional<Scatters> scatters;
};

}  // namespace kvxferd
