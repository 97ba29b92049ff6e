#include "comm/handshake/header.h"

#include <algorithm>
#include <array>
#include <cstring>

#include "layout/errors.h"

namespace anyshard {
namespace {

static_assert(std::has_unique_object_representations_v<Facts>);

// The lengths of the four lists and two texts that follow the facts.
using Lengths = std::array<uint32_t, 6>;
constexpr int64_t kFixed = sizeof(Facts) + sizeof(Lengths);

int64_t most_sizes(int64_t ranks) { return std::max<int64_t>(ranks, 32); }

template <class H, class Visit>
void for_each_list(H& header, Visit visit) {
  visit(0, header.shape);
  visit(1, header.out_shape);
  visit(2, header.sizes);
  visit(3, header.recv_sizes);
  visit(4, header.caller);
  visit(5, header.note);
}

// Whether a peer's shape is plausible: its size in bytes must fit in 64 bits, at 16 bytes an
// element.
bool is_shape(const Shape& shape) {
  int64_t bytes = 16;
  return std::ssize(shape) <= Header::kMostDims && std::ranges::all_of(shape, [&](int64_t length) {
           return length >= 0 && !__builtin_mul_overflow(bytes, length, &bytes);
         });
}

bool are_sizes(const Sizes& sizes) {
  return std::ranges::all_of(sizes, [](int64_t size) { return size >= 0; });
}

}  // namespace

const char* collective_name(Collective collective) {
  static constexpr std::array names{
      "all_gather", "all_gather_list", "all_reduce", "reduce_scatter", "all_to_all",
      "scatter",    "gather",          "broadcast",  "split",          "sum_grad",
      "compare",    "listed",          "shift",      "send",           "recv"};
  return names.at(static_cast<size_t>(collective));
}

const char* grad_name(Grad grad) {
  return std::array{"None", "sum", "local"}.at(static_cast<size_t>(grad));
}

Grad grad_named(std::string_view word) {
  for (const Grad grad : {Grad::Sum, Grad::Local}) {
    if (word == grad_name(grad)) return grad;
  }
  throw std::invalid_argument(text(R"(grad must be "sum", "local" or None, not ')", word, "'"));
}

Op op_named(std::string_view word) {
  for (const Op op : {Op::Sum, Op::Avg, Op::Max, Op::Min}) {
    if (word == op_name(op)) return op;
  }
  throw std::invalid_argument(
      text(R"(op must be "sum", "avg", "max", "min" or the same ReduceOp, not ')", word, "'"));
}

int64_t Header::capacity(int64_t ranks) {
  return kFixed + (16 * (kMostDims + most_sizes(ranks))) + kMostCaller + kMostNote;
}

bool Header::encode(int64_t ranks, std::vector<std::byte>& bytes) const {
  const std::array most{kMostDims,         kMostDims,   most_sizes(ranks),
                        most_sizes(ranks), kMostCaller, kMostNote};
  Lengths lengths{};
  size_t total = kFixed;
  bool is_whole = true;
  for_each_list(*this, [&](size_t i, const auto& list) {
    lengths[i] = std::min(std::ssize(list), most[i]);
    total += lengths[i] * sizeof(list[0]);
    is_whole = is_whole && lengths[i] == list.size();
  });
  bytes.resize(total);
  std::byte* at = bytes.data();
  const auto write = [&](const void* from, size_t length) {
    if (length > 0) std::memcpy(at, from, length);
    at += length;
  };
  write(static_cast<const Facts*>(this), sizeof(Facts));
  write(lengths.data(), sizeof(lengths));
  for_each_list(*this,
                [&](size_t i, auto& list) { write(list.data(), lengths[i] * sizeof(list[0])); });
  return is_whole;
}

bool Header::decode(std::span<const std::byte> bytes) {
  if (std::ssize(bytes) < kFixed) return false;
  const auto read = [&](void* to, size_t length) {
    if (length > 0) std::memcpy(to, bytes.data(), length);
    bytes = bytes.subspan(length);
  };
  Lengths lengths{};
  read(static_cast<Facts*>(this), sizeof(Facts));
  read(lengths.data(), sizeof(lengths));
  size_t total = 0;
  for_each_list(*this, [&](size_t i, const auto& list) { total += lengths[i] * sizeof(list[0]); });
  if (total != bytes.size()) return false;
  for_each_list(*this, [&](size_t i, auto& list) {
    list.resize(lengths[i]);
    read(list.data(), lengths[i] * sizeof(list[0]));
  });
  return is_valid();
}

bool Header::is_valid() const {
  return collective <= Collective::Recv && op <= Op::Xor && grad <= Grad::Local &&
         is_shape(shape) && is_shape(out_shape) && are_sizes(sizes) && are_sizes(recv_sizes);
}

}  // namespace anyshard
