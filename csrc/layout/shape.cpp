#include "layout/shape.h"

#include <algorithm>

#include "layout/errors.h"

namespace anyshard {

int64_t add(int64_t a, int64_t b) {
  int64_t result = 0;
  if (__builtin_add_overflow(a, b, &result)) {
    throw std::invalid_argument(text(a, " + ", b, " does not fit in 64 bits"));
  }
  return result;
}

int64_t multiply(int64_t a, int64_t b) {
  int64_t result = 0;
  if (__builtin_mul_overflow(a, b, &result)) {
    throw std::invalid_argument(text(a, " * ", b, " does not fit in 64 bits"));
  }
  return result;
}

int64_t sum(Ints values) {
  int64_t result = 0;
  for (const int64_t value : values) result = add(result, value);
  return result;
}

int64_t product(Ints values) {
  int64_t result = 1;
  for (const int64_t value : values) result = multiply(result, value);
  return result;
}

int64_t wrap_dim(int64_t dim, int64_t ndim) {
  if (ndim == 0) {
    throw std::out_of_range(text("Dimension specified as ", dim, " but tensor has no dimensions"));
  }
  if (dim < -ndim || dim >= ndim) {
    throw std::out_of_range(text("Dimension out of range (expected to be in range of [", -ndim,
                                 ", ", ndim - 1, "], but got ", dim, ")"));
  }
  return dim < 0 ? dim + ndim : dim;
}

Sizes chunk_sizes(int64_t length, int64_t ranks) {
  const int64_t chunk = ceil_div(length, ranks);
  Sizes sizes(ranks);
  for (int64_t& size : sizes) {
    size = std::min(chunk, length);
    length -= size;
  }
  return sizes;
}

int64_t held_length(Ints sizes, int64_t rank, int64_t ranks) {
  int64_t length = 0;
  for (int64_t i = rank; i < std::ssize(sizes); i += ranks) length = add(length, sizes[i]);
  return length;
}

}  // namespace anyshard
