#include "sharding/picture.h"

#include <algorithm>
#include <cmath>

#include "base/message.h"

namespace plait {
namespace {

// Beyond these, the middle is left out.
constexpr int64_t kMaxCells = 64;
constexpr int64_t kMaxGrids = 3;
constexpr int64_t kMaxListed = 8;
constexpr int64_t kGap = -1;
constexpr const char* kDots = "...";
constexpr int64_t kNoDim = -1;

// All the indices below `count`, or the first few, a gap and the last.
Shape ends(int64_t count, int64_t most) {
  if (count <= most) return iota(count);
  Shape shown = iota(std::max<int64_t>(most - 2, 1));
  shown.insert(shown.end(), {kGap, count - 1});
  return shown;
}

std::string listed(const Shape& ids) {
  if (ids.size() == 1) return concat(ids[0]);
  const Shape shown = ends(std::ssize(ids), std::ssize(ids) <= kMaxListed ? kMaxListed : 5);
  return concat("[", join(shown, ", ", [&](int64_t i) { return i == kGap ? kDots : concat(ids[i]); }), "]");
}

void check(const PictureOptions& options) {
  if (options.min_width < 1) refuse("min_width must be at least 1, but got ", options.min_width, ".");
  if (options.max_width < options.min_width)
    refuse("max_width must be at least ", options.min_width, ", but got ", options.max_width, ".");
  if (std::isnan(options.scale) || options.scale <= 0 || options.scale > 10)
    refuse("scale must be above 0 and at most 10, but got ", options.scale, ".");
  if (const int64_t per_host = options.devices_per_host.value_or(1); per_host < 1)
    refuse("devices_per_host must be at least 1, but got ", per_host, ".");
}

struct Painter {
  const TileGrid& grid;
  const Shape& shape;
  const std::string& kind;
  const PictureOptions& options;
  int64_t row_dim = kNoDim;
  int64_t column_dim = kNoDim;

  int64_t tiles_along(int64_t dim) const { return dim == kNoDim ? 1 : grid.tiles[dim]; }
  bool has_few_tiles() const { return product(grid.tiles) <= kMaxCells; }

  // `index` has the tile's place on the dimensions that are not drawn.
  PictureCell cell(Shape index, int64_t row, int64_t column) const {
    if (row == kGap || column == kGap) return {{kDots}, std::nullopt};
    if (row_dim != kNoDim) index[row_dim] = row;
    if (column_dim != kNoDim) index[column_dim] = column;
    int64_t tile = 0;
    for (size_t d = 0; d < index.size(); ++d) tile = tile * grid.tiles[d] + index[d];
    const auto first = grid.devices.begin() + tile * grid.replicas();
    Shape holders(first, first + grid.replicas());
    std::ranges::sort(holders);
    PictureCell made{{concat(kind, " ", listed(holders))}, row * tiles_along(column_dim) + column};
    if (options.devices_per_host) {
      for (int64_t& holder : holders) holder /= *options.devices_per_host;
      holders.erase(std::ranges::unique(holders).begin(), holders.end());
      made.lines.push_back("host " + listed(holders));
    }
    const Shape dims = iota(std::min(shape.size(), index.size()));
    if (std::ranges::any_of(dims, [&](int64_t d) { return shape[d] % grid.tiles[d] != 0; })) {
      const auto range_of = [&](int64_t d) {
        const Range range = tile_range(shape[d], grid.tiles[d], index[d]);
        return concat(range.start, ":", range.stop);
      };
      made.lines.push_back(concat("[", join(dims, ", ", range_of), "]"));
    }
    return made;
  }

