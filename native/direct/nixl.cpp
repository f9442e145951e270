// The declarations are ours. The tests run them against the real library.
#include "direct/nixl.h"

#include <algorithm>
#include <cstdlib>

#include "base/library.h"

namespace kvxferd {
namespace {

constexpr int kInProgress = 1;
constexpr int kHostMemory = 0, kDeviceMemory = 1;
constexpr int kRead = 0;
constexpr int kReadersAndWriters = 2;
// With no delay, NIXL's progress thread spins. With one, it sleeps until UCX has an event.
constexpr uint64_t kProgressDelayUs = 100'000;

// nixl_capi_agent_config_t.
struct AgentConfig {
  bool progress_thread;
  bool listen_thread = false;
  int listen_port = 0;
  int thread_sync = kReadersAndWriters;
  unsigned workers = 1;
  uint64_t progress_delay_us = kProgressDelayUs;
  uint64_t listen_delay_us = kProgressDelayUs;
  bool telemetry = false;
};

int memory_type(int32_t device) { return device < 0 ? kHostMemory : kDeviceMemory; }

void require(int status, const std::string& problem) {
  if (status != 0)
    throw std::runtime_error(problem + " (NIXL status " + std::to_string(status) + ")");
}

// Calls `create`, whose last argument takes the handle, and has `destroy` free that.
template <typename Create, typename... Arguments>
std::shared_ptr<void> make(const std::string& problem, Call<void*> destroy, const Create& create,
                           Arguments... arguments) {
  void* handle = nullptr;
  require(create(arguments..., &handle), problem);
  return {handle, destroy};
}

}  // namespace

struct Nixl::Api {
  explicit Api(const std::string& path) : library(path, "pip install 'nixl>=1.5,<2'") {}

  Library::Symbol call(const char* name) const { return library.required(name); }

