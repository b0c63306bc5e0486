#include "compiler/lower/fusion/group.h"

#include <algorithm>
#include <ranges>

#include "ir/ops.h"

namespace plait {
namespace {

using Role = Fusible::Role;

// These bound a kernel's registers and its time to compile. Each move of columns may double a GPU's code.
constexpr size_t kMaxMembers = 64;
constexpr int kMaxMoves = 12;

// Those that split rows of size 1, and so leave some devices with none. A tensor that broadcasts need not have
// them.
Axes emptying_axes(const Value& value) {
  Axes axes;
  for (int64_t d = 0; d + 1 < value.type.rank(); ++d) {
    for (const SubDim& part : value.sharding.dims[d]) {
      if (part.size == 1) axes.insert(axes.end(), part.axes.begin(), part.axes.end());
    }
  }
  return axes;
}

}  // namespace

FusionGroup::FusionGroup(const Dataflow& flow, const Platform& platform, const std::vector<bool>& launched,
                         int seed)
    : flow_(flow),
      platform_(platform),
      launched_(launched),
      seed_(seed),
      space_(domain_of(seed)),
      limits_{width_of(domain_of(seed))} {}

const Value& FusionGroup::domain_of(int n) const {
  const Op op(flow_.program, flow_.node(n));
  return op.value({flow_.about(n).domain, {}});
}

RowMap FusionGroup::map_of(int n, int slot, const RowMap& domain) const {
  if (std::ranges::count(flow_.about(n).per_row, slot) > 0) return domain;
  const Shape& shape = Op(flow_.program, flow_.node(n)).value({slot, {}}).type.shape;
  const bool is_sum = slot >= std::ssize(flow_.node(n).operands) && flow_.has_role(n, Role::sums_rows);
  if (shape.empty() || is_sum) return {};
  RowMap rows(domain.end() - (std::ssize(shape) - 1), domain.end());
  for (size_t d = 0; d < rows.size(); ++d) {
    if (shape[d] == 1) rows[d].clear();
  }
  return rows;
}

std::optional<FusionGroup::Place> FusionGroup::across_view(int view, const RowMap& rows, bool forward) {
  const Node& node = flow_.node(view);
  const ValueId from = forward ? node.operands[0] : node.results[0];
  Place place{forward ? node.results[0] : node.operands[0], rows};
  if (!flow_.has_role(view, Role::view) || std::ssize(rows) + 1 != flow_.program.type(from).rank() ||
      !space_.is_full(rows))
    return std::nullopt;
  if (node.is(ops::kPermute)) {
    const Shape dims = Op(flow_.program, node).integers("dims");
    for (size_t d = 0; d < rows.size(); ++d) place.rows[forward ? d : dims[d]] = rows[forward ? dims[d] : d];
  } else if (node.is(ops::kReshape)) {
    std::optional<RowMap> reshaped = space_.reshaped(rows, flow_.program.type(place.value).shape);
    if (!reshaped) return std::nullopt;
    place.rows = std::move(*reshaped);
  }
  return place;
}

FusionGroup::Place FusionGroup::through_row_views(Place place) {
  while (true) {
    const int n = flow_.producers[place.value];
    if (n < 0 || (!flow_.node(n).is(ops::kReshape) && !flow_.node(n).is(ops::kPermute))) return place;
    std::optional<Place> before = across_view(n, place.rows, false);
    if (!before) return place;
    place = std::move(*before);
  }
}

bool FusionGroup::is_constant(ValueId id) const {
  return flow_.has_role(flow_.producers[flow_.root_of(id)], Role::constant);
}

bool FusionGroup::is_launched(ValueId id) const {
  const int n = flow_.producers[flow_.root_of(id)];
  return n < 0 || launched_[n];
}

bool FusionGroup::is_stored(ValueId id) const {
  return std::ranges::any_of(flow_.readers_of(id), [&](int reader) { return !members_.contains(reader); });
}

bool FusionGroup::admit(int n) {
  const Node& node = flow_.node(n);
  const Fusible& about = flow_.about(n);
  const Value& domain = domain_of(n);
  const bool walks_operand = about.domain < std::ssize(node.operands);
  const bool sums_columns = about.role == Role::sums_rows &&
                            width_of(flow_.program.values[node.results[0]]).size > 1 && about.per_row.empty();
  Limits next = limits_;
  next.widest = std::max(next.widest, width_of(domain).size);
  if (about.role == Role::view)
    next.widest = std::max(next.widest, width_of(flow_.program.values[node.operands[0]]).size);
  next.reduces_rows |= about.role == Role::rows && walks_operand;
  next.sums_columns |= sums_columns;
  next.moves += about.role == Role::view || (about.role == Role::rows && !walks_operand) ? 1 : 0;
  next.by_rows |= next.reduces_rows || next.sums_columns || next.moves > 0 || !about.per_row.empty() ||
                  width_of(domain) != next.width;
  // A number's ops stay apart from a tensor's, or each parameter's update would have a body of its own.
  const bool fits = members_.size() < kMaxMembers && next.moves <= kMaxMoves &&
                    (!next.by_rows || next.widest <= platform_.max_row_width) &&
                    (!next.reduces_rows || !next.sums_columns || next.widest <= platform_.max_resident_width) &&
                    (domain.type.rank() == 0) == (domain_of(seed_).type.rank() == 0) &&
                    emptying_axes(domain) == emptying_axes(domain_of(seed_)) &&
                    stage_of(flow_.program, node) == stage_of(flow_.program, flow_.node(seed_));
  if (fits || n == seed_) limits_ = std::move(next);
  return fits || n == seed_;
}

ValueId FusionGroup::take(int n, const RowMap& rows) {
  const Node& node = flow_.node(n);
  if (!admit(n)) return node.results[0];
  members_.emplace(n, rows);
  const auto operands = static_cast<int>(node.operands.size());
  for (int i = 0; i < operands; ++i) {
    const ValueId obstacle = flow_.reads(n, i) ? need({node.operands[i], map_of(n, i, rows)}) : -1;
    if (obstacle >= 0) return obstacle;
  }
  for (int r = 0; r < std::ssize(node.results) && !flow_.has_role(n, Role::sums_rows); ++r)
    held_.push_back({node.results[r], map_of(n, operands + r, rows)});
  return -1;
}

ValueId FusionGroup::need(const Place& given) {
  if (is_constant(given.value)) return -1;
  const Place place = through_row_views(given);
  if (is_launched(place.value)) {
    if (space_.is_full(place.rows) && flow_.program.type(place.value).rank() > 0) held_.push_back(place);
    return -1;
  }
  const int n = flow_.producers[place.value];
  if (flow_.node(n).is(ops::kSlice) || flow_.node(n).is(ops::kExpand)) {
    const std::optional<Place> before = across_view(n, place.rows, false);
    return before && admit(n) ? need(*before) : place.value;
  }
  if (!flow_.computes(n) || flow_.has_role(n, Role::sums_rows) || !space_.is_full(place.rows) ||
      std::ssize(place.rows) != std::max<int64_t>(domain_of(n).type.rank() - 1, 0))
    return place.value;
  const auto member = members_.find(n);
  if (member == members_.end()) return take(n, place.rows);
  return space_.same(member->second, place.rows) ? -1 : place.value;
}

ValueId FusionGroup::grow_backward() { return take(seed_, space_.first_map()); }

void FusionGroup::offer_readers(const Place& place, const std::function<bool(int)>& may_take,
                                std::vector<int>& taken) {
  for (const int user : flow_.users[place.value]) {
    if (flow_.has_role(user, Role::view)) {
      if (const std::optional<Place> after = across_view(user, place.rows, true))
        offer_readers(*after, may_take, taken);
    }
    if (!flow_.computes(user) || launched_[user] || members_.contains(user)) continue;
    const Shape& shape = domain_of(user).type.shape;
    const size_t rank = std::max<size_t>(shape.size(), 1) - 1;
    const int slot = static_cast<int>(std::ranges::find(flow_.node(user).operands, place.value) -
                                      flow_.node(user).operands.begin());
    if (rank < place.rows.size() || product(shape) != space_.row_count() * width_of(domain_of(user)).size ||
        !may_take(user))
      continue;
    RowMap rows(rank - place.rows.size());
    rows.insert(rows.end(), place.rows.begin(), place.rows.end());
    // A small operand, such as a bias, is no reason to share a pass.
    const bool is_small =
        is_launched(place.value) && product(flow_.program.type(place.value).shape) < product(shape);
    if (is_small || map_of(user, slot, rows) != place.rows) continue;

    const auto before = std::tuple{members_, held_.size(), limits_};
    const bool joins =
        take(user, rows) < 0 &&
        std::ranges::all_of(
            members_ | std::views::keys, [&](int n) { return std::get<0>(before).contains(n) || may_take(n); });
    if (!joins) {
      held_.resize(std::get<1>(before));
      std::tie(members_, std::ignore, limits_) = before;
    }
    for (const int n : members_ | std::views::keys) {
      if (!std::get<0>(before).contains(n)) taken.push_back(n);
    }
  }
}

// Whether the node is better here than in the later group that reads its result.
bool FusionGroup::saves_traffic(int n) const {
  const Node& node = flow_.node(n);
  if (node.results.size() > 1 || flow_.has_role(n, Role::sums_rows)) return true;
  const auto is_later_group = [&](int reader) { return flow_.computes(reader) && !members_.contains(reader); };
  if (!std::ranges::all_of(flow_.readers_of(node.results[0]), is_later_group)) return true;
  int64_t elsewhere = 0;
  for (const ValueId operand : node.operands) {
    const ValueId root = flow_.root_of(operand);
    const int64_t bytes = std::min(flow_.bytes(operand), flow_.bytes(root));
    const auto is_other_member = [&](int reader) { return reader != n && members_.contains(reader); };
    if (members_.contains(flow_.producers[root])) {
      elsewhere += is_stored(root) ? bytes : 2 * bytes;
    } else if (!is_constant(root) && std::ranges::any_of(flow_.readers_of(root), is_other_member)) {
      elsewhere += bytes;
    }
  }
  // Row statistics must not tip the balance.
  return elsewhere - elsewhere / 8 > 2 * flow_.bytes(node.results[0]);
}

void FusionGroup::grow_forward(const std::function<bool(int)>& may_take) {
  std::vector<int> taken;
  // A node that cannot join at first may do so once another has.
  for (size_t count = -1; count != taken.size();) {
    count = taken.size();
    for (size_t i = 0; i < held_.size(); ++i) offer_readers(Place(held_[i]), may_take, taken);
  }
  std::ranges::sort(taken, std::greater<>());
  for (const int n : taken) {
    if (!saves_traffic(n)) members_.erase(n);
  }
}

class FusionGroup::Writer {
 public:
  explicit Writer(FusionGroup& group) : group_(group), flow_(group.flow_), body_(flow_.program) {}

