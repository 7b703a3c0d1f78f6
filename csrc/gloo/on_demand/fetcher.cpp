#include "gloo/on_demand/fetcher.h"

#include <thread>

namespace rankgroups {

void Fetcher::fetch(int peer, Done done) {
  std::lock_guard lock(queue_mutex_);
  queue_.emplace_back(peer, std::move(done));
  if (queue_.size() == 1) {
    std::thread(&Fetcher::run, shared_from_this()).detach();
  }
}

bool Fetcher::is_busy() {
  std::lock_guard lock(queue_mutex_);
  return !queue_.empty();
}

void Fetcher::stop() {
  std::lock_guard lock(done_mutex_);
  stopped_ = true;
}

void Fetcher::run() {
  for (std::unique_lock lock(queue_mutex_); !queue_.empty(); queue_.pop_front()) {
    const auto [peer, done] = queue_.front();
    lock.unlock();
    std::string failure;
    try {
      book_->fetch(*spec_, peer);
    } catch (const std::exception& error) {
      failure = without_backtrace(error);
    }
    if (std::lock_guard running(done_mutex_); !stopped_) {
      done(failure);
    } else {
      return;
    }
    lock.lock();
  }
}

}  // namespace rankgroups
