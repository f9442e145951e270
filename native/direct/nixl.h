// A NIXL agent with its UCX back end, through NIXL's C API, so that no read waits for the GIL. It
// serves one memory to other agents, and reads from theirs.
#pragma once

#include <map>
#include <memory>

#include "devices/device.h"
#include "direct/reader.h"

namespace kvxferd {

class Nixl final : public Reader {
 public:
  // Registers the memory's first `bytes`, which are on `device`, or on the host if that is -1.
  // `library` is libnixl_capi.so, and `ucx_settings` a list such as "A=1,B=2". Throws with the fix.
  Nixl(const std::string& library, const std::string& name, const std::string& ucx_settings,
       std::shared_ptr<DeviceMemory> memory, size_t bytes, int32_t device);
  ~Nixl() override;

  // Any thread may call these three.
  std::string metadata() const;
  // Returns the other agent's name. Throws if NIXL refuses the metadata.
  std::string add_peer(const std::string& metadata);
  void remove_peer(const std::string& name);

 private:
  struct Api;
  using Handle = std::shared_ptr<void>;

  void begin(uint64_t ticket, const RemoteRing& source, uint64_t from, uintptr_t to,
             uint32_t bytes) override;
  void collect(std::vector<Ended>& ended) override;
  void abandon(uint64_t ticket) override { reads_.erase(ticket); }
  bool needs_polling() const override { return true; }

  Handle transfer_list(uint64_t address, uint32_t bytes, int32_t device) const;

  // In this order, so that the memory outlasts the agent, and the agent its requests.
  const std::unique_ptr<const Api> api_;
  const std::shared_ptr<DeviceMemory> memory_;
  const int32_t device_;
  Handle agent_, backend_, registered_;
  std::map<uint64_t, Handle> reads_;  // by ticket; null if NIXL would not begin it
};

}  // namespace kvxferd
