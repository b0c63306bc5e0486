#include "sharding/mesh.h"

#include <algorithm>
#include <map>
#include <mutex>
#include <set>

#include "base/message.h"

namespace plait {

struct Mesh::Family {
  std::mutex mutex;
  std::vector<NamedAxis> root;
  std::map<std::string, NamedAxis> flattened;
};

namespace {

std::string quoted(const AxisRef& ref) {
  const auto* name = std::get_if<std::string>(&ref);
  return name != nullptr ? concat("'", *name, "'") : concat(std::get<int64_t>(ref));
}

std::string tuple_of(const std::vector<std::string>& items) {
  return concat("(", join(items), items.size() == 1 ? ",)" : ")");
}

std::string tuple_of(const Shape& sizes) { return concat("(", join(sizes), sizes.size() == 1 ? ",)" : ")"); }

// The product of sizes that a user gave, which may be absurd.
int64_t checked_product(const Shape& sizes, const std::string& caller) {
  int64_t total = 1;
  for (const int64_t size : sizes) {
    if (size < 1) refuse(caller, ": every size must be at least 1, but got ", tuple_of(sizes), ".");
    if (__builtin_mul_overflow(total, size, &total)) refuse(caller, ": ", tuple_of(sizes), " is too large.");
  }
  return total;
}

void check_device_count(const Shape& shape, int64_t device_count, const std::string& caller) {
  const int64_t needed = checked_product(shape, caller);
  if (needed == device_count) return;
  refuse(caller, ": a mesh of shape ", tuple_of(shape), " needs ", counted(needed, "device", "devices"),
         ", but there ", device_count == 1 ? "is " : "are ", device_count, ". Give sizes whose product is ",
         device_count, ", or call plait.use_spmd(devices=", needed, ") before anything else.");
}

// Replaces a size of -1 with what `total` leaves over.
Shape fill_sizes(const AxisSizes& given, int64_t total, const std::string& caller) {
  Shape sizes;
  for (const auto& [name, size] : given) sizes.push_back(size);
  if (std::ranges::count(sizes, -1) > 1)
    refuse(caller, ": only one size may be -1, but got ", tuple_of(sizes), ".");
  const auto open = std::ranges::find(sizes, -1);
  if (open == sizes.end()) return sizes;
  *open = 1;
  const int64_t known = checked_product(sizes, caller);
  if (total % known != 0) {
    refuse(caller, ": the sizes other than -1 multiply to ", known, ", which does not divide ",
           counted(total, "device", "devices"), ". Change the sizes, or the number given to plait.use_spmd.");
  }
  *open = total / known;
  return sizes;
}

void check_distinct(const std::vector<std::string>& names, const std::string& caller) {
  std::set<std::string> seen;
  for (const std::string& name : names) {
    if (name.empty()) refuse(caller, ": an axis name cannot be empty.");
    if (!seen.insert(name).second) refuse(caller, ": two axes are named '", name, "'. Give each its own name.");
  }
}

}  // namespace

Mesh::Mesh(const Shape& device_ids, const Shape& shape, const std::vector<std::string>& names, int64_t device_count)
    : family_(std::make_shared<Family>()) {
  if (shape.empty()) refuse("Mesh: a mesh needs at least one axis, such as (", device_count, ",).");
  check_device_count(shape, device_count, "Mesh");
  Shape sorted = device_ids;
  std::ranges::sort(sorted);
  if (sorted != iota(device_count)) {
    refuse("Mesh: device_ids must hold each of 0 to ", device_count - 1, " once, in any order, but got ",
           device_ids.size() <= 64 ? bracketed(device_ids) : counted(device_ids.size(), "id", "ids"), ".");
  }
  if (!names.empty() && names.size() != shape.size()) {
    refuse("Mesh: shape ", tuple_of(shape), " has ", counted(shape.size(), "axis", "axes"), ", but got ",
           counted(names.size(), "name", "names"), ". Give one name an axis.");
  }
  check_distinct(names, "Mesh");
  order_ = intern_order(device_ids);
  int64_t stride = device_count;
  for (size_t i = 0; i < shape.size(); ++i) {
    stride /= shape[i];
    axes_.push_back({names.empty() ? "" : names[i], joined({{stride, shape[i], order_}}), {concat(i)}});
  }
  family_->root = axes_;
}

Mesh Mesh::of_sizes(const AxisSizes& sizes, int64_t device_count) {
  if (sizes.empty()) refuse("make_mesh: name at least one axis, such as make_mesh(fsdp=-1).");
  const Shape shape = fill_sizes(sizes, device_count, "make_mesh");
  check_device_count(shape, device_count, "make_mesh");
  std::vector<std::string> names;
  for (const auto& [name, size] : sizes) names.push_back(name);
  return {iota(device_count), shape, names, device_count};
}

Mesh Mesh::hybrid(const Shape& ici, Shape dcn, const std::vector<std::string>& names, int64_t device_count,
                  int64_t devices_per_host) {
  if (dcn.empty()) dcn.assign(ici.size(), 1);
  if (dcn.size() != ici.size()) {
    refuse("HybridMesh: ici_mesh_shape ", tuple_of(ici), " and dcn_mesh_shape ", tuple_of(dcn),
           " must have the same length. Use 1 for an axis that has no part of one kind.");
  }
  const int64_t inner = checked_product(ici, "HybridMesh");
  Shape both = ici;
  both.insert(both.end(), dcn.begin(), dcn.end());
  checked_product(both, "HybridMesh");
  Shape shape;
  for (size_t i = 0; i < ici.size(); ++i) shape.push_back(ici[i] * dcn[i]);
  check_device_count(shape, device_count, "HybridMesh");
  if (devices_per_host % inner != 0) {
    refuse("HybridMesh: ici_mesh_shape ", tuple_of(ici),
           " must fit within a host, but its product does not divide ", "a host's ", devices_per_host,
           " devices. Move a factor to dcn_mesh_shape.");
  }
  // Each axis is two digits of a device's id, so the mesh mixes freely with others in the natural order.
  Mesh mesh(iota(device_count), shape, names, device_count);
  int64_t outer_stride = device_count;
  int64_t inner_stride = inner;
  for (size_t i = 0; i < ici.size(); ++i) {
    outer_stride /= dcn[i];
    inner_stride /= ici[i];
    mesh.axes_[i].digits = joined({{outer_stride, dcn[i]}, {inner_stride, ici[i]}});
  }
  mesh.family_->root = mesh.axes_;
  return mesh;
}

Shape Mesh::shape() const {
  Shape sizes;
  for (const NamedAxis& axis : axes_) sizes.push_back(tile_count(axis.digits));
  return sizes;
}

std::vector<std::string> Mesh::names() const {
  std::vector<std::string> result;
  for (const NamedAxis& axis : axes_) {
    if (axis.name.empty()) return {};
    result.push_back(axis.name);
  }
  return result;
}

Shape Mesh::device_ids() const {
  Axes digits;
  for (const NamedAxis& axis : axes_) digits = digits + axis.digits;
  Shape ids = iota(size());
  for (int64_t& id : ids) id = with_tile_index(digits, device_at(order_, 0), id);
  return ids;
}

std::optional<Mesh::NamedAxis> Mesh::find(const std::string& name) const {
  if (name.empty()) return std::nullopt;
  const auto own = std::ranges::find(axes_, name, &NamedAxis::name);
  if (own != axes_.end()) return *own;
  const std::scoped_lock lock(family_->mutex);
  const auto flattened = family_->flattened.find(name);
  if (flattened == family_->flattened.end()) return std::nullopt;
  Axes outside = flattened->second.digits;
  for (const NamedAxis& axis : axes_) outside = without(outside, axis.digits);
  if (!outside.empty()) return std::nullopt;
  return flattened->second;
}

Mesh::NamedAxis Mesh::resolve(const AxisRef& ref, const std::string& caller) const {
  if (const auto* index = std::get_if<int64_t>(&ref)) {
    if (*index < 0 || *index >= std::ssize(axes_)) {
      refuse(caller, ": ", to_string(), " has no axis ", *index, ". Use an index from 0 to ", axes_.size() - 1,
             ".");
    }
    return axes_[*index];
  }
  if (auto axis = find(std::get<std::string>(ref))) return *axis;
  std::vector<std::string> known = names();
  std::vector<std::string> flattened;
  {
    const std::scoped_lock lock(family_->mutex);
    for (const auto& [name, axis] : family_->flattened) flattened.push_back(name);
  }
  for (const std::string& name : flattened) {
    if (knows(name) && std::ranges::find(known, name) == known.end()) known.push_back(name);
  }
  refuse(caller, ": ", to_string(), " has no axis ", quoted(ref), ". ",
         known.empty()
             ? "Its axes have no names: use an index, or give axis_names."
             : concat("Use one of ", join(known, ", ", [](const auto& n) { return quoted(AxisRef(n)); }), "."));
}

std::vector<Mesh::NamedAxis> Mesh::resolve_distinct(const std::vector<AxisRef>& refs,
                                                    const std::string& caller) const {
  std::vector<NamedAxis> found;
  for (const AxisRef& ref : refs) {
    const NamedAxis axis = resolve(ref, caller);
    for (size_t i = 0; i < found.size(); ++i) {
      if (found[i] == axis) refuse(caller, ": axis ", quoted(ref), " is used twice. Use each axis at most once.");
      const bool share_a_source = std::ranges::find_first_of(axis.sources, found[i].sources) != axis.sources.end();
      if (share_a_source || !independent(found[i].digits, axis.digits)) {
        refuse(caller, ": axes ", quoted(refs[i]), " and ", quoted(ref),
               " overlap, since one was flattened from the other or from a part of it. Use only one of them.");
      }
    }
    found.push_back(axis);
  }
  return found;
}

Mesh Mesh::with_axes(std::vector<NamedAxis> axes) const {
  Mesh mesh = *this;
  mesh.axes_ = std::move(axes);
  return mesh;
}

Mesh Mesh::view(const std::vector<AxisRef>& refs) const {
  if (refs.empty()) refuse("mesh[...]: name at least one axis of ", to_string(), ".");
  return with_axes(resolve_distinct(refs, "mesh[...]"));
}

Mesh Mesh::flatten(const std::vector<AxisRef>& refs, const std::optional<std::string>& name) const {
  if (refs.empty()) refuse("flatten: name at least one axis of ", to_string(), ".");
  const std::vector<NamedAxis> parts = resolve_distinct(refs, "flatten");
  if (name ? name->empty() : names().empty()) refuse("flatten: give a name for the new axis.");
  NamedAxis flat{name.value_or(join(parts, "_", [](const NamedAxis& part) { return part.name; })), {}, {}};
  for (const NamedAxis& part : parts) {
    flat.digits = joined(flat.digits + part.digits);
    flat.sources.insert(flat.sources.end(), part.sources.begin(), part.sources.end());
  }
  const std::scoped_lock lock(family_->mutex);
  const auto clashes = [&](const NamedAxis& axis) { return axis.name == flat.name && axis != flat; };
  if (std::ranges::any_of(axes_, clashes) || std::ranges::any_of(family_->root, clashes) ||
      clashes(family_->flattened.try_emplace(flat.name, flat).first->second)) {
    refuse("flatten: the name '", flat.name, "' already stands for other axes. Give another name.");
  }
  return with_axes({flat});
}

Mesh Mesh::unflatten(const AxisRef& ref, const AxisSizes& sizes) const {
  const NamedAxis whole = resolve(ref, "unflatten");
  const int64_t total = tile_count(whole.digits);
  const Shape shape = fill_sizes(sizes, total, "unflatten");
  if (shape.empty() || checked_product(shape, "unflatten") != total) {
    refuse("unflatten: axis ", quoted(ref), " has size ", total, ", but got the sizes ", tuple_of(shape),
           ". Give sizes whose product is ", total, ".");
  }
  std::vector<NamedAxis> parts;
  Axes rest = whole.digits;
  for (size_t i = 0; i < shape.size(); ++i) {
    const std::string& name = sizes[i].first;
    if (name != whole.name && knows(name)) {
      refuse("unflatten: the name '", name, "' already stands for other axes. Give another name.");
    }
    const auto cut = split_axes(rest, shape[i]);
    if (!cut) {
      refuse("unflatten: the sizes ", tuple_of(shape), " cut across the axes that ", quoted(ref),
             " was flattened from. Build a new Mesh from its device_ids instead.");
    }
    parts.push_back({name, cut->first, {concat(join(whole.sources, "+"), "/", name)}});
    rest = cut->second;
  }
  // The parts stand where the axis stood, or where the first of those it was flattened from did.
  std::vector<NamedAxis> result;
  for (const NamedAxis& axis : axes_) {
    const bool replaced = std::ranges::find_first_of(axis.sources, whole.sources) != axis.sources.end() ||
                          !independent(axis.digits, whole.digits);
    if (!replaced) {
      result.push_back(axis);
    } else {
      result.insert(result.end(), parts.begin(), parts.end());
      parts.clear();
    }
  }
  result.insert(result.end(), parts.begin(), parts.end());
  return with_axes(result);
}

Axes Mesh::axes(const std::vector<AxisRef>& refs, const std::string& caller) const {
  Axes digits;
  for (const NamedAxis& axis : resolve_distinct(refs, caller)) digits = digits + axis.digits;
  return joined(digits);
}

std::vector<Axes> Mesh::axes(const PartitionSpec& spec, const Shape& shape, const std::string& caller) const {
  if (spec.size() != shape.size()) {
    PartitionSpec example = spec;
    example.resize(shape.size());
    refuse(caller, ": spec ", plait::to_string(spec), " has ", counted(spec.size(), "entry", "entries"),
           ", but the tensor of shape ", bracketed(shape), " has ",
           counted(shape.size(), "dimension", "dimensions"), ".\nGive one entry a dimension, such as ",
           plait::to_string(example), ".");
  }
  const std::string context = concat(caller, ": spec ", plait::to_string(spec));
  std::vector<AxisRef> all;
  std::vector<Axes> result;
  for (const auto& entry : spec) {
    result.push_back(axes(entry, context));
    all.insert(all.end(), entry.begin(), entry.end());
  }
  resolve_distinct(all, context);
  return result;
}

Sharding Mesh::sharding(const PartitionSpec& spec, const Shape& shape, const std::string& caller) const {
  return Sharding::of_axes(shape, axes(spec, shape, caller));
}

std::string Mesh::to_string() const {
  const auto describe = [](const NamedAxis& axis) {
    return concat(axis.name, axis.name.empty() ? "" : "=", tile_count(axis.digits));
  };
  return concat("Mesh(", join(axes_, ", ", describe), ")");
}

std::vector<std::string> name_axes(const Axes& axes, const std::vector<Mesh>& meshes) {
  for (const Mesh& mesh : meshes) {
    std::vector<std::string> names;
    Axes covered;
    for (const Axis& digit : axes) {
      for (int64_t a = 0; a < std::ssize(mesh.shape()); ++a) {
        const Axes own = mesh.axes({a}, "explain");
        const std::string name = mesh.names().empty() ? std::to_string(a) : mesh.names()[a];
        if (own.empty() || independent(own, Axes{digit}) || std::ranges::count(names, name) > 0) continue;
        names.push_back(name);
        covered = covered + own;
      }
    }
    if (as_set(covered) == as_set(axes)) return names;
  }
  return axes.empty() ? std::vector<std::string>{} : std::vector{to_string(axes)};
}

std::string to_string(const PartitionSpec& spec) {
  std::vector<std::string> entries;
  for (const auto& entry : spec) {
    const std::string refs = join(entry, ", ", [](const AxisRef& ref) { return quoted(ref); });
    if (entry.size() > 1) {
      entries.push_back(concat("(", refs, ")"));
    } else {
      entries.push_back(entry.empty() ? "None" : refs);
    }
  }
  return tuple_of(entries);
}

}  // namespace plait
