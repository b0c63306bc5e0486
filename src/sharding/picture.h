// What a picture of a sharding shows, and where. Rows and columns are the last two dimensions that are split; any
// others get one grid for each of their tiles. Of very many tiles, the middle ones are left out.
#pragma once

#include <optional>
#include <string>
#include <variant>
#include <vector>

#include "sharding/hlo.h"

namespace plait {

struct PictureOptions {
  // Enlarges the tiles.
  double scale = 1;
  // The least width of a tile and the greatest of the picture, in characters. A wider grid continues below.
  int64_t min_width = 9;
  int64_t max_width = 80;
  // Makes each tile name its hosts too.
  std::optional<int64_t> devices_per_host{};
};

struct PictureCell {
  std::vector<std::string> lines;
  // Its place in its grid, in row-major order. None for a gap.
  std::optional<int64_t> tile;
};

struct PictureTable {
  // Empty unless the grid is cut into several tables.
  std::string title;
  // That of each cell, and the blank lines above and below its text.
  int64_t width = 0;
  int64_t margin = 0;
  std::vector<std::vector<PictureCell>> rows;
};

// Lines of text and tables, from top to bottom.
using Picture = std::vector<std::variant<std::string, PictureTable>>;

// `grid` must name its devices, which are of a `kind` such as "CPU". `shape` is the tensor's, or empty.
Picture lay_out(const TileGrid& grid, const Shape& shape, const std::string& kind, const PictureOptions& options);
// Drawn with box characters, in UTF-8.
std::string to_string(const Picture& picture);

}  // namespace plait
