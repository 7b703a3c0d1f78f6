#include "first_use.h"

#include <unistd.h>

#include "forwarded_work.h"

namespace rankgroups {
namespace {

constexpr Millis kSignalCheck{100};

void raise_pending_signal() {
  // Python handles signals on the main thread alone.
  if (gettid() == getpid()) {
    py::gil_scoped_acquire gil;
    if (PyErr_CheckSignals() != 0) {
      throw py::error_already_set();
    }
  }
}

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

WorkPtr first_collective(std::shared_ptr<Links> links, std::vector<Links::Key> keys, WorkPtr work) {
  return c10::make_intrusive<FirstCollective>(std::move(links), std::move(keys), std::move(work));
}

}  // namespace rankgroups
