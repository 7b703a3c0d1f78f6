#include "gloo/batch.h"

#include "gloo/handshakes.h"
#include "gloo/on_demand/backend.h"
#include "gloo/own_sockets.h"

namespace rankgroups {

// Shared with the constructors' threads, which may outlive the batch.
struct Batch::Results {
  enum class Stage { kParked, kConnecting, kOver };

  std::mutex mutex;
  std::condition_variable done;
  Stage stage = Stage::kParked;
  std::vector<BackendPtr> backends;
  // Each constructor's thread, until its backend adopts it.
  std::vector<std::thread> threads;
  // Those of the groups whose constructors are still to end.
  std::map<size_t, std::shared_ptr<const GlooSpec>> unfinished;
  // Those of the on-demand groups.
  std::vector<std::shared_ptr<Links>> links;
  size_t pending = 0;
  std::exception_ptr error;

  // Returns the backend if this thread is now its first worker.
  LeanGloo* deliver(size_t slot, c10::intrusive_ptr<LeanGloo> backend, std::exception_ptr failure) {
    std::unique_lock lock(mutex);
    LeanGloo* owner = nullptr;
    unfinished.erase(slot);
    if (backend && stage != Stage::kOver) {
      if (threads[slot].joinable()) {
        owner = backend.get();
        owner->adopt(std::move(threads[slot]));
      }
      backends[slot] = std::move(backend);
    }
    error = error ? error : failure;
    if (--pending == 0 || error) {
      lock.unlock();
      done.notify_all();
    }
    return owner;
  }

  void rethrow() {
    std::lock_guard lock(mutex);
    if (error) {
      std::rethrow_exception(error);
    }
  }
};

Batch::Batch(std::vector<GlooSpec> specs, const GlooSettings& settings, const std::string& address)
    : settings_(settings), results_(std::make_shared<Results>()) {
  results_->backends.resize(specs.size());
  results_->threads.resize(specs.size());
  results_->pending = specs.size();
  try {
    size_t connections = 0;
    for (size_t slot = 0; slot < specs.size(); ++slot) {
      connections += start(slot, std::move(specs[slot]), {settings.interfaces, address});
    }
    book_->await_constructors(specs.size());
    results_->rethrow();
    // The check-in may yet open a port, and a second connection to the store.
    require_free_descriptors(connections > 0 ? connections + 2 : 0);
  } catch (...) {
    cancel();
    throw;
  }
}

Batch::~Batch() { cancel(); }

size_t Batch::start(size_t slot, GlooSpec owned, const Listen& listen) {
  using c10d::ProcessGroupGloo;
  const auto spec = std::make_shared<const GlooSpec>(std::move(owned));
  auto options = ProcessGroupGloo::Options::create(kForever);
  options->group_name = spec->name;
  options->global_ranks_in_group = spec->ranks;
  auto eager =
      settings_.shares_device ? shared_devices(listen) : new_devices(listen, /*on_demand=*/false);
  // A lazy device tells its peers apart by rank alone, so it can serve only one group.
  options->devices = spec->on_demand ? new_devices(listen, /*on_demand=*/true) : eager;
  options->threads = 2 * static_cast<int>(eager.size());
  const bool blocks = !spec->on_demand && spec->ranks.size() > 1;

  std::shared_ptr<Links> links;
  AddressBook::Reader reader;
  if (spec->on_demand) {
    links = results_->links.emplace_back(std::make_shared<Links>(book_, spec));
    reader = std::bind_front(&Links::on_first_use, links.get());
    // No address of theirs is published, which is how an eager group's listener gets its mark.
    for (const auto& device : eager) {
      claim_listener(*reinterpret_cast<tcp::Device*>(device.get()));
    }
  }
  const size_t peers = links ? links->neighbours().size() : spec->ranks.size() - 1;

  auto construct = [=, book = book_, results = results_, store = book_->view(spec, reader)] {
    const int size = static_cast<int>(spec->ranks.size());
    c10::intrusive_ptr<LeanGloo> backend;
    std::exception_ptr failure;
    try {
      if (spec->on_demand) {
        backend = c10::make_intrusive<OnDemandGloo>(store, spec->index, size, options, links);
      } else {
        backend = c10::make_intrusive<LeanGloo>(store, spec->index, size, options);
      }
      backend->start_with_timeout(spec->timeout);
      // split_group builds its child on the devices in the parent's options.
      options->devices = eager;
      if (!blocks) {
        backend->add_worker();
      }
    } catch (...) {
      backend.reset();
      failure = std::current_exception();
    }
    auto* owner = results->deliver(slot, std::move(backend), failure);
    book->constructor_ended();
    return owner;
  };
  if (!blocks) {
    construct();
    return peers * eager.size();
  }
  std::lock_guard lock(results_->mutex);
  results_->unfinished.emplace(slot, spec);
  auto connect = [=, book = book_, is_known = settings_.is_known] {
    auto* owner = construct();
    for (size_t i = 0; !owner && is_known && book->was_opened() && i < eager.size(); ++i) {
      if (const auto own = book->own(*spec, i)) {
        turn_peers_away(*reinterpret_cast<tcp::Device*>(eager[i].get()), *own);
      }
    }
    return owner;
  };
  results_->threads[slot] = std::thread([job = std::optional(std::move(connect))]() mutable {
    auto* owner = (*job)();
    job.reset();
    if (owner) {
      owner->work();
    }
  });
  return peers * eager.size();
}

std::vector<BackendPtr> Batch::connect(const std::vector<std::string_view>& peers, Remote remote) {
  auto& results = *results_;
  std::unique_lock lock(results.mutex);
  TORCH_CHECK(results.stage == Results::Stage::kParked, "the call was cancelled");
  book_->open(peers, std::move(remote));
  results.stage = Results::Stage::kConnecting;
  const auto on_demand = results.links;
  lock.unlock();
  for (const auto& links : on_demand) {
    links->dial_neighbours();
  }
  for (const auto& links : on_demand) {
    links->await_neighbours();
  }
  lock.lock();
  results.done.wait(lock, [&] { return results.pending == 0 || results.error; });
  if (results.error) {
    std::rethrow_exception(results.error);
  }
  TORCH_CHECK(results.stage == Results::Stage::kConnecting, "the call was cancelled");
  results.stage = Results::Stage::kOver;
  results.links.clear();
  return std::move(results.backends);
}

void Batch::cancel() {
  std::unique_lock lock(results_->mutex);
  const auto stage = std::exchange(results_->stage, Results::Stage::kOver);
  if (stage == Results::Stage::kOver) {
    return;
  }
  // The backends die here: one that died on a constructor's thread might have to join itself.
  const auto backends = std::move(results_->backends);
  const auto on_demand = std::move(results_->links);
  auto threads = std::move(results_->threads);
  const auto unfinished = results_->unfinished;
  lock.unlock();

  book_->cancel();
  const bool connecting = stage == Results::Stage::kConnecting;
  for (const auto& links : on_demand) {
    links->cancel();
  }
  for (const auto& [_, spec] : unfinished) {
    // A constructor is at the last interface that it has published.
    std::optional<Bytes> last;
    for (size_t i = 0; const auto own = book_->own(*spec, i); ++i) {
      last = own;
    }
    if (last && connecting && settings_.is_known) {
      answer_for_peers(*last);
    }
  }
  for (auto& thread : threads) {
    if (thread.joinable()) {
      connecting ? thread.detach() : thread.join();
    }
  }
}

}  // namespace rankgroups
