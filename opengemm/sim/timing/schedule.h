// PTX lists instructions in chains, and ptxas interleaves those. This does likewise, for one block.
#pragma once
#include "rates.h"

std::vector<int> schedule(const Code& code, const Block& block, const Rates& rates);
