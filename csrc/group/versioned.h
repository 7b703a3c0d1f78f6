// The rest of a group's methods, which differ between versions of torch.
#pragma once

#include "group/group.h"
#include "group/substitute.h"

namespace rankgroups {

// As in `Watched`, only those that this torch has are compiled.
template <class Base>
class Versioned : public Base {
 public:
  using Base::Base;
  using Text = std::optional<std::string>;
  using Options = std::optional<c10::intrusive_ptr<c10d::Backend::Options>>;

  GroupPtr splitGroup(const std::vector<int>& ranks, const std::optional<Millis>& timeout,
                      const Options& options, const Text& name, const Text& description) {
    return this->adopt_split(
        [&] { return Base::splitGroup(ranks, timeout, options, name, description); });
  }

  GroupPtr splitGroup(const std::vector<int>& ranks, const std::optional<Millis>& timeout,
                      const Options& options, const Text& name, const Text& description,
                      const std::optional<std::vector<c10::Device>>& devices) {
    return this->adopt_split(
        [&] { return Base::splitGroup(ranks, timeout, options, name, description, devices); });
  }

#ifdef RANKGROUPS_HAS_POST_HOOKS
  void registerPostHook(int64_t id, c10d::PostHook hook) override {
    Base::registerPostHook(id, [hook = std::move(hook)](c10d::PostHookArgs call) {
      if (call.name == c10d::HookOpName::SEND || call.name == c10d::HookOpName::RECV) {
        call.work = Substitute<WorkPtr>::of(std::move(call.work));
      }
#if RANKGROUPS_HOOKS_SEE_SPLITS
      call.group = Substitute<GroupPtr>::of(std::move(call.group));
#endif
      hook(call);
    });
  }
#endif

  // These go to the backend, and so have to be given to the next one too.
  void registerAbortHook(int64_t id, std::function<void()> hook) {
    Base::registerAbortHook(id, hook);
    abort_hooks_[id] = std::move(hook);
  }

  void unregisterAbortHook(int64_t id) {
    Base::unregisterAbortHook(id);
    abort_hooks_.erase(id);
  }

 protected:
  void restore_hooks() {
    for ([[maybe_unused]] const auto& [id, hook] : abort_hooks_) {
      if constexpr (requires { this->supportsAbortHooks(); }) {
        if (!this->supportsAbortHooks()) {
          return;
        }
      }
      if constexpr (requires { &Base::registerAbortHook; }) {
        Base::registerAbortHook(id, hook);
      }
    }
  }

  WorkPtr hooked([[maybe_unused]] bool sends, [[maybe_unused]] std::vector<at::Tensor>& tensors,
                 [[maybe_unused]] int peer, c10::function_ref<WorkPtr()> start) {
#ifdef RANKGROUPS_HAS_POST_HOOKS
    const auto name = sends ? c10d::HookOpName::SEND : c10d::HookOpName::RECV;
    if constexpr (requires { this->firePreHook(name, true, peer, tensors, tensors); }) {
      const std::vector<at::Tensor> none;
      const auto id =
          this->firePreHook(name, true, peer, sends ? tensors : none, sends ? none : tensors);
      const auto work = start();
      this->firePostHook(name, true, id, work);
      return work;
    }
#endif
    return start();
  }

 private:
  std::map<int64_t, std::function<void()>> abort_hooks_;
};

// The class to construct.
using OurGroup = Versioned<Group>;

}  // namespace rankgroups
