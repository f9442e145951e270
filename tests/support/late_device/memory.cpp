// The test device's memory, and the host memory that it knows.
#include <sys/mman.h>
#include <unistd.h>

#include <cstring>
#include <stdexcept>

#include "state.h"

namespace late {
namespace {

constexpr char kUnwritten = 0x5A;

bool contains(const std::map<uintptr_t, size_t>& ranges, uintptr_t address, size_t bytes) {
  auto after = ranges.upper_bound(address);
  if (after == ranges.begin()) return false;
  const auto [start, size] = *--after;
  return address + bytes <= start + size;
}

char* map(size_t bytes) {
  constexpr int kFlags = MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE;
  return static_cast<char*>(mmap(nullptr, bytes + 1, PROT_READ | PROT_WRITE, kFlags, -1, 0));
}

// What is released during a fault is gone all the same, since later tests use this device too.
template <typename Ranges>
Status release(Ranges& ranges, uintptr_t address) {
  const Status status = ready_for_unsafe_call();
  if (status != Status::kOk && status != Status::kFault) return status;
  return ranges.erase(address) ? status : Status::kInvalid;
}

}  // namespace

Allocation::Allocation(int device, size_t size) : device(device), size(size), bytes(map(size)) {}
Allocation::~Allocation() { munmap(bytes, size + 1); }

bool is_pinned(uintptr_t address, size_t bytes) { return contains(state().pinned, address, bytes); }
bool is_pageable(uintptr_t address, size_t bytes) {
  return !is_pinned(address, bytes) && contains(state().pageable, address, bytes);
}

char* backing(uintptr_t address, size_t bytes, int device) {
  auto after = state().allocations.upper_bound(address);
  if (after == state().allocations.begin()) return nullptr;
  const auto& [start, allocation] = *--after;
  const bool inside = address + bytes <= start + allocation->size;
  return inside && allocation->device == device ? allocation->bytes + (address - start) : nullptr;
}

char* Memory::find(uintptr_t address, size_t bytes) {
  if (char* const found = backing(address, bytes, device_)) {
    const auto& [start, allocation] = *std::prev(state().allocations.upper_bound(address));
    recent_[1] = std::exchange(recent_[0], {start, start + allocation->size, allocation->bytes});
    return found;
  }
  if (contains(state().mapped, address, bytes)) return reinterpret_cast<char*>(address);
  throw std::runtime_error("an access outside the device's memory");
}

Status pin(void* memory, size_t bytes) {
  const Lock lock(state().mutex);
  if (const Status status = ready_for_unsafe_call(); status != Status::kOk) return status;
  const uintptr_t start = reinterpret_cast<uintptr_t>(memory), page = sysconf(_SC_PAGESIZE);
  if (bytes == 0 || start % page != 0 || bytes % page != 0) return Status::kInvalid;
  for (const auto [other, size] : state().pinned) {
    if (other < start + bytes && start < other + size) return Status::kInvalid;
  }
  state().pinned[start] = bytes;
  return Status::kOk;
}

void leave_pageable(void* memory, size_t bytes) {
  const Lock lock(state().mutex);
  state().pageable[reinterpret_cast<uintptr_t>(memory)] = bytes;
}

Status unpin(void* memory) {
  const Lock lock(state().mutex);
  return release(state().pinned, reinterpret_cast<uintptr_t>(memory));
}

Status allocate(size_t bytes, uintptr_t* address) {
  if (refused("allocate")) return Status::kNoMemory;
  const Lock lock(state().mutex);
  if (const Status status = ready_for_unsafe_call(); status != Status::kOk) return status;
  if (bytes == 0) return Status::kInvalid;
  if (bytes > kMemoryBytes) return Status::kNoMemory;
  const auto allocation = std::make_shared<Allocation>(current_device(), bytes);
  std::memset(allocation->bytes, kUnwritten, std::min<size_t>(bytes, 64 << 10));
  state().allocations[*address = reinterpret_cast<uintptr_t>(allocation->bytes)] = allocation;
  return Status::kOk;
}

Status free(uintptr_t address) {
  refused("free");
  const Lock lock(state().mutex);
  return release(state().allocations, address);
}

Status allocate_host(size_t bytes, void** memory) {
  const Lock lock(state().mutex);
  if (const Status status = ready_for_unsafe_call(); status != Status::kOk) return status;
  const auto start = reinterpret_cast<uintptr_t>(*memory = map(bytes));
  state().pinned[start] = state().mapped[start] = bytes;
  return Status::kOk;
}

Status free_host(void* memory) {
  const Lock lock(state().mutex);
  const auto start = reinterpret_cast<uintptr_t>(memory);
  if (!state().mapped.contains(start)) return Status::kInvalid;
  munmap(memory, state().mapped.extract(start).mapped() + 1);
  return release(state().pinned, start);
}

}  // namespace late
