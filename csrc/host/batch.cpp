#include "batch.h"

#include "on_demand.h"

namespace rankgroups {

// Shared with the constructors' threads, which may outlive the batch.
struct Batch::Results {
  std::mutex mutex;
  std::condition_variable done;
  std::vector<BackendPtr> backends;
  size_t pending = 0;
  std::exception_ptr error;

  void deliver(size_t slot, BackendPtr backend, std::exception_ptr failure) {
    std::lock_guard lock(mutex);
    backends[slot] = std::move(backend);
    error = error ? error : failure;
    if (--pending == 0 || error) {
      done.notify_all();
    }
  }

  void rethrow() {
    std::lock_guard lock(mutex);
    if (error) {
      std::rethrow_exception(error);
    }
  }
};

Batch::Batch(std::vector<GlooSpec> specs, const Listen& listen, bool share_device, Millis timeout)
    : results_(std::make_shared<Results>()) {
  results_->backends.resize(specs.size());
  results_->pending = specs.size();
  try {
    for (size_t slot = 0; slot < specs.size(); ++slot) {
      start(slot, std::move(specs[slot]), listen, share_device, timeout);
    }
    book_->await_constructors(specs.size());
    results_->rethrow();
  } catch (...) {
    cancel();
    throw;
  }
}

Batch::~Batch() { cancel(); }

void Batch::start(size_t slot, GlooSpec owned, const Listen& listen, bool share_device,
                  Millis timeout) {
  using c10d::ProcessGroupGloo;
  const auto spec = std::make_shared<const GlooSpec>(std::move(owned));
  auto options = ProcessGroupGloo::Options::create(timeout);
  options->group_name = spec->name;
  options->global_ranks_in_group = spec->ranks;
  auto eager = share_device ? shared_devices(listen) : new_devices(listen, /*on_demand=*/false);
  // A lazy device tells its peers apart by rank alone, so it can serve only one group.
  options->devices = spec->on_demand ? new_devices(listen, /*on_demand=*/true) : eager;
  options->threads = 2 * static_cast<int>(eager.size());

  auto construct = [=, book = book_, results = results_, store = book_->view(spec, timeout)] {
    const int size = static_cast<int>(spec->ranks.size());
    BackendPtr backend;
    std::exception_ptr failure;
    try {
      if (spec->on_demand) {
        backend = c10::make_intrusive<OnDemandGloo>(store, spec->index, size, options);
        // split_group builds its child on the devices in the parent's options.
        options->devices = eager;
      } else {
        backend = c10::make_intrusive<ProcessGroupGloo>(store, spec->index, size, options);
      }
    } catch (...) {
      failure = std::current_exception();
    }
    results->deliver(slot, std::move(backend), failure);
    book->constructor_ended();
  };
  if (spec->on_demand || spec->ranks.size() == 1) {
    construct();
  } else {
    threads_.emplace_back(std::move(construct));
  }
}

std::vector<BackendPtr> Batch::connect(const std::vector<std::string>& bundles, Remote remote) {
  {
    std::lock_guard lock(threads_mutex_);
    book_->open(bundles, std::move(remote));
    connecting_ = true;
  }
  std::unique_lock lock(results_->mutex);
  results_->done.wait(lock, [&] { return results_->pending == 0 || results_->error; });
  if (results_->error) {
    std::rethrow_exception(results_->error);
  }
  auto backends = std::move(results_->backends);
  lock.unlock();

  std::lock_guard threads_lock(threads_mutex_);
  connected_ = true;
  for (auto& thread : std::exchange(threads_, {})) {
    thread.join();
  }
  return backends;
}

void Batch::cancel() {
  std::lock_guard lock(threads_mutex_);
  if (connected_) {
    return;
  }
  book_->cancel();
  if (connecting_) {
    retire_shared_devices();
  }
  for (auto& thread : std::exchange(threads_, {})) {
    connecting_ ? thread.detach() : thread.join();
  }
  if (!connecting_) {
    results_->backends.clear();
  }
}

}  // namespace rankgroups
