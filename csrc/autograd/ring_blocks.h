// The blocks of keys and values that travel in ring attention, and their gradients.
#pragma once

#include "autograd/collectives.h"
#include "layout/ring.h"

namespace anyshard {

// Each is (batch, heads, positions, width).
struct KeysAndValues {
  at::Tensor key;
  at::Tensor value;

  [[nodiscard]] KeysAndValues rows(Span span) const;
  // The keys and values at these positions, packed into one vector.
  [[nodiscard]] at::Tensor packed(const Spans& positions) const;
  // The reverse of `packed`: keys and values for that many positions, as views of `vector`.
  [[nodiscard]] KeysAndValues unpacked(const at::Tensor& vector, int64_t positions) const;
  [[nodiscard]] int64_t elements_of(const Spans& positions) const;
  // Adds a packed vector of gradients to the keys and values at these positions.
  void add_packed(const at::Tensor& vector, const Spans& positions) const;
};

// The calls that pass a round's block on, and that send its gradient back to the owner.
Call passing_on(const Neighbours& neighbours, const Ring::Round& round, const KeysAndValues& own);
Call passing_back(const Neighbours& neighbours, const Ring::Round& round, const KeysAndValues& own,
                  const at::Tensor& gradient);

}  // namespace anyshard
