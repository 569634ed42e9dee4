#include "memory.h"

#include <ATen/EmptyTensor.h>
#include <c10/core/CachingDeviceAllocator.h>
#include <c10/core/DeviceGuard.h>

#include <atomic>
#include <cstring>
#include <mutex>
#include <unordered_map>

namespace sim {
namespace {

constexpr uintptr_t kDeviceTag = uintptr_t(1) << 62;
constexpr size_t kAlignment = 64;

struct Block;
using Blocks = std::vector<std::weak_ptr<Block>>;

struct State {
  std::mutex mutex;
  std::map<const char*, size_t> pinned;
  c10::CachingAllocator::Stat allocated[kMostDevices];  // in bytes
  std::unordered_map<c10::Stream, Blocks> freed;   // while a task that has yet to run still refers to them
  std::unordered_map<c10::Stream, Blocks> reused;  // by a later allocation, so the stream's next kernel spoils them
};

State& state = *new State;

struct Block {
  char* bytes;
  size_t size;
  bool is_pinned;

  Block(size_t size, bool is_pinned) : size(size), is_pinned(is_pinned) {
    bytes = static_cast<char*>(aligned_alloc(kAlignment, (size / kAlignment + 1) * kAlignment));
    spoil();
    if (is_pinned) {
      std::lock_guard lock(state.mutex);
      state.pinned[bytes] = size;
    }
  }

  ~Block() {
    if (is_pinned && !is_bad_fork()) {
      std::lock_guard lock(state.mutex);
      state.pinned.erase(bytes);
    }
    free(bytes);
  }

  void spoil() {
    memset(bytes, 0xFF, size);
  }
};

struct Allocation {
  std::shared_ptr<Block> block;
  std::optional<c10::Stream> stream;  // none for pinned memory
  std::atomic<bool> has_other_streams{false};
};

void release(void* context) {
  std::unique_ptr<Allocation> allocation(static_cast<Allocation*>(context));
  if (!allocation->stream || is_bad_fork()) {
    return;
  }
  std::lock_guard lock(state.mutex);
  state.allocated[allocation->stream->device_index()].decrease(allocation->block->size);
  bool is_in_use = allocation->block.use_count() > 1;
  if (is_in_use && !allocation->has_other_streams) {
    state.freed[*allocation->stream].push_back(allocation->block);
  }
}

Allocation* allocation_of(const c10::DataPtr& data) {
  return data.get_deleter() == release ? static_cast<Allocation*>(data.get_context()) : nullptr;
}

struct DeviceAllocator : c10::DeviceAllocator {
  c10::DataPtr allocate(size_t size) override {
    make_context(current_device());
    auto stream = current_stream(current_device());
    {
      std::lock_guard lock(state.mutex);
      state.allocated[current_device()].increase(size);
      for (auto& block : std::exchange(state.freed[stream], {})) {
        state.reused[stream].push_back(block);
      }
    }
    auto* allocation = new Allocation{std::make_shared<Block>(size, false), stream};
    auto address = size ? reinterpret_cast<uintptr_t>(allocation->block->bytes) | kDeviceTag : 0;
    return {reinterpret_cast<void*>(address), allocation, release, stream.device()};
  }

  void copy_data(void*, const void*, size_t) const override {
    TORCH_CHECK(false, "the simulated GPU has no copy-on-write");
  }

  bool initialized() override {
    return true;
  }

  void recordStream(const c10::DataPtr& data, c10::Stream stream) override {
    record_stream(data, stream);
  }

  c10::CachingDeviceAllocator::DeviceStats getDeviceStats(c10::DeviceIndex device) override {
    std::lock_guard lock(state.mutex);
    c10::CachingDeviceAllocator::DeviceStats stats;
    stats.allocated_bytes[0] = state.allocated[device];
    return stats;
  }

  void resetPeakStats(c10::DeviceIndex device) override {
    std::lock_guard lock(state.mutex);
    state.allocated[device].reset_peak();
  }

  void emptyCache(c10::MempoolId_t) override {}
  void resetAccumulatedStats(c10::DeviceIndex) override {}
};

struct PinnedAllocator : c10::Allocator {
  c10::DataPtr allocate(size_t size) override {
    count("pinned allocations");
    auto* allocation = new Allocation{std::make_shared<Block>(size, true)};
    return {allocation->block->bytes, allocation, release, c10::Device(c10::kCPU)};
  }

