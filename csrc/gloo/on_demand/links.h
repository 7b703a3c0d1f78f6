// The owner of one on-demand group's connections.
#pragma once

#include <map>
#include <set>
#include <thread>

#include "gloo/listener.h"
#include "gloo/on_demand/acceptor.h"
#include "gloo/on_demand/dropped.h"
#include "gloo/on_demand/fetcher.h"

namespace rankgroups {

// gloo's own lazy connections block their caller, ignore its timeout, and abort the process if a
// peer comes after the group has failed. So gloo is told only to wait, and this class makes each
// connection through gloo's device and hands it over.
//
// The backend and each send or receive hold it, and the last to let go closes every connection. No
// thread or callback holds it. While a link is not open, one thread watches it (links_watch.cpp).
class Links {
 public:
  // An interface's index, and a peer's group rank.
  using Key = std::pair<size_t, int>;

  using IsQueued = std::function<std::optional<bool>()>;

  // A send or receive whose buffer has not been given to gloo yet.
  struct Deferred {
    tcp::UnboundBuffer* buffer;
    std::function<void()> post;
  };

  Links(std::shared_ptr<AddressBook> book, std::shared_ptr<const GlooSpec> spec);
  ~Links() { close(); }

  void attach(std::vector<ContextPtr> contexts);
  // Fails what is pending, and ends the watcher and gloo's I/O threads.
  void close();

  // The peers at each power-of-two distance: all that a ring, a barrier or a broadcast talks to.
  std::vector<int> neighbours() const;
  void dial_neighbours() { start(neighbours()); }
  void await_neighbours();
  void cancel();

  // Stands in for gloo's read of a peer's address. Starts the connection, and never blocks.
  Bytes on_first_use(const std::string& gloo_key);

  // Starts the links to these peers, and returns those that are not open.
  std::vector<Key> start(const std::vector<int>& peers);
  // Fails the group if the collective runs for `timeout` without any of these coming. `is_queued`
  // must not block, gives nothing if it cannot tell, and is not called once the collective has
  // ended.
  void require(std::vector<Key> keys, c10d::Work& collective, Millis timeout, IsQueued is_queued);

  // Whether a send or receive has to go through `defer`. Starts the link if need be.
  bool is_new(Key key);
  // Posts it once the link is open, or fails it. Its buffer must live until then.
  void defer(Key key, Deferred operation);
  Dropped& dropped() { return *dropped_; }

  // Whether each of these has opened or failed within the time given.
  bool await(const std::vector<Key>& keys, Millis timeout);
  bool has_opened(Key key);
  std::string name(Key key) const;

 private:
  using Clock = std::chrono::steady_clock;

  // The group's. Each state leads only to later ones.
  enum class Phase {
    // Nothing has run on it yet, so gloo cannot have failed it.
    kStarting,
    kRunning,
    kFailed,
    kClosed,
  };

  // A link's. Each leads only to later ones.
  enum class State {
    // This side has to dial, and lacks the peer's address.
    kUnaddressed,
    kConnecting,
    // The pair has the socket, but gloo may not read it: the pair may have failed just before, and
    // the peer's first message must not overtake deferred receives.
    kArrived,
    kOpen,
    kFailed,
  };

  // From its arrival on, it stands between the I/O thread and the pair.
  struct Link : tcp::Handler {
    void handleEvents(tcp::Loop& loop, int events) override;
    bool is_pending() const { return state < State::kArrived; }
    bool is_settled() const { return state > State::kArrived; }

    std::atomic<State> state = State::kConnecting;
    tcp::Pair* pair = nullptr;
    const Clock::time_point started = Clock::now();
    // A link that has just opened may not have heard yet that its peer is waiting to receive.
    int new_uses_left = 8;
    bool awaited = false, fetched = false;
    // Why the peer's address could not be read or dialled.
    std::string error;
    std::optional<sockaddr_storage> address;
    ssize_t nonce = 0;
    std::optional<Probe> probe;
    std::deque<Deferred> backlog;
  };

  struct Requirement {
    std::vector<Key> keys;
    Millis timeout;
    std::shared_ptr<bool> has_ended = std::make_shared<bool>(false);
    IsQueued is_queued = [] { return false; };
    Clock::time_point since = Clock::now();
  };

  // Not under `mutex_`, which gloo takes inside its own lock on a context's pairs.
  tcp::Pair& pair(Key key);
  // Whether gloo or this class has failed the group.
  std::optional<std::string> failure(size_t interface);
  std::string closed_by(Key key) const;
  int size() const { return static_cast<int>(spec_->ranks.size()); }

  // On gloo's I/O threads.
  void arrive(Key key, SocketPtr socket, const tcp::Error& error);
  Acceptor::Callbacks answers(size_t interface);

  // Under `mutex_`.
  void look_up(Key key, Link& link);
  void watch(Key key);
  void wake_watcher();

  // On the watcher, which alone settles a link once the group runs.
  void run_watcher();
  bool tend(Key key, std::optional<std::string> failure, size_t& probes);
  std::optional<std::string> hopeless(Key key, Link& link, size_t& probes);
  void open(std::unique_lock<std::mutex>& lock, Link& link);
  void fail(Link& link, const std::exception_ptr& error);
  void tend_requirements();
  void fail_all(const std::string& reason);

  const std::shared_ptr<AddressBook> book_;
  const std::shared_ptr<const GlooSpec> spec_;
  const std::shared_ptr<Fetcher> fetcher_;
  const std::shared_ptr<Dropped> dropped_ = std::make_shared<Dropped>();
  std::vector<ContextPtr> contexts_;
  // This rank's own pair in each. It never connects, but fails with its context.
  std::vector<tcp::Pair*> own_pairs_;
  std::list<Acceptor> acceptors_;

  // The I/O threads take it, so its holder may lock no pair that has a socket.
  std::mutex mutex_;
  std::condition_variable changed_;
  Phase phase_ = Phase::kStarting;
  std::map<Key, Link> links_;
  std::set<Key> watched_;
  std::list<Requirement> requirements_;
  // Why the watcher is to fail the group.
  std::string doom_;
  std::thread watcher_;
  bool watching_ = false, news_ = false;
};

}  // namespace rankgroups
