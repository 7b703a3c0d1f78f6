// The connections of one on-demand group.
#pragma once

#include <gloo/transport/tcp.h>

#include <deque>
#include <list>
#include <map>
#include <set>

#include "address_book.h"
#include "listener.h"

namespace rankgroups {

using ContextPtr = std::shared_ptr<gloo::Context>;

// gloo's own lazy connections block their caller, ignore its timeout, and abort the process if a
// peer comes after the group has failed. So gloo is told only to wait, and this class makes each
// connection through gloo's device and hands it over if the pair is still sound.
//
// While anything waits for a connection, one thread watches over it (links_watch.cpp).
class Links : public std::enable_shared_from_this<Links> {
 public:
  // An interface's index, and a peer's group rank.
  using Key = std::pair<size_t, int>;

  // A send or receive whose buffer has not been given to gloo yet.
  struct Deferred {
    WorkPtr work;
    gloo::transport::tcp::UnboundBuffer* buffer;
    std::function<void()> post;
  };

  Links(std::shared_ptr<AddressBook> book, std::shared_ptr<const GlooSpec> spec)
      : book_(std::move(book)), spec_(std::move(spec)) {}

  void attach(std::vector<ContextPtr> contexts);
  // The backend is going. The contexts go once nothing waits for a connection.
  void release();

  // The peers at each power-of-two distance: all that a ring, a barrier or a broadcast talks to.
  void dial_neighbours();
  void await_neighbours();
  void cancel();

  // Stands in for gloo's read of a peer's address. Starts the connection, and never blocks.
  Bytes on_first_use(const std::string& gloo_key);

  // Starts the connections to these peers, and returns those that are not there yet.
  std::vector<Key> start(const std::vector<int>& peers);
  // Fails the group unless these come within `timeout`, or the collective ends without them.
  void require(std::vector<Key> keys, WorkPtr collective, Millis timeout);

  // Whether a send or receive has to be deferred. Starts the connection if need be.
  bool is_behind(Key key);
  void defer(Key key, Deferred operation);
  // A receive from any source is about to be posted, which must not overtake deferred ones.
  void keep_receives_in_order();

  // Whether none of these is pending within the time given.
  bool await(const std::vector<Key>& keys, Millis timeout);
  bool has_connected(Key key);
  std::string name(Key key) const;

 private:
  using Clock = std::chrono::steady_clock;
  enum class State { kPending, kConnected, kFailed };

  struct Link {
    State state = State::kPending;
    Clock::time_point started = Clock::now();
    // Whether this side has yet to dial, for want of the peer's address.
    bool must_dial = false;
    bool awaited = false, fetching = false;
    // Why the peer's address could not be read or dialled.
    std::string error;
    std::optional<sockaddr_storage> address;
    std::optional<Probe> probe;
    // The first may be being posted.
    std::deque<Deferred> backlog;
  };

  struct Requirement {
    std::vector<Key> keys;
    WorkPtr collective;
    Millis timeout;
    Clock::time_point deadline;
  };

  gloo::transport::tcp::Pair& pair(Key key);
  gloo::transport::tcp::Device& device(Key key);
  gloo::transport::tcp::Device::Callback on_arrival(Key key);
  void arrive(Key key, std::shared_ptr<gloo::transport::tcp::Socket> socket,
              const gloo::transport::tcp::Error& error);
  std::string closed_by(Key key) const;
  void drop_contexts();

  // These need `mutex_`.
  bool look_up(Key key, Link& link);
  void watch(Key key);

  void run_watcher();
  bool tend(Key key, size_t& probes);
  void tend_requirements();
  void fetch_addresses();
  void post_backlog(Key key);
  void fail(Key key, const std::string& reason);
  void fail_all(const std::string& reason);

  const std::shared_ptr<AddressBook> book_;
  const std::shared_ptr<const GlooSpec> spec_;
  std::vector<ContextPtr> contexts_;
  // This rank's own pair in each. It never connects, but fails with its context.
  std::vector<gloo::transport::tcp::Pair*> own_pairs_;
  std::vector<Key> neighbours_;
  std::atomic<bool> posts_on_arrival_ = false;

  // Lock in this order. gloo's lock on a context's pairs comes just before `mutex_`, and its I/O
  // thread takes all of them.
  std::mutex arrival_mutex_, posting_mutex_, mutex_;
  std::condition_variable changed_;
  std::map<Key, Link> links_;
  std::set<Key> watched_;
  std::list<Requirement> requirements_;
  // Posted, and left for the watcher to free: freeing a tensor may take the GIL.
  std::vector<WorkPtr> spent_;
  std::deque<Key> to_fetch_;
  bool watching_ = false, news_ = false, failed_ = false, cancelled_ = false, released_ = false;
};

}  // namespace rankgroups
