// Ascend NPUs, through ACL. The declarations are ours; the tests run them against stand-ins that
// are compiled with Huawei's headers.
#include <atomic>

#include "devices/npu_packing.h"
#include "devices/packing.h"
#include "devices/polling.h"

namespace kvxferd {
namespace {

constexpr int kNoContext = 107002, kNotSupported = 207000, kOutOfMemory = 207001;
constexpr int kRelaxedCapture = 2;
constexpr int kHostToDevice = 1, kDeviceToHost = 2;
constexpr int kOnHost = 0, kOnDevice = 1;
constexpr int kEventComplete = 1;
constexpr int kRegisterMapped = 0;
constexpr uint32_t kMapped = 0x2, kPinned = 0x10000000;
constexpr int kHugePagesFirst = 0;
constexpr uint32_t kFastLaunchStream = 1;
constexpr uint64_t kStopOnFailure = 1;
// Untimed, and without one of the device's limited slots for waits between streams.
constexpr uint32_t kProgressEvent = 2;
constexpr size_t kPitchedRowsMax = 5 << 20;
constexpr double kPollSeconds = 2, kPauseSecondsMax = 250e-6;

constexpr char kUpgrade[] = "Upgrade to CANN 8.5 or later, with its driver.";

// at_npu::native::OpCommand::RunOpApiV2, by which torch_npu's extensions join its task queue.
using Enqueue = void (*)(const std::string& name, const std::function<int()>& task, bool wait);
constexpr char kEnqueue[] =
    "_ZN6at_npu6native9OpCommand10RunOpApiV2ERKNSt7__cxx1112basic_stringIcSt11char_traitsIcESaIcEEE"
    "RKSt8functionIFivEEb";

// aclrtMemcpyBatchAttr.
struct BatchAttributes {
  struct Location {
    uint32_t index;
    int type;
  };
  Location to, from;
  uint8_t reserved[16];
};

int kind_of(Direction direction) {
  return direction == Direction::kToHost ? kDeviceToHost : kHostToDevice;
}

class Npu final : public Driver {
 public:
  // The engine's streams work only in the context that made them, so ours is the caller's.
  Npu(const std::string& path, int index, std::string operators, const std::string& framework)
      : library_(path, "NPU tensors need CANN 8.3 or later, with its set_env.sh sourced"),
        index_(index),
        operators_(std::move(operators)) {
    int current = -1;
    check(get_context_, &context_);
    check(get_device_, &current);
    if (current != index) {
      throw std::runtime_error("cannot open npu:" + std::to_string(index) +
                               " from a thread that is on npu:" + std::to_string(current));
    }
    try {
      const Library torch_npu(framework, "so each hook waits until the queue is empty");
      enqueue_ = reinterpret_cast<Enqueue>(torch_npu.required(kEnqueue).address);
    } catch (const std::runtime_error& error) {
      note("task_queue", {error.what(), "Install a torch_npu from 2.10 to 2.14."});
    }
  }

  ThreadState enter() override {
    ThreadState before{nullptr, kRelaxedCapture};
    const int found = get_context_(&before.context);
    if (found != 0 && found != kNoContext) fail(get_context_.name, found);
    if (before.context != context_) check(set_context_, context_);
    if (const int status = swap_capture_mode_(&before.capture_mode)) {
      // A model without graphs has no capture to protect.
      if (status == kNotSupported) return before;
      restore(before.context);
      fail(swap_capture_mode_.name, status);
    }
    return before;
  }

  void leave(ThreadState before) noexcept override {
    if (before.capture_mode != kRelaxedCapture) swap_capture_mode_(&before.capture_mode);
    restore(before.context);
  }

  // Which ways work depends on CANN, the driver and the kernel, and each fails with its own code.
  void pin(std::span<std::byte> memory) override {
    for (const uint32_t flags : {kMapped | kPinned, kPinned, kMapped}) {
      if (register_2_ && register_2_(memory.data(), memory.size(), flags) == 0) return;
    }
    void* on_device = nullptr;
    if (const int status = register_1_(memory.data(), memory.size(), kRegisterMapped, &on_device)) {
      throw Lack(describe(register_1_.name, status),
                 "Use a Linux kernel newer than 5.10, and CANN 8.5 or later.");
    }
  }
  void unpin(std::span<std::byte> memory) override { check(unregister_, memory.data()); }

