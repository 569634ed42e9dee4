// Memory of the simulated device, and pinned host memory.
//
// New and reused bytes are 0xFF, which is NaN as a float and -1 as an integer. A device pointer is not a valid address,
// so the host crashes if it follows one.
#pragma once

#include <ATen/core/TensorBase.h>

#include "streams.h"

namespace sim {

c10::Allocator* device_allocator();
c10::Allocator* pinned_allocator();
void register_host(uintptr_t address, size_t size);
void unregister_host(uintptr_t address);
bool is_pinned(const void* address);
bool is_pageable(const at::TensorBase& tensor);

// A CPU tensor with the shape and strides of `like`, over `storage`.
at::TensorBase cpu_tensor_over(c10::Storage storage, const at::TensorBase& like, int64_t offset);

// A CPU tensor over the same bytes, for use inside a task. It keeps them alive, but not from being reused.
at::TensorBase host_view(const at::TensorBase& tensor);

// How many bytes of storage the tensor needs if it starts at `offset`.
size_t storage_span(const at::TensorBase& tensor, int64_t offset);

// As `enqueue`, for a kernel: it first overwrites what the caching allocator would have handed out again.
void launch(c10::Stream stream, std::function<void()> kernel);

void record_stream(const c10::DataPtr& data, c10::Stream stream);
void resize_storage(const c10::Storage& storage, size_t bytes);

}  // namespace sim
