// The phrases that error messages are made of.
#pragma once

#include <string>
#include <vector>

#include "layout/shape.h"

namespace anyshard {

// "(2, 3)", as Python prints a tuple. A long list is cut short.
std::string tuple_text(Ints values);

// "rank 1", "ranks 0 and 2", "ranks 0, 1 and 3". A long list is cut short.
std::string ranks_text(Ints ranks);

// "8 on ranks 0 and 2, and 6 on rank 1", from one value a rank. Empty values are left out.
std::string by_rank_text(const std::vector<std::string>& values);

}  // namespace anyshard
