// The simulated device's operators. Those for memory and views are written out, and all others run the CPU's kernel.

#include <ATen/CPUGeneratorImpl.h>
#include <ATen/EmptyTensor.h>
#include <ATen/ExpandUtils.h>
#include <ATen/core/dispatch/Dispatcher.h>
#include <ATen/ops/_reshape_alias_native.h>
#include <ATen/ops/as_strided_native.h>
#include <ATen/ops/empty_like.h>
#include <ATen/ops/is_set_to_native.h>
#include <ATen/ops/unfold_native.h>
#include <ATen/ops/view_as_complex_native.h>
#include <ATen/ops/view_as_real_native.h>
#include <ATen/ops/view_native.h>
#include <c10/core/CPUAllocator.h>
#include <c10/core/DeviceGuard.h>
#include <torch/library.h>

#include "device.h"
#include "memory.h"

namespace sim {
namespace {

using at::Tensor;
using torch::jit::Stack;

const c10::DispatchKeySet kCudaKeys(c10::DispatchKey::CUDA);

// The CPU's kernels must not be seen by autocast, autograd or a dispatch mode.
struct PlainDispatch {
  c10::impl::ForceDispatchKeyGuard keys{
      c10::DispatchKeySet(c10::DispatchKey::BackendSelect),
      c10::default_excluded_set | c10::autograd_dispatch_keyset_with_ADInplaceOrView};
};

Tensor empty(
    c10::IntArrayRef size,
    std::optional<at::ScalarType> dtype,
    std::optional<at::Layout>,
    std::optional<at::Device> device,
    std::optional<bool>,
    std::optional<at::MemoryFormat> format) {
  c10::OptionalDeviceGuard guard(device);
  return at::detail::empty_generic(size, device_allocator(), kCudaKeys, c10::dtype_or_default(dtype), format);
}

Tensor empty_strided(
    c10::IntArrayRef size,
    c10::IntArrayRef stride,
    std::optional<at::ScalarType> dtype,
    std::optional<at::Layout>,
    std::optional<at::Device> device,
    std::optional<bool>) {
  c10::OptionalDeviceGuard guard(device);
  return at::detail::empty_strided_generic(size, stride, device_allocator(), kCudaKeys, c10::dtype_or_default(dtype));
}

void grow_storage(const Tensor& tensor) {
  size_t needed = storage_span(tensor, tensor.storage_offset());
  if (needed > tensor.storage().nbytes()) {
    resize_storage(tensor.storage(), needed);
  }
}

const Tensor& resize_(const Tensor& tensor, c10::IntArrayRef size, std::optional<at::MemoryFormat> format) {
  if (tensor.sizes() != size) {
    tensor.unsafeGetTensorImpl()->set_sizes_contiguous(size);
  }
  if (format) {
    tensor.unsafeGetTensorImpl()->empty_tensor_restride(*format);
  }
  grow_storage(tensor);
  return tensor;
}

Tensor& set_part(Tensor& tensor, c10::Storage storage, int64_t offset, c10::IntArrayRef size, c10::IntArrayRef stride) {
  auto* impl = tensor.unsafeGetTensorImpl();
  impl->set_storage_keep_dtype(std::move(storage));
  impl->set_storage_offset(offset);
  if (stride.empty()) {
    impl->set_sizes_contiguous(size);
  } else {
    impl->set_sizes_and_strides(size, stride);
  }
  grow_storage(tensor);
  return tensor;
}

Tensor& set_whole(Tensor& tensor, c10::Storage storage) {
  int64_t length = storage.nbytes() / tensor.itemsize();
  return set_part(tensor, storage, 0, {length}, {});
}

Tensor& set_like(Tensor& tensor, const Tensor& other) {
  return set_part(tensor, other.storage(), other.storage_offset(), other.sizes(), other.strides());
}

Tensor& set_empty(Tensor& tensor) {
  return set_like(tensor, tensor.new_empty({0}));
}

void record_tensor(Tensor& tensor, c10::Stream stream) {
  record_stream(tensor.storage().data_ptr(), stream);
}

Tensor& copy_(Tensor& target, const Tensor& source, bool non_blocking) {
  bool fits = at::is_expandable_to(source.sizes(), target.sizes());
  TORCH_CHECK(fits, "copy_: size ", source.sizes(), " does not match ", target.sizes());
  TORCH_CHECK_NOT_IMPLEMENTED(!source.is_meta(), "Cannot copy out of meta tensor; no data!");
  if (!target.numel()) {
    return target;
  }
  PlainDispatch plain;
  auto stream = current_stream((source.is_cpu() ? target : source).device().index());
  bool involves_host = target.is_cpu() || source.is_cpu();
  if (involves_host) {
    count(target.is_cpu() ? "bytes to host" : "bytes to device", target.nbytes());
  }
  if (is_pageable(target)) {
    wait_on_host(end_of(stream));
    return target.copy_(Tensor(host_view(source)));
  }
  // CUDA stages pageable memory at once, so the caller may change it. Pinned memory is read when the copy runs.
  Tensor from = is_pageable(source) ? source.clone() : Tensor(host_view(source));
  Tensor to(host_view(target));
  launch(stream, [to, from] { to.copy_(from); });
  if (involves_host ? !non_blocking : target.device() != source.device()) {
    wait_on_host(end_of(stream));
  }
  return target;
}

// The CPU's own takes no generator, so it would draw from the host's.
std::tuple<Tensor, Tensor> dropout(const Tensor& input, double probability, std::optional<bool> train) {
  double kept = train.value_or(true) ? 1 - probability : 1;
  auto mask = at::empty_like(input, at::kBool).bernoulli_(kept);
  return {input.mul(mask).mul_(kept > 0 ? 1 / kept : 1), mask};
}

using TensorMap = std::function<Tensor(const Tensor&)>;

c10::IValue map_tensors(const c10::IValue& value, const TensorMap& change) {
  if (value.isTensor() && value.toTensor().defined()) {
    return change(value.toTensor());
  }
  if (!value.isList()) {
    return value;
  }
  auto list = value.toList().copy();
  for (size_t index = 0; index < list.size(); index++) {
    list.set(index, map_tensors(list.get(index), change));
  }
  return list;
}

Stack map_tensors(const Stack& values, const TensorMap& change) {
  Stack mapped;
  for (auto& value : values) {
    mapped.push_back(map_tensors(value, change));
  }
  return mapped;
}

std::vector<Tensor> tensors_in(const Stack& values) {
  std::vector<Tensor> found;
  map_tensors(values, [&](const Tensor& tensor) {
    found.push_back(tensor);
    return tensor;
  });
  return found;
}

// A CPU argument is a scalar or an index. A launch takes its value at once.
Tensor snapshot(const Tensor& tensor) {
  return tensor.unsafeGetTensorImpl()->is_wrapped_number() ? tensor : tensor.clone();
}

// The CPU's kernel for one call. It gives the same result each time that it runs.
struct CpuKernel {
  c10::OperatorHandle op;
  std::optional<size_t> generator_index;
  uint64_t seed = 0;