  uintptr_t allocate(size_t bytes) override {
    void* address = nullptr;
    const int status = allocate_(&address, bytes, kHugePagesFirst);
    if (status == kOutOfMemory) return 0;
    if (status != 0) fail(allocate_.name, status);
    return reinterpret_cast<uintptr_t>(address);
  }
  void free(uintptr_t address) noexcept override { free_(as_pointer(address)); }

  std::byte* allocate_host(size_t bytes) override {
    void* memory = nullptr;
    check(allocate_host_, &memory, bytes);
    return static_cast<std::byte*>(memory);
  }
  void free_host(std::byte* memory) noexcept override { free_host_(memory); }
  size_t registered_alignment() const override { return 2 << 20; }  // for HCCS

  // By default a stream goes on after a failed copy, and its next event is reached as usual.
  Stream create_stream() override {
    Stream stream;
    check(create_stream_, &stream, 0, kFastLaunchStream);
    if (const int status = set_failure_mode_(stream, kStopOnFailure)) {
      const std::runtime_error error(describe(set_failure_mode_.name, status));
      destroy_stream_(stream);
      throw error;
    }
    return stream;
  }
  void destroy_stream(Stream stream) override { check(destroy_stream_, stream); }

  bool capturing(Stream stream) override {
    int capture = 0;
    void* graph = nullptr;
    const int status = capture_info_(stream, &capture, &graph);
    if (status != 0 && status != kNotSupported) fail(capture_info_.name, status);
    return status == 0 && capture != 0;
  }

  Event create_event() override {
    Event event;
    check(create_event_, &event, kProgressEvent);
    return event;
  }
  void destroy_event(Event event) override { check(destroy_event_, event); }
  void record(Event event, Stream stream) override { check(record_, event, stream); }

  // ACL's own wait spins, but may be the only call that learns of a failure. So it comes last: when
  // it returns at once, or when the event is so late that something may have failed.
  void wait(Event event) override {
    poll_until([&] { return reached(event); }, kPollSeconds, kPauseSecondsMax);
    check(synchronize_, event);
  }

  bool reached(Event event) override {
    int state = 0;
    check(query_, event, &state);
    return state == kEventComplete;
  }

  bool has_task_queue() const override { return enqueue_ != nullptr; }

  void enqueue(const std::function<void()>& task) const override {
    enqueue_("kvxferd_event", [task] { return task(), 0; }, false);
  }

  void copy(Stream stream, Direction direction, void* to, void* from, size_t bytes) override {
    check(copy_, to, bytes, from, bytes, kind_of(direction), stream);
  }

  bool try_batch(Stream stream, Direction direction, Runs& runs,
                 std::optional<Lack>& lack) override {
    if (!batches_) {
      lack.emplace("CANN does not support aclrtMemcpyBatchAsync", kUpgrade);
      return false;
    }
    const BatchAttributes::Location host{0, kOnHost}, device{index_, kOnDevice};
    const bool to_host = direction == Direction::kToHost;
    BatchAttributes attributes{to_host ? host : device, to_host ? device : host, {}};
    size_t first = 0, failed = 0;
    auto& [to, from, sizes] = runs;
    const int status = batch_(to.data(), sizes.data(), from.data(), sizes.data(), sizes.size(),
                              &attributes, &first, 1, &failed, stream);
    if (status == kNotSupported) batches_ = false;
    if (status != 0) lack.emplace(describe(batch_.name, status), kUpgrade);
    return status == 0;
  }

  bool try_pitched(Stream stream, Direction direction, const Copy& copy,
                   std::optional<Lack>& lack) override {
    if (!rectangles_ || copy.rows > kPitchedRowsMax) return false;
    void* const device = reinterpret_cast<void*>(copy.device);
    const int status = direction == Direction::kToHost
                           ? pitched_(copy.host, copy.bytes, device, copy.pitch, copy.bytes,
                                      copy.rows, kDeviceToHost, stream)
                           : pitched_(device, copy.pitch, copy.host, copy.bytes, copy.bytes,
                                      copy.rows, kHostToDevice, stream);
    if (status == kNotSupported) rectangles_ = false;
    if (status != 0) lack.emplace(describe(pitched_.name, status), kUpgrade);
    return status == 0;
  }

