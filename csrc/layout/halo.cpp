#include "layout/halo.h"

#include "layout/limits.h"
#include "layout/spans.h"

namespace anyshard {
namespace {

using enum Window::Kind;
using Stretches = std::vector<Copies::Stretch>;

int64_t divide_down(int64_t a, int64_t b) { return (a / b) - (a % b < 0 ? 1 : 0); }
int64_t divide_up(int64_t a, int64_t b) { return -divide_down(-a, b); }

// An output lies with the input in the middle of its window. This is the first whose middle is at
// `input` or beyond.
int64_t first_output_from(const Window& w, int64_t input) {
  if (w.kind == Listed) return std::ranges::lower_bound(w.centres, input) - w.centres.begin();
  if (w.kind == Transposed) {
    return (input * w.stride) - w.padding + divide_up(w.span - w.stride, 2);
  }
  // A window of even length has two middle inputs. Take the one that matches `padding`, so that the
  // output gets the input's layout.
  const int64_t middle = std::clamp(w.padding, (w.span - 1) / 2, w.span / 2);
  return divide_up(input + w.padding - middle, w.stride);
}

Runs runs_of_outputs(const Window& w, const Runs& inputs) {
  check_runs(inputs.runs_within(inputs.length()));
  std::vector<Run> runs;
  int64_t done = 0;
  for (int64_t input = 0; input < inputs.length();) {
    const auto [owner, begin, end] = inputs.around(input);
    const int64_t next =
        end < inputs.length() ? std::clamp(first_output_from(w, end), done, w.outputs) : w.outputs;
    append(runs, {owner, next - done});
    done = next;
    input = end;
  }
  append(runs, {0, w.outputs - done});  // with no input at all, they are all padding
  return {runs, 1, inputs.ranks()};
}

// The inputs that these outputs read. Some may lie in the padding.
Span read_by(const Window& w, Span outputs) {
  const int64_t last = outputs.end - 1;
  if (w.kind == Listed) return {w.begins[outputs.begin], w.ends[last]};
  if (w.kind == Transposed) {
    return {divide_up(outputs.begin + w.padding - w.span + 1, w.stride),
            divide_down(last + w.padding, w.stride) + 1};
  }
  return {(outputs.begin * w.stride) - w.padding, (last * w.stride) - w.padding + w.span};
}

// What the kernel must be given to compute these outputs: what they read, and zeros around it.
Span frame_of(const Window& w, int64_t length, Span outputs) {
  Span frame = read_by(w, outputs);
  if (w.kind == Transposed) {  // an output between two windows reads nothing, but must be there
    return {std::min(frame.begin, divide_down(outputs.begin + w.padding, w.stride)),
            std::max(frame.end, divide_up(outputs.end + w.padding - w.span, w.stride) + 1)};
  }
  if (w.kind != Clipped) return frame;
  // Some kernels want a whole window, whatever the padding.
  const int64_t end = std::min(std::max(frame.end, w.span), length);
  const int64_t begin = std::max<int64_t>(std::min(frame.begin, end - w.span), 0);
  return {begin - (begin % w.stride), end};
}

// One rank's joined tensor, along one dimension.
struct Axis {
  Spans outputs;
  Spans read;
  Spans frames;
  Sizes offsets;  // of each frame
  int64_t length = 0;

  Axis(const Window& w, int64_t inputs, const Shares& shares)
      : outputs(held_spans(w.outputs, shares)) {
    // The frames of a rank's separate runs are laid out at whole strides from each other, so that
    // one call of the kernel computes all.
    const int64_t step = w.kind == Padded || w.kind == Clipped ? w.stride : 1;
    for (const Span& each : outputs) {
      unite(read, read_by(w, each).within(0, inputs));
      unite(frames, frame_of(w, inputs, each));
    }
    for (const Span& frame : frames) {
      offsets.push_back(divide_up(length, step) * step);
      length = offsets.back() + frame.length();
    }
    // A rank with no output computes one window of zeros, so that its graph is like the others'.
    if (frames.empty()) length = w.kind == Transposed ? 1 : w.span;
  }

  // The global index that position 0 would have, if all were in the frame that has `input`.
  [[nodiscard]] int64_t origin_at(int64_t input) const {
    const auto i = std::ranges::upper_bound(frames, input, {}, &Span::begin) - frames.begin() - 1;
    return frames[i].begin - offsets[i];
  }

  [[nodiscard]] Stretches taken_from(const Spans& held) const {
    Stretches stretches;
    for_each_held(held, read, [&](Span span, int64_t position) {
      stretches.push_back({position, span.begin - origin_at(span.begin), span.length()});
    });
    return stretches;
  }

