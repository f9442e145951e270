// Ascend NPUs, through ACL. The declarations are ours; the tests run them against stand-ins that
// are compiled with Huawei's headers.
#include <atomic>

#include "devices/driver.h"

namespace kvxferd {
namespace {

constexpr int kNoContext = 107002, kNotSupported = 207000;
constexpr int kRelaxedCapture = 2;
constexpr int kHostToDevice = 1, kDeviceToHost = 2;
constexpr int kOnHost = 0, kOnDevice = 1;
constexpr int kEventComplete = 1;
constexpr int kRegisterMapped = 0;
constexpr uint32_t kMapped = 0x2, kPinned = 0x10000000;
constexpr uint32_t kFastLaunchStream = 1;
// Untimed, and without one of the device's limited slots for waits between streams.
constexpr uint32_t kProgressEvent = 2;
constexpr size_t kPitchedRowsMax = 5 << 20;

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
  Npu(const std::string& path, int index)
      : library_(path, "NPU tensors need CANN 8.3 or later, with its set_env.sh sourced"),
        index_(index) {
    int current = -1;
    check(get_context_, &context_);
    check(get_device_, &current);
    if (current != index) {
      throw std::runtime_error("cannot open npu:" + std::to_string(index) +
                               " from a thread that is on npu:" + std::to_string(current));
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

  void pin(std::span<std::byte> memory) override {
    const int status =
        register_2_ ? register_2_(memory.data(), memory.size(), kMapped | kPinned) : kNotSupported;
    if (status == kNotSupported) {
      void* on_device = nullptr;
      check(register_1_, memory.data(), memory.size(), kRegisterMapped, &on_device);
    } else if (status != 0) {
      fail(register_2_.name, status);
    }
  }
  void unpin(std::span<std::byte> memory) override { check(unregister_, memory.data()); }

  Stream create_stream() override {
    Stream stream;
    check(create_stream_, &stream, 0, kFastLaunchStream);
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
  void wait(Event event) override { check(synchronize_, event); }

  bool reached(Event event) override {
    int state = 0;
    check(query_, event, &state);
    return state == kEventComplete;
  }

  void copy(Stream stream, Direction direction, void* to, void* from, size_t bytes) override {
    check(copy_, to, bytes, from, bytes, kind_of(direction), stream);
  }

  bool try_batch(Stream stream, Direction direction, Runs& runs) override {
    if (!batches_) return false;
    const BatchAttributes::Location host{0, kOnHost}, device{index_, kOnDevice};
    const bool to_host = direction == Direction::kToHost;
    BatchAttributes attributes{to_host ? host : device, to_host ? device : host, {}};
    size_t first = 0, failed = 0;
    auto& [to, from, sizes] = runs;
    const int status = batch_(to.data(), sizes.data(), from.data(), sizes.data(), sizes.size(),
                              &attributes, &first, 1, &failed, stream);
    if (status == kNotSupported) batches_ = false;
    return status == 0;
  }

  bool try_pitched(Stream stream, Direction direction, const Copy& copy) override {
    if (!rectangles_ || copy.rows > kPitchedRowsMax) return false;
    void* const device = reinterpret_cast<void*>(copy.device);
    const int status = direction == Direction::kToHost
                           ? pitched_(copy.host, copy.bytes, device, copy.pitch, copy.bytes,
                                      copy.rows, kDeviceToHost, stream)
                           : pitched_(device, copy.pitch, copy.host, copy.bytes, copy.bytes,
                                      copy.rows, kHostToDevice, stream);
    if (status == kNotSupported) rectangles_ = false;
    return status == 0;
  }

 private:
  // ACL cannot take a thread's context away, so one that had none keeps ours.
  void restore(void* context) const noexcept {
    if (context != nullptr && context != context_) set_context_(context);
  }

  [[noreturn]] void fail(const char* call, int status) const override {
    const auto explain = reinterpret_cast<const char* (*)()>(library_.find("aclGetRecentErrMsg"));
    const char* const detail = explain ? explain() : nullptr;
    throw std::runtime_error(std::string(call) + " failed with ACL error " +
                             std::to_string(status) + (detail ? std::string(": ") + detail : ""));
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
  std::atomic<bool> batches_ = static_cast<bool>(batch_);
  std::atomic<bool> rectangles_ = true;
  void* context_ = nullptr;
};

}  // namespace

std::shared_ptr<Device> open_npu(const std::string& library, int index) {
  return make_accelerator(std::make_unique<Npu>(library, index));
}

}  // namespace kvxferd
