#include "gloo/ending.h"

#include <ATen/ops/empty.h>

#include <torch/csrc/distributed/c10d/ProcessGroupWrapper.hpp>

#include "forwarded_work.h"
#include "gloo/on_demand/backend.h"
#include "timing.h"

namespace rankgroups {
namespace {

using AsyncWork = c10d::ProcessGroupGloo::AsyncWork;

struct Insides : c10d::ProcessGroupGloo {
  static std::vector<c10::intrusive_ptr<AsyncWork>> unfinished(ProcessGroupGloo& backend) {
    std::lock_guard lock(backend.*&Insides::workMutex_);
    auto works = backend.*&Insides::workInProgress_;
    std::ranges::copy(backend.*&Insides::workQueue_, std::back_inserter(works));
    std::erase_if(works, [](const auto& work) { return !work || work->isCompleted(); });
    return works;
  }

  static int interfaces(ProcessGroupGloo& backend) {
    return std::ssize(backend.*&Insides::contexts_);
  }
};

struct WorkInsides : c10d::Work {
  static void fail(Work& work, std::exception_ptr error) { (work.*&WorkInsides::finish)(error); }
};

// An explicit instantiation may name a private member.
auto future_member();
auto checker_member();
template <auto Future, auto Checker>
struct Exposing {
  friend auto future_member() { return Future; }
  friend auto checker_member() { return Checker; }
};
template struct Exposing<&AsyncWork::future_, &c10d::ProcessGroupWrapper::glooBackend_>;

// gloo does not wake a worker whose message was half read. That one ends at its timeout, and must
// then find a future that has not been completed.
void release_waiters(AsyncWork& work, const std::exception_ptr& error) {
  auto& future = const_cast<ForwardedWork::FuturePtr&>(work.*future_member());
  std::exchange(future, future->createInstance(future->elementType()))->setErrorIfNeeded(error);
  WorkInsides::fail(work, error);
}

// gloo has no call for this, but closes all of an interface's pairs when a wait times out. A pair
// that has failed already refuses the receive.
void time_out(c10d::ProcessGroupGloo& backend, int interface) {
  const int count = Insides::interfaces(backend);
  const int tag = (std::numeric_limits<int>::max() / count - 1) * count + interface;
  std::vector<at::Tensor> nothing{at::empty({1}, at::TensorOptions(at::kCPU))};
  for (int peer = 0; peer < backend.getSize(); ++peer) {
    try {
      if (peer != backend.getRank()) {
        backend.ProcessGroupGloo::recv(nothing, peer, tag)->wait(Millis{1});
      }
    } catch (const std::exception&) {
    }
  }
}

}  // namespace

BackendPtr checker_of(const BackendPtr& backend) {
  const auto* wrapper = dynamic_cast<c10d::ProcessGroupWrapper*>(backend.get());
  return wrapper ? wrapper->*checker_member() : BackendPtr();
}

bool is_idle(c10d::ProcessGroupGloo& backend) { return Insides::unfinished(backend).empty(); }

bool hang_up(c10d::ProcessGroupGloo& backend, const std::string& reason) {
  if (auto* on_demand = dynamic_cast<OnDemandGloo*>(&backend)) {
    on_demand->close_links();
  } else {
    for (int interface = 0; interface < Insides::interfaces(backend); ++interface) {
      time_out(backend, interface);
    }
  }
  const auto deadline = std::chrono::steady_clock::now() + kWorkersFail;
  while (!is_idle(backend) && std::chrono::steady_clock::now() < deadline) {
    std::this_thread::sleep_for(Millis{1});
  }
  const auto stuck = Insides::unfinished(backend);
  for (const auto& work : stuck) {
    release_waiters(*work, std::make_exception_ptr(std::runtime_error(reason)));
  }
  return stuck.empty();
}

}  // namespace rankgroups
