#include "group/communicator.h"

#include <c10/util/ScopeExit.h>

#include <ranges>

#include "group/released.h"

namespace rankgroups {
namespace {

// Set while this thread is in `measure`.
thread_local std::optional<MemoryMeter>* this_threads_meter = nullptr;

struct WorkSlot : c10d::Work {
  // nccl2 profiles by other means, and leaves this empty.
  static std::function<void()>& of(Work& work) {
    return work.*&WorkSlot::recordFunctionEndCallback_;
  }
};

bool is_nccl2(const c10d::Backend& backend) {
  return std::string_view(typeid(backend).name()).find("nccl2") != std::string_view::npos;
}

}  // namespace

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
  if (retired_ && work && !WorkSlot::of(*work)) {
    WorkSlot::of(*work) = [kept = retired_] {};
  }
  return work;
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

bool Communicator::release() {
  Parts dropped;
  std::lock_guard lock(mutex_);
  if (--groups_ == 0) {
    std::swap(dropped, parts_);
  }
  return groups_ == 0;
}

bool Communicator::can_serve(Millis timeout) const {
  const auto bare = parts().bare;
  return bare && !is_aborted_ && bare->getError() == c10d::ErrorType::SUCCESS &&
         bare->getBackendOptions()->timeout == timeout;
}

std::optional<int64_t> Communicator::memory() const {
  std::lock_guard lock(mutex_);
  return memory_;
}

void Communicator::measure(c10::function_ref<void()> work) {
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
  if (this_threads_meter && !*this_threads_meter) {
    this_threads_meter->emplace(device);
  }
}

void Communicator::connect() {
  if (const auto own = parts(); own.connect && !is_whole_) {
    measure(own.connect);
  }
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
  measure([&] { pair = own.make_pair(peer); });
  std::lock_guard lock(mutex_);
  return pairs_[peer] = pair;
}

std::map<int, BackendPtr> Communicator::take_pairs() {
  std::lock_guard lock(mutex_);
  if (retired_) {
    std::ranges::copy(std::views::values(pairs_), std::back_inserter(*retired_));
  }
  return std::exchange(pairs_, {});
}

// By ascending peer, which forms no cycle.
void Communicator::shut_down_pairs() {
  for (const auto& [peer, pair] : take_pairs()) {
    pair->shutdown();
  }
}

bool Communicator::abort_pairs() {
  for (const auto& [peer, pair] : take_pairs()) {
    pair->abort();
  }
  return !is_aborted_.exchange(true);
}

}  // namespace rankgroups
