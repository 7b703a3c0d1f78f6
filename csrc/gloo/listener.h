// A gloo listener, as its peers see it.
#pragma once

#include <sys/socket.h>

#include "torch_compat.h"

namespace rankgroups {

// The socket address in the value that gloo publishes.
sockaddr_storage listener_in(const Bytes& published);

// What each peer of an eager group is to say when it dials.
std::vector<ssize_t> sequence_numbers_in(const Bytes& published);

// Marks this process's listener in `own` as ours, and returns the value fit to publish: gloo puts
// whatever lay on its stack into the padding of an address.
Bytes claim(Bytes own);

// A listener's port may have passed to another group by the time that a late peer dials it. So it
// publishes a random nonce, which a dialler adds to its rank.
Bytes with_nonce(Bytes own);
ssize_t nonce_in(const Bytes& published);

// `own`, with the highest IP address that there is. Of two peers gloo lets the higher one dial, so
// it will only ever wait for a peer that has this value.
Bytes never_dialled(Bytes own);

// Whether the other end has closed this connection, or it could not be made.
bool has_hung_up(int socket);

// An idle connection to a listener, which ends when the listener's process or group does.
class Probe {
 public:
  explicit Probe(const sockaddr_storage& listener);
  Probe(const Probe&) = delete;
  ~Probe();

  // Does not block. A host that cannot be reached proves nothing.
  bool finds_it_gone();

 private:
  const int socket_;
  bool is_refused_ = false, is_unreachable_ = false;
};

}  // namespace rankgroups
