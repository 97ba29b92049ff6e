#include "autograd/ring_blocks.h"

#include <ATen/ATen.h>

namespace anyshard {

KeysAndValues KeysAndValues::rows(Span span) const {
  return {key.slice(2, span.begin, span.end), value.slice(2, span.begin, span.end)};
}

int64_t KeysAndValues::elements_of(const Spans& positions) const {
  return key.size(0) * key.size(1) * count_of(positions) * (key.size(3) + value.size(3));
}

at::Tensor KeysAndValues::packed(const Spans& positions) const {
  const auto joined = [&](const at::Tensor& x) {
    Tensors parts{x.narrow(2, 0, 0)};
    for (const Span& span : positions) parts.push_back(x.slice(2, span.begin, span.end));
    return at::cat(parts, 2).flatten().unsqueeze(
        0);  // cat would leave an empty vector out of the graph
  };
  return at::cat({joined(key), joined(value)}, 1).squeeze(0);
}

KeysAndValues KeysAndValues::unpacked(const at::Tensor& vector, int64_t positions) const {
  const int64_t keys = key.size(0) * key.size(1) * positions * key.size(3);
  const auto like = [&](const at::Tensor& x, const at::Tensor& part) {
    return part.view({x.size(0), x.size(1), positions, x.size(3)});
  };
  return {like(key, vector.slice(0, 0, keys)), like(value, vector.slice(0, keys))};
}

void KeysAndValues::add_packed(const at::Tensor& vector, const Spans& positions) const {
  const KeysAndValues block = unpacked(vector, count_of(positions));
  int64_t done = 0;
  for (const Span& span : positions) {
    const KeysAndValues to = rows(span);
    const KeysAndValues from = block.rows({done, done + span.length()});
    to.key.add_(from.key);
    to.value.add_(from.value);
    done += span.length();
  }
}

Call passing_on(const Neighbours& neighbours, const Ring::Round& round, const KeysAndValues& own) {
  return exchange_with(neighbours, own.packed(round.sent),
                       {{round.to, own.elements_of(round.sent)}},
                       {{round.from, own.elements_of(round.received)}});
}

Call passing_back(const Neighbours& neighbours, const Ring::Round& round, const KeysAndValues& own,
                  const at::Tensor& gradient) {
  return exchange_with(neighbours, gradient, {{round.from, own.elements_of(round.received)}},
                       {{round.to, own.elements_of(round.sent)}});
}

}  // namespace anyshard
