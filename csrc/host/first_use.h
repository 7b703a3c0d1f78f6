// The work of an operation that was begun before its peers had connected. While they have not, a
// wait for it yields to Ctrl-C.
#pragma once

#include "links.h"

namespace rankgroups {

// Waits until none of these connections is pending, or `stop` holds. Returns what is left of the
// timeout, at least a millisecond; or nothing if it has run out. kNoTimeout stays as it is.
std::optional<Millis> await_links(Links& links, const std::vector<Links::Key>& keys, Millis timeout,
                                  c10::function_ref<bool()> stop);

// torch's own work for a send or a receive.
template <class Base>
class FirstExchange : public Base {
 public:
  template <class... Arguments>
  FirstExchange(std::shared_ptr<Links> links, Links::Key key, Millis timeout,
                Arguments&&... arguments)
      : Base(std::forward<Arguments>(arguments)...),
        links_(std::move(links)),
        key_(key),
        timeout_(timeout) {}

  bool wait(Millis asked) override {
    const auto timeout = asked == kNoTimeout ? timeout_ : asked;
    const auto left =
        await_links(*links_, {key_}, timeout, [&] { return aborted_.exchange(false); });
    try {
      // gloo's own timeout is what fails the group.
      return Base::wait(left.value_or(Millis{1}));
    } catch (const std::exception& error) {
      if (links_->has_connected(key_)) {
        throw;
      }
      const auto peer = links_->name(key_);
      throw std::runtime_error(
          left ? c10::str(error.what(), " (in the first exchange with ", peer, ")")
               : c10::str("Timed out waiting ", timeout.count(), "ms for ", peer,
                          " to connect; check that it is alive and makes the matching call"));
    }
  }

  void abort() override {
    aborted_ = true;
    Base::abort();
  }

 private:
  const std::shared_ptr<Links> links_;
  const Links::Key key_;
  const Millis timeout_;
  std::atomic<bool> aborted_ = false;
};

// Stands in front of a collective's work.
WorkPtr first_collective(std::shared_ptr<Links> links, std::vector<Links::Key> keys, WorkPtr work);

}  // namespace rankgroups
