// Stands in front of a work of torch's, for a subclass that adds to it.
#pragma once

#include "torch_compat.h"

namespace rankgroups {

class ForwardedWork : public c10d::Work {
 public:
  using FuturePtr = c10::intrusive_ptr<c10::ivalue::Future>;

  explicit ForwardedWork(WorkPtr work) : Work(-1, work->retrieveOpType()), work_(std::move(work)) {}

  bool wait(Millis timeout) override {
    const bool completed = work_->wait(timeout);
    if (c10d::allow_inflight_collective_as_graph_input()) {
      c10d::unregister_work(WorkPtr::reclaim_copy(this));
    }
    return completed;
  }

  bool isCompleted() override { return work_->isCompleted(); }
  bool isSuccess() const override { return work_->isSuccess(); }
  std::exception_ptr exception() const override { return work_->exception(); }
  int sourceRank() const override { return work_->sourceRank(); }
  std::vector<at::Tensor> result() override { return work_->result(); }
  void synchronize() override { work_->synchronize(); }
  void abort() override { work_->abort(); }
  FuturePtr getFuture() override { return work_->getFuture(); }
  FuturePtr getFutureResult() override { return work_->getFutureResult(); }
  uint64_t getSequencenumber() const override { return work_->getSequencenumber(); }
  RANKGROUPS_FORWARD_NEWER_WORK_METHODS(work_)

 protected:
  WorkPtr work_;
};

}  // namespace rankgroups
