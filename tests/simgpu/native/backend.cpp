#include "backend.h"

#include <c10/core/StreamGuard.h>
#include <unistd.h>

#include <numeric>

#include "memory.h"

namespace sim {
namespace {

using at::Tensor;
using c10d::ReduceOp;

thread_local int open_groups = 0;

struct Work : c10d::Work {
  std::shared_ptr<Communicator> communicator;
  Position end;
  Tensors outputs;
  Tensors in_use;
  c10::intrusive_ptr<c10::ivalue::Future> future;
  bool is_barrier = false;

  bool isCompleted() override {
    count("completion queries");
    std::lock_guard lock(communicator->mutex);
    return is_reached(end);
  }

  void synchronize() override {
    wait_on_stream(current_stream(communicator->stream.device_index()), end);
    in_use.clear();
  }

  void blockCurrentStream() override {
    synchronize();
  }

  bool wait(std::chrono::milliseconds timeout) override {
    synchronize();
    if (is_barrier || timeout != kNoTimeout) {
      wait_on_host(end);
    }
    return true;
  }

  Tensors result() override {
    return outputs;
  }

  c10::intrusive_ptr<c10::ivalue::Future> getFuture() override {
    return future;
  }
};

std::vector<Transfer> transfers_of(const std::vector<std::pair<int, Tensor>>& tensors) {
  std::vector<Transfer> transfers;
  for (auto& [peer, tensor] : tensors) {
    transfers.push_back({peer, static_cast<char*>(tensor.data_ptr()), tensor.nbytes()});
  }
  return transfers;
}

Tensor combine(const Tensor& left, const Tensor& right, ReduceOp::RedOpType kind) {
  switch (kind) {
    case ReduceOp::MAX:
      return left.maximum(right);
    case ReduceOp::MIN:
      return left.minimum(right);
    case ReduceOp::PRODUCT:
      return left * right;
    default:
      return left + right;
  }
}

// In the order of the ranks, so that a run repeats itself.
Tensor reduce_rows(const Tensor& rows, const ReduceOp& op) {
  Tensor terms = rows;
  if (op.op_ == ReduceOp::PREMUL_SUM) {
    terms = rows * static_cast<const c10d::PreMulSumSupplement&>(*op.supplement_).double_factor;
  }
  Tensor total = terms[0];
  for (int rank = 1; rank < terms.size(0); rank++) {
    total = combine(total, terms[rank], op.op_);
  }
  return op.op_ == ReduceOp::AVG ? total / terms.size(0) : total;
}

}  // namespace

void Kernel::run(Communicator& communicator) const {
  if (communicator.exchange(transfers_of(sends), transfers_of(receives))) {
    for (auto& reduction : reductions) {
      reduction();
    }
    return;
  }
  for (auto& result : results) {
    memset(result.data_ptr(), 0xFF, result.nbytes());
  }
}

void Nccl::shutdown() {
  if (device_ >= 0) {
    synchronize(device_);
  }
}

void Nccl::abort() {
  std::lock_guard lock(mutex_);
  std::vector<std::unique_lock<std::recursive_mutex>> held;
  for (auto& [key, communicator] : communicators_) {
    held.emplace_back(communicator->mutex);
    communicator->abort();
  }
  try {
    shutdown();
  } catch (const c10::Error&) {
    // A device that has failed is idle too.
  }
}

c10d::ErrorType Nccl::getError() {
  std::lock_guard lock(watched_mutex_);
  for (auto& communicator : watched_) {
    if (communicator->has_error) {
      return c10d::ErrorType::COMM_ERROR;
    }
  }
  return c10d::ErrorType::SUCCESS;
}

c10::intrusive_ptr<c10d::Backend> Nccl::split(
    const c10::intrusive_ptr<c10d::Store>& store, const std::vector<int>& ranks, const c10::intrusive_ptr<Options>&) {
  auto own = std::find(ranks.begin(), ranks.end(), rank_);
  if (own == ranks.end()) {
    return nullptr;
  }
  return c10::make_intrusive<Nccl>(store, own - ranks.begin(), ranks.size());
}

std::shared_ptr<Communicator> Nccl::communicator_for(int peer) {
  std::vector<int> members{std::min(rank_, peer), std::max(rank_, peer)};
  std::string key = c10::str(members[0], ":", members[1]);
  if (peer == kAllRanks) {
    members.resize(size_);
    std::iota(members.begin(), members.end(), 0);
    key = "all";
  }
  if (std::lock_guard lock(mutex_); communicators_.contains(key)) {
    auto known = communicators_[key];
    TORCH_CHECK(known->stream.device_index() == device_, "NCCL would hang: this rank has changed its GPU");
    return known;
  }
  if (rank_ == members[0]) {
    store_->set(key, c10::str(getpid(), "-", this, "-", std::chrono::steady_clock::now().time_since_epoch().count()));
  }
  auto made = std::make_shared<Communicator>(store_->get_to_str(key), rank_, members, device_);
  std::scoped_lock lock(mutex_, watched_mutex_);
  communicators_[key] = made;
  watched_.push_back(made);
  return made;
}

Tensor Nccl::use(const Tensor& tensor) {
  TORCH_CHECK_VALUE(tensor.is_cuda(), "Tensors must be CUDA and dense");
  TORCH_CHECK_VALUE(tensor.is_non_overlapping_and_dense(), "Tensors must be contiguous");
  device_ = tensor.device().index();
  in_use_.push_back(tensor);
  Tensor flat(host_view(tensor));
  flat.unsafeGetTensorImpl()->set_sizes_contiguous({tensor.numel()});
  return flat;
}

Tensor Nccl::use_as_result(const Tensor& tensor) {
  next_.results.push_back(use(tensor));
  return next_.results.back();
}

void Nccl::send_to(int peer, const Tensor& tensor) {
  next_.sends.emplace_back(peer, use(tensor));
}

void Nccl::send_to_each(const Tensors& tensors) {
  for (int peer = 0; peer < size_; peer++) {
    send_to(peer, tensors.at(peer));
  }
}

void Nccl::receive_from(int peer, const Tensor& tensor) {
  next_.receives.emplace_back(peer, use_as_result(tensor));
}

void Nccl::receive_from_each(const Tensors& tensors) {
  for (int peer = 0; peer < size_; peer++) {
    receive_from(peer, tensors.at(peer));
  }
}

void Nccl::receive_reduction(const Tensor& tensor, const ReduceOp& op) {
  Tensor result = use_as_result(tensor);
  Tensor rows = at::empty({size_, tensor.numel()}, result.options());
  for (int peer = 0; peer < size_; peer++) {
    next_.receives.emplace_back(peer, rows[peer]);
  }
  next_.reductions.push_back([=] { result.copy_(reduce_rows(rows, op)); });
}

Tensors Nccl::pieces(const Tensor& tensor, const std::vector<int64_t>& rows) const {
  return rows.empty() ? tensor.detach().view(-1).tensor_split(size_) : tensor.detach().split_with_sizes(rows);
}

WorkPtr Nccl::issue(const Tensors& outputs, bool is_async, int peer) {
  if (open_groups) {
    is_group_async_ = is_async;
    communicator_for(kAllRanks)->connect();
    return nullptr;
  }
  auto kernel = std::make_shared<Kernel>(std::exchange(next_, {}));
  auto work = c10::make_intrusive<Work>();
  work->in_use = std::exchange(in_use_, {});
  work->outputs = outputs;
  auto communicator = work->communicator = communicator_for(peer);
  communicator->connect();

  auto caller = current_stream(device_);
  auto stream = is_async ? communicator->stream : caller;
  auto has_bytes = [](const Tensor& tensor) { return tensor.numel() > 0; };
  if (std::any_of(work->in_use.begin(), work->in_use.end(), has_bytes)) {  // NCCL discards an empty collective
    wait_on_stream(stream, end_of(caller));
    wait_on_stream(stream, communicator->last_kernel);
    launch(stream, [communicator, kernel] { kernel->run(*communicator); });
    communicator->last_kernel = end_of(stream);
  }
  if (!is_async) {
    return nullptr;
  }
  work->end = end_of(stream);
  for (auto& tensor : work->in_use) {
    record_stream(tensor.storage().data_ptr(), stream);  // stands in for the watchdog, which holds them to the end
  }
  c10::StreamGuard guard(stream);
  auto type = c10::ListType::create(c10::TensorType::get());
  work->future = c10::make_intrusive<c10::ivalue::Future>(type, std::vector{stream.device()});
  work->future->markCompleted(c10::IValue(outputs));
  return work;
}

void Nccl::startCoalescing() {
  open_groups++;
}

WorkPtr Nccl::endCoalescing() {
  open_groups--;
  return in_use_.empty() ? nullptr : issue({}, is_group_async_);
}

WorkPtr Nccl::allreduce(Tensors& tensors, const c10d::AllreduceOptions& options) {
  for (auto& tensor : tensors) {
    send_to_each(Tensors(size_, tensor));
    receive_reduction(tensor, options.reduceOp);
  }
  return issue(tensors, options.asyncOp);
}

WorkPtr Nccl::allreduce_coalesced(Tensors& tensors, const c10d::AllreduceCoalescedOptions& options) {
  return allreduce(tensors, options);
}

WorkPtr Nccl::reduce(Tensors& tensors, const c10d::ReduceOptions& options) {
  send_to(options.rootRank, tensors[0]);
  if (rank_ == options.rootRank) {
    receive_reduction(tensors[0], options.reduceOp);
  }
  return issue(tensors, options.asyncOp);
}

WorkPtr Nccl::broadcast(Tensors& tensors, const c10d::BroadcastOptions& options) {
  use(tensors[0]);
  for (int peer = 0; peer < size_; peer++) {
    if (rank_ == options.rootRank && peer != rank_) {
      send_to(peer, tensors[0]);
    }
  }
  if (rank_ != options.rootRank) {
    receive_from(options.rootRank, tensors[0]);
  }
  return issue(tensors, options.asyncOp);
}

WorkPtr Nccl::allgather(std::vector<Tensors>& outputs, Tensors& inputs, const c10d::AllgatherOptions& options) {
  send_to_each(Tensors(size_, inputs[0]));
  receive_from_each(outputs[0]);
  return issue(outputs[0], options.asyncOp);
}

WorkPtr Nccl::_allgather_base(Tensor& output, Tensor& input, const c10d::AllgatherOptions& options) {
  Tensors outputs{output};
  Tensors inputs{input};
  return allgather_into_tensor_coalesced(outputs, inputs, options);
}

WorkPtr Nccl::allgather_into_tensor_coalesced(Tensors& outputs, Tensors& inputs, const c10d::AllgatherOptions& options) {
  for (size_t index = 0; index < inputs.size(); index++) {
    send_to_each(Tensors(size_, inputs[index]));
    receive_from_each(pieces(outputs[index]));
  }
  return issue(outputs, options.asyncOp);
}

WorkPtr Nccl::reduce_scatter(Tensors& outputs, std::vector<Tensors>& inputs, const c10d::ReduceScatterOptions& options) {
  send_to_each(inputs[0]);
  receive_reduction(outputs[0], options.reduceOp);
  return issue(outputs, options.asyncOp);
}

WorkPtr Nccl::_reduce_scatter_base(Tensor& output, Tensor& input, const c10d::ReduceScatterOptions& options) {
  Tensors outputs{output};
  Tensors inputs{input};
  return reduce_scatter_tensor_coalesced(outputs, inputs, options);
}

WorkPtr Nccl::reduce_scatter_tensor_coalesced(
    Tensors& outputs, Tensors& inputs, const c10d::ReduceScatterOptions& options) {
  for (size_t index = 0; index < inputs.size(); index++) {
    send_to_each(pieces(inputs[index]));
    receive_reduction(outputs[index], options.reduceOp);
  }
  return issue(outputs, options.asyncOp);
}

WorkPtr Nccl::gather(std::vector<Tensors>& outputs, Tensors& inputs, const c10d::GatherOptions& options) {
  send_to(options.rootRank, inputs[0]);
  if (rank_ != options.rootRank) {
    return issue({}, options.asyncOp);
  }
  receive_from_each(outputs[0]);
  return issue(outputs[0], options.asyncOp);
}

WorkPtr Nccl::scatter(Tensors& outputs, std::vector<Tensors>& inputs, const c10d::ScatterOptions& options) {
  receive_from(options.rootRank, outputs[0]);
  if (rank_ == options.rootRank) {
    send_to_each(inputs[0]);
  }
  return issue(outputs, options.asyncOp);
}

WorkPtr Nccl::alltoall(Tensors& outputs, Tensors& inputs, const c10d::AllToAllOptions& options) {
  send_to_each(inputs);
  receive_from_each(outputs);
  return issue(outputs, options.asyncOp);
}

WorkPtr Nccl::alltoall_base(
    Tensor& output,
    Tensor& input,
    std::vector<int64_t>& output_rows,
    std::vector<int64_t>& input_rows,
    const c10d::AllToAllOptions& options) {
  send_to_each(pieces(input, input_rows));
  receive_from_each(pieces(output, output_rows));
  return issue({output}, options.asyncOp);
}

WorkPtr Nccl::send(Tensors& tensors, int peer, int) {
  send_to(peer, tensors[0]);
  return issue(tensors, true, peer);
}

WorkPtr Nccl::recv(Tensors& tensors, int peer, int) {
  receive_from(peer, tensors[0]);
  return issue(tensors, true, peer);
}

WorkPtr Nccl::barrier(const c10d::BarrierOptions& options) {
  // torch looks for a device in this order, and never at `options.device`.
  int device = rank_ % device_count();
  if (!options.device_ids.empty()) {
    device = options.device_ids[0];
  } else if (bound_device_id_) {
    device = bound_device_id_->index();
  } else if (device_ >= 0) {
    device = device_;
  }
  Tensors token{at::zeros({1}, at::TensorOptions(c10::Device(c10::kCUDA, device)))};
  c10d::AllreduceOptions sum;
  sum.asyncOp = options.asyncOp;
  auto work = allreduce(token, sum);
  if (work) {
    static_cast<Work&>(*work).is_barrier = true;
  } else {
    wait_on_host(end_of(current_stream(device)));
  }
  return work;
}

}  // namespace sim
