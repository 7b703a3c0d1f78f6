// The thread that runs while a link is not open. It opens and fails links, posts deferred
// operations, enforces collectives' timeouts, and notices peers that have gone.
#include "gloo/on_demand/links.h"
#include "timing.h"

namespace rankgroups {
namespace {

constexpr size_t kMostProbes = 64;
constexpr size_t kNamedPeers = 8;

}  // namespace

void Links::watch(Key key) {
  watched_.insert(key);
  wake_watcher();
}

void Links::wake_watcher() {
  if (phase_ == Phase::kClosed) {
    return;
  }
  news_ = true;
  changed_.notify_all();
  if (!watching_) {
    if (watcher_.joinable()) {
      watcher_.join();
    }
    watcher_ = std::thread(&Links::run_watcher, this);
    watching_ = true;
  }
}

void Links::run_watcher() {
  const auto has_work = [&] {
    const bool is_doomed = !doom_.empty() && phase_ < Phase::kFailed;
    return phase_ != Phase::kClosed && (is_doomed || !watched_.empty() || !requirements_.empty());
  };
  std::unique_lock lock(mutex_);
  while (has_work()) {
    news_ = false;
    const auto keys = std::exchange(watched_, {});
    lock.unlock();
    std::vector<std::optional<std::string>> failures;
    for (size_t interface = 0; interface < contexts_.size(); ++interface) {
      failures.push_back(failure(interface));
    }
    std::vector<Key> unsettled;
    size_t probes = 0;
    for (const auto& key : keys) {
      if (tend(key, failures[key.first], probes)) {
        unsettled.push_back(key);
      }
    }
    tend_requirements();

    lock.lock();
    watched_.insert(unsettled.begin(), unsettled.end());
    changed_.wait_for(lock, kLook, [&] { return news_ || !has_work(); });
  }
  watching_ = false;
}

// Takes a link as far as it can go. Returns whether it still needs watching.
bool Links::tend(Key key, std::optional<std::string> failure, size_t& probes) {
  auto& target = pair(key);
  std::unique_lock lock(mutex_);
  auto& link = links_.at(key);
  if (link.is_pending()) {
    if (!failure && !(failure = hopeless(key, link, probes))) {
      return link.awaited || link.state == State::kUnaddressed;
    }
    fail(link, target.signalExceptionExternal(*failure));
  } else if (link.state == State::kArrived) {
    lock.unlock();
    failure = failure_of(*contexts_[key.first], target);
    if (failure) {
      // gloo gives a socket even to a pair that has failed, and would abort on reading it.
      target.close();
    }
    lock.lock();
    failure ? fail(link, std::make_exception_ptr(std::runtime_error(*failure))) : open(lock, link);
  }
  return false;
}

// Why a pending link will never connect, if that is known.
std::optional<std::string> Links::hopeless(Key key, Link& link, size_t& probes) {
  const bool probing = link.awaited && spec_->index < key.second &&
                       Clock::now() > link.started + kProbeAfter && ++probes <= kMostProbes;
  if (link.error.empty() && (probing || link.state == State::kUnaddressed)) {
    look_up(key, link);
  }
  if (probing && link.address && !link.probe) {
    link.probe.emplace(*link.address);
  }
  if (link.probe && link.probe->finds_it_gone()) {
    return closed_by(key);
  }
  return link.error.empty() ? std::nullopt : std::optional(link.error);
}

void Links::open(std::unique_lock<std::mutex>& lock, Link& link) {
  while (!link.backlog.empty()) {
    const auto backlog = std::exchange(link.backlog, {});
    lock.unlock();
    for (const auto& operation : backlog) {
      try {
        operation.post();
      } catch (const std::exception&) {
        operation.buffer->signalException(std::current_exception());
      }
    }
    lock.lock();
  }
  link.state = State::kOpen;
  link.probe.reset();
  changed_.notify_all();
}

void Links::fail(Link& link, const std::exception_ptr& error) {
  for (const auto& operation : std::exchange(link.backlog, {})) {
    operation.buffer->signalException(error);
  }
  link.state = State::kFailed;
  link.probe.reset();
  changed_.notify_all();
}

void Links::tend_requirements() {
  std::unique_lock lock(mutex_);
  auto overdue = phase_ < Phase::kFailed ? doom_ : "";
  requirements_.remove_if([&](Requirement& requirement) {
    auto& [keys, timeout, has_ended, is_queued, since] = requirement;
    const auto come = std::erase_if(keys, [&](Key key) { return !links_.at(key).is_pending(); });
    if (keys.empty() || *has_ended) {
      return true;
    }
    // As in gloo, the timeout is for each wait of a collective that is running.
    const auto queued = is_queued();
    if (come > 0 || queued == true) {
      since = Clock::now();
    }
    if (!queued || Clock::now() < since + timeout) {
      return false;
    }
    std::set<int> peers;
    std::ranges::transform(keys, std::inserter(peers, peers.end()), &Key::second);
    std::vector<std::string> names;
    for (auto peer = peers.begin(); peer != peers.end() && names.size() < kNamedPeers; ++peer) {
      names.push_back(name({0, *peer}));
    }
    const auto others = peers.size() - names.size();
    overdue = c10::str("Timed out waiting ", timeout.count(), "ms for ", c10::Join(", ", names),
                       others > 0 ? c10::str(" and ", others, " more") : "",
                       " to connect for a collective",
                       fetcher_->is_busy() ? ", or for the store to answer" : "",
                       "; check that every member is alive and makes this call");
    return true;
  });
  lock.unlock();
  if (!overdue.empty()) {
    fail_all(overdue);
    changed_.notify_all();
  }
}

// As gloo does on any other timeout. The pairs that a collective is blocked on go last.
void Links::fail_all(const std::string& reason) {
  std::vector<Key> keys;
  {
    std::lock_guard lock(mutex_);
    phase_ = std::max(phase_, Phase::kFailed);
    for (const auto& [key, link] : links_) {
      keys.push_back(key);
    }
    std::ranges::partition(keys, [&](Key key) { return !links_.at(key).is_pending(); });
    for (auto* own : own_pairs_) {
      own->signalExceptionExternal(reason);
    }
  }
  for (auto& acceptor : acceptors_) {
    acceptor.stop();
  }
  size_t probes = 0;
  for (const auto& key : keys) {
    pair(key).signalExceptionExternal(reason);
    tend(key, reason, probes);
  }
}

}  // namespace rankgroups