  Stack operator()(Stack values) const {
    if (generator_index) {
      values[*generator_index] = at::detail::createCPUGenerator(seed);
    }
    op.redispatchBoxed(c10::DispatchKeySet(c10::DispatchKey::CPU), &values);
    return values;
  }
};

// One call of any other operator. The CPU's kernel runs twice: now on zeros, which gives the results' shapes and any
// error in the arguments, and later on the stream with the real data.
class Call {
 public:
  Call(const c10::OperatorHandle& op, Stack arguments) : kernel_{op}, arguments_(std::move(arguments)) {}

  Stack run() {
    c10::DeviceGuard guard(take_device());
    take_seed();
    PlainDispatch plain;
    dry_run();
    resize_out_arguments();
    Stack results = allocate_results();
    auto values = map_tensors(arguments_, [](const Tensor& tensor) {
      return tensor.is_cpu() ? snapshot(tensor) : Tensor(host_view(tensor));
    });
    launch(current_stream(current_device()), [kernel = kernel_, targets = targets_, values] {
      auto computed = tensors_in(kernel(values));
      for (size_t index = 0; index < targets.size(); index++) {
        if (targets[index].defined()) {
          targets[index].copy_(computed[index]);
        }
      }
    });
    return results;
  }

 private:
  const c10::FunctionSchema& schema() const {
    return kernel_.op.schema();
  }

  bool is_indexing() const {
    return schema().name().find("index") != std::string::npos;
  }

  c10::Device take_device() {
    std::optional<c10::Device> device;
    for (auto& tensor : tensors_in(arguments_)) {
      if (tensor.is_cpu() && (!tensor.dim() || (is_indexing() && !tensor.is_floating_point()))) {
        continue;
      }
      bool is_same = !tensor.is_cpu() && device.value_or(tensor.device()) == tensor.device();
      TORCH_CHECK(is_same, "Expected all tensors to be on the same device, in ", schema().name());
      device = tensor.device();
    }
    for (auto& argument : arguments_) {
      if (argument.isDevice()) {
        device = device.value_or(argument.toDevice());
        argument = c10::Device(c10::kCPU);
      }
    }
    return device.value();
  }

  void take_seed() {
    if (auto index = schema().argumentIndexWithName("generator")) {
      auto given = arguments_[*index].toOptional<at::Generator>();
      kernel_.generator_index = *index;
      kernel_.seed = draw_seed(given.value_or(default_generator(current_device())));
    }
  }

