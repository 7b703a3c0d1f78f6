// A gloo backend that has only as many worker threads as its collectives have kept busy.
#pragma once

#include <thread>

#include "torch_compat.h"

namespace rankgroups {

// torch starts two workers per interface with every group, and most groups never run two
// collectives at once. This one starts with one, and adds the others when collectives overlap.
class LeanGloo : public c10d::ProcessGroupGloo {
 public:
  using WorkPtr = c10::intrusive_ptr<c10d::Work>;
  using Tensors = std::vector<at::Tensor>;
  using TensorLists = std::vector<Tensors>;

  // Connects, but starts no worker: `hire` or `adopt` must follow. `options->threads` is the most
  // that it will have.
  LeanGloo(const StorePtr& store, int rank, int size, const c10::intrusive_ptr<Options>& options);

  // Starts a worker, unless one is free or there is no room for another.
  void hire();

  // Makes `thread` the first worker. It must go on to call `work`, holding no reference to this
  // backend, whose destructor joins it.
  void adopt(std::thread thread);
  void work() { runLoop(0); }

  // Everything that queues work of its own. The other collectives go through these.
  WorkPtr allgather(TensorLists&, Tensors&, const c10d::AllgatherOptions&) override;
  WorkPtr allgather_coalesced(TensorLists&, Tensors&, const c10d::AllgatherOptions&) override;
  WorkPtr allreduce(Tensors&, const c10d::AllreduceOptions&) override;
  WorkPtr allreduce_coalesced(Tensors&, const c10d::AllreduceCoalescedOptions&) override;
  WorkPtr allreduce_sparse(Tensors&, const c10d::AllreduceOptions&) override;
  WorkPtr alltoall(Tensors&, Tensors&, const c10d::AllToAllOptions&) override;
  WorkPtr RANKGROUPS_ALL_TO_ALL_SINGLE(at::Tensor&, at::Tensor&, std::vector<int64_t>&,
                                       std::vector<int64_t>&,
                                       const c10d::AllToAllOptions&) override;
  WorkPtr barrier(const c10d::BarrierOptions&) override;
  WorkPtr broadcast(Tensors&, const c10d::BroadcastOptions&) override;
  WorkPtr gather(TensorLists&, Tensors&, const c10d::GatherOptions&) override;
  WorkPtr reduce(Tensors&, const c10d::ReduceOptions&) override;
  WorkPtr scatter(Tensors&, TensorLists&, const c10d::ScatterOptions&) override;

 private:
  LeanGloo(const StorePtr& store, int rank, int size, const c10::intrusive_ptr<Options>& options,
           int most_workers);

  // Passes on work that has just been queued, having seen to it that it has a worker.
  WorkPtr staffed(WorkPtr queued);
};

}  // namespace rankgroups
