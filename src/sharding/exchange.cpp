#include "sharding/exchange.h"

#include <algorithm>

namespace plait {
namespace {

// Adds a run, as one more repeat of the last span if it continues that span's pattern.
void add_run(std::vector<Span>& spans, int64_t source, int64_t target, int64_t length) {
  if (!spans.empty() && spans.back().length == length) {
    Span& last = spans.back();
    if (last.count == 1) {
      last.source_step = source - last.source;
      last.target_step = target - last.target;
    }
    if (source == last.source + last.count * last.source_step &&
        target == last.target + last.count * last.target_step) {
      ++last.count;
      return;
    }
  }
  spans.push_back({source, target, length});
}

std::vector<Span> intersect(const std::vector<Range>& source, const std::vector<Range>& target) {
  std::vector<Span> spans;
  int64_t source_before = 0;
  int64_t target_before = 0;
  auto s = source.begin();
  auto t = target.begin();
  while (s != source.end() && t != target.end()) {
    const Range both{std::max(s->start, t->start), std::min(s->stop, t->stop)};
    if (both.size() > 0) {
      add_run(spans, source_before + both.start - s->start, target_before + both.start - t->start, both.size());
    }
    if (s->stop <= t->stop) {
      source_before += (s++)->size();
    } else {
      target_before += (t++)->size();
    }
  }
  return spans;
}

// A span, and the source tile along its dimension that holds it.
struct TileSpan {
  int64_t tile;
  Span span;
};

}  // namespace

int64_t Piece::elements() const {
  int64_t count = 1;
  for (const Span& span : spans) count *= span.length * span.count;
  return count;
}

std::vector<Piece> reshard_pieces(const Shape& shape, const Sharding& from, const Sharding& to, int64_t device) {
  if (!to.stage.has(device)) return {};
  const size_t rank = shape.size();
  std::vector<Axes> axes(rank);
  std::vector<std::vector<TileSpan>> choices(rank);
  Shape counts;
  for (size_t d = 0; d < rank; ++d) {
    axes[d] = axes_of(from.dims[d]);
    const std::vector<Range> wanted = local_ranges(to.dims[d], shape[d], device);
    for (int64_t tile = 0; tile < tile_count(axes[d]); ++tile) {
      const int64_t holder = with_tile_index(axes[d], device, tile);
      for (const Span& span : intersect(local_ranges(from.dims[d], shape[d], holder), wanted)) {
        choices[d].push_back({tile, span});
      }
    }
    counts.push_back(std::ssize(choices[d]));
  }
  if (product(counts) == 0) return {};

  const Axes reduced = without(from.partial, to.partial);
  std::vector<Piece> pieces;
  Shape index(rank);
  do {
    Piece& piece = pieces.emplace_back();
    int64_t holder = with_tile_index(from.stage.axes, device, from.stage.index);
    for (size_t d = 0; d < rank; ++d) {
      holder = with_tile_index(axes[d], holder, choices[d][index[d]].tile);
      piece.spans.push_back(choices[d][index[d]].span);
    }
    for (int64_t i = 0; i < tile_count(reduced); ++i) piece.peers.push_back(with_tile_index(reduced, holder, i));
  } while (advance_index(index, counts));
  return pieces;
}

}  // namespace plait
