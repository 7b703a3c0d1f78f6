// The work of an operation that was begun before its peers had connected. While they have not, a
// wait for it yields to Ctrl-C.
#pragma once

#include "gloo/on_demand/links.h"

namespace rankgroups {

// Stands in front of a send's or a receive's work, whose operation `links` has deferred.
WorkPtr first_exchange(std::shared_ptr<Links> links, Links::Key key, WorkPtr work, Millis timeout);

// Stands in front of a collective's work.
WorkPtr first_collective(std::shared_ptr<Links> links, std::vector<Links::Key> keys, WorkPtr work);

}  // namespace rankgroups
