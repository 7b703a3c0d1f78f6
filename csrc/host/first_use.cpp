#include "first_use.h"

#include <unistd.h>

namespace rankgroups {
namespace {

constexpr Millis kSignalCheck{100};

void raise_pending_signal() {
  // Python handles signals on the main thread alone.
  if (gettid() == getpid()) {
    py::gil_scoped_acquire gil;
    if (PyErr_CheckSignals() != 0) {
      throw py::error_already_set();
    }
  }
}

class FirstCollective : public c10d::Work {
 public:
  using FuturePtr = c10::intrusive_ptr<c10::ivalue::Future>;

  FirstCollective(std::shared_ptr<Links> links, std::vector<Links::Key> keys, WorkPtr work)
      : Work(-1, work->retrieveOpType()),
        links_(std::move(links)),
        keys_(std::move(keys)),
        work_(std::move(work)) {}

  bool wait(Millis timeout) override {
    const auto left = await_links(*links_, keys_, timeout, [&] { return work_->isCompleted(); });
    const bool completed = work_->wait(left.value_or(Millis{1}));
    if (c10d::allow_inflight_collective_as_graph_input()) {
      c10d::unregister_work(WorkPtr::reclaim_copy(this));
    }
    return completed;
  }

  bool isCompleted() override { return work_->isCompleted(); }
  bool isSuccess() const override { return work_->isSuccess(); }
  std::exception_ptr exception() const override { return work_->exception(); }
  std::vector<at::Tensor> result() override { return work_->result(); }
  void synchronize() override { work_->synchronize(); }
  void abort() override { work_->abort(); }
  FuturePtr getFuture() override { return work_->getFuture(); }
  FuturePtr getFutureResult() override { return work_->getFutureResult(); }
  uint64_t getSequencenumber() const override { return work_->getSequencenumber(); }
  RANKGROUPS_FORWARD_NEWER_WORK_METHODS(work_)

 private:
  const std::shared_ptr<Links> links_;
  const std::vector<Links::Key> keys_;
  const WorkPtr work_;
};

}  // namespace

std::optional<Millis> await_links(Links& links, const std::vector<Links::Key>& keys, Millis timeout,
                                  c10::function_ref<bool()> stop) {
  const auto start = std::chrono::steady_clock::now();
  const auto left = [&] {
    const auto spent = std::chrono::steady_clock::now() - start;
    return timeout == kNoTimeout ? kForever : timeout - std::chrono::duration_cast<Millis>(spent);
  };
  while (!links.await(keys, std::min(left(), kSignalCheck)) && !stop()) {
    if (left() <= Millis{0}) {
      return std::nullopt;
    }
    raise_pending_signal();
  }
  return timeout == kNoTimeout ? kNoTimeout : std::max(left(), Millis{1});
}

WorkPtr first_collective(std::shared_ptr<Links> links, std::vector<Links::Key> keys, WorkPtr work) {
  return c10::make_intrusive<FirstCollective>(std::move(links), std::move(keys), std::move(work));
}

}  // namespace rankgroups
