// Constructs all of one call's gloo backends side by side.
#pragma once

#include "gloo/address_book.h"
#include "gloo/devices.h"
#include "gloo/on_demand/links.h"

namespace rankgroups {

struct GlooSettings {
  std::vector<std::string> interfaces;
  // Whether eager groups share one listener and I/O thread.
  bool shares_device;
  // Whether this is the TCP transport of a gloo whose insides we have tested.
  bool is_known;
};

class Batch {
 public:
  // Runs each constructor up to the point where it needs a peer. Touches no store.
  Batch(std::vector<GlooSpec> specs, const GlooSettings& settings, const std::string& address);
  ~Batch();

  // What peers need in order to connect: to eager groups now, or to on-demand ones later.
  std::string addresses(bool later) { return book_->addresses(later); }

  // Lets the constructors go on, and waits for them. One backend per spec.
  std::vector<BackendPtr> connect(const std::vector<std::string_view>& peers, Remote remote);

  // Unwinds the constructors that are parked, and has those that are connecting end soon.
  void cancel();

  std::vector<std::string> stray_keys() { return book_->stray_keys(); }

 private:
  struct Results;

  // Returns how many connections the group makes in this call.
  size_t start(size_t slot, GlooSpec spec, const Listen& listen);

  const GlooSettings settings_;
  const std::shared_ptr<AddressBook> book_ = std::make_shared<AddressBook>();
  const std::shared_ptr<Results> results_;
};

}  // namespace rankgroups
