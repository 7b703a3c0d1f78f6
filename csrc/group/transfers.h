// A group's sends and receives on gloo, which keeps no list of them.
#pragma once

#include <c10/util/ScopeExit.h>

#include <future>

#include "forwarded_work.h"

namespace rankgroups {

class Transfers {
 public:
  // Returns what the program is to have in its place.
  WorkPtr add(WorkPtr work) {
    auto transfer = c10::make_intrusive<Transfer>(std::move(work), has_failed_);
    std::lock_guard lock(mutex_);
    if (all_.size() == all_.capacity()) {
      std::erase_if(all_, [](const auto& each) { return each.expired(); });
    }
    all_.emplace_back(transfer);
    return transfer;
  }

  // Whether a wait has raised, among those added since `forget_failures`.
  bool has_failed() const { return *has_failed_; }
  void forget_failures() { has_failed_ = std::make_shared<std::atomic<bool>>(); }

  // Returns whether all have ended, giving each so long. The others stay as they were.
  bool finish(Millis timeout) {
    return std::ranges::all_of(pending(), [&](const auto& each) { return each->end_in(timeout); });
  }

  // Ends them once the connections are closed, which does not end a receive from any source.
  void cut(const std::string& reason) {
    for (const auto& transfer : pending()) {
      transfer->cut(reason);
    }
  }

 private:
  class Transfer : public ForwardedWork {
   public:
    Transfer(WorkPtr work, std::shared_ptr<std::atomic<bool>> has_failed)
        : ForwardedWork(std::move(work)), has_failed_(std::move(has_failed)) {}

    bool wait(Millis timeout) override {
      std::unique_lock lock(turn_);
      const bool is_kept = is_kept_;
      is_programs_ = true;
      lock.unlock();
      if (is_kept) {
        return Work::wait(timeout);
      }
      const auto leave = c10::make_scope_exit([&] { was_awaited = true; });
      return await(timeout);
    }

    bool isCompleted() override { return was_awaited && ForwardedWork::isCompleted(); }

    // Waits in the program's place. gloo reports a transfer's end only once, so it is kept here.
    bool end_in(Millis timeout) {
      std::unique_lock lock(turn_);
      if (is_programs_) {
        lock.unlock();
        std::this_thread::sleep_for(Millis{1});
        return was_awaited;
      }
      // A wait that times out fails the whole group, and one that is aborted changes nothing.
      auto waiting = std::async(std::launch::async, [this] { return await(kForever); });
      if (waiting.wait_for(timeout) != std::future_status::ready) {
        work_->abort();
      }
      try {
        if ((was_awaited = is_kept_ = waiting.get())) {
          finish();
        }
      } catch (const std::exception&) {
        was_awaited = is_kept_ = true;
        finishAndThrow(std::current_exception());
      }
      return is_kept_;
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
    bool await(Millis timeout) {
      try {
        const bool has_ended = ForwardedWork::wait(timeout);
        TORCH_CHECK(has_ended || !is_cut_, reason_);
        return has_ended;
      } catch (const std::exception&) {
        *has_failed_ = true;
        throw;
      }
    }

    const std::shared_ptr<std::atomic<bool>> has_failed_;
    std::mutex turn_;
    // Whether the program has begun to wait for it, and whether `end_in` has kept its end.
    bool is_programs_ = false, is_kept_ = false;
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

  std::shared_ptr<std::atomic<bool>> has_failed_ = std::make_shared<std::atomic<bool>>();
  std::mutex mutex_;
  std::vector<c10::weak_intrusive_ptr<Transfer>> all_;
};

}  // namespace rankgroups
