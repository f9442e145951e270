// A NIXL agent with its UCX back end, through NIXL's C API, so that no read waits for the GIL. A
// rank has two. One serves its outgoing slots, and has a progress thread for that. The other reads
// into its incoming slots, and progresses only when it is polled: two threads would spin on UCX's
// lock.
#pragma once

#include <map>
#include <memory>
#include <mutex>
#include <set>

#include "devices/device.h"
#include "direct/reader.h"

namespace kvxferd {

class Nixl final : public Reader {
 public:
  // What an agent registers.
  struct Region {
    std::shared_ptr<DeviceMemory> memory;
    size_t offset;
    size_t bytes;
    int32_t device;  // its index, or -1 for host memory
  };

  // `library` is libnixl_capi.so, and `ucx_settings` a list such as "A=1,B=2". Throws with the fix.
  Nixl(const std::string& library, const std::string& name, const std::string& ucx_settings,
       Region region, bool serves);
  ~Nixl() override;

  // Any thread may call these three.
  std::string metadata() const;
  // Returns the other agent's name. Throws if NIXL refuses the metadata.
  std::string add_peer(const std::string& metadata);
  // It happens in a later collect(), once no read refers to the peer's keys.
  void remove_peer(const std::string& name);

 private:
  struct Api;
  using Handle = std::shared_ptr<void>;
  struct Read {
    std::string peer;
    Handle request;  // null if NIXL would not begin it
  };

  void begin(uint64_t ticket, const RemoteRing& source, uint64_t from, uintptr_t to,
             uint32_t bytes) override;
  void collect(std::vector<Ended>& ended) override;
  void abandon(uint64_t) override {}  // NIXL cannot stop it, so we wait for its end
  bool needs_polling() const override { return true; }

  Handle transfer_list(uint64_t address, uint32_t bytes, int32_t device) const;

  // In this order, so that the memory outlasts the agent, and the agent its requests.
  const std::unique_ptr<const Api> api_;
  const Region region_;
  Handle agent_, backend_, registered_;
  std::map<uint64_t, Read> reads_;  // by ticket
  std::mutex mutex_;
  std::set<std::string> leaving_;  // peers that are to be removed
};

}  // namespace kvxferd
