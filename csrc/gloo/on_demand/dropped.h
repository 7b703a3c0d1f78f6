// First sends and receives whose handles the program has dropped before their end.
#pragma once

#include <deque>
#include <thread>

#include "torch_compat.h"

namespace rankgroups {

// An eager group sends at once to a peer that is waiting, even if the handle is then dropped. So
// the buffer must stay until the exchange ends or the group fails, which only a wait can tell. One
// thread waits for each in turn. Nobody joins it, since freeing a tensor takes the GIL.
class Dropped : public std::enable_shared_from_this<Dropped> {
 public:
  void keep(WorkPtr exchange) noexcept {
    std::lock_guard lock(mutex_);
    exchanges_.push_back(std::move(exchange));
    try {
      if (!has_thread_) {
        std::thread(&Dropped::await_all, shared_from_this()).detach();
        has_thread_ = true;
      }
    } catch (const std::system_error&) {
      // They stay until a thread can be had, or the group goes.
    }
  }

 private:
  WorkPtr next() {
    std::lock_guard lock(mutex_);
    WorkPtr first;
    if ((has_thread_ = !exchanges_.empty())) {
      first = std::move(exchanges_.front());
      exchanges_.pop_front();
    }
    return first;
  }

  void await_all() {
    while (const auto exchange = next()) {
      try {
        // A wait that the program has aborted returns early.
        while (!exchange->wait(kForever)) {
        }
      } catch (const std::exception&) {
        // It has ended all the same.
      }
    }
  }

  std::mutex mutex_;
  std::deque<WorkPtr> exchanges_;
  bool has_thread_ = false;
};

}  // namespace rankgroups