  Launch run() {
    Launch launch;
    std::vector<ValueId> stored;
    for (const auto& [n, rows] : group_.members_) {
      const Node& node = flow_.node(n);
      const std::vector<Element> elements = write(n, rows);
      for (int r = 0; r < std::ssize(node.results); ++r) {
        const ValueId id = node.results[r];
        if (flow_.program.type(id).dtype == DType::absent) continue;
        made_[id] = elements[r];
        if (!group_.is_stored(id)) continue;
        body_.store(elements[r], flow_.program.values[id],
                    group_.map_of(n, static_cast<int>(node.operands.size()) + r, rows));
        stored.push_back(id);
      }
      launch.members.push_back(n);
    }
    FusionBody body;
    std::vector<bool> is_read;
    body.ops = std::move(body_).finish(is_read);
    group_.space_.number_rows(body);
    std::vector<ValueId> operands;
    for (size_t i = 0; i < loads_.size(); ++i) {
      if (!is_read[i]) continue;
      operands.push_back(loads_[i].first.value);
      launch.is_full.push_back(group_.space_.is_full(loads_[i].first.rows));
    }

    const CallPtr call = ops::fused({std::move(body)});
    launch.node = node_for(flow_.node(launch.members[0]), call, std::move(operands), std::move(stored));
    for (const int n : launch.members) launch.node.updates_parameter |= flow_.node(n).updates_parameter;
    launch.is_plain = launch.members.size() == 1 && !flow_.about(launch.members[0]).even_alone && !spares_a_tensor_;
    return launch;
  }

