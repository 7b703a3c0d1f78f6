// A gloo backend that connects to most peers at first use, and still behaves like an eager one.
#pragma once

#include "gloo/lean_gloo.h"
#include "gloo/on_demand/links.h"

namespace rankgroups {

// A base class, so that the links outlive torch's destructor, which waits for queued collectives.
struct LinksHolder {
  const std::shared_ptr<Links> links_;
};

class OnDemandGloo : private LinksHolder, public LeanGloo {
 public:
  OnDemandGloo(const StorePtr& store, int rank, int size,
               const c10::intrusive_ptr<Options>& options, std::shared_ptr<Links> links);

  void close_links() { links_->close(); }

  // These return at once, as an eager group's do, even if the peer has yet to connect.
  WorkPtr send(Tensors& tensors, int peer, int tag) override;
  WorkPtr recv(Tensors& tensors, int peer, int tag) override;
  WorkPtr recvAnysource(Tensors& tensors, int tag) override;

  // The collectives that reach beyond the neighbours.
  WorkPtr alltoall(Tensors&, Tensors&, const c10d::AllToAllOptions&) override;
  WorkPtr RANKGROUPS_ALL_TO_ALL_SINGLE(at::Tensor&, at::Tensor&, std::vector<int64_t>&,
                                       std::vector<int64_t>&,
                                       const c10d::AllToAllOptions&) override;
  WorkPtr gather(TensorLists&, Tensors&, const c10d::GatherOptions&) override;
  WorkPtr reduce(Tensors&, const c10d::ReduceOptions&) override;
  WorkPtr scatter(Tensors&, TensorLists&, const c10d::ScatterOptions&) override;

#if RANKGROUPS_CAN_RECONFIGURE
  // torch connects the new members eagerly.
  WorkPtr reconfigure(const c10d::ReconfigureOptions&) override;
#endif

 private:
  // Nothing if the operation can go to gloo at once.
  WorkPtr defer(c10d::OpType op, Tensors& tensors, int peer, int tag);

  // Starts the connections to and from `root`, then the collective, and bounds its wait for them.
  WorkPtr around(int64_t root, Millis timeout, c10::function_ref<WorkPtr()> collective);
  std::vector<int> others() const;

  // Until the backend is reconfigured.
  std::atomic<bool> uses_links_ = true;
};

}  // namespace rankgroups
