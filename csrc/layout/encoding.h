// A plan as a list of integers, which is how an operator takes it. A graph then holds its plans by
// value, so that equal plans give equal graphs.
#pragma once

#include <stdexcept>
#include <utility>

#include "layout/halo.h"
#include "layout/ring.h"

namespace anyshard {

// Calls `codec` on each field of a plan, or of a part of one.
template <class Codec, class T>
void for_each_field(Codec& codec, T& x) {
  const auto each = [&](auto&... fields) { (codec(fields), ...); };
  using Kind = std::remove_const_t<T>;
  if constexpr (std::is_same_v<Kind, Plan>) {
    each(x.from_shape, x.to_shape, x.rank, x.terms, x.sends, x.receives, x.reductions);
  } else if constexpr (std::is_same_v<Kind, Plan::Reduction>) {
    each(x.ranks, x.op);
  } else if constexpr (std::is_same_v<Kind, Transfer>) {
    each(x.peer, x.term, x.dims, x.size);
  } else if constexpr (std::is_same_v<Kind, Overlap>) {
    each(x.start.from, x.start.to, x.length, x.loops);
  } else if constexpr (std::is_same_v<Kind, Overlap::Loop>) {
    each(x.count, x.stride.from, x.stride.to);
  } else if constexpr (std::is_same_v<Kind, Copies>) {
    each(x.dims, x.from_lengths, x.to_lengths, x.own, x.sends, x.receives, x.adds);
  } else if constexpr (std::is_same_v<Kind, Copies::Stretch>) {
    each(x.from, x.to, x.length);
  } else if constexpr (std::is_same_v<Kind, Ring>) {
    each(x.visibility.ends, x.visibility.causal, x.visibility.window, x.queries, x.keys, x.rounds);
  } else if constexpr (std::is_same_v<Kind, Ring::Round>) {
    each(x.to, x.from, x.sent, x.received);
  } else {
    static_assert(std::is_same_v<Kind, Span>);
    each(x.begin, x.end);
  }
}

struct PlanWriter {
  Sizes code;

  template <class T>
  void operator()(const T& x) {
    if constexpr (std::is_scalar_v<T>) {
      code.push_back(static_cast<int64_t>(x));
    } else if constexpr (requires { x.second; }) {
      (*this)(x.first);
      (*this)(x.second);
    } else if constexpr (std::ranges::range<T>) {
      code.push_back(std::ssize(x));
      for (const auto& item : x) (*this)(item);
    } else {
      for_each_field(*this, x);
    }
  }
};

struct PlanReader {
  Ints rest;

  int64_t next() {
    if (rest.empty()) throw std::invalid_argument("an operator got a plan that is cut short");
    return std::exchange(rest, rest.subspan(1))[0];
  }

  template <class T>
  void operator()(T& x) {
    if constexpr (std::is_scalar_v<T>) {
      x = static_cast<T>(next());
    } else if constexpr (requires { typename T::mapped_type; }) {
      for (int64_t count = next(); count > 0; --count) (*this)(x[next()]);
    } else if constexpr (std::ranges::range<T>) {
      for (int64_t count = next(); count > 0; --count) (*this)(x.emplace_back());
    } else {
      for_each_field(*this, x);
    }
  }
};

template <class T>
Sizes encoded_plan(const T& plan) {
  PlanWriter writer;
  writer(plan);
  return writer.code;
}

template <class T>
std::shared_ptr<const T> decoded_plan(const Sizes& code) {
  auto plan = std::make_shared<T>();
  PlanReader{code}(*plan);
  return plan;
}

}  // namespace anyshard