  void copy_data(void* target, const void* source, size_t size) const override {
    memcpy(target, source, size);
  }
};

}  // namespace

c10::Allocator* device_allocator() {
  static auto* allocator = new DeviceAllocator;
  return allocator;
}

c10::Allocator* pinned_allocator() {
  static auto* allocator = new PinnedAllocator;
  return allocator;
}

void register_host(uintptr_t address, size_t size) {
  count("pinned allocations");
  std::lock_guard lock(state.mutex);
  state.pinned[reinterpret_cast<const char*>(address)] = size;
}

void unregister_host(uintptr_t address) {
  std::lock_guard lock(state.mutex);
  state.pinned.erase(reinterpret_cast<const char*>(address));
}

bool is_pinned(const void* address) {
  std::lock_guard lock(state.mutex);
  auto next = state.pinned.upper_bound(static_cast<const char*>(address));
  if (next == state.pinned.begin()) {
    return false;
  }
  auto [start, size] = *std::prev(next);
  return address < start + size;
}

bool is_pageable(const at::TensorBase& tensor) {
  return !allocation_of(tensor.storage().data_ptr()) && !is_pinned(tensor.storage().data());
}

at::TensorBase cpu_tensor_over(c10::Storage storage, const at::TensorBase& like, int64_t offset) {
  c10::DispatchKeySet keys(c10::DispatchKey::CPU);
  auto tensor = at::detail::make_tensor_base<c10::TensorImpl>(std::move(storage), keys, like.dtype());
  tensor.unsafeGetTensorImpl()->set_sizes_and_strides(like.sizes(), like.strides(), offset);
  return tensor;
}

at::TensorBase host_view(const at::TensorBase& tensor) {
  if (!allocation_of(tensor.storage().data_ptr())) {  // registered host memory, which its owner must keep alive
    count("bytes to and from registered memory", tensor.nbytes());
    c10::DataPtr data(tensor.storage().mutable_data(), c10::kCPU);
    return cpu_tensor_over({{}, tensor.storage().nbytes(), std::move(data), nullptr, false}, tensor, tensor.storage_offset());
  }
  using Holder = std::shared_ptr<Block>;
  const Holder& block = allocation_of(tensor.storage().data_ptr())->block;
  bool fits = !tensor.numel() || storage_span(tensor, tensor.storage_offset()) <= block->size;
  TORCH_CHECK(fits, "CUDA error: an illegal memory access was encountered");
  auto drop = [](void* holder) { delete static_cast<Holder*>(holder); };
  c10::DataPtr data(block->bytes, new Holder(block), drop, c10::kCPU);
  c10::Storage storage({}, block->size, std::move(data), nullptr, false);
  return cpu_tensor_over(std::move(storage), tensor, tensor.storage_offset());
}

size_t storage_span(const at::TensorBase& tensor, int64_t offset) {
  return at::detail::computeStorageNbytes(tensor.sizes(), tensor.strides(), tensor.itemsize(), offset);
}

void launch(c10::Stream stream, std::function<void()> kernel) {
  Blocks reused;
  {
    std::lock_guard lock(state.mutex);
    reused.swap(state.reused[stream]);
  }
  enqueue(stream, [reused, kernel = std::move(kernel)] {
    for (auto& reference : reused) {
      if (auto block = reference.lock()) {
        block->spoil();
      }
    }
    kernel();
  });
}

void record_stream(const c10::DataPtr& data, c10::Stream stream) {
  auto* allocation = allocation_of(data);
  if (allocation && allocation->stream != stream) {
    allocation->has_other_streams = true;
  }
}

void resize_storage(const c10::Storage& storage, size_t bytes) {
  c10::DeviceGuard guard(storage.device());
  auto data = device_allocator()->allocate(bytes);
  if (size_t kept = std::min(bytes, storage.nbytes())) {
    auto target = allocation_of(data)->block;
    auto source = allocation_of(storage.data_ptr())->block;
    launch(current_stream(current_device()), [=] { memcpy(target->bytes, source->bytes, kept); });
  }
  storage.set_data_ptr_noswap(std::move(data));
  storage.set_nbytes(bytes);
}

}  // namespace sim
