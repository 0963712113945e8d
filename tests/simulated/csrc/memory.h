// Device memory and pinned memory. Each allocation remembers who touched it, so that races between streams show.
#pragma once

#include <ATen/core/Tensor.h>
#include <c10/core/CachingDeviceAllocator.h>
#include <c10/core/impl/alloc_cpu.h>

#include <bitset>
#include <cstring>

#include "streams.h"

namespace sim {

constexpr int kPoison = 0xff;  // NaN in every float type, and -1 in every signed integer

struct Block {
  void* data;
  int64_t size;
  int stream;  // whose pool it returns to
  std::bitset<kStreams> recorded;
  std::vector<Access> accesses;
};

struct DeviceMemory final : c10::DeviceAllocator {
  int64_t capacity = 0, live = 0, peak = 0, reserved_peak = 0;
  // Freed memory that another stream was recorded on. It is reused only once the host knows that stream to be past it.
  struct Held {
    int stream;
    int64_t tick, size;
  };
  std::vector<Held> held;

  int64_t reserved() {
    std::erase_if(held, [](const Held& one) { return one.tick <= state.host[one.stream]; });
    int64_t total = live;
    for (const Held& one : held) total += one.size;
    return total;
  }

  c10::DataPtr allocate(size_t size) override;
  void copy_data(void* to, const void* from, size_t size) const override { std::memcpy(to, from, size); }
  bool initialized() override { return true; }
  void emptyCache(c10::MempoolId_t) override {}
  void resetAccumulatedStats(c10::DeviceIndex) override {}
  void resetPeakStats(c10::DeviceIndex) override {
    Lock lock(state.mutex);
    peak = live;
    reserved_peak = reserved();
  }
  std::pair<size_t, size_t> getMemoryInfo(c10::DeviceIndex) override { return {capacity - live, capacity}; }

  void recordStream(const c10::DataPtr& data, c10::Stream on) override {
    Lock lock(state.mutex);
    if (data.get_context()) static_cast<Block*>(data.get_context())->recorded.set(on.id());
  }

  c10::CachingDeviceAllocator::DeviceStats getDeviceStats(c10::DeviceIndex) override {
    c10::CachingDeviceAllocator::DeviceStats stats;
    Lock lock(state.mutex);
    stats.allocated_bytes[0].current = live;
    stats.allocated_bytes[0].peak = peak;
    stats.reserved_bytes[0].current = reserved();
    stats.reserved_bytes[0].peak = reserved_peak;
    return stats;
  }
};

inline DeviceMemory& device_memory = *new DeviceMemory;

// CUDA's allocator hands freed memory straight to the next tensor of the stream that allocated it.
inline void release(void* context) {
  Lock lock(state.mutex);
  const std::unique_ptr<Block> block(static_cast<Block*>(context));
  for (const Access& access : block->accesses) {
    if (access.stream != block->stream && !block->recorded[access.stream]) state.freed[block->stream].push_back(access);
  }
  for (int stream = 0; stream < kStreams; ++stream) {
    if (stream == block->stream || !block->recorded[stream]) continue;
    device_memory.held.push_back({stream, state.streams[stream][stream], block->size});
    break;
  }
  device_memory.live -= block->size;
  c10::free_cpu(block->data);
}

inline c10::DataPtr allocate_on(int device, int64_t size) {
  open_context(device);
  const c10::Device place(kType, device);
  if (!size) return {nullptr, place};
  {
    Lock lock(state.mutex);
    TORCH_CHECK_WITH(
        OutOfMemoryError, device_memory.live + size <= device_memory.capacity,
        "The simulated device is out of memory. Tried to allocate ", size, " bytes.");
    device_memory.peak = std::max(device_memory.peak, device_memory.live += size);
    device_memory.reserved_peak = std::max(device_memory.reserved_peak, device_memory.reserved());
  }
  auto* block = new Block{c10::alloc_cpu(size), size, current_stream};
  // Its former owner's kernels may still be queued on this stream, so another stream must wait before it writes.
  Lock lock(state.mutex);
  block->accesses.push_back(
      {current_stream, false, state.streams[current_stream][current_stream], 0, size, "the memory's former owner"});
  return {block->data, block, &release, place};
}

inline c10::DataPtr DeviceMemory::allocate(size_t size) {
  c10::DataPtr data = allocate_on(current_device, size);
  if (size) std::memset(data.get(), kPoison, size);
  return data;
}

inline void Guard::recordDataPtrOnStream(const c10::DataPtr& data, const Stream& on) const {
  device_memory.recordStream(data, on);
}

// The bytes of its storage that a tensor spans.
inline std::pair<int64_t, int64_t> span(const at::Tensor& x) {
  int64_t last = x.storage_offset() + 1;
  for (int64_t dim = 0; dim < x.dim(); ++dim) last += (x.size(dim) - 1) * x.stride(dim);
  return {x.storage_offset() * x.element_size(), last * x.element_size()};
}

// Notes that the current stream's latest launch uses `x`, and refuses a use that races with another stream's.
inline void touch(const at::Tensor& x, bool writes, const std::string& by) {
  if (!x.numel()) return;
  Lock lock(state.mutex);
  const auto [first, last] = span(x);
  TORCH_CHECK(last <= int64_t(x.storage().nbytes()), "illegal memory access in ", by, ": the storage was released");
  auto& accesses = static_cast<Block*>(x.storage().data_ptr().get_context())->accesses;
  const Clock& clock = state.streams[current_stream];
  Access* own = nullptr;
  for (Access& access : accesses) {
    const bool clashes = (writes || access.writes) && first < access.last && access.first < last;
    TORCH_CHECK(
        !clashes || access.tick <= clock[access.stream], by, " on stream ", current_stream, " did not wait for ",
        access.by, " on stream ", access.stream);
    if (access.stream == current_stream && access.writes == writes) own = &access;
  }
  if (!own) own = &accesses.emplace_back(Access{current_stream, writes, 0, first, last});
  *own = {current_stream, writes, clock[current_stream], std::min(first, own->first), std::max(last, own->last), by};
}

struct PinnedMemory final : c10::Allocator {
  std::map<const char*, size_t> sizes;

