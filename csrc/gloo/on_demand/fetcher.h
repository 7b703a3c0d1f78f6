// Reads peers' addresses from the store, on a thread that nobody waits for: the store may never
// answer.
#pragma once

#include <deque>

#include "gloo/address_book.h"

namespace rankgroups {

class Fetcher : public std::enable_shared_from_this<Fetcher> {
 public:
  // Takes the reason for a failure, or else the empty text.
  using Done = std::function<void(const std::string&)>;

  Fetcher(std::shared_ptr<AddressBook> book, std::shared_ptr<const GlooSpec> spec)
      : book_(std::move(book)), spec_(std::move(spec)) {}

  // Puts the addresses of this group rank into the book.
  void fetch(int peer, Done done);
  bool is_busy();
  // Once it has returned, no `Done` runs.
  void stop();

 private:
  void run();

  const std::shared_ptr<AddressBook> book_;
  const std::shared_ptr<const GlooSpec> spec_;

  std::mutex queue_mutex_;
  // The first is being read.
  std::deque<std::pair<int, Done>> queue_;
  std::mutex done_mutex_;
  bool stopped_ = false;
};

}  // namespace rankgroups
