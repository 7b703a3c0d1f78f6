#include "links.h"

#include <c10/util/ScopeExit.h>

namespace rankgroups {
namespace {

namespace tcp = gloo::transport::tcp;

// Whether this thread is in `Links::pair`, as opposed to a collective that reached a peer itself.
thread_local bool first_use_is_ours = false;

std::string gloo_key(Links::Key key) { return c10::str(key.first, "/", key.second); }

// gloo exports no accessor, so the place is found in a socket made for the purpose. It holds -1
// once the socket has been handed over.
int descriptor_of(const tcp::Socket& socket) {
  static const auto index = [] {
    constexpr int kMarker = -20261;
    alignas(std::max_align_t) static char storage[sizeof(tcp::Socket)];
    const auto* words = reinterpret_cast<const int*>(new (storage) tcp::Socket(kMarker));
    return std::find(words, words + sizeof storage / sizeof(int), kMarker) - words;
  }();
  return reinterpret_cast<const int*>(&socket)[index];
}

}  // namespace

void Links::attach(std::vector<ContextPtr> contexts) {
  contexts_ = std::move(contexts);
  for (size_t index = 0; index < contexts_.size(); ++index) {
    own_pairs_.push_back(&pair({index, spec_->index}));
  }
}

void Links::release() {
  std::unique_lock lock(mutex_);
  released_ = true;
  changed_.notify_all();
  if (!watching_) {
    lock.unlock();
    drop_contexts();
  }
}

void Links::drop_contexts() {
  // They die outside the locks, since that joins the I/O thread.
  std::vector<ContextPtr> contexts;
  std::scoped_lock locks(arrival_mutex_, mutex_);
  contexts.swap(contexts_);
}

void Links::dial_neighbours() {
  const int size = static_cast<int>(spec_->ranks.size());
  std::vector<int> peers;
  for (int distance = 1; distance < size; distance *= 2) {
    peers.push_back((spec_->index + distance) % size);
    peers.push_back((spec_->index + size - distance) % size);
  }
  auto pending = start(peers);
  std::lock_guard lock(mutex_);
  neighbours_ = std::move(pending);
}

void Links::await_neighbours() {
  const auto in = [&](State state) {
    return [=, this](Key key) { return links_.at(key).state == state; };
  };
  std::unique_lock lock(mutex_);
  changed_.wait(lock, [&] {
    return cancelled_ || std::ranges::all_of(neighbours_, in(State::kConnected)) ||
           std::ranges::any_of(neighbours_, in(State::kFailed));
  });
  TORCH_CHECK(!cancelled_, "the call was cancelled");
  const auto failed = std::ranges::find_if(neighbours_, in(State::kFailed));
  lock.unlock();
  try {
    if (std::lock_guard arrival(arrival_mutex_);
        failed != neighbours_.end() && !contexts_.empty()) {
      pair(*failed).throwIfException();
    }
  } catch (const std::exception& error) {
    TORCH_CHECK(false, "cannot connect to ", name(*failed), ": ", without_backtrace(error));
  }
}

void Links::cancel() {
  std::lock_guard lock(mutex_);
  cancelled_ = true;
  changed_.notify_all();
}

Bytes Links::on_first_use(const std::string& text) {
  const Key key{std::stoul(text), std::stoi(text.substr(text.find('/') + 1))};
  std::lock_guard lock(mutex_);
  TORCH_CHECK(!contexts_.empty(), "the group has been destroyed");
  own_pairs_[key.first]->throwIfException();
  auto& link = links_[key];
  // The higher rank dials, so that a root at rank 0 reads no address.
  link.must_dial = spec_->index > key.second;
  if (!link.must_dial) {
    device(key).connectAsListener(tcp::Address({}, key.second), kForever, on_arrival(key));
  } else if (!look_up(key, link)) {
    watch(key);
  }
  if (!first_use_is_ours) {
    const auto timeout = contexts_[key.first]->getTimeout();
    requirements_.push_back({{key}, {}, timeout, Clock::now() + timeout});
    link.awaited = true;
    watch(key);
  }
  return never_dialled(book_->find(*spec_, gloo_key({key.first, spec_->index})).value());
}

bool Links::look_up(Key key, Link& link) {
  try {
    if (const auto published = link.address ? std::nullopt : book_->find(*spec_, gloo_key(key))) {
      link.address = listener_in(*published);
    }
    if (link.address && std::exchange(link.must_dial, false)) {
      device(key).connectAsInitiator(tcp::Address(*link.address, spec_->index), spec_->index,
                                     static_cast<int>(spec_->ranks.size()), kForever,
                                     on_arrival(key));
    }
  } catch (const std::exception& error) {
    link.error = without_backtrace(error);
    link.fetching = true;
    return false;
  }
  return link.address.has_value();
}

tcp::Device::Callback Links::on_arrival(Key key) {
  return std::bind_front(&Links::arrive, shared_from_this(), key);
}

// On gloo's I/O thread.
void Links::arrive(Key key, std::shared_ptr<tcp::Socket> socket, const tcp::Error& error) {
  // gloo keeps a socket that it is not given open, but the peer must learn that this side has
  // failed.
  const auto hang_up = c10::make_scope_exit([&] { shutdown(descriptor_of(*socket), SHUT_RDWR); });
  std::lock_guard arrival(arrival_mutex_);
  if (std::lock_guard lock(mutex_);
      contexts_.empty() || failed_ || links_.at(key).state != State::kPending) {
    return;
  }
  auto state = State::kConnected;
  try {
    auto& target = pair(key);
    // What a peer asked for before it gave up is still there to be read, and must not be answered.
    if (has_hung_up(descriptor_of(*socket))) {
      target.signalExceptionExternal(closed_by(key));
    }
    target.throwIfException();
    target.connectCallback(socket, error);
    target.throwIfException();
  } catch (const std::exception&) {
    state = State::kFailed;
  }
  {
    std::lock_guard lock(mutex_);
    links_.at(key).state = state;
    // While the neighbours come, only the last one is worth waking a thread for.
    const auto is_pending = [&](Key other) { return links_.at(other).state == State::kPending; };
    if (!watching_ && state == State::kConnected && std::ranges::any_of(neighbours_, is_pending)) {
      return;
    }
    news_ = true;
  }
  if (posts_on_arrival_) {
    // This thread has not yet read what the peer offers.
    post_backlog(key);
  }
  changed_.notify_all();
}

std::vector<Links::Key> Links::start(const std::vector<int>& peers) {
  std::vector<Key> pending;
  // A call can be cancelled, and its backends freed, while it is starting its connections.
  std::lock_guard arrival(arrival_mutex_);
  for (size_t index = 0; index < contexts_.size(); ++index) {
    for (const int peer : peers) {
      pair({index, peer});
      std::lock_guard lock(mutex_);
      const auto link = links_.find({index, peer});
      if (link != links_.end() && link->second.state != State::kConnected) {
        pending.push_back(link->first);
      }
    }
  }
  return pending;
}

void Links::require(std::vector<Key> keys, WorkPtr collective, Millis timeout) {
  std::lock_guard lock(mutex_);
  for (const auto& key : keys) {
    links_.at(key).awaited = true;
    watch(key);
  }
  requirements_.push_back(
      {std::move(keys), std::move(collective), timeout, Clock::now() + timeout});
}

bool Links::is_behind(Key key) {
  own_pairs_[key.first]->throwIfException();
  pair(key).throwIfException();
  std::lock_guard lock(mutex_);
  const auto& link = links_.at(key);
  return link.state == State::kPending || !link.backlog.empty();
}

void Links::defer(Key key, Deferred operation) {
  std::lock_guard lock(mutex_);
  auto& link = links_.at(key);
  link.backlog.push_back(std::move(operation));
  link.awaited = true;
  watch(key);
}

void Links::keep_receives_in_order() {
  posts_on_arrival_ = true;
  // A connection that has already come may still be waiting for the watcher.
  std::vector<Key> behind;
  {
    std::lock_guard lock(mutex_);
    for (const auto& [key, link] : links_) {
      if (link.state != State::kPending && !link.backlog.empty()) {
        behind.push_back(key);
      }
    }
  }
  for (const auto& key : behind) {
    post_backlog(key);
  }
}

bool Links::await(const std::vector<Key>& keys, Millis timeout) {
  const auto is_pending = [&](Key key) { return links_.at(key).state == State::kPending; };
  std::unique_lock lock(mutex_);
  return changed_.wait_for(lock, timeout, [&] { return std::ranges::none_of(keys, is_pending); });
}

bool Links::has_connected(Key key) {
  std::lock_guard lock(mutex_);
  return links_.at(key).state == State::kConnected;
}

// Never throws. The first call for a peer starts the connection, unless the context has failed.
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

tcp::Device& Links::device(Key key) {
  return *reinterpret_cast<tcp::Device*>(contexts_[key.first]->getDevice().get());
}

std::string Links::closed_by(Key key) const {
  return c10::str("Connection closed by peer: ", name(key),
                  " has exited or cannot be reached, or its group has failed or been destroyed");
}

std::string Links::name(Key key) const { return c10::str("rank ", spec_->ranks[key.second]); }

}  // namespace rankgroups
