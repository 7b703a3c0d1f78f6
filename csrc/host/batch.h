// Constructs all of one call's gloo backends side by side.
#pragma once

#include "address_book.h"
#include "devices.h"
#include "links.h"

namespace rankgroups {

class Batch {
 public:
  // Runs each constructor up to the point where it needs a peer. Touches no store.
  Batch(std::vector<GlooSpec> specs, const Listen& listen, bool share_device);
  ~Batch();

  // What peers need in order to connect: to eager groups now, or to on-demand ones later.
  std::string bundle(bool later) { return book_->bundle(later); }

  // Lets the constructors go on, and waits for them. One backend per spec.
  std::vector<BackendPtr> connect(const std::vector<std::string_view>& bundles, Remote remote);

  // Unwinds the constructors that are still parked. Does not wait for any that is connecting.
  void cancel();

  std::vector<std::string> stray_keys() { return book_->stray_keys(); }

 private:
  struct Results;

  // Returns how many connections the group makes in this call.
  size_t start(size_t slot, GlooSpec spec, const Listen& listen, bool share_device);

  const std::shared_ptr<AddressBook> book_ = std::make_shared<AddressBook>();
  const std::shared_ptr<Results> results_;
};

}  // namespace rankgroups
