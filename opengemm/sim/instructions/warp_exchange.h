#pragma once
#include "grid.h"

// All lanes in the member masks that the group's lanes name. These differ when a warp works as smaller teams.
Mask members_of(const Group& group, int mask);
