#include "devices/device.h"
#include "kernels/copy.h"

namespace kvxferd {
namespace {

struct PastEvent final : DeviceEvent {
  bool reached() override { return true; }
  void wait() override {}
};

class Cpu final : public Device {
  bool synchronous() const override { return true; }
  void pin(std::span<std::byte>) override {}
  void unpin(std::span<std::byte>) noexcept override {}
  Stream create_stream() override { return 0; }
  void destroy_stream(Stream) noexcept override {}
  std::unique_ptr<DeviceEvent> record(Stream) override { return std::make_unique<PastEvent>(); }

  // Past the cache both ways; see Ring::slot.
  void copy(Stream, Direction direction, std::span<const Copy> copies) override {
    for (const Copy& copy : copies) {
      for (size_t row = 0; row < copy.rows; ++row) {
        std::byte* const host = copy.host + row * copy.bytes;
        auto* const device = reinterpret_cast<std::byte*>(copy.device + row * copy.pitch);
        const bool to_host = direction == Direction::kToHost;
        store(to_host ? host : device, to_host ? device : host, copy.bytes);
      }
    }
    finish_stores();
  }
};

}  // namespace

std::shared_ptr<Device> open_cpu() { return std::make_shared<Cpu>(); }

}  // namespace kvxferd
