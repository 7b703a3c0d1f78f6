#include "gloo/on_demand/first_use.h"

#include <sys/syscall.h>
#include <unistd.h>

#include "forwarded_work.h"
#include "timing.h"

namespace rankgroups {
namespace {

void raise_pending_signal() {
  // Python handles signals on the main thread alone.
  if (syscall(SYS_gettid) == getpid()) {
    py::gil_scoped_acquire gil;
    if (PyErr_CheckSignals() != 0) {
      throw py::error_already_set();
    }
  }
}

// Waits until each of these links has opened or failed, or `stop` holds. Returns what is left of
// the timeout, at least a millisecond; or nothing if it has run out. kNoTimeout stays as it is.
std::optional<Millis> await_links(Links& links, const std::vector<Links::Key>& keys, Millis timeout,
                                  c10::function_ref<bool()> stop) {
  const auto start = std::chrono::steady_clock::now();
  const auto left = [&] {
    const auto spent = std::chrono::steady_clock::now() - start;
    return timeout == kNoTimeout ? kForever : timeout - std::chrono::duration_cast<Millis>(spent);
  };
  while (!links.await(keys, std::min(left(), kSignalCheck)) && !stop()) {
    if (left() <= Millis{0}) {
      return std::nullopt;
    }
    raise_pending_signal();
  }
  return timeout == kNoTimeout ? kNoTimeout : std::max(left(), Millis{1});
}

class FirstExchange : public ForwardedWork {
 public:
  FirstExchange(std::shared_ptr<Links> links, Links::Key key, WorkPtr work, Millis timeout)
      : ForwardedWork(std::move(work)), links_(std::move(links)), key_(key), timeout_(timeout) {}

  ~FirstExchange() override {
    if (!has_succeeded_) {
      links_->dropped().keep(std::move(work_));
    }
  }

  bool wait(Millis asked) override {
    const auto timeout = asked == kNoTimeout ? timeout_ : asked;
    const auto left =
        await_links(*links_, {key_}, timeout, [&] { return aborted_.exchange(false); });
    try {
      // gloo's own timeout is what fails the group.
      return has_succeeded_ = ForwardedWork::wait(left.value_or(Millis{1}));
    } catch (const std::exception& error) {
      if (links_->has_opened(key_)) {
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
    ForwardedWork::abort();
  }

 private:
  const std::shared_ptr<Links> links_;
  const Links::Key key_;
  const Millis timeout_;
  std::atomic<bool> aborted_ = false, has_succeeded_ = false;
};

class FirstCollective : public ForwardedWork {
 public:
  FirstCollective(std::shared_ptr<Links> links, std::vector<Links::Key> keys, WorkPtr work)
      : ForwardedWork(std::move(work)), links_(std::move(links)), keys_(std::move(keys)) {}

  bool wait(Millis timeout) override {
    const auto left = await_links(*links_, keys_, timeout, [&] { return isCompleted(); });
    return ForwardedWork::wait(left.value_or(Millis{1}));
  }

 private:
  const std::shared_ptr<Links> links_;
  const std::vector<Links::Key> keys_;
};

}  // namespace

WorkPtr first_exchange(std::shared_ptr<Links> links, Links::Key key, WorkPtr work, Millis timeout) {
  return c10::make_intrusive<FirstExchange>(std::move(links), key, std::move(work), timeout);
}

WorkPtr first_collective(std::shared_ptr<Links> links, std::vector<Links::Key> keys, WorkPtr work) {
  return c10::make_intrusive<FirstCollective>(std::move(links), std::move(keys), std::move(work));
}

}  // namespace rankgroups
