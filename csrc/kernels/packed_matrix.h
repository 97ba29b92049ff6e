// A quantized matrix as the kernels read it. Every checkpoint's format is converted to this one.
//
// A weight is `(value of its code - zero) * scale`, and the weights of a group, which are
// neighbours in a row, share the zero and the scale. Of two 4-bit codes, the first is the low half
// of their byte.
#pragma once

#include <c10/core/ScalarType.h>

#include <array>

namespace anyshard {

// In the order of CODES in models/_quantized/packing.py.
enum class Code : uint8_t { Int8, Float8, Int4, NormalFloat4, Float4, BnbFloat4 };

constexpr int64_t codes_per_byte(Code code) { return code >= Code::Int4 ? 2 : 1; }
// Only these may have zeros.
constexpr bool is_integer(Code code) { return code == Code::Int8 || code == Code::Int4; }

// The quick kernels take this many weights at a time, all of one group.
constexpr int64_t kPackedStep = 32;

using CodeTable = std::array<float, 16>;

constexpr CodeTable values_of(Code code) {
  switch (code) {
    case Code::NormalFloat4:
      return {-1.0F,        -0.6961928F, -0.52507305F, -0.3949175F, -0.28444138F, -0.18477343F,
              -0.09105004F, 0.0F,        0.0795803F,   0.1609302F,  0.2461123F,   0.33791524F,
              0.44070983F,  0.562617F,   0.72295684F,  1.0F};
    case Code::Float4:  // E2M1
      return {0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0F, -0.5, -1, -1.5, -2, -3, -4, -6};
    case Code::BnbFloat4:
      return {0,     1.0F / 192,  2.0F / 3,  1,  1.0F / 3,  0.5,  1.0F / 6,  0.25,
              -0.0F, -1.0F / 192, -2.0F / 3, -1, -1.0F / 3, -0.5, -1.0F / 6, -0.25};
    default:
      return {-8, -7, -6, -5, -4, -3, -2, -1, 0, 1, 2, 3, 4, 5, 6, 7};
  }
}

// All of it is contiguous. `width` and `group` are multiples of kPackedStep.
struct PackedMatrix {
  Code code;
  const uint8_t* codes;
  const void* scales;  // (rows, groups)
  c10::ScalarType scale_dtype;
  const int8_t* zeros;  // like the scales, or null
  int64_t rows;
  int64_t width;
  int64_t group;
  int64_t groups;
};

}  // namespace anyshard
