// Work that may block for ever, on threads of its own.
#pragma once

#include <future>
#include <thread>

#include "torch_compat.h"

namespace rankgroups {

// Nobody joins its thread.
class Job {
 public:
  explicit Job(std::function<void()> work) {
    std::promise<void> promise;
    done_ = promise.get_future();
    std::thread([work = std::move(work), promise = std::move(promise)]() mutable {
      try {
        std::exchange(work, nullptr)();
        promise.set_value();
      } catch (const std::exception&) {
        promise.set_exception(std::current_exception());
      }
    }).detach();
  }

  // Returns whether it has ended, or throws what it threw.
  bool wait(Millis timeout) const {
    if (done_.wait_for(timeout) != std::future_status::ready) {
      return false;
    }
    done_.get();
    return true;
  }

  void await_end() const { done_.wait(); }

 private:
  std::shared_future<void> done_;
};

// Runs the last on this thread, and returns once all have ended.
inline void side_by_side(const std::vector<std::function<void()>>& works) {
  std::vector<std::future<void>> running;
  for (const auto& work : works) {
    const auto where = &work == &works.back() ? std::launch::deferred : std::launch::async;
    running.push_back(std::async(where, work));
  }
  std::for_each(running.rbegin(), running.rend(), [](auto& each) { each.get(); });
}

}  // namespace rankgroups
