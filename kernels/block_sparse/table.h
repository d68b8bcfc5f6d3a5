// The table of a layout: a header for each output block column, longest first, and then all pairs.
#pragma once

#include "opkit/arch/uniform.h"

namespace opkit {

struct ColumnHeader {
  int32 offset;  // of its first pair, in int32 from the table's start
  int32 count, column;
};

struct BlockPair {
  int32 input, weight;
};

}  // namespace opkit
