#include "devices/cuda_packing.h"

#include "devices/cuda_launch.h"
#include "devices/packing.h"
#include "kernels/crc32c.h"

namespace kvxferd {
namespace {

using namespace cuda_kernel;

constexpr char kPtx[] =
#include "cuda_kernel_ptx.inc"
    ;

constexpr size_t kPiecesMax = TableRing::kTableBytesMax / kPieceBytes;

// The kernel reads its table from pinned host memory, and writes its remainders there. So a frame
// is one call, and nothing of it queues behind the copy engine's bulk copies.
class CudaPacking final : public Packing {
 public:
  CudaPacking(Driver& driver, const Library& library, void* function, Stream stream,
              uint32_t checksums)
      : Packing(driver, stream),
        launch_(library.required("cuLaunchKernel")),
        function_(function),
        summed_bytes_(checksums) {
    if (checksums != 0) remainders_.emplace(driver, checksums * kBlocksMax * sizeof(u32));
  }

  size_t alignment() const override { return 1; }

  void move(Direction direction, std::span<const Copy> copies, uintptr_t frame) override {
    in_parts(copies, kFrameBytesMax, kPiecesMax, [&](std::span<const Copy> part, size_t offset) {
      start(with_table(direction, part, frame + offset));
    });
  }

  void pack(std::span<const Copy> copies, uintptr_t frame, uint32_t index) override {
    if (copies.empty() || copies.size() > kPiecesMax) return Packing::pack(copies, frame, index);
    start_summing(with_table(Direction::kToHost, copies, frame), index);
  }

  void sum(uintptr_t address, size_t bytes, uint32_t index) override {
    start_summing(launch_on(address, bytes), index);
  }

  uint32_t checksum(uint32_t index) override {
    return join_remainders(remainders_of(index), summed_bytes_[index]);
  }

 private:
  uint32_t checksum_on_host(std::span<const std::byte> frame) const override {
    return crc32c(frame.data(), frame.size());
  }

  u32* remainders_of(uint32_t index) const {
    return reinterpret_cast<u32*>(remainders_->data()) + index * kBlocksMax;
  }

  Launch with_table(Direction direction, std::span<const Copy> copies, uintptr_t frame) {
    return launch_for(direction, copies, frame, tables_.take(copies.size() * kPieceBytes));
  }

  void start_summing(Launch launch, uint32_t index) {
    launch.remainders = reinterpret_cast<uintptr_t>(remainders_of(index));
    summed_bytes_[index] = launch.bytes;
    if (launch.bytes != 0) start(launch);
  }

  void start(Launch launch) {
    void* arguments[] = {&launch};
    driver_.check(launch_, function_, blocks_for(launch.bytes), 1, 1, kThreads, 1, 1, 0, stream_,
                  arguments, nullptr);
  }

  const Call<void*, u32, u32, u32, u32, u32, u32, u32, Stream, void**, void**> launch_;
  void* const function_;
  std::vector<u32> summed_bytes_;
  std::optional<HostBuffer> remainders_;
};

}  // namespace

std::unique_ptr<Packing> CudaModule::open_packing(Stream stream, uint32_t checksums) {
  return std::make_unique<CudaPacking>(driver_, library_, load(), stream, checksums);
}

void* CudaModule::load() {
  const std::lock_guard lock(mutex_);
  if (function_ != nullptr) return function_;
  const Call<void**, const void*> load_module = library_.required("cuModuleLoadData");
  const Call<void**, void*, const char*> find = library_.required("cuModuleGetFunction");
  void* module = nullptr;
  if (const int status = load_module(&module, kPtx)) {
    throw Lack(driver_.describe(load_module.name, status),
               "The kernel needs a V100 or newer, driver 530 or later with its "
               "libnvidia-ptxjitcompiler.so, and CUDA_DISABLE_PTX_JIT unset.");
  }
  driver_.check(find, &function_, module, "kvxferd_frame");
  return function_;
}

}  // namespace kvxferd
