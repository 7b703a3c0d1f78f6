// A group's states, and how it gives up its backends and takes new ones.
#include <set>

#include "gloo/ending.h"
#include "gloo/lean_gloo.h"
#include "group/group.h"
#include "group/placeholder.h"
#include "timing.h"

namespace rankgroups {
namespace {

c10d::ProcessGroupGloo* as_gloo(const BackendPtr& backend) {
  return dynamic_cast<c10d::ProcessGroupGloo*>(unwrapped(backend).get());
}

// Closes the connections of a gloo backend, and those of any backend's checking wrapper.
void hang_up_all(const BackendPtr& backend, const std::string& reason) {
  for (const auto& each : {checker_of(backend), backend}) {
    if (auto* gloo = as_gloo(each)) {
      hang_up(*gloo, reason);
    }
  }
}

bool holds_communicator(State state) { return state == State::kLive || state == State::kPaused; }

bool within(Millis timeout, c10::function_ref<bool()> condition) {
  const auto deadline = std::chrono::steady_clock::now() + timeout;
  while (!condition()) {
    if (std::chrono::steady_clock::now() >= deadline) {
      return false;
    }
    std::this_thread::sleep_for(Millis{1});
  }
  return true;
}

}  // namespace

bool Group::change(Event event, std::string reason) {
  std::lock_guard lock(mutex_);
  const State from = state_;
  const auto to = [&]() -> std::optional<State> {
    const auto only_if = [](bool may, State next) {
      return may ? std::optional(next) : std::nullopt;
    };
    switch (event) {
      case Event::kPause:
        return only_if(from == State::kLive, State::kPaused);
      case Event::kWake:
        return only_if(from == State::kPaused, State::kLive);
      case Event::kShutDown:
      case Event::kAbort:
      case Event::kDrop:
        return only_if(holds_communicator(from), State::kEnded);
      case Event::kSuspend:
      case Event::kCut:
        return only_if(from != State::kReleased, State::kReleased);
      case Event::kTakeOver:
        return only_if(from == State::kReleased, State::kLive);
    }
    return std::nullopt;
  }();
  // For the record of its use, a group is open until torch ends it, even while it is released.
  const bool closes = event == Event::kShutDown || event == Event::kAbort || event == Event::kDrop;
  if (closes && !tally_->closed) {
    tally_->closed = Tally::tick();
    if (order_) {
      order_->leave(this);
    }
  }
  if (!to) {
    return false;
  }
  refusal_ = std::move(reason);
  state_ = *to;
  is_aborted_ =
      event == Event::kAbort || event == Event::kCut || (is_aborted_ && *to != State::kLive);
  if (communicator_ && holds_communicator(from) && !holds_communicator(*to)) {
    const void* own = this;
    if (event != Event::kCut) {
      communicator_->coalescing.compare_exchange_strong(own, nullptr);
    }
    ends_communicator_ = communicator_->leave() || event == Event::kAbort || event == Event::kCut;
  }
  return true;
}

State Group::state() const {
  const State own = state_;
  const bool has_ended = holds_communicator(own) && communicator_ && communicator_->has_ended();
  return has_ended ? State::kEnded : own;
}

bool Group::has_failed() const {
  if (is_aborted_ || state_ != State::kLive) {
    return is_aborted_;
  }
  const auto gloo = backend_of(GLOO);
  const auto* lean = dynamic_cast<LeanGloo*>(as_gloo(gloo));
  return (lean && lean->has_failed()) || transfers_.has_failed() ||
         (communicator_ && (communicator_->is_aborted() || communicator_->has_failed()));
}

bool Group::release(std::string reason, bool aborts) {
  return change(aborts ? Event::kCut : Event::kSuspend, std::move(reason));
}

void Group::start_released(std::string reason, std::function<void()> before_use) {
  name_ = std::string(getGroupName());
  before_use_ = std::move(before_use);
  has_backends_ = false;
  change(Event::kSuspend, std::move(reason));
}

void Group::call_before_use() {
  std::unique_lock lock(mutex_);
  const auto before_use = before_use_;
  lock.unlock();
  if (before_use) {
    before_use();
  }
}

void Group::refuse() {
  if (auto* batch = Coalescing::of(this)) {
    batch->abandon();
  }
  std::lock_guard lock(mutex_);
  TORCH_CHECK_WITH(DistBackendError, false,
                   refusal_.empty() ? "the group has been aborted" : refusal_);
}

BackendPtr Group::backend_of(BackendType type) const {
  std::lock_guard lock(mutex_);
  const auto found = backendTypeToBackend_.find(type);
  return found == backendTypeToBackend_.end() ? BackendPtr() : found->second;
}

void Group::replace_backend(BackendType type, const BackendPtr& backend) {
  copy_settings(*unwrapped(backend_of(type)), *unwrapped(backend));
  std::lock_guard lock(mutex_);
  backendTypeToBackend_.at(type) = backend;
  for (const auto& [device, its_type] : deviceTypeToBackendType_) {
    if (its_type == type) {
      deviceTypeToBackend_.at(device) = backend;
    }
  }
}

void Group::end_communicator(bool aborts) {
  std::unique_lock lock(mutex_);
  if (const auto own = communicator_; own && has_backends_) {
    const auto backend = backendTypeToBackend_.at(NCCL);
    lock.unlock();
    aborts ? own->abort(backend) : own->shut_down(backend);
  }
}

void Group::shutdown() {
  const bool has_changed = change(Event::kShutDown);
  if (const auto gloo = backend_of(GLOO)) {
    gloo->shutdown();
  }
  if (has_changed && ends_communicator_) {
    end_communicator(false);
  }
}

void Group::abort() {
  tally_->was_aborted = true;
  change(Event::kAbort);
  if (const auto gloo = backend_of(GLOO)) {
    gloo->abort();
  }
  if (ends_communicator_) {
    end_communicator(true);
  }
}

void Group::release_resources() {
  change(Event::kDrop);
  ProcessGroup::release_resources();
}

bool Group::finish_on_gloo(Millis timeout) {
  const auto backend = backend_of(GLOO);
  auto* gloo = as_gloo(backend);
  return transfers_.finish(timeout) &&
         within(timeout, [&] { return calls_ == 0 && (!gloo || is_idle(*gloo)); });
}

void Group::cut_gloo(const std::string& reason) {
  hang_up_all(backend_of(GLOO), reason);
  hang_up_all(backend_of(NCCL), reason);
  transfers_.cut(reason);
}

Job Group::end_backends(bool aborts, std::optional<Job> after) {
  const auto self = c10::intrusive_ptr<Group>::reclaim_copy(this);
  std::vector<std::function<void()>> works;
  std::unique_lock lock(mutex_);
  const auto reason = refusal_;
  lock.unlock();
  if (backend_of(GLOO) || checker_of(backend_of(NCCL))) {
    works.emplace_back([=] { self->cut_gloo(reason); });
  }
  if (ends_communicator_) {
    works.emplace_back([=, own = communicator_, backend = backend_of(NCCL)] {
      if (aborts) {
        // NCCL cannot be aborted safely under a thread that is only enqueuing an operation.
        within(kLeaveNccl, [&] { return !self->is_called() && !own->coalescing; });
        return own->abort(backend, reason);
      }
      if (after) {
        after->await_end();
      }
      own->shut_down(backend);
      // The newer class swallows an error that it finds as it shuts down.
      TORCH_CHECK_WITH(
          DistBackendError,
          own->is_aborted() || unwrapped(backend)->getError() == c10d::ErrorType::SUCCESS,
          "one of its operations has failed, so its results are not valid");
    });
  }
  return Job([works] { side_by_side(works); });
}

Job Group::drop_backends() {
  TORCH_CHECK(state_ == State::kReleased, "only a released group gives up its backends");
  name_ = std::string(getGroupName());
  std::map<BackendType, BackendPtr> dropped;
  has_backends_ = false;
  for (const auto type : {GLOO, NCCL}) {
    if (const auto backend = dropped[type] = backend_of(type)) {
      const BackendPtr placeholder = c10::make_intrusive<Placeholder>(
          backend->getRank(), backend->getSize(), kNoTimeout, false);
      placeholder->setGroupUid(*name_);
      placeholder->setBoundDeviceId(unwrapped(backend)->getBoundDeviceId());
      replace_backend(type, placeholder);
    }
  }
  const auto retiring = ends_communicator_ ? communicator_ : nullptr;
  // Freeing a backend waits for its threads, so the job must have the last references.
  return Job([dropped = std::move(dropped), retiring] {
    if (retiring) {
      retiring->retire(dropped.at(NCCL));
    }
  });
}

void Group::take_over(Group& fresh) {
  TORCH_CHECK(!has_backends_, "the group \"", pg_desc_, "\" has not given up its backends");
  if (!fresh.name_) {
    fresh.setGroupName(*name_);
  }
  for (const auto& [type, backend] : std::exchange(fresh.backendTypeToBackend_, {})) {
    replace_backend(type, backend);
  }
  fresh.deviceTypeToBackend_.clear();
  std::function<void()> spent;
  {
    std::lock_guard lock(mutex_);
    communicator_ = std::move(fresh.communicator_);
    std::swap(spent, before_use_);
    ends_communicator_ = false;
    has_backends_ = true;
    transfers_.forget_failures();
    if (tally_->closed.exchange(0)) {
      order_ = nullptr;
    }
  }
  restore_hooks();
  change(Event::kTakeOver);
}

Job abort_foreign(GroupPtr group, std::string reason) {
  std::vector<std::function<void()>> works{[group] { group->abort(); }};
  std::set<BackendPtr> backends;
  for (const auto& device : group->getDeviceTypes()) {
    backends.insert(group->getBackend(device.type()));
  }
  for (const auto& backend : backends) {
    works.emplace_back([=] { hang_up_all(backend, reason); });
  }
  return Job([works] { side_by_side(works); });
}

}  // namespace rankgroups
