#include "group/released.h"

#include <future>
#include <torch/csrc/distributed/c10d/ProcessGroupWrapper.hpp>

#include "gloo/ending.h"

namespace rankgroups {
namespace {

void close_gloo(BackendPtr backend) {
  auto* gloo = as_gloo(backend);
  if (gloo && !hang_up(*gloo, "the group has been suspended")) {
    std::thread([stuck = std::move(backend)]() mutable { stuck.reset(); }).detach();
  }
}

void close_nccl(Released released, bool aborts) {
  const auto& communicator = released.communicator;
  if (!communicator) {
    return;
  }
  const c10::OptionalDeviceGuard guard(released.device);
  if (!aborts && !communicator->is_aborted()) {
    communicator->shut_down_pairs();
    released.nccl->shutdown();
    if (released.keys) {
      released.keys->delete_all();
    }
  } else if (communicator->abort_pairs()) {
    released.nccl->abort();
  }
  communicator->retire(released.nccl);
}

}  // namespace

BackendPtr unwrapped(const BackendPtr& backend) {
  const auto* wrapper = dynamic_cast<c10d::ProcessGroupWrapper*>(backend.get());
  return wrapper ? wrapper->getWrappedPg() : backend;
}

c10d::ProcessGroupGloo* as_gloo(const BackendPtr& backend) {
  return dynamic_cast<c10d::ProcessGroupGloo*>(unwrapped(backend).get());
}

void side_by_side(const std::vector<std::function<void()>>& jobs) {
  std::vector<std::future<void>> running;
  for (const auto& job : jobs) {
    running.push_back(std::async(std::launch::async, job));
  }
  for (auto& each : running) {
    each.get();
  }
}

void close_all(const std::vector<std::shared_ptr<Released>>& all, bool aborts) {
  std::vector<std::future<void>> closing;
  for (const auto& each : all) {
    if (each->gloo) {
      closing.push_back(std::async(std::launch::async, close_gloo, std::move(each->gloo)));
    }
  }
  for (const auto& each : all) {
    close_nccl(std::exchange(*each, {}), aborts);
  }
}

}  // namespace rankgroups