  // Such an operator waits for the device on CUDA too.
  bool needs_data() const {
    for (auto& result : schema().returns()) {
      if (!result.type()->str().starts_with("Tensor")) {
        return true;
      }
    }
    bool has_mask = false;
    for (auto& tensor : tensors_in(arguments_)) {
      has_mask |= tensor.scalar_type() == at::kBool;
    }
    bool has_dynamic_shape = kernel_.op.hasTag(at::Tag::dynamic_output_shape) && (!is_indexing() || has_mask);
    return has_dynamic_shape || kernel_.op.hasTag(at::Tag::data_dependent_output);
  }

  void dry_run() {
    if (!needs_data()) {
      try {
        dry_run(false);
        return;
      } catch (const c10::Error&) {
        // Zeros may be what it objects to.
      }
    }
    wait_on_host(end_of(current_stream(current_device())));
    dry_run(true);
  }

  void dry_run(bool with_data) {
    stand_ins_ = map_tensors(arguments_, [&](const Tensor& tensor) {
      if (tensor.is_cpu()) {
        return snapshot(tensor);
      }
      c10::Storage storage({}, storage_span(tensor, 0), c10::GetCPUAllocator(), true);
      if (tensor.numel() && with_data) {
        memcpy(storage.mutable_data(), host_view(tensor).data_ptr(), storage.nbytes());
      } else if (tensor.numel()) {
        memset(storage.mutable_data(), 0, storage.nbytes());
      }
      return Tensor(cpu_tensor_over(storage, tensor, 0));
    });
    dry_results_ = kernel_(stand_ins_);
  }

  void resize_out_arguments() {
    auto given = tensors_in(arguments_);
    auto stand_ins = tensors_in(stand_ins_);
    for (size_t index = 0; index < given.size(); index++) {
      if (given[index].sizes() != stand_ins[index].sizes()) {
        given[index].unsafeGetTensorImpl()->set_sizes_and_strides(stand_ins[index].sizes(), stand_ins[index].strides());
        grow_storage(given[index]);
      }
    }
  }

  Stack allocate_results() {
    auto given = tensors_in(arguments_);
    auto stand_ins = tensors_in(stand_ins_);
    return map_tensors(dry_results_, [&](const Tensor& result) {
      for (size_t index = 0; index < given.size(); index++) {
        if (result.is_same(stand_ins[index])) {
          targets_.emplace_back();
          return given[index];
        }
        TORCH_CHECK(!result.is_alias_of(stand_ins[index]), schema().name(), " returns a view; add it to kernels.cpp");
      }
      auto output = empty_strided(result.sizes(), result.strides(), result.scalar_type(), {}, {}, {});
      targets_.emplace_back(host_view(output));
      return output;
    });
  }

  CpuKernel kernel_;
  Stack arguments_;
  Stack stand_ins_;
  Stack dry_results_;
  std::vector<Tensor> targets_;  // for each tensor returned; undefined where that is one of the arguments
};

void run_on_cpu(const c10::OperatorHandle& op, Stack* stack) {
  Stack results = Call(op, torch::jit::pop(*stack, op.schema().arguments().size())).run();
  stack->insert(stack->end(), results.begin(), results.end());
}

TORCH_LIBRARY_IMPL(_, CUDA, library) {
  library.fallback(torch::CppFunction::makeFromBoxedFunction<&run_on_cpu>());
}

TORCH_LIBRARY_IMPL(aten, CUDA, library) {
  library.impl("empty.memory_format", empty);
  library.impl("empty_strided", empty_strided);
  library.impl("resize_", resize_);
  library.impl("set_.source_Storage_storage_offset", set_part);
  library.impl("set_.source_Storage", set_whole);
  library.impl("set_.source_Tensor", set_like);
  library.impl("set_", set_empty);
  library.impl("copy_", copy_);
  library.impl("record_stream", record_tensor);
  library.impl("native_dropout", dropout);

  library.impl("is_set_to", at::native::is_set_to);
  library.impl("as_strided", at::native::as_strided_tensorimpl);
  library.impl("view", at::native::view);
  library.impl("_reshape_alias", at::native::_reshape_alias);
  library.impl("unfold", at::native::unfold);
  library.impl("view_as_real", at::native::view_as_real);
  library.impl("view_as_complex", at::native::view_as_complex);

  // These have one kernel for all backends, which would bypass the fallback and look for CUDA's own code.
  for (auto name :
       {"convolution", "convolution_backward", "native_layer_norm", "native_group_norm", "mse_loss", "_grouped_mm"}) {
    library.impl(name, torch::CppFunction::makeFromBoxedFunction<&run_on_cpu>());
  }
}

}  // namespace
}  // namespace sim
