#include "layout/adaptive_pool.h"

#include <algorithm>

namespace anyshard {
namespace {

void add_entry(PoolStage& stage, int64_t output, int64_t input, double weight) {
  stage.outputs.push_back(output);
  stage.inputs.push_back(input);
  stage.weights.push_back(weight);
}

}  // namespace

std::vector<PoolStage> adaptive_pool_stages(int64_t length, int64_t outputs,
                                            const Sizes& segments) {
  const bool is_narrow = segments.size() < 2 || length <= 2 * outputs;
  PoolStage first;
  std::vector<Sizes> parts_of(outputs);
  Sizes centres(outputs);
  int64_t start = 0;
  for (const int64_t segment : is_narrow ? Sizes{length} : segments) {
    const int64_t stop = start + segment;
    for (int64_t window = start * outputs / length; window < ceil_div(stop * outputs, length);
         ++window) {
      const int64_t begin = window * length / outputs;
      const int64_t end = ceil_div((window + 1) * length, outputs);
      const int64_t centre = ((2 * window) + 1) * length / (2 * outputs);
      const auto part = static_cast<int64_t>(first.centres.size());
      for (int64_t i = std::max(begin, start); i < std::min(end, stop); ++i) {
        add_entry(first, part, i, 1.0 / static_cast<double>(end - begin));
      }
      first.centres.push_back(is_narrow ? centre : std::max(begin, start));
      parts_of[window].push_back(part);
      if (start <= centre && centre < stop) centres[window] = part;
    }
    start = stop;
  }
  if (is_narrow) return {first};
  PoolStage second{{}, {}, {}, centres};
  for (int64_t window = 0; window < outputs; ++window) {
    for (const int64_t part : parts_of[window]) add_entry(second, window, part, 1);
  }
  return {first, second};
}

}  // namespace anyshard
