#include "gloo/on_demand/links.h"

#include <c10/util/ScopeExit.h>
#include <sys/epoll.h>

namespace rankgroups {
namespace {

// Whether this thread is in `Links::pair`, as opposed to a collective that reached a peer itself.
thread_local bool first_use_is_ours = false;

std::string gloo_key(Links::Key key) { return c10::str(key.first, "/", key.second); }

}  // namespace

Links::Links(std::shared_ptr<AddressBook> book, std::shared_ptr<const GlooSpec> spec)
    : book_(std::move(book)),
      spec_(std::move(spec)),
      fetcher_(std::make_shared<Fetcher>(book_, spec_)) {
  require_known_transport();
}

void Links::attach(std::vector<ContextPtr> contexts) {
  contexts_ = std::move(contexts);
  for (size_t interface = 0; interface < contexts_.size(); ++interface) {
    own_pairs_.push_back(&pair({interface, spec_->index}));
  }
  for (size_t interface = 0; interface < contexts_.size(); ++interface) {
    acceptors_.emplace_back(device_of(*contexts_[interface]), answers(interface));
  }
}

void Links::close() {
  if (std::lock_guard lock(mutex_); std::exchange(phase_, Phase::kClosed) == Phase::kClosed) {
    return;
  }
  changed_.notify_all();
  fetcher_->stop();
  if (watcher_.joinable()) {
    watcher_.join();
  }
  // gloo would stop its I/O thread first, which never ends while a pair has unread data.
  {
    std::list<KeptAwake> awake;
    for (const auto& context : contexts_) {
      awake.emplace_back(device_of(*context));
    }
    fail_all("the group has been destroyed");
  }
  for (const auto& context : contexts_) {
    device_of(*context).shutdown();
  }
}

std::vector<int> Links::neighbours() const {
  std::set<int> peers;
  for (int distance = 1; distance < size(); distance *= 2) {
    peers.insert({(spec_->index + distance) % size(), (spec_->index + size() - distance) % size()});
  }
  return {peers.begin(), peers.end()};
}

void Links::await_neighbours() {
  std::vector<Key> keys;
  for (size_t interface = 0; interface < contexts_.size(); ++interface) {
    for (const int peer : neighbours()) {
      keys.emplace_back(interface, peer);
    }
  }
  const auto in = [&](State state) {
    return [=, this](Key key) { return links_.at(key).state == state; };
  };
  std::unique_lock lock(mutex_);
  changed_.wait(lock, [&] {
    return phase_ != Phase::kStarting || std::ranges::all_of(keys, in(State::kOpen)) ||
           std::ranges::any_of(keys, in(State::kFailed));
  });
  TORCH_CHECK(phase_ == Phase::kStarting, doom_.empty() ? "the call was cancelled" : doom_);
  if (const auto failed = std::ranges::find_if(keys, in(State::kFailed)); failed != keys.end()) {
    lock.unlock();
    TORCH_CHECK(false, "cannot connect to ", name(*failed), ": ",
                failure_of(*contexts_[failed->first], pair(*failed)).value_or(closed_by(*failed)));
  }
  for (const auto& key : keys) {
    links_.at(key).new_uses_left = 0;
  }
  phase_ = Phase::kRunning;
}

void Links::cancel() {
  std::lock_guard lock(mutex_);
  phase_ = std::max(phase_, Phase::kFailed);
  changed_.notify_all();
}

Bytes Links::on_first_use(const std::string& text) {
  const Key key{std::stoul(text), std::stoi(text.substr(text.find('/') + 1))};
  std::lock_guard lock(mutex_);
  auto& link = links_[key];
  if (const auto reason = phase_ == Phase::kStarting ? std::nullopt : failure(key.first);
      reason || phase_ >= Phase::kFailed) {
    link.state = State::kFailed;
    throw std::runtime_error(reason.value_or("the group has failed or been destroyed"));
  }
  // The higher rank dials, so that a root at rank 0 reads no address.
  if (spec_->index > key.second) {
    link.state = State::kUnaddressed;
    look_up(key, link);
  }
  if (!first_use_is_ours) {
    requirements_.push_back({{key}, contexts_[key.first]->getTimeout()});
    link.awaited = true;
  }
  if (link.awaited || link.state == State::kUnaddressed) {
    watch(key);
  }
  return never_dialled(book_->find(*spec_, gloo_key({key.first, spec_->index})).value());
}

// Dials if that falls to this side. Without the address, it asks the store once.
void Links::look_up(Key key, Link& link) {
  try {
    if (const auto published = link.address ? std::nullopt : book_->find(*spec_, gloo_key(key))) {
      link.address = listener_in(*published);
      link.nonce = nonce_in(*published);
    }
    if (link.address && link.state == State::kUnaddressed) {
      const auto on_arrival = [this, key](SocketPtr socket, const tcp::Error& error) {
        arrive(key, std::move(socket), error);
      };
      device_of(*contexts_[key.first])
          .connectAsInitiator(tcp::Address(*link.address, link.nonce | spec_->index), spec_->index,
                              size(), kForever, on_arrival);
      link.state = State::kConnecting;
    }
    if (!link.address && !std::exchange(link.fetched, true)) {
      fetcher_->fetch(key.second, [this, key](const std::string& failure) {
        std::lock_guard lock(mutex_);
        links_.at(key).error = failure;
        watch(key);
      });
    }
  } catch (const std::exception& error) {
    link.error = without_backtrace(error);
  }
}

Acceptor::Callbacks Links::answers(size_t interface) {
  const auto is_open = [=, this] {
    std::lock_guard lock(mutex_);
    return phase_ == Phase::kStarting || !failure(interface);
  };
  const auto nonce = nonce_in(book_->find(*spec_, gloo_key({interface, spec_->index})).value());
  const auto on_call = [=, this](ssize_t number, SocketPtr socket) {
    if (const auto rank = number ^ nonce; rank > spec_->index && rank < size()) {
      arrive({interface, static_cast<int>(rank)}, std::move(socket), tcp::Error::kSuccess);
    }
  };
  const auto on_error = [this](const std::string& error) {
    std::lock_guard lock(mutex_);
    doom_ = c10::str(name({0, spec_->index}), " cannot accept a connection: ", error);
    wake_watcher();
  };
  return {is_open, on_call, on_error};
}

void Links::arrive(Key key, SocketPtr socket, const tcp::Error& error) {
  auto& target = pair(key);
  auto& device = device_of(*contexts_[key.first]);
  const int descriptor = descriptor_of(*socket);
  std::lock_guard lock(mutex_);
  auto& link = links_.at(key);
  const bool is_wanted = link.is_pending() && phase_ < Phase::kFailed;
  // What a dialler asked for before it gave up is still there to be read, and must not be answered.
  if (is_wanted && !(spec_->index < key.second && has_hung_up(descriptor))) {
    try {
      target.connectCallback(socket, error);
    } catch (const std::exception& failure) {
      link.error = failure.what();
    }
  }
  if (descriptor_of(*socket) >= 0) {
    // The peer must learn that this side has failed.
    shutdown(descriptor, SHUT_RDWR);
    if (is_wanted) {
      link.error = link.error.empty() ? closed_by(key) : link.error;
      watch(key);
    }
  } else if (phase_ == Phase::kStarting) {
    link.state = State::kOpen;
    // Only the last neighbour is worth waking a thread for.
    if (std::ranges::none_of(links_, [](const auto& entry) { return entry.second.is_pending(); })) {
      changed_.notify_all();
    }
  } else {
    link.pair = &target;
    link.state = State::kArrived;
    device.registerDescriptor(descriptor, EPOLLIN, &link);
    watch(key);
  }
}

void Links::Link::handleEvents(tcp::Loop& loop, int events) {
  state == State::kOpen ? pair->handleEvents(loop, events) : std::this_thread::yield();
}

std::vector<Links::Key> Links::start(const std::vector<int>& peers) {
  std::vector<Key> keys;
  for (size_t interface = 0; interface < contexts_.size(); ++interface) {
    for (const int peer : peers) {
      pair({interface, peer});
      if (!has_opened({interface, peer})) {
        keys.emplace_back(interface, peer);
      }
    }
  }
  return keys;
}

void Links::require(std::vector<Key> keys, c10d::Work& collective, Millis timeout,
                    IsQueued is_queued) {
  // The watcher holds no work: freeing a tensor takes the GIL, whose holder may be joining it.
  const auto has_ended = std::make_shared<bool>(false);
  collective.getFuture()->addCallback([this, has_ended](c10::ivalue::Future&) {
    std::lock_guard lock(mutex_);
    *has_ended = true;
  });
  std::lock_guard lock(mutex_);
  for (const auto& key : keys) {
    links_.at(key).awaited = true;
    watch(key);
  }
  requirements_.push_back({std::move(keys), timeout, has_ended, std::move(is_queued)});
}

bool Links::is_new(Key key) {
  pair(key);
  std::lock_guard lock(mutex_);
  if (auto& link = links_.at(key); link.is_settled()) {
    return link.new_uses_left > 0 && link.new_uses_left-- > 0;
  }
  if (const auto reason = failure(key.first)) {
    throw std::runtime_error(*reason);
  }
  return true;
}

void Links::defer(Key key, Deferred operation) {
  std::unique_lock lock(mutex_);
  auto& link = links_.at(key);
  if (link.is_settled()) {
    lock.unlock();
    operation.post();
    return;
  }
  link.backlog.push_back(std::move(operation));
  link.awaited = true;
  watch(key);
}

bool Links::await(const std::vector<Key>& keys, Millis timeout) {
  const auto is_settled = [&](Key key) { return links_.at(key).is_settled(); };
  std::unique_lock lock(mutex_);
  return changed_.wait_for(lock, timeout, [&] { return std::ranges::all_of(keys, is_settled); });
}

bool Links::has_opened(Key key) {
  std::lock_guard lock(mutex_);
  return links_.at(key).state == State::kOpen;
}

// Never throws. The first call for a peer starts the link, unless the group has failed.
tcp::Pair& Links::pair(Key key) {
  const auto& context = contexts_[key.first];
  first_use_is_ours = true;
  const auto reset = c10::make_scope_exit([] { first_use_is_ours = false; });
  try {
    return *reinterpret_cast<tcp::Pair*>(context->getPair(key.second).get());
  } catch (const std::exception& error) {
    auto& stillborn = *reinterpret_cast<tcp::Pair*>(context->getPair(key.second).get());
    stillborn.signalExceptionExternal(without_backtrace(error));
    return stillborn;
  }
}

std::optional<std::string> Links::failure(size_t interface) {
  return failure_of(*contexts_[interface], *own_pairs_[interface]);
}

std::string Links::closed_by(Key key) const {
  return c10::str("Connection closed by peer: ", name(key),
                  " has exited or cannot be reached, or its group has failed or been destroyed");
}

std::string Links::name(Key key) const { return c10::str("rank ", spec_->ranks[key.second]); }

}  // namespace rankgroups