  void add_tables(Picture& picture, const Shape& index, int64_t most_cells) const {
    const int64_t height = tiles_along(row_dim);
    const int64_t length = tiles_along(column_dim);
    double wanted = std::nearbyint(options.min_width * options.scale);
    for (const PictureCell& corner : {cell(index, 0, 0), cell(index, height - 1, length - 1)}) {
      for (const std::string& line : corner.lines) wanted = std::max<double>(wanted, line.size() + 2);
    }
    const int64_t room = std::max<int64_t>(options.max_width - 2, 1);
    const int64_t width = wanted < room ? static_cast<int64_t>(wanted) : room;
    const int64_t fitting = std::max<int64_t>((options.max_width - 1) / (width + 1), 1);
    const Shape columns = ends(length, has_few_tiles() ? length : std::max<int64_t>(fitting, 3));
    const Shape rows =
        ends(height, has_few_tiles() ? height : std::clamp<int64_t>(most_cells / std::ssize(columns), 3, 8));
    for (int64_t start = 0; start < std::ssize(columns); start += fitting) {
      PictureTable table{"", width, static_cast<int64_t>(options.scale / 2), {}};
      if (fitting < std::ssize(columns))
        table.title = "columns from " + (columns[start] == kGap ? kDots : concat(columns[start]));
      for (const int64_t row : rows) {
        std::vector<PictureCell>& cells = table.rows.emplace_back();
        for (int64_t c = start; c < std::min(start + fitting, std::ssize(columns)); ++c)
          cells.push_back(cell(index, row, columns[c]));
      }
      picture.emplace_back(std::move(table));
    }
  }
};

std::string centred(const std::string& text, int64_t width) {
  const size_t spare = std::max<int64_t>(width - std::ssize(text), 0);
  return std::string(spare / 2, ' ') + text + std::string(spare - spare / 2, ' ');
}

void draw_row(std::string& text, const std::vector<PictureCell>& row, const PictureTable& table) {
  std::vector<std::vector<std::string>> folded;
  int64_t height = 0;
  for (const PictureCell& cell : row) {
    std::vector<std::string>& lines = folded.emplace_back();
    for (const std::string& line : cell.lines) {
      for (size_t start = 0; start < line.size(); start += table.width)
        lines.push_back(line.substr(start, table.width));
    }
    height = std::max(height, std::ssize(lines) + 2 * table.margin);
  }
  for (int64_t y = 0; y < height; ++y) {
    for (const std::vector<std::string>& lines : folded) {
      const int64_t own = y - (height - std::ssize(lines)) / 2;
      text += "│" + centred(own >= 0 && own < std::ssize(lines) ? lines[own] : "", table.width);
    }
    text += "│\n";
  }
}

void draw_table(std::string& text, const PictureTable& table) {
  const std::vector<PictureCell>& top = table.rows[0];
  const std::string side = join(iota(table.width), "", [](int64_t) { return "─"; });
  const auto draw_border = [&](const char* left, const char* between, const char* right) {
    text += concat(left, join(top, between, [&](const PictureCell&) { return side.c_str(); }), right, "\n");
  };
  if (!table.title.empty()) text += centred(table.title, std::ssize(top) * (table.width + 1) + 1) + "\n";
  for (const std::vector<PictureCell>& row : table.rows) {
    &row == &top ? draw_border("┌", "┬", "┐") : draw_border("├", "┼", "┤");
    draw_row(text, row, table);
  }
  draw_border("└", "┴", "┘");
}

}  // namespace

Picture lay_out(const TileGrid& grid, const Shape& shape, const std::string& kind, const PictureOptions& options) {
  check(options);
  const size_t rank = grid.tiles.size();
  Shape outer = iota(rank);
  std::erase_if(outer, [&](int64_t d) { return grid.tiles[d] == 1; });
  Shape drawn;
  for (; !outer.empty() && drawn.size() < 2; outer.pop_back()) drawn.push_back(outer.back());
  for (const int64_t d : iota(rank)) {
    if (drawn.size() < 2 && grid.tiles[d] == 1) drawn.push_back(d);
  }
  drawn.resize(2, kNoDim);
  std::ranges::sort(drawn);
  const Painter painter{grid, shape, kind, options, drawn[0], drawn[1]};

  Picture picture;
  const Shape grids = ends(product(permuted(grid.tiles, outer)), painter.has_few_tiles() ? kMaxCells : kMaxGrids);
  for (int64_t number : grids) {
    if (number == kGap) {
      picture.emplace_back(kDots);
      continue;
    }
    Shape index(rank);
    for (auto d = outer.rbegin(); d != outer.rend(); number /= grid.tiles[*d++])
      index[*d] = number % grid.tiles[*d];
    if (rank > 2) {
      const auto fixed = [&](int64_t d) { return concat("; tile ", index[d], " of dimension ", d); };
      picture.emplace_back(
          concat("rows: dimension ", drawn[0], "; columns: dimension ", drawn[1], join(outer, "", fixed)));
    }
    painter.add_tables(picture, index, kMaxCells / std::ssize(grids));
  }
  return picture;
}

std::string to_string(const Picture& picture) {
  std::string text;
  for (const auto& part : picture) {
    if (const auto* table = std::get_if<PictureTable>(&part)) {
      draw_table(text, *table);
    } else {
      text += std::get<std::string>(part) + "\n";
    }
  }
  return text;
}

}  // namespace plait