  const Library library;
  const Call<const char*, const AgentConfig*, void**> create_agent =
      call("nixl_capi_create_configured_agent");
  const Call<void*> destroy_agent = call("nixl_capi_destroy_agent");
  const Call<void**> create_params = call("nixl_capi_create_params");
  const Call<void*, const char*, const char*> add_param = call("nixl_capi_params_add");
  const Call<void*> destroy_params = call("nixl_capi_destroy_params");
  const Call<void*, const char*, void*, void**> create_backend = call("nixl_capi_create_backend");
  const Call<void*> destroy_backend = call("nixl_capi_destroy_backend");
  const Call<int, void**> create_regions = call("nixl_capi_create_reg_dlist");
  const Call<void*, uintptr_t, size_t, uint64_t, const void*, size_t> add_region =
      call("nixl_capi_reg_dlist_add_desc");
  const Call<void*> destroy_regions = call("nixl_capi_destroy_reg_dlist");
  const Call<void*, void*, void*> register_memory = call("nixl_capi_register_mem");
  const Call<void*, void**, size_t*> get_metadata = call("nixl_capi_get_local_md");
  const Call<void*, const void*, size_t, char**> load_metadata = call("nixl_capi_load_remote_md");
  const Call<void*, const char*> drop_metadata = call("nixl_capi_invalidate_remote_md");
  const Call<int, void**> create_list = call("nixl_capi_create_xfer_dlist");
  const Call<void*, uintptr_t, size_t, uint64_t> add_to_list =
      call("nixl_capi_xfer_dlist_add_desc");
  const Call<void*> destroy_list = call("nixl_capi_destroy_xfer_dlist");
  const Call<void*, int, void*, void*, const char*, void**, void*> create_request =
      call("nixl_capi_create_xfer_req");
  const Call<void*, void*, void*> post = call("nixl_capi_post_xfer_req");
  const Call<void*, void*> status = call("nixl_capi_get_xfer_status");
  const Call<void*, void*> release_request = call("nixl_capi_release_xfer_req");
  const Call<void*> destroy_request = call("nixl_capi_destroy_xfer_req");
};

Nixl::Nixl(const std::string& library, const std::string& name, const std::string& ucx_settings,
           Region region, bool serves)
    : api_(std::make_unique<Api>(library)), region_(std::move(region)) {
  const auto& [memory, offset, bytes, device] = region_;
  const Api& api = *api_;
  const std::string failed = "NIXL did not start: see its own messages";
  const AgentConfig config{.progress_thread = serves};
  agent_ = make(failed, api.destroy_agent, api.create_agent, name.c_str(), &config);
  const Handle params = make(failed, api.destroy_params, api.create_params);
  require(api.add_param(params.get(), "ucx_error_handling_mode", "peer"), failed);
  require(api.add_param(params.get(), "engine_config", ucx_settings.c_str()), failed);
  backend_ = make("NIXL's UCX back end did not start: check UCX_TLS and UCX_NET_DEVICES",
                  api.destroy_backend, api.create_backend, agent_.get(), "UCX", params.get());
  registered_ = make(failed, api.destroy_regions, api.create_regions, memory_type(device));
  require(api.add_region(registered_.get(), memory->address() + offset, bytes, std::max(device, 0),
                         "", 0),
          failed);
  require(api.register_memory(agent_.get(), registered_.get(), nullptr),
          "NIXL cannot register " + std::to_string(bytes) +
              " bytes: raise the limit on locked memory (ulimit -l), and for a GPU load "
              "nvidia-peermem or allow dma-buf");
}

Nixl::~Nixl() = default;

std::string Nixl::metadata() const {
  void* data = nullptr;
  size_t bytes = 0;
  require(api_->get_metadata(agent_.get(), &data, &bytes), "NIXL has no metadata of its own");
  const Handle owned(data, std::free);
  return {static_cast<const char*>(data), bytes};
}

std::string Nixl::add_peer(const std::string& metadata) {
  std::lock_guard lock(mutex_);
  char* name = nullptr;
  require(api_->load_metadata(agent_.get(), metadata.data(), metadata.size(), &name),
          "NIXL cannot reach the source: check that UCX_TLS and UCX_NET_DEVICES suit both nodes");
  const Handle owned(name, std::free);
  leaving_.erase(name);
  return name;
}

void Nixl::remove_peer(const std::string& name) {
  std::lock_guard lock(mutex_);
  leaving_.insert(name);
}

Nixl::Handle Nixl::transfer_list(uint64_t address, uint32_t bytes, int32_t device) const {
  const std::string failed = "NIXL made no list";
  Handle list = make(failed, api_->destroy_list, api_->create_list, memory_type(device));
  require(api_->add_to_list(list.get(), address, bytes, std::max(device, 0)), failed);
  return list;
}

void Nixl::begin(uint64_t ticket, const RemoteRing& source, uint64_t from, uintptr_t to,
                 uint32_t bytes) {
  const Handle local = transfer_list(to, bytes, region_.device);
  const Handle remote = transfer_list(from, bytes, source.device);
  Handle& read = (reads_[ticket] = {source.peer, nullptr}).request;
  void* request = nullptr;
  if (api_->create_request(agent_.get(), kRead, local.get(), remote.get(), source.peer.c_str(),
                           &request, nullptr) != 0) {
    return;
  }
  read = {request, [this](void* request) {
            api_->release_request(agent_.get(), request);
            api_->destroy_request(request);
          }};
  if (api_->post(agent_.get(), request, nullptr) < 0) read.reset();
}

void Nixl::collect(std::vector<Ended>& ended) {
  std::erase_if(reads_, [&](const auto& entry) {
    const auto& [ticket, read] = entry;
    const Handle& request = read.request;
    const int status = request ? api_->status(agent_.get(), request.get()) : -1;
    if (status != kInProgress) ended.push_back({ticket, status == 0});
    return status != kInProgress;
  });
  const std::unique_lock lock(mutex_, std::try_to_lock);
  if (!lock) return;
  std::erase_if(leaving_, [&](const std::string& peer) {
    const auto from_it = [&](const auto& entry) { return entry.second.peer == peer; };
    if (std::ranges::any_of(reads_, from_it)) return false;
    api_->drop_metadata(agent_.get(), peer.c_str());  // NIXL has, if the peer has disconnected
    return true;
  });
}

}  // namespace kvxferd