  std::unique_ptr<Packing> open_packing(Stream stream, uint32_t checksums) override {
    return open_npu_packing(*this, operators_, stream, checksums);
  }
  std::string checksum_name() const override { return kNpuChecksumName; }
  // A batch is a loop on the host, at about 5 us a piece.
  size_t large_piece_bytes() const override { return 256 << 10; }

  std::string describe(const char* call, int status) const override {
    const auto explain = reinterpret_cast<const char* (*)()>(library_.find("aclGetRecentErrMsg"));
    const char* const detail = explain ? explain() : nullptr;
    return std::string(call) + " failed with ACL error " + std::to_string(status) +
           (detail ? std::string(": ") + detail : "");
  }

 private:
  // ACL cannot take a thread's context away, so one that had none keeps ours.
  void restore(void* context) const noexcept {
    if (context != nullptr && context != context_) set_context_(context);
  }

  const Library library_;
  const Call<void**> get_context_ = library_.required("aclrtGetCurrentContext");
  const Call<void*> set_context_ = library_.required("aclrtSetCurrentContext");
  const Call<int*> get_device_ = library_.required("aclrtGetDevice");
  const Call<int*> swap_capture_mode_ = library_.required("aclmdlRICaptureThreadExchangeMode");
  const Call<Stream, int*, void**> capture_info_ = library_.required("aclmdlRICaptureGetInfo");
  const Call<void*, uint64_t, int, void**> register_1_ = library_.required("aclrtHostRegister");
  const Call<void*, uint64_t, uint32_t> register_2_ = library_.optional("aclrtHostRegisterV2");
  const Call<void*> unregister_ = library_.required("aclrtHostUnregister");
  const Call<void**, size_t, int> allocate_ = library_.required("aclrtMalloc");
  const Call<void*> free_ = library_.required("aclrtFree");
  const Call<void**, size_t> allocate_host_ = library_.required("aclrtMallocHost");
  const Call<void*> free_host_ = library_.required("aclrtFreeHost");
  const Call<Stream, uint64_t> set_failure_mode_ = library_.required("aclrtSetStreamFailureMode");
  const Call<Stream*, uint32_t, uint32_t> create_stream_ =
      library_.required("aclrtCreateStreamWithConfig");
  const Call<Stream> destroy_stream_ = library_.required("aclrtDestroyStream");
  // Only events from the Ex call can be recorded again without a reset.
  const Call<Event*, uint32_t> create_event_ = library_.required("aclrtCreateEventExWithFlag");
  const Call<Event> destroy_event_ = library_.required("aclrtDestroyEvent");
  const Call<Event, Stream> record_ = library_.required("aclrtRecordEvent");
  const Call<Event, int*> query_ = library_.required("aclrtQueryEventStatus");
  const Call<Event> synchronize_ = library_.required("aclrtSynchronizeEvent");
  const Call<void*, size_t, void*, size_t, int, Stream> copy_ =
      library_.required("aclrtMemcpyAsync");
  const Call<void*, size_t, void*, size_t, size_t, size_t, int, Stream> pitched_ =
      library_.required("aclrtMemcpy2dAsync");
  // From CANN 8.5.
  const Call<void**, size_t*, void**, size_t*, size_t, BatchAttributes*, size_t*, size_t, size_t*,
             Stream>
      batch_ = library_.optional("aclrtMemcpyBatchAsync");

  const uint32_t index_;
  const std::string operators_;
  Enqueue enqueue_ = nullptr;
  std::atomic<bool> batches_ = static_cast<bool>(batch_);
  std::atomic<bool> rectangles_ = true;
  void* context_ = nullptr;
};

}  // namespace

std::shared_ptr<Device> open_npu(const std::string& library, int index,
                                 const std::string& operators, const std::string& framework) {
  return make_accelerator(std::make_unique<Npu>(library, index, operators, framework));
}

}  // namespace kvxferd
