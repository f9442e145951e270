// One rank's open steps. A layer's signal goes from here straight to the streams that wait for it.
#pragma once

#include <bitset>
#include <map>
#include <memory>
#include <vector>

#include "dataplane/outbound.h"
#include "signals/pairing.h"

namespace kvxferd {

// When a layer of the step is written, tokens [0, tokens) of this stream are final in it.
struct Binding {
  std::shared_ptr<Outbound> stream;
  uint32_t tokens;
};

class Steps {
 public:
  // Steps that are declared and not yet written, and steps whose signals wait for a declaration.
  // A client gives up on its daemon before it has that many declarations unsent.
  static constexpr size_t kOpenMax = 1 << 16;
  static constexpr size_t kEarlyMax = 1 << 20;

  explicit Steps(std::shared_ptr<DataPlane> data_plane) : data_plane_(std::move(data_plane)) {}

  // From Python. Steps are declared in rising order, and forgotten once all their `layers` are
  // written. If a foreign sender will signal `chunks` for this step, that is its `run`-th run.
  void declare(uint64_t step, uint32_t layers, std::vector<Binding> bindings, uint64_t run,
               Chunks chunks);
  void end(uint64_t step);
  bool in_doubt() const;

  // From the readers. A signal may overtake its step's declaration.
  void own_signal(uint64_t step, uint32_t layer);
  void foreign_signal(uint32_t counter, Chunks chunks);
  void barrier(uint64_t run);
  void counter_reached(Reached reached);
  void count_malformed() { ++data_plane_->stats.signals_malformed; }

 private:
  using Layers = std::bitset<kLayersMax>;

  struct Step {
    uint32_t layers;
    std::vector<Binding> bindings;
    uint64_t run;
    Layers written;
  };

  void advance_run(std::optional<Reached> reached, Wakeups& wakeups);
  void advance(Reached reached, Wakeups& wakeups);
  void write(uint64_t step, Layers layers, Wakeups& wakeups);

  const std::shared_ptr<DataPlane> data_plane_;
  mutable std::mutex mutex_;  // taken before the rank's lock
  std::map<uint64_t, Step> open_;
  std::map<uint64_t, Layers> early_;
  uint64_t last_declared_ = 0;
  Pairing pairing_;
};

}  // namespace kvxferd
