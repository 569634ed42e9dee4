// A c10d backend that behaves as ProcessGroupNCCL does.
//
//  - A communicator is made in the first collective, and a lone send or receive makes one for its pair of ranks. Its id
//    comes from the store, and no abort reaches that wait.
//  - `wait` only orders streams. A synchronous collective runs on the caller's stream and returns no Work.
//  - A group of operations belongs to the thread. While one is open, nothing that the thread issues is launched.
//  - `abort` returns once the whole device is idle. Later collectives raise.
#pragma once

#include <torch/csrc/distributed/c10d/Backend.hpp>
#include <torch/csrc/distributed/c10d/Store.hpp>

#include "communicator.h"

namespace sim {

using Tensors = std::vector<at::Tensor>;
using WorkPtr = c10::intrusive_ptr<c10d::Work>;

// What one kernel does. Its tensors are flat views on the host.
struct Kernel {
  std::vector<std::pair<int, at::Tensor>> sends;
  std::vector<std::pair<int, at::Tensor>> receives;
  std::vector<std::function<void()>> reductions;
  Tensors results;

  void run(Communicator& communicator) const;
};

class Nccl : public c10d::Backend {
 public:
  Nccl(c10::intrusive_ptr<c10d::Store> store, int rank, int size) : Backend(rank, size), store_(std::move(store)) {}

  const std::string getBackendName() const override {
    return "nccl";
  }

  c10::intrusive_ptr<Options> getBackendOptions() override {
    return options_;
  }

  bool supportsCoalescing() const override {
    return true;
  }

  bool supportsSplitting() const override {
    return true;
  }

  uint64_t getSequenceNumberForGroup() override {
    return 0;
  }

  void setSequenceNumberForGroup() override {}
  void setTimeout(std::chrono::milliseconds) override {}
  void shutdown() override;
  void abort() override;
  c10d::ErrorType getError() override;

  c10::intrusive_ptr<Backend> split(
      const c10::intrusive_ptr<c10d::Store>&, const std::vector<int>& ranks, const c10::intrusive_ptr<Options>&) override;

  void startCoalescing() override;
  WorkPtr endCoalescing() override;

  WorkPtr allreduce(Tensors&, const c10d::AllreduceOptions&) override;
  WorkPtr allreduce_coalesced(Tensors&, const c10d::AllreduceCoalescedOptions&) override;
  WorkPtr reduce(Tensors&, const c10d::ReduceOptions&) override;
  WorkPtr broadcast(Tensors&, const c10d::BroadcastOptions&) override;
  WorkPtr allgather(std::vector<Tensors>&, Tensors&, const c10d::AllgatherOptions&) override;
  WorkPtr _allgather_base(at::Tensor&, at::Tensor&, const c10d::AllgatherOptions&) override;
  WorkPtr allgather_into_tensor_coalesced(Tensors&, Tensors&, const c10d::AllgatherOptions&) override;
  WorkPtr reduce_scatter(Tensors&, std::vector<Tensors>&, const c10d::ReduceScatterOptions&) override;
  WorkPtr _reduce_scatter_base(at::Tensor&, at::Tensor&, const c10d::ReduceScatterOptions&) override;
  WorkPtr reduce_scatter_tensor_coalesced(Tensors&, Tensors&, const c10d::ReduceScatterOptions&) override;
  WorkPtr gather(std::vector<Tensors>&, Tensors&, const c10d::GatherOptions&) override;
  WorkPtr scatter(Tensors&, std::vector<Tensors>&, const c10d::ScatterOptions&) override;
  WorkPtr alltoall(Tensors&, Tensors&, const c10d::AllToAllOptions&) override;
  WorkPtr alltoall_base(at::Tensor&, at::Tensor&, std::vector<int64_t>&, std::vector<int64_t>&,
                        const c10d::AllToAllOptions&) override;
  WorkPtr send(Tensors&, int peer, int tag) override;
  WorkPtr recv(Tensors&, int peer, int tag) override;
  WorkPtr barrier(const c10d::BarrierOptions&) override;

 private:
  static constexpr int kAllRanks = -1;

  // These add to the next kernel.
  at::Tensor use(const at::Tensor& tensor);
  at::Tensor use_as_result(const at::Tensor& tensor);
  void send_to(int peer, const at::Tensor& tensor);
  void send_to_each(const Tensors& tensors);
  void receive_from(int peer, const at::Tensor& tensor);
  void receive_from_each(const Tensors& tensors);
  void receive_reduction(const at::Tensor& tensor, const c10d::ReduceOp& op);
  Tensors pieces(const at::Tensor& tensor, const std::vector<int64_t>& rows = {}) const;

  WorkPtr issue(const Tensors& outputs, bool is_async, int peer = kAllRanks);
  std::shared_ptr<Communicator> communicator_for(int peer);

  c10::intrusive_ptr<c10d::Store> store_;
  c10::intrusive_ptr<Options> options_ = c10::make_intrusive<Options>("nccl");
  std::mutex mutex_;
  std::map<std::string, std::shared_ptr<Communicator>> communicators_;
  std::vector<std::shared_ptr<Communicator>> watched_;
  std::mutex watched_mutex_;  // of its own, since asking for errors never waits for an abort
  Kernel next_;
  Tensors in_use_;
  bool is_group_async_ = false;
  int device_ = -1;
};

}  // namespace sim