  [[nodiscard]] Stretches picks(const Window& w, int64_t inputs) const {
    Stretches stretches;
    int64_t done = 0;
    for (const Span& each : outputs) {
      const int64_t origin = origin_at(frame_of(w, inputs, each).begin);
      const int64_t first = w.kind == Transposed ? (origin * w.stride) - w.padding
                            : w.kind == Padded   ? (origin + w.padding) / w.stride
                                                 : origin / w.stride;
      stretches.push_back({each.begin - first, done, each.length()});
      done += each.length();
    }
    return stretches;
  }
};

bool reads_across(const Window& w, const Runs& inputs, const Runs& outputs) {
  for (int64_t output = 0; output < w.outputs;) {
    const auto [owner, begin, end] = outputs.around(output);
    const Span read = read_by(w, {begin, end}).within(0, inputs.length());
    if (read.length() > 0) {
      const Runs::Stretch first = inputs.around(read.begin);
      if (first.owner != owner || first.end < read.end) return true;
    }
    output = end;
  }
  return false;
}

// With a stride, the last few inputs of a piece may be read by no window. If a rank reads only its
// own piece, include those too: they add no output, and the piece can then be used without a copy.
void take_whole_piece(const Window& w, int64_t held, Stretches& own, int64_t& joined) {
  const bool is_start = own.size() == 1 && own[0].from == 0 && own[0].length == joined;
  if (w.kind == Padded && is_start && held - joined < w.stride) own[0].length = joined = held;
}

}  // namespace

Copies Copies::adjoint() const {
  Copies back{dims, to_lengths, from_lengths, own, receives, sends, !adds};
  const auto reverse = [](Boxes& boxes) {
    for (Stretches& stretches : boxes) {
      for (Stretch& stretch : stretches) std::swap(stretch.from, stretch.to);
    }
  };
  reverse(back.own);
  for (auto& [peer, boxes] : back.sends) reverse(boxes);
  for (auto& [peer, boxes] : back.receives) reverse(boxes);
  return back;
}

Halo plan_halo(Ints shape, Ints mesh, const Cuts& cuts, Ints coordinates,
               const std::vector<Window>& windows) {
  Halo halo{.cuts = cuts};
  for (size_t m = 0; m < mesh.size(); ++m) {
    for (const Window& w : windows) {
      if (!cuts[m] || cuts[m]->dim != w.dim) continue;
      halo.cuts[m]->runs = std::make_shared<Runs>(runs_of_outputs(w, *cuts[m]->runs));
      if (reads_across(w, *cuts[m]->runs, *halo.cuts[m]->runs)) halo.crossed.push_back(m);
    }
  }
  struct Place {
    std::vector<Spans> held;
    std::vector<Axis> axes;
  };
  const auto place_of = [&](Ints at) {
    Place place;
    for (const Window& w : windows) {
      place.held.push_back(held_spans(shape[w.dim], shares_of(cuts, at, w.dim)));
      place.axes.emplace_back(w, shape[w.dim], shares_of(halo.cuts, at, w.dim));
    }
    return place;
  };
  const auto between = [&](const Place& sender, const Place& receiver) {
    Copies::Boxes boxes;
    for (size_t i = 0; i < windows.size(); ++i) {
      if (boxes.emplace_back(receiver.axes[i].taken_from(sender.held[i])).empty()) {
        return Copies::Boxes();
      }
    }
    return boxes;
  };

  const Place own = place_of(coordinates);
  halo.join.own = between(own, own);
  for (int64_t rank = 0; rank < product(mesh); ++rank) {
    const Sizes at = coordinates_of(rank, mesh);
    Sizes uncrossed = at;
    for (const int64_t m : halo.crossed) uncrossed[m] = coordinates[m];
    if (std::ranges::equal(at, coordinates) || !std::ranges::equal(uncrossed, coordinates))
      continue;
    const Place peer = place_of(at);
    if (auto boxes = between(own, peer); !boxes.empty()) halo.join.sends[rank] = std::move(boxes);
    if (auto boxes = between(peer, own); !boxes.empty())
      halo.join.receives[rank] = std::move(boxes);
  }
  for (size_t i = 0; i < windows.size(); ++i) {
    const Window& w = windows[i];
    const Axis& axis = own.axes[i];
    halo.join.dims.push_back(w.dim);
    const int64_t held = halo.join.from_lengths.emplace_back(count_of(own.held[i]));
    int64_t& joined = halo.join.to_lengths.emplace_back(axis.length);
    if (!halo.join.own.empty() && halo.join.receives.empty()) {
      take_whole_piece(w, held, halo.join.own[i], joined);
    }
    halo.sources.push_back(axis.taken_from({{0, shape[w.dim]}}));
    halo.pick.to_lengths.push_back(count_of(axis.outputs));
    if (w.kind != Listed) halo.pick.own.push_back(axis.picks(w, shape[w.dim]));
  }
  halo.pick.dims = halo.join.dims;
  if (std::ranges::count(halo.pick.to_lengths, 0) > 0) halo.pick.own.clear();
  return halo;
}

}  // namespace anyshard
