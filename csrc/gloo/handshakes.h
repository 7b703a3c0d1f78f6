// Ends the handshakes of an eager group whose call has failed. gloo has no call for that.
//
// `own` is the value that the group has published for one interface.
#pragma once

#include "gloo/transport.h"

namespace rankgroups {

// Dials the group's listener in the name of each peer and hangs up, so that its constructor stops
// waiting for them.
void answer_for_peers(const Bytes& own);

// Closes the connections that have come for the group and were not taken, and any that will yet.
// A listener that other groups share would keep them for good.
void turn_peers_away(tcp::Device& device, const Bytes& own);

}  // namespace rankgroups
