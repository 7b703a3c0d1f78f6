// The thread that runs while something waits for a connection. It posts deferred operations,
// enforces collectives' timeouts, and notices peers that have gone.
#include <thread>

#include "links.h"

namespace rankgroups {
namespace {

constexpr Millis kLook{20};
// Most connections come before a probe would be worth its read of the peer's address.
constexpr Millis kProbeAfter{50};
constexpr size_t kMostProbes = 64;
constexpr size_t kNamedPeers = 8;

}  // namespace

void Links::watch(Key key) {
  watched_.insert(key);
  news_ = true;
  changed_.notify_all();
  if (!std::exchange(watching_, true)) {
    std::thread(&Links::run_watcher, shared_from_this()).detach();
  }
}

void Links::run_watcher() {
  std::unique_lock lock(mutex_);
  while (!watched_.empty() || !requirements_.empty()) {
    news_ = false;
    const auto keys = std::exchange(watched_, {});
    lock.unlock();
    std::vector<Key> unsettled;
    size_t probes = 0;
    std::ranges::copy_if(keys, std::back_inserter(unsettled),
                         [&](Key key) { return tend(key, probes); });
    tend_requirements();

    lock.lock();
    watched_.insert(unsettled.begin(), unsettled.end());
    auto spent = std::exchange(spent_, {});
    lock.unlock();
    spent.clear();
    lock.lock();
    if (!watched_.empty() || !requirements_.empty()) {
      changed_.wait_for(lock, kLook, [&] { return news_; });
    }
  }
  watching_ = false;
  if (released_) {
    lock.unlock();
    drop_contexts();
  }
}

// Returns whether the link still needs watching.
bool Links::tend(Key key, size_t& probes) {
  try {
    pair(key).throwIfException();
  } catch (const std::exception& error) {
    fail(key, error.what());
  }
  std::unique_lock lock(mutex_);
  auto& link = links_.at(key);
  if (link.state != State::kPending) {
    link.probe.reset();
    lock.unlock();
    post_backlog(key);
    return false;
  }
  const auto is_held = [](const Deferred& operation) { return operation.work.use_count() > 1; };
  const bool abandoned =
      released_ && requirements_.empty() && std::ranges::none_of(link.backlog, is_held);
  const bool probing = link.awaited && spec_->index < key.second &&
                       Clock::now() > link.started + kProbeAfter && ++probes <= kMostProbes;
  if ((link.must_dial || probing) && !look_up(key, link) && !std::exchange(link.fetching, true)) {
    to_fetch_.push_back(key);
    if (to_fetch_.size() == 1) {
      std::thread(&Links::fetch_addresses, shared_from_this()).detach();
    }
  }
  if (probing && link.address && !link.probe) {
    link.probe.emplace(*link.address);
  }
  const bool gone = link.probe && link.probe->finds_it_gone();
  const bool awaited = link.awaited || link.must_dial || !link.error.empty();
  auto reason = link.error;
  lock.unlock();
  if (gone || abandoned) {
    reason = abandoned ? "the group has been destroyed" : closed_by(key);
  }
  if (!reason.empty()) {
    fail(key, reason);
  }
  return awaited;
}

// On a thread of its own, since the store may not answer.
void Links::fetch_addresses() {
  std::unique_lock lock(mutex_);
  while (!to_fetch_.empty()) {
    const auto key = to_fetch_.front();
    lock.unlock();
    std::string failure;
    try {
      book_->fetch(*spec_, key.second);
    } catch (const std::exception& error) {
      failure = without_backtrace(error);
    }
    lock.lock();
    links_.at(key).error = failure;
    to_fetch_.pop_front();
    news_ = true;
    changed_.notify_all();
  }
}

void Links::tend_requirements() {
  std::list<Requirement> ended;
  std::string overdue;
  std::unique_lock lock(mutex_);
  for (auto next = requirements_.begin(); next != requirements_.end();) {
    const auto current = next++;
    auto& [keys, collective, timeout, deadline] = *current;
    std::erase_if(keys, [&](Key key) { return links_.at(key).state != State::kPending; });
    const bool waits = !keys.empty() && !(collective && collective->isCompleted());
    if (waits && Clock::now() < deadline) {
      continue;
    }
    if (waits) {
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
                         to_fetch_.empty() ? "" : ", or for the store to answer",
                         "; check that every member is alive and makes this call");
    }
    ended.splice(ended.end(), requirements_, current);
  }
  lock.unlock();
  if (!overdue.empty()) {
    fail_all(overdue);
  }
}

// Whether the link has connected or failed, gloo does the right thing with what is posted now.
void Links::post_backlog(Key key) {
  std::lock_guard posting(posting_mutex_);
  std::unique_lock lock(mutex_);
  auto& backlog = links_.at(key).backlog;
  while (!backlog.empty()) {
    auto& operation = backlog.front();
    lock.unlock();
    try {
      operation.post();
    } catch (const std::exception&) {
      operation.buffer->signalException(std::current_exception());
    }
    lock.lock();
    spent_.push_back(std::move(operation.work));
    backlog.pop_front();
  }
}

void Links::fail(Key key, const std::string& reason) {
  std::lock_guard arrival(arrival_mutex_);
  if (std::lock_guard lock(mutex_); links_.at(key).state != State::kPending) {
    return;
  }
  pair(key).signalExceptionExternal(reason);
  std::lock_guard lock(mutex_);
  links_.at(key).state = State::kFailed;
  news_ = true;
  changed_.notify_all();
}

// As gloo does on any other timeout. The pairs that a collective is blocked on go last.
void Links::fail_all(const std::string& reason) {
  std::vector<Key> keys;
  {
    std::scoped_lock locks(arrival_mutex_, mutex_);
    failed_ = true;
    for (const auto& [key, link] : links_) {
      keys.push_back(key);
    }
    std::ranges::partition(keys,
                           [&](Key key) { return links_.at(key).state == State::kConnected; });
    for (auto* own : own_pairs_) {
      own->signalExceptionExternal(reason);
    }
  }
  for (const auto& key : keys) {
    pair(key).signalExceptionExternal(reason);
  }
}

}  // namespace rankgroups