 private:
  std::vector<Element> write(int n, const RowMap& rows) {
    const Node& node = flow_.node(n);
    const Op op(flow_.program, node);
    const DType dtype = flow_.about(n).computes_in;
    const auto operand = [&](int i) { return read({node.operands[i], group_.map_of(n, i, rows)}); };
    BodyWriter::Current outer = std::exchange(
        body_.current,
        {&node, width_of(group_.domain_of(n)), rows, is_integral(dtype) && dtype != DType::boolean, operand});
    std::vector<Element> elements = op_info(op.family()).fusion.write(body_, op);
    for (size_t r = 0; r < node.results.size(); ++r) {
      const DType type = flow_.program.type(node.results[r]).dtype;
      if (type != DType::absent && !sums_rows(body_.op(elements[r]).code))
        elements[r] = body_.convert(elements[r], type);
    }
    body_.current = std::move(outer);
    return elements;
  }

  Element read(const Place& given) {
    if (group_.is_constant(given.value)) {
      spares_a_tensor_ = true;
      return write(flow_.producers[flow_.root_of(given.value)], {})[0];
    }
    const Place place = group_.through_row_views(given);
    if (const auto made = made_.find(place.value); made != made_.end()) return made->second;
    if (!group_.is_launched(place.value)) return write(flow_.producers[place.value], place.rows)[0];
    for (const auto& [known, element] : loads_) {
      if (known.value == place.value && group_.space_.same(known.rows, place.rows)) return element;
    }
    return loads_.emplace_back(place, body_.load(flow_.program.values[place.value], place.rows)).second;
  }

  FusionGroup& group_;
  const Dataflow& flow_;
  BodyWriter body_;
  std::map<ValueId, Element> made_;
  std::vector<std::pair<Place, Element>> loads_;
  bool spares_a_tensor_ = false;
};

Launch FusionGroup::write() { return Writer(*this).run(); }

}  // namespace plait
