#include <sys/mman.h>

#include <array>
#include <stdexcept>

#include "devices/device.h"
#include "kernels/copy.h"
#include "kernels/crc32c.h"

namespace kvxferd {
namespace {

struct PastEvent final : DeviceEvent {
  bool reached() override { return true; }
  void wait() override {}
};

std::byte* row_of(const Copy& copy, size_t row) {
  return reinterpret_cast<std::byte*>(copy.device + row * copy.pitch);
}

// Past the cache both ways; see Ring::slot.
void store_all(Direction direction, std::span<const Copy> copies) {
  const bool to_host = direction == Direction::kToHost;
  for (const Copy& copy : copies) {
    for (size_t row = 0; row < copy.rows; ++row) {
      std::byte *const host = copy.host + row * copy.bytes, *const device = row_of(copy, row);
      store(to_host ? host : device, to_host ? device : host, copy.bytes);
    }
  }
  finish_stores();
}

class HostMemory final : public DeviceMemory {
 public:
  explicit HostMemory(size_t bytes)
      : bytes_(bytes),
        data_(mmap(nullptr, bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0)) {
    if (data_ == MAP_FAILED) {
      throw std::runtime_error("the host has no " + std::to_string(bytes) +
                               " bytes of memory left");
    }
    madvise(data_, bytes, MADV_HUGEPAGE);
    madvise(data_, bytes, MADV_DONTFORK);
  }
  HostMemory(const HostMemory&) = delete;
  ~HostMemory() override { munmap(data_, bytes_); }

  uintptr_t address() const override { return reinterpret_cast<uintptr_t>(data_); }

 private:
  const size_t bytes_;
  void* const data_;
};

class CpuPacker final : public Packer {
  void pack(std::span<const Copy> copies, uint32_t index) override {
    const CrcKernel& kernel = crc_kernels().front();
    uint32_t crc = 0;
    for (const Copy& copy : copies) {
      const Copy& following = &copy == &copies.back() ? copy : (&copy)[1];
      for (size_t row = 0; row < copy.rows; ++row) {
        const std::byte* next = row + 1 < copy.rows ? row_of(copy, row + 1) : row_of(following, 0);
        crc = kernel.copy(crc, copy.host + row * copy.bytes, row_of(copy, row), copy.bytes, next);
      }
    }
    checksums_.at(index) = crc;
  }
  void sum(uintptr_t address, size_t bytes, uint32_t index) override {
    checksums_.at(index) = crc32c(reinterpret_cast<const void*>(address), bytes);
  }
  void unpack(std::span<const Copy> copies) override { store_all(Direction::kToDevice, copies); }
  uint32_t checksum(uint32_t index) override { return checksums_.at(index); }

  std::array<uint32_t, kChecksumsMax> checksums_{};
};

class Cpu final : public Device {
  bool synchronous() const override { return true; }
  void pin(std::span<std::byte>) override {}
  void unpin(std::span<std::byte>) noexcept override {}
  Stream create_stream() override { return 0; }
  void destroy_stream(Stream) noexcept override {}
  std::unique_ptr<DeviceEvent> record(Stream) override { return std::make_unique<PastEvent>(); }

  void copy(Stream, Direction direction, std::span<const Copy> copies) override {
    store_all(direction, copies);
  }

  std::unique_ptr<DeviceMemory> allocate(size_t bytes) override {
    return std::make_unique<HostMemory>(bytes);
  }
  std::unique_ptr<Packer> open_packer(Stream) override { return std::make_unique<CpuPacker>(); }
  std::string checksum_name() const override { return "crc32c"; }
  void enter(const std::function<void()>& body) override { body(); }
};

}  // namespace

std::shared_ptr<Device> open_cpu() { return std::make_shared<Cpu>(); }

}  // namespace kvxferd
