// A gloo backend that starts its worker threads as it comes into use.
#pragma once

#include <atomic>
#include <thread>

#include "torch_compat.h"

namespace rankgroups {

// torch starts two workers per interface with every group. This one starts with one, and adds the
// others when collectives overlap or keep coming: a spare worker also speeds up small collectives
// that run in turn.
class LeanGloo : public c10d::ProcessGroupGloo {
 public:
  // Whether a collective has ended with an error.
  bool has_failed() const { return *has_failed_; }
  using Tensors = std::vector<at::Tensor>;
  using TensorLists = std::vector<Tensors>;

  // Connects, but starts no worker: `add_worker` or `adopt` must follow. `options->threads` is the
  // most that it will have.
  LeanGloo(const StorePtr& store, int rank, int size, const c10::intrusive_ptr<Options>& options);

  // Gives it the timeout that torch would have constructed it with. gloo's sends and receives keep
  // to the constructor's, whatever `setTimeout` is given, and that of this backend is a longer one.
  void start_with_timeout(Millis timeout);
  Millis exchange_timeout() const { return exchange_timeout_; }
  WorkPtr send(Tensors&, int peer, int tag) override;
  WorkPtr recv(Tensors&, int peer, int tag) override;
  WorkPtr recvAnysource(Tensors&, int tag) override;

  // The group's store, for torch to meet new members in. The constructor's serves it alone.
  void set_store(const StorePtr& store);
#if RANKGROUPS_CAN_RECONFIGURE
  WorkPtr reconfigure(const c10d::ReconfigureOptions&) override;
#endif

  // Starts a worker, if one is called for and there is room for it.
  void add_worker();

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

 protected:
  // Gives a send or a receive its timeout. It holds `connections` for as long as it lives.
  WorkPtr timed(WorkPtr exchange, std::shared_ptr<void> connections = {}) const;

 private:
  LeanGloo(const StorePtr& store, int rank, int size, const c10::intrusive_ptr<Options>& options,
           int most_workers);

  // Passes on work that has just been queued, having seen to it that it has a worker.
  WorkPtr with_worker(WorkPtr queued);

  // How many collectives one worker serves by itself, if they do not overlap.
  static constexpr int kFirstUses = 8;
  const std::shared_ptr<std::atomic<bool>> has_failed_ = std::make_shared<std::atomic<bool>>();
  Millis exchange_timeout_ = kForever;
  std::atomic<int> uses_ = 0;
  std::atomic<bool> has_all_workers_ = false;
};

// A backend that meets its peers in the group's `store` as torch's own does, and waits
// `peer_timeout` for each.
BackendPtr gloo_without_exchange(const StorePtr& store, int rank, int size,
                                 const std::vector<std::string>& interfaces, bool lazy,
                                 Millis peer_timeout, Millis timeout);

}  // namespace rankgroups
