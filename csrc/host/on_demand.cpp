#include "on_demand.h"

#include <thread>

namespace rankgroups {
namespace {

// A send or recv that may not have been posted yet.
class DeferredWork : public c10d::Work {
 public:
  DeferredWork(c10d::OpType op, uint64_t peer, Millis timeout,
               std::future<OnDemandGloo::WorkPtr> posted)
      : Work(-1, op), peer_(peer), timeout_(timeout), posted_(std::move(posted)) {}

  bool wait(Millis timeout) override {
    const auto limit = timeout == kNoTimeout ? timeout_ : timeout;
    TORCH_CHECK(posted_.wait_for(limit) == std::future_status::ready, "Timed out after ",
                limit.count(), " ms waiting for rank ", peer_, " to connect; check that it is ",
                "alive and makes the matching call");
    return posted_.get()->wait(timeout);
  }

  bool isCompleted() override { return is_posted() && posted_.get()->isCompleted(); }
  bool isSuccess() const override { return !is_posted() || posted_.get()->isSuccess(); }
  int sourceRank() const override { return is_posted() ? posted_.get()->sourceRank() : -1; }

  uint64_t getSequencenumber() const override {
    return is_posted() ? posted_.get()->getSequencenumber() : 0;
  }

  void abort() override {
    if (is_posted()) {
      posted_.get()->abort();
    }
  }

 private:
  bool is_posted() const { return posted_.wait_for(Millis{0}) == std::future_status::ready; }

  const uint64_t peer_;
  const Millis timeout_;
  const std::shared_future<OnDemandGloo::WorkPtr> posted_;
};

}  // namespace

OnDemandGloo::WorkPtr OnDemandGloo::send(std::vector<at::Tensor>& tensors, int peer, int tag) {
  return post(c10d::OpType::SEND, tensors, peer, tag);
}

OnDemandGloo::WorkPtr OnDemandGloo::recv(std::vector<at::Tensor>& tensors, int peer, int tag) {
  return post(c10d::OpType::RECV, tensors, peer, tag);
}

OnDemandGloo::WorkPtr OnDemandGloo::post(c10d::OpType op, std::vector<at::Tensor>& tensors,
                                         int peer, int tag) {
  auto now = [this, op, peer, tag](std::vector<at::Tensor>& buffers) {
    return op == c10d::OpType::SEND ? ProcessGroupGloo::send(buffers, peer, tag)
                                    : ProcessGroupGloo::recv(buffers, peer, tag);
  };
  // torch refuses anything else before it touches the pair.
  const bool valid = tensors.size() == 1 && !tensors[0].is_sparse() && tensors[0].is_contiguous() &&
                     tag >= 0 && peer >= 0 && peer < size_ && peer != rank_;
  std::unique_lock lock(pairs_mutex_);
  if (!valid || pairs_[peer].connected) {
    lock.unlock();
    return now(tensors);
  }
  auto& pair = pairs_[peer];
  auto& task = pair.backlog.emplace_back([now, tensors]() mutable { return now(tensors); });
  auto work = c10::make_intrusive<DeferredWork>(op, groupRanks()[peer], options_->timeout,
                                                task.get_future());
  const bool first = pair.backlog.size() == 1;
  lock.unlock();
  if (first) {
    auto self = c10::intrusive_ptr<OnDemandGloo>::reclaim_copy(this);
    std::thread([self = std::move(self), &pair] { self->drain(pair); }).detach();
  }
  return work;
}

void OnDemandGloo::drain(Pair& pair) {
  for (bool more = true; more;) {
    // Runs and dies outside the lock: freeing a tensor may take the GIL.
    std::packaged_task<WorkPtr()> task;
    {
      std::lock_guard lock(pairs_mutex_);
      task = std::move(pair.backlog.front());
    }
    task();
    std::lock_guard lock(pairs_mutex_);
    pair.backlog.pop_front();
    pair.connected = pair.backlog.empty();
    more = !pair.connected;
  }
}

}  // namespace rankgroups
