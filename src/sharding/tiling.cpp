#include "sharding/tiling.h"

#include <algorithm>
#include <set>

#include "base/message.h"

namespace plait {
namespace {

bool is_even(const Factor& factor) { return factor.size % tile_count(factor.axes) == 0; }

Range local_range(const Factor& factor, int64_t device) {
  return tile_range(factor.size, tile_count(factor.axes), tile_index(factor.axes, device));
}

// Cuts a factor into one of size `major` and the rest.
std::pair<Factor, Factor> split_factor(const Factor& factor, int64_t major) {
  const int64_t tiles = tile_count(factor.axes);
  const int64_t minor = factor.size / major;
  if (tiles <= major) return {{major, factor.axes}, {minor, {}}};
  const int64_t shared = std::gcd(major, tiles);
  const auto axes = split_axes(factor.axes, shared);
  if (!axes) return {{major, {}}, {minor, {}}};
  const bool exact = shared == major && is_even(factor);
  return {{major, axes->first}, {minor, exact ? axes->second : Axes{}}};
}

// Two tilings of one dimension over the same factors.
struct AlignedFactor {
  int64_t size;
  Axes first;
  Axes second;

  bool first_leads_second() const {
    return first.size() <= second.size() && std::equal(first.begin(), first.end(), second.begin());
  }
};

std::optional<std::vector<AlignedFactor>> align(const Tiling& first, const Tiling& second, int64_t size) {
  std::set<int64_t> ends;
  for (const Tiling* tiling : {&first, &second}) {
    int64_t end = 1;
    for (const Factor& factor : *tiling) ends.insert(end *= factor.size);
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
  std::vector<AlignedFactor> aligned;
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
  for (const Factor& given : tiling) {
    Factor factor{given.size, joined(given.axes)};
    if (factor.size == 1 && factor.axes.empty()) continue;
    if (!result.empty()) {
      Factor& last = result.back();
      const bool last_is_used_up = last.size == tile_count(last.axes);
      if (factor.axes.empty() ? is_even(last) : last_is_used_up && is_even(factor)) {
        last = {last.size * factor.size, joined(last.axes + factor.axes)};
        continue;
      }
    }
    result.push_back(std::move(factor));
  }
  if (result.size() == 1 && result[0].axes.empty()) result.clear();
  return result;
}

Axes axes_of(const Tiling& tiling) {
  Axes axes;
  for (const Factor& factor : tiling) axes.insert(axes.end(), factor.axes.begin(), factor.axes.end());
  return axes;
}

Range tile_range(int64_t size, int64_t tiles, int64_t index) {
  const int64_t tile = ceil_div(size, tiles);
  return {std::min(size, index * tile), std::min(size, (index + 1) * tile)};
}

int64_t local_size(const Tiling& tiling, int64_t size, int64_t device) {
  if (tiling.empty()) return size;
  int64_t local = 1;
  for (const Factor& factor : tiling) local *= local_range(factor, device).size();
  return local;
}

std::vector<Range> local_ranges(const Tiling& tiling, int64_t size, int64_t device) {
  if (local_size(tiling, size, device) == 0) return {};
  if (tiling.empty()) return {{0, size}};
  std::vector<Range> ranges{{0, 1}};
  for (const Factor& factor : tiling) {
    const Range tile = local_range(factor, device);
    std::vector<Range> finer;
    for (const Range& range : ranges) {
      if (tile.size() == factor.size) {
        finer.push_back({range.start * factor.size, range.stop * factor.size});
        continue;
      }
      for (int64_t i = range.start; i < range.stop; ++i) {
        finer.push_back({i * factor.size + tile.start, i * factor.size + tile.stop});
      }
    }
    ranges = std::move(finer);
  }
  return ranges;
}

Tiling merge_dims(const std::vector<Tiling>& parts, const Shape& sizes) {
  Tiling factors;
  for (size_t i = 0; i < parts.size(); ++i) {
    if (parts[i].empty()) factors.push_back({sizes[i], {}});
    factors.insert(factors.end(), parts[i].begin(), parts[i].end());
  }
  return canonical(factors);
}

std::vector<Tiling> split_dim(const Tiling& tiling, const Shape& sizes) {
  std::vector<Tiling> parts(sizes.size());
  if (tiling.empty() || sizes.empty() || product(sizes) == 0) return parts;
  Tiling rest(tiling.rbegin(), tiling.rend());
  for (size_t i = 0; i < sizes.size(); ++i) {
    int64_t missing = sizes[i];
    // A split factor of size 1 goes to a part of size 1 if that comes next, and else joins a larger part.
    const auto takes_unit = [&] {
      return !rest.empty() && rest.back().size == 1 && (i + 1 == sizes.size() || parts[i].empty());
    };
    while (missing > 1 || takes_unit()) {
      const int64_t shared = std::gcd(missing, rest.back().size);
      if (shared == rest.back().size) {
        parts[i].push_back(rest.back());
        rest.pop_back();
      } else {
        auto [major, minor] = split_factor(rest.back(), shared);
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
  Tiling factors;
  for (const Factor& factor : tiling) {
    const Axes pieces = cut_at(factor.axes, axes);
    const auto stays = [&](const Axis& piece) { return independent(Axes{piece}, axes); };
    if (is_even(factor) && factor.size > 0) {
      for (const Axis& piece : pieces) factors.push_back({piece.size, stays(piece) ? Axes{piece} : Axes{}});
      factors.push_back({factor.size / tile_count(pieces), {}});
    } else {
      factors.push_back({factor.size, Axes(pieces.begin(), std::ranges::find_if_not(pieces, stays))});
    }
  }
  return canonical(factors);
}

Tiling extended(const Tiling& base, const Tiling& wanted, int64_t size) {
  if (base.empty()) return wanted;
  if (wanted.empty() || wanted == base) return base;
  const auto aligned = align(base, wanted, size);
  if (!aligned) return base;
  Tiling factors;
  for (const AlignedFactor& factor : *aligned) {
    factors.push_back({factor.size, factor.first_leads_second() ? factor.second : factor.first});
  }
  return independent(axes_of(factors)) ? canonical(factors) : base;
}

bool refines(const Tiling& fine, const Tiling& coarse, int64_t size) {
  if (coarse.empty() || fine == coarse || size == 0) return true;
  const auto aligned = align(coarse, fine, size);
  return aligned && std::ranges::all_of(*aligned, [](const AlignedFactor& factor) {
           const int64_t few = tile_count(factor.first);
           const int64_t many = tile_count(factor.second);
           const bool nested = few == 1 || ceil_div(factor.size, few) == ceil_div(factor.size, many) * many / few;
           return factor.first_leads_second() && nested;
         });
}

std::string to_string(const Tiling& tiling) {
  if (tiling.empty()) return "_";
  return join(tiling, "*", [](const Factor& factor) {
    return concat(factor.size, factor.axes.empty() ? "" : concat("{", to_string(factor.axes), "}"));
  });
}

}  // namespace plait
