// How a group gives up its backends, and takes new ones.
#include "gloo/ending.h"
#include "group/group.h"

namespace rankgroups {
namespace {

// torch crashes on a group without backends. Its own errors quote this one's name.
class Placeholder : public c10d::Backend {
 public:
  explicit Placeholder(c10d::Backend& real)
      : Backend(real.getRank(), real.getSize()),
        options_(
            c10::make_intrusive<Options>(getBackendName(), real.getBackendOptions()->timeout)) {
    setGroupUid(real.getGroupUid());
    Backend::setBoundDeviceId(real.getBoundDeviceId());
  }

  const std::string getBackendName() const override { return "suspended"; }
  c10::intrusive_ptr<Options> getBackendOptions() override { return options_; }
  void setTimeout(Millis timeout) override { options_->timeout = timeout; }
  uint64_t getSequenceNumberForGroup() override { return 0; }
  // So that a split gets as far as the group's own error.
  bool supportsSplitting() const override { return true; }

 private:
  const c10::intrusive_ptr<Options> options_;
};

}  // namespace

void Group::bar(std::optional<std::string> reason) {
  std::lock_guard lock(bar_mutex_);
  is_barred_ = reason.has_value();
  was_refused_ = false;
  if (reason) {
    bar_ = std::move(*reason);
  }
}

void Group::refuse() {
  std::lock_guard lock(bar_mutex_);
  was_refused_ = true;
  TORCH_CHECK_WITH(DistBackendError, false, bar_);
}

BackendPtr Group::backend_of(BackendType type) const {
  const auto found = backendTypeToBackend_.find(type);
  return found == backendTypeToBackend_.end() ? BackendPtr() : found->second;
}

void Group::replace_backend(BackendType type, const BackendPtr& backend) {
  backendTypeToBackend_.at(type) = backend;
  for (const auto& [device, its_type] : deviceTypeToBackendType_) {
    if (its_type == type) {
      deviceTypeToBackend_.at(device) = backend;
    }
  }
}

bool Group::is_idle() {
  auto* gloo = as_gloo(backend_of(GLOO));
  return calls_ == 0 && transfers_.are_finished() && (!gloo || rankgroups::is_idle(*gloo));
}

void Group::cut_gloo(const BackendPtr& backend, const std::string& reason) {
  if (auto* gloo = as_gloo(backend)) {
    hang_up(*gloo, reason);
    transfers_.cut(reason);
  }
}

std::vector<std::function<void()>> Group::cuts(const std::string& reason) {
  std::vector<std::function<void()>> jobs;
  if (const auto gloo = backend_of(GLOO)) {
    jobs.emplace_back([this, gloo, reason] { cut_gloo(gloo, reason); });
  }
  if (communicator_) {
    jobs.emplace_back([nccl = backend_of(NCCL), own = communicator_, device = bound_device_id_] {
      const c10::OptionalDeviceGuard guard(device);
      if (own->abort_pairs()) {
        nccl->abort();
      }
    });
  }
  return jobs;
}

std::shared_ptr<Released> Group::release() {
  auto released = std::make_shared<Released>();
  if (is_released_ || is_closed_ || calls_ > 0) {
    return released;
  }
  *released = {backend_of(GLOO), backend_of(NCCL), nullptr, nullptr, bound_device_id_};
  name_ = std::string(getGroupName());
  for (const auto type : {GLOO, NCCL}) {
    if (const auto backend = backend_of(type)) {
      replace_backend(type, c10::make_intrusive<Placeholder>(*unwrapped(backend)));
    }
  }
  if (auto communicator = std::exchange(communicator_, nullptr)) {
    const void* own = this;
    communicator->coalescing.compare_exchange_strong(own, nullptr);
    released->keys = communicator->parts().keys;
    released->communicator = communicator->release() ? communicator : nullptr;
  }
  is_released_ = true;
  return released;
}

void Group::take_over(Group& fresh, bool takes_store) {
  TORCH_CHECK(is_released_, "the group \"", pg_desc_, "\" is still in use by another thread");
  if (!fresh.name_) {
    fresh.setGroupName(*name_);
  }
  for (const auto& [type, backend] : std::exchange(fresh.backendTypeToBackend_, {})) {
    // The program may have changed it.
    const auto timeout = backend_of(type)->getBackendOptions()->timeout;
    if (const auto bare = unwrapped(backend); bare->getBackendOptions()->timeout != timeout) {
      bare->setTimeout(timeout);
    }
    replace_backend(type, backend);
  }
  fresh.deviceTypeToBackend_.clear();
  communicator_ = std::move(fresh.communicator_);
  if (takes_store) {
    store_ = fresh.store_;
  }
  is_released_ = false;
  restore_hooks();
}

}  // namespace rankgroups
