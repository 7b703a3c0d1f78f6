// A group's sends and receives on gloo, which keeps no list of them.
#pragma once

#include <c10/util/ScopeExit.h>

#include "gloo/forwarded_work.h"

namespace rankgroups {

class Transfers {
 public:
  // Returns what the program is to have in its place.
  WorkPtr add(WorkPtr work) {
    auto transfer = c10::make_intrusive<Transfer>(std::move(work));
    std::lock_guard lock(mutex_);
    if (all_.size() == all_.capacity()) {
      std::erase_if(all_, [](const auto& each) { return each.expired(); });
    }
    all_.emplace_back(transfer);
    return transfer;
  }

  bool are_finished() { return pending().empty(); }

  void finish() {
    for (const auto& transfer : pending()) {
      transfer->complete();
    }
  }

  // Once the connections are closed, which does not end a receive from any source.
  void cut(const std::string& reason) {
    for (const auto& transfer : pending()) {
      transfer->cut(reason);
    }
  }

 private:
  class Transfer : public ForwardedWork {
   public:
    using ForwardedWork::ForwardedWork;

    bool wait(Millis timeout) override {
      claim(Waiter::kProgram);
      return waiter_ == Waiter::kProgram ? await(timeout) : Work::wait(timeout);
    }

    // Waits in the program's place. gloo reports a transfer's end only once, so it is kept here.
    void complete() {
      if (!claim(Waiter::kSuspend)) {
        return;
      }
      try {
        TORCH_CHECK(await(kNoTimeout), "the send or receive has been aborted");
        finish();
      } catch (const std::exception&) {
        finishAndThrow(std::current_exception());
      }
    }

    void cut(const std::string& reason) {
      reason_ = reason;
      is_cut_ = true;
      work_->abort();
    }

    // Runs when the program lets go. The list's weak pointer puts the destructor off.
    void release_resources() override { work_.reset(); }

    std::atomic<bool> was_awaited = false;

   private:
    enum class Waiter { kNone, kProgram, kSuspend };

    bool claim(Waiter waiter) {
      auto none = Waiter::kNone;
      return waiter_.compare_exchange_strong(none, waiter);
    }

    bool await(Millis timeout) {
      const auto leave = c10::make_scope_exit([&] { was_awaited = true; });
      const bool has_ended = ForwardedWork::wait(timeout);
      TORCH_CHECK(has_ended || !is_cut_, reason_);
      return has_ended;
    }

    std::atomic<Waiter> waiter_ = Waiter::kNone;
    std::string reason_;
    std::atomic<bool> is_cut_ = false;
  };

  std::vector<c10::intrusive_ptr<Transfer>> pending() {
    std::vector<c10::intrusive_ptr<Transfer>> found;
    std::unique_lock lock(mutex_);
    for (const auto& each : all_) {
      found.push_back(each.lock());
    }
    lock.unlock();
    std::erase_if(found, [](const auto& each) { return !each || each->was_awaited; });
    return found;
  }

  std::mutex mutex_;
  std::vector<c10::weak_intrusive_ptr<Transfer>> all_;
};

}  // namespace rankgroups
