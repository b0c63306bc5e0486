#include "sharding/tiling.h"

#include <algorithm>
#include <set>

#include "base/message.h"

namespace plait {
namespace {

bool is_even(const SubDim& sub_dim) { return sub_dim.size % tile_count(sub_dim.axes) == 0; }

Range local_range(const SubDim& sub_dim, int64_t device) {
  return tile_range(sub_dim.size, tile_count(sub_dim.axes), tile_index(sub_dim.axes, device));
}

// Cuts a sub-dimension into one of size `major` and the rest.
std::pair<SubDim, SubDim> split_sub_dim(const SubDim& sub_dim, int64_t major) {
  const int64_t tiles = tile_count(sub_dim.axes);
  const int64_t minor = sub_dim.size / major;
  if (tiles <= major) return {{major, sub_dim.axes}, {minor, {}}};
  const int64_t shared = std::gcd(major, tiles);
  const auto axes = split_axes(sub_dim.axes, shared);
  if (!axes) return {{major, {}}, {minor, {}}};
  const bool exact = shared == major && is_even(sub_dim);
  return {{major, axes->first}, {minor, exact ? axes->second : Axes{}}};
}

// Two tilings of one dimension over the same sub-dimensions.
struct AlignedSubDim {
  int64_t size;
  Axes first;
  Axes second;