  c10::DataPtr allocate(size_t size) override;
  void copy_data(void* to, const void* from, size_t size) const override { std::memcpy(to, from, size); }

  bool holds(const void* data) const {
    Lock lock(state.mutex);
    auto after = sizes.upper_bound(static_cast<const char*>(data));
    return after != sizes.begin() && data < std::prev(after)->first + std::prev(after)->second;
  }
};

inline PinnedMemory& pinned_memory = *new PinnedMemory;

inline c10::DataPtr PinnedMemory::allocate(size_t size) {
  if (!size) return {nullptr, c10::Device(c10::kCPU)};
  Lock lock(state.mutex);
  void* data = std::memset(c10::alloc_cpu(size), kPoison, size);
  sizes[static_cast<char*>(data)] = size;
  const auto unpin = [](void* data) {
    Lock lock(state.mutex);
    pinned_memory.sizes.erase(static_cast<char*>(data));
    c10::free_cpu(data);
  };
  return {data, data, unpin, c10::Device(c10::kCPU)};
}

// A CPU tensor over the same memory. It does not keep that memory alive.
inline at::Tensor on_host(const at::Tensor& x) {
  c10::Storage storage(
      c10::Storage::use_byte_size_t(), x.storage().nbytes(),
      c10::DataPtr(x.storage().data_ptr().get(), c10::Device(c10::kCPU)), c10::GetAllocator(c10::kCPU), true);
  auto alias = at::detail::make_tensor<c10::TensorImpl>(
      std::move(storage), c10::DispatchKeySet(c10::DispatchKey::CPU), x.dtype());
  alias.unsafeGetTensorImpl()->set_sizes_and_strides(x.sizes(), x.strides(), x.storage_offset());
  alias.unsafeGetTensorImpl()->_set_conj(x.is_conj());
  alias.unsafeGetTensorImpl()->_set_neg(x.is_neg());
  return alias;
}

inline void resize_storage(const c10::Storage& storage, size_t size) {
  c10::DataPtr data = allocate_on(storage.device().index(), size);
  if (size) std::memset(data.get(), kPoison, size);
  if (size && storage.nbytes()) std::memcpy(data.get(), storage.data(), std::min(size, storage.nbytes()));
  storage.set_data_ptr_noswap(std::move(data));
  storage.set_nbytes(size);
}

}  // namespace sim
