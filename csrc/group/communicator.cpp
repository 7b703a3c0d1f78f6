#include "group/communicator.h"

#include <ATen/ops/zeros.h>
#include <c10/util/ScopeExit.h>

#include <ranges>
#include <torch/csrc/distributed/c10d/ProcessGroupWrapper.hpp>

#include "forwarded_work.h"
#include "group/job.h"

namespace rankgroups {
namespace {

// Set while this thread is in `initialising`.
thread_local std::optional<MemoryMeter>* this_threads_meter = nullptr;

#if RANKGROUPS_NCCL2_DROPS_CALLBACK
class KeepingWork : public ForwardedWork {
 public:
  KeepingWork(WorkPtr work, std::shared_ptr<void> kept)
      : ForwardedWork(std::move(work)), kept_(std::move(kept)) {}
  // The work's destructor still uses its backend.
  ~KeepingWork() override { work_.reset(); }

  void blockCurrentStream() override { work_->blockCurrentStream(); }
  float getDuration() const override { return work_->getDuration(); }
  Millis getTimeout() const override { return work_->getTimeout(); }

 private:
  const std::shared_ptr<void> kept_;
};

WorkPtr keeping(WorkPtr work, std::shared_ptr<void> kept) {
  return c10::make_intrusive<KeepingWork>(std::move(work), std::move(kept));
}
#else
WorkPtr keeping(WorkPtr work, std::shared_ptr<void> kept) {
  // nccl2 profiles by other means, and leaves this empty.
  struct Slot : c10d::Work {
    static std::function<void()>& of(Work& own) { return own.*&Slot::recordFunctionEndCallback_; }
  };
  if (auto& slot = Slot::of(*work); !slot) {
    slot = [kept = std::move(kept)] {};
  }
  return work;
}
#endif

bool is_nccl2(const c10d::Backend& backend) {
  return std::string_view(typeid(backend).name()).find("nccl2") != std::string_view::npos;
}

template <class Backend>
void set_suspended(Backend& backend, [[maybe_unused]] bool is_suspended) {
  if constexpr (requires { backend.suspend(); }) {
    is_suspended ? backend.suspend() : backend.resume();
  }
}

}  // namespace

BackendPtr unwrapped(const BackendPtr& backend) {
  const auto* wrapper = dynamic_cast<c10d::ProcessGroupWrapper*>(backend.get());
  return wrapper ? wrapper->getWrappedPg() : backend;
}

Communicator::Parts Communicator::parts() const {
  std::lock_guard lock(mutex_);
  return parts_;
}

void Communicator::fill(Parts parts) {
  std::lock_guard lock(mutex_);
  parts_ = std::move(parts);
  if (parts_.bare && is_nccl2(*unwrapped(parts_.bare))) {
    retired_ = std::make_shared<std::vector<BackendPtr>>();
  }
}

WorkPtr Communicator::tie(WorkPtr work) const {
  std::lock_guard lock(mutex_);
  return retired_ && work ? keeping(std::move(work), retired_) : work;
}

void Communicator::retire(const BackendPtr& backend) {
  std::unique_lock lock(mutex_);
  if (const auto retired = std::exchange(retired_, nullptr)) {
    retired->push_back(backend);
    lock.unlock();
  }
}

void Communicator::hold() {
  std::lock_guard lock(mutex_);
  ++groups_;
}

bool Communicator::leave() {
  Parts dropped;
  std::lock_guard lock(mutex_);
  if (--groups_ == 0) {
    std::swap(dropped, parts_);
  }
  return groups_ == 0;
}

bool Communicator::can_serve(Millis timeout) const {
  const auto bare = parts().bare;
  if (!bare || has_ended() || is_paused_ || has_failed()) {
    return false;
  }
  std::lock_guard lock(mutex_);
  return !first_use_failure_ && bare->getBackendOptions()->timeout == timeout;
}

std::optional<at::Device> Communicator::device() const {
  std::lock_guard lock(mutex_);
  return device_;
}

std::optional<Environment> Communicator::environment() const {
  std::lock_guard lock(mutex_);
  return environment_;
}

std::optional<int64_t> Communicator::memory() const {
  std::lock_guard lock(mutex_);
  return memory_;
}

void Communicator::initialising(c10::function_ref<void()> work) {
  const WithEnvironment variables(environment());
  std::optional<MemoryMeter> meter;
  const auto leave = c10::make_scope_exit(
      [outer = std::exchange(this_threads_meter, &meter)] { this_threads_meter = outer; });
  work();
  if (const auto taken = meter ? meter->taken() : std::nullopt) {
    std::lock_guard lock(mutex_);
    memory_ = memory_.value_or(0) + *taken;
  }
}

void Communicator::init_begins(bool is_whole, std::optional<at::Device> device) {
  is_whole ? void(is_whole_ = true) : void(++pair_count_);
  device = device ? device : c10::impl::getDeviceGuardImpl(at::kCUDA)->getDevice();
  if (this_threads_meter && !*this_threads_meter) {
    this_threads_meter->emplace(device);
  }
  std::lock_guard lock(mutex_);
  device_ = device;
  if (!environment_) {
    environment_ = nccl_environment();
  }
}

StorePtr Communicator::meet(const CallTheRoll& call, const std::string& prefix,
                            const std::string& pair) {
  std::unique_lock lock(mutex_);
  TORCH_CHECK_WITH(DistBackendError, !first_use_failure_,
                   "this group's first use has failed, so make a new one: ", *first_use_failure_);
  // The program may have changed the timeout since the group was made.
  const auto timeout = parts_.bare ? parts_.bare->getBackendOptions()->timeout : kNoTimeout;
  lock.unlock();
  try {
    const auto store = call(prefix, pair, timeout, is_aborted_);
    TORCH_CHECK_WITH(DistBackendError, store, abort_reason_);
    return store;
  } catch (const std::exception& error) {
    auto failure = without_backtrace(error);
    lock.lock();
    first_use_failure_ = std::move(failure);
    throw;
  }
}

void Communicator::connect() {
  if (const auto own = parts(); own.connect && !is_whole_) {
    initialising(own.connect);
  }
}

void Communicator::warm_up(at::Device device) {
  connect();
  const auto bare = parts().bare;
  TORCH_CHECK_WITH(DistBackendError, bare, "the group has been aborted");
  std::vector<at::Tensor> one{at::zeros({1}, at::TensorOptions(device).dtype(at::kFloat))};
  initialising([&] { bare->allreduce(one)->wait(); });
}

BackendPtr Communicator::pair_with(int peer) const {
  std::lock_guard lock(mutex_);
  return pairs_.contains(peer) ? pairs_.at(peer) : BackendPtr();
}

BackendPtr Communicator::route_to(int peer) {
  const auto own = parts();
  if (auto known = pair_with(peer); known || !own.connect || is_whole_) {
    return known;
  }
  const int size = own.bare->getSize();
  if (size <= 2 || peer == own.bare->getRank() || peer < 0 || peer >= size) {
    connect();
    return {};
  }
  BackendPtr pair;
  initialising([&] { pair = own.make_pair(peer); });
  std::lock_guard lock(mutex_);
  return pairs_[peer] = pair;
}

std::vector<BackendPtr> Communicator::pairs_and(const BackendPtr& last) const {
  std::vector<BackendPtr> all;
  std::lock_guard lock(mutex_);
  std::ranges::copy(std::views::values(pairs_), std::back_inserter(all));
  if (last) {
    all.push_back(last);
  }
  return all;
}

void Communicator::drop_pairs() {
  const auto pairs = pairs_and({});
  std::lock_guard lock(mutex_);
  pairs_.clear();
  if (retired_) {
    std::ranges::copy(pairs, std::back_inserter(*retired_));
  }
}

bool Communicator::has_failed() const {
  return std::ranges::any_of(pairs_and(parts().bare), [](const BackendPtr& backend) {
    return backend->getError() != c10d::ErrorType::SUCCESS;
  });
}

void Communicator::set_paused(bool is_paused) {
  if (is_paused_.exchange(is_paused) != is_paused) {
    const c10::OptionalDeviceGuard guard(device());
    for (const auto& backend : pairs_and(is_whole_ ? parts().bare : BackendPtr())) {
      set_suspended(*backend, is_paused);
    }
  }
}

void Communicator::shut_down(const BackendPtr& backend) {
  // A paused communicator has no work left, and could be shut down only once it had its memory
  // back.
  if (is_paused_) {
    return abort(backend);
  }
  if (!is_aborted_ && !is_shut_down_.exchange(true)) {
    const c10::OptionalDeviceGuard guard(device());
    for (const auto& each : pairs_and(backend)) {
      each->shutdown();
    }
    is_freed_ = true;
    drop_pairs();
  }
}

void Communicator::abort(const BackendPtr& backend, std::string reason) {
  std::lock_guard lock(abort_mutex_);
  if (!is_aborted_) {
    abort_reason_ = std::move(reason);
  }
  // The older class would free it again. A shutdown that is stuck can still be aborted.
  if (is_aborted_.exchange(true) || is_freed_) {
    return;
  }
  // Each abort waits for the whole device, which another's stuck operation may hold.
  std::vector<std::function<void()>> aborts;
  for (const auto& each : pairs_and(backend)) {
    aborts.emplace_back([each, own = device()] {
      const c10::OptionalDeviceGuard guard(own);
      each->abort();
    });
  }
  side_by_side(aborts);
  drop_pairs();
}

}  // namespace rankgroups