  bool first_leads_second() const {
    return first.size() <= second.size() && std::equal(first.begin(), first.end(), second.begin());
  }
};

std::optional<std::vector<AlignedSubDim>> align(const Tiling& first, const Tiling& second, int64_t size) {
  std::set<int64_t> ends;
  for (const Tiling* tiling : {&first, &second}) {
    int64_t end = 1;
    for (const SubDim& sub_dim : *tiling) ends.insert(end *= sub_dim.size);
  }
  if (size == 0) return std::nullopt;
  Shape sizes;
  int64_t previous = 1;
  for (const int64_t end : ends) {
    if (end % previous != 0) return std::nullopt;
    sizes.push_back(end / previous);
    previous = end;
  }
  const auto a = split_dim(first, sizes);
  const auto b = split_dim(second, sizes);
  if (merge_dims(a, sizes) != first || merge_dims(b, sizes) != second) return std::nullopt;
  std::vector<AlignedSubDim> aligned;
  for (size_t i = 0; i < sizes.size(); ++i) {
    if (a[i].size() > 1 || b[i].size() > 1) return std::nullopt;
    const Axes x = axes_of(a[i]);
    const Axes y = axes_of(b[i]);
    aligned.push_back({sizes[i], cut_at(x, y), cut_at(y, x)});
  }
  return aligned;
}

}  // namespace

Tiling canonical(const Tiling& tiling) {
  Tiling result;
  for (const SubDim& given : tiling) {
    SubDim sub_dim{given.size, joined(given.axes)};
    if (sub_dim.size == 1 && sub_dim.axes.empty()) continue;
    if (!result.empty()) {
      SubDim& last = result.back();
      const bool last_is_used_up = last.size == tile_count(last.axes);
      if (sub_dim.axes.empty() ? is_even(last) : last_is_used_up && is_even(sub_dim)) {
        last = {last.size * sub_dim.size, joined(last.axes + sub_dim.axes)};
        continue;
      }
    }
    result.push_back(std::move(sub_dim));
  }
  if (result.size() == 1 && result[0].axes.empty()) result.clear();
  return result;
}

Axes axes_of(const Tiling& tiling) {
  Axes axes;
  for (const SubDim& sub_dim : tiling) axes.insert(axes.end(), sub_dim.axes.begin(), sub_dim.axes.end());
  return axes;
}

Range tile_range(int64_t size, int64_t tiles, int64_t index) {
  const int64_t tile = ceil_div(size, tiles);
  return {std::min(size, index * tile), std::min(size, (index + 1) * tile)};
}

int64_t local_size(const Tiling& tiling, int64_t size, int64_t device) {
  if (tiling.empty()) return size;
  int64_t local = 1;
  for (const SubDim& sub_dim : tiling) local *= local_range(sub_dim, device).size();
  return local;
}

std::vector<Range> local_ranges(const Tiling& tiling, int64_t size, int64_t device) {
  if (local_size(tiling, size, device) == 0) return {};
  if (tiling.empty()) return {{0, size}};
  std::vector<Range> ranges{{0, 1}};
  for (const SubDim& sub_dim : tiling) {
    const Range tile = local_range(sub_dim, device);
    std::vector<Range> finer;
    for (const Range& range : ranges) {
      if (tile.size() == sub_dim.size) {
        finer.push_back({range.start * sub_dim.size, range.stop * sub_dim.size});
        continue;
      }
      for (int64_t i = range.start; i < range.stop; ++i) {
        finer.push_back({i * sub_dim.size + tile.start, i * sub_dim.size + tile.stop});
      }
    }
    ranges = std::move(finer);
  }
  return ranges;
}

std::optional<Range> span_within(const Tiling& fine, const Tiling& coarse, int64_t size, int64_t device) {
  const std::vector<Range> outer = local_ranges(coarse, size, device);
  auto around = outer.begin();
  int64_t before = 0;
  std::optional<Range> span;
  for (const Range& range : local_ranges(fine, size, device)) {
    for (; around != outer.end() && around->stop < range.stop; ++around) before += around->size();
    if (around == outer.end() || around->start > range.start) return std::nullopt;
    const int64_t start = before + range.start - around->start;
    if (span && span->stop != start) return std::nullopt;
    span = {span ? span->start : start, start + range.size()};
  }
  return span;
}

Tiling merge_dims(const std::vector<Tiling>& parts, const Shape& sizes) {
  Tiling sub_dims;
  for (size_t i = 0; i < parts.size(); ++i) {
    if (parts[i].empty()) sub_dims.push_back({sizes[i], {}});
    sub_dims.insert(sub_dims.end(), parts[i].begin(), parts[i].end());
  }
  return canonical(sub_dims);
}

std::vector<Tiling> split_dim(const Tiling& tiling, const Shape& sizes) {
  std::vector<Tiling> parts(sizes.size());
  if (tiling.empty() || sizes.empty() || product(sizes) == 0) return parts;
  Tiling rest(tiling.rbegin(), tiling.rend());
  for (size_t i = 0; i < sizes.size(); ++i) {
    int64_t missing = sizes[i];
    // A split sub-dimension of size 1 goes to a part of size 1 if that comes next, and else joins a larger part.
    const auto takes_unit = [&] {
      return !rest.empty() && rest.back().size == 1 && (i + 1 == sizes.size() || parts[i].empty());
    };
    while (missing > 1 || takes_unit()) {
      const int64_t shared = std::gcd(missing, rest.back().size);
      if (shared == rest.back().size) {
        parts[i].push_back(rest.back());
        rest.pop_back();
      } else {
        auto [major, minor] = split_sub_dim(rest.back(), shared);
        parts[i].push_back(major);
        rest.back() = minor;
        if (shared != missing) {  // the boundaries cross, so nothing after this stays split
          parts[i].push_back({missing / shared, {}});
          parts[i] = canonical(parts[i]);
          return parts;
        }
      }
      missing /= shared;
    }
    parts[i] = canonical(parts[i]);
  }
  return parts;
}

Tiling without(const Tiling& tiling, const Axes& axes) {
  if (independent(axes_of(tiling), axes)) return tiling;
  Tiling sub_dims;
  for (const SubDim& sub_dim : tiling) {
    const Axes pieces = cut_at(sub_dim.axes, axes);
    const auto stays = [&](const Axis& piece) { return independent(Axes{piece}, axes); };
    if (is_even(sub_dim) && sub_dim.size > 0) {
      for (const Axis& piece : pieces) sub_dims.push_back({piece.size, stays(piece) ? Axes{piece} : Axes{}});
      sub_dims.push_back({sub_dim.size / tile_count(pieces), {}});
    } else {
      sub_dims.push_back({sub_dim.size, Axes(pieces.begin(), std::ranges::find_if_not(pieces, stays))});
    }
  }
  return canonical(sub_dims);
}

Tiling extended(const Tiling& base, const Tiling& wanted, int64_t size) {
  if (base.empty()) return wanted;
  if (wanted.empty() || wanted == base) return base;
  const auto aligned = align(base, wanted, size);
  if (!aligned) return base;
  Tiling sub_dims;
  for (const AlignedSubDim& sub_dim : *aligned) {
    sub_dims.push_back({sub_dim.size, sub_dim.first_leads_second() ? sub_dim.second : sub_dim.first});
  }
  return independent(axes_of(sub_dims)) ? canonical(sub_dims) : base;
}

bool refines(const Tiling& fine, const Tiling& coarse, int64_t size) {
  if (coarse.empty() || fine == coarse || size == 0) return true;
  const auto aligned = align(coarse, fine, size);
  return aligned && std::ranges::all_of(*aligned, [](const AlignedSubDim& sub_dim) {
           const int64_t few = tile_count(sub_dim.first);
           const int64_t many = tile_count(sub_dim.second);
           const bool nested = few == 1 || ceil_div(sub_dim.size, few) == ceil_div(sub_dim.size, many) * many / few;
           return sub_dim.first_leads_second() && nested;
         });
}

std::string to_string(const Tiling& tiling) {
  if (tiling.empty()) return "_";
  return join(tiling, "*", [](const SubDim& sub_dim) {
    return concat(sub_dim.size, sub_dim.axes.empty() ? "" : concat("{", to_string(sub_dim.axes), "}"));
  });
}

}  // namespace plait
