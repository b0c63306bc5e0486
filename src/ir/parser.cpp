#include "ir/parser.h"

#include <algorithm>
#include <cctype>
#include <map>
#include <optional>

#include "ir/scanner.h"

namespace plait {
namespace {

// These keep ids within an int, and sizes and strides from overflowing.
constexpr int64_t kMaxIndex = 1 << 20;
constexpr int64_t kMaxDevices = int64_t{1} << 30;
constexpr int64_t kMaxElements = int64_t{1} << 58;

// The enumerator, up to `last`, whose name comes next.
template <typename Enum>
std::optional<Enum> accept_name(Scanner& in, Enum last) {
  for (int i = 0; i <= static_cast<int>(last); ++i) {
    if (in.accept(to_string(static_cast<Enum>(i)))) return static_cast<Enum>(i);
  }
  return std::nullopt;
}

template <typename Enum>
Enum expect_name(Scanner& in, Enum last, const char* what) {
  const std::optional<Enum> found = accept_name(in, last);
  if (!found) in.fail("expected ", what);
  return *found;
}

std::optional<DType> accept_dtype(Scanner& in) {
  for (int i = static_cast<int>(DType::absent); i <= std::numeric_limits<int8_t>::max(); ++i) {
    const auto dtype = static_cast<DType>(i);
    if (in.accept(is_named(dtype) ? to_string(dtype) : "dtype" + std::to_string(i))) return dtype;
  }
  return std::nullopt;
}

class GraphParser {
 public:
  explicit GraphParser(std::string_view text) : in_(text) {}

  Graph run() {
    skip_empty_lines();
    while (!in_.accept("return")) {
      if (in_.at_end()) in_.fail("expected 'return'");
      in_.accept("order") ? order() : statement();
      end_line();
    }
    if (in_.peek() != '\n') {
      do {
        graph_.outputs.push_back(use());
      } while (in_.accept(","));
    }
    end_line();
    if (!in_.at_end()) in_.fail("expected nothing after 'return'");
    return std::move(graph_);
  }

 private:
  struct Definition {
    std::string_view name;
    size_t position;
    Value value;
  };

  void skip_empty_lines() {
    while (in_.accept("\n")) {
    }
  }

  void end_line() {
    if (in_.peek() != '\n') in_.fail("expected the end of the line");
    skip_empty_lines();
  }

  // Takes `name=`.
  bool option(std::string_view name) {
    if (!in_.accept(name)) return false;
    in_.expect("=");
    return true;
  }

  int index(int64_t least = 0) { return static_cast<int>(in_.integer(least, kMaxIndex)); }

  Shape integers() {
    Shape list;
    in_.list("[", "]", [&] { list.push_back(in_.integer()); });
    return list;
  }

  // A size, which is multiplied into `total`.
  int64_t size(int64_t& total) {
    const int64_t size = in_.integer(0, kMaxElements / std::max<int64_t>(total, 1));
    total *= size;
    return size;
  }

  Location location() {
    const size_t start = in_.position();
    const std::string text = in_.string();
    const size_t colon = text.rfind(':');
    const std::string line = colon == std::string::npos ? "" : text.substr(colon + 1);
    if (line.empty() || line.size() > 9 || line.find_first_not_of("0123456789") != std::string::npos)
      in_.fail_at(start, "expected a line such as \"train.py:7\"");
    return intern_location(text.substr(0, colon), std::stoi(line));
  }

  void order() {
    const size_t start = in_.position();
    in_.expect("@");
    const int number = index();
    in_.expect("=");
    const Shape devices = integers();
    Shape sorted = devices;
    std::ranges::sort(sorted);
    if (sorted != iota(devices.size())) in_.fail_at(start, "an order must hold each device once");
    if (!orders_.emplace(number, intern_order(devices)).second)
      in_.fail_at(start, "@", number, " is defined twice");
  }

  Axes axes() {
    Axes axes;
    in_.list("{", "}", [&] {
      const int64_t size = in_.integer(1, kMaxDevices / tile_count(axes));
      in_.expect(":");
      Axis& axis = axes.emplace_back(in_.integer(1, kMaxElements), size);
      if (axis.stride > kMaxDevices && (!axis.is_time() || size > kMaxElements / axis.stride))
        in_.fail("the stride is neither a device's nor one in time");
      const size_t start = in_.position();
      if (!in_.accept("@")) return;
      const auto order = orders_.find(index());
      if (order == orders_.end()) in_.fail_at(start, "the order is not defined");
      axis.order = order->second;
    });
    return axes;
  }

  Tiling tiling() {
    Tiling tiling;
    if (in_.accept("_")) return tiling;
    int64_t total = 1;
    do {
      tiling.push_back({size(total), in_.peek() == '{' ? axes() : Axes{}});
    } while (in_.accept("*"));
    return tiling;
  }

  Sharding sharding(const Shape& shape) {
    const size_t start = in_.position();
    Sharding sharding;
    in_.list("[", "]", [&] { sharding.dims.push_back(tiling()); });
    if (!fits(sharding, shape)) in_.fail_at(start, "the sharding does not fit the shape ", bracketed(shape));
    if (in_.accept("at")) {
      sharding.stage.index = index();
      sharding.stage.axes = axes();
    }
    if (const std::optional<Reduction> reduction = accept_name(in_, Reduction::logical_or)) {
      sharding.reduction = *reduction;
      sharding.partial = axes();
    }
    return sharding;
  }

  ConstraintPtr constraint(const Shape& shape) {
    in_.expect("(");
    Constraint constraint{sharding(shape)};
    while (in_.accept(",")) {
      if (option("data")) {
        constraint.data_axes = axes();
      } else {
        in_.expect("open");
        constraint.open = true;
      }
    }
    in_.expect(")");
    return std::make_shared<Constraint>(std::move(constraint));
  }

  TensorType type() {
    const std::optional<DType> dtype = accept_dtype(in_);
    if (!dtype) in_.fail("expected a dtype, such as f32");
    TensorType type{{}, *dtype};
    int64_t total = 1;
    in_.list("[", "]", [&] { type.shape.push_back(size(total)); });
    return type;
  }

  std::string_view value_name() {
    in_.expect("%");
    return in_.word("a value's name");
  }

  Definition definition() {
    const size_t start = in_.position();
    const std::string_view name = value_name();
    in_.expect(":");
    Value value{type()};
    if (in_.peek() == '[') value.sharding = sharding(value.type.shape);
    while (true) {
      if (in_.accept("parameter")) {
        value.parameter = true;
      } else if (in_.accept("per_device")) {
        value.per_device = true;
      } else if (in_.accept("on_host")) {
        value.on_host = true;
      } else if (in_.accept("constraint")) {
        value.constraint = constraint(value.type.shape);
      } else if (option("line")) {
        value.annotated_at = location();
      } else {
        return {name, start, std::move(value)};
      }
    }
  }

  ValueId define(Definition definition) {
    const std::string_view name = definition.name;
    auto id = static_cast<int64_t>(graph_.values.size());
    if (name.find_first_not_of("0123456789") == std::string_view::npos)
      id = name.size() > 9 ? kMaxIndex + 1 : std::stoi(std::string(name));
    if (id > kMaxIndex) in_.fail_at(definition.position, "a value's id must be at most ", kMaxIndex);
    graph_.values.resize(std::max<size_t>(graph_.values.size(), id + 1));
    defined_.resize(graph_.values.size());
    if (defined_[id] || !names_.emplace(name, id).second)
      in_.fail_at(definition.position, "%", name, " is defined twice");
    defined_[id] = true;
    graph_.values[id] = std::move(definition.value);
    return static_cast<ValueId>(id);
  }

  ValueId use() {
    const size_t start = in_.position();
    const std::string_view name = value_name();
    const auto known = names_.find(name);
    if (known == names_.end()) in_.fail_at(start, "%", name, " is not defined");
    return known->second;
  }

  bool at_operand() { return in_.peek() == '%' || in_.peek_word() == "undefined"; }

  Operand operand(Node& node) {
    if (in_.accept("undefined")) return {-1};
    node.operands.push_back(use());
    return {static_cast<int>(node.operands.size()) - 1};
  }

  Collective collective(Collective::Kind kind) {
    in_.expect("(");
    Collective collective{kind, axes()};
    while (in_.accept(",")) {
      if (option("split_dim")) {
        collective.split_dim = index();
      } else if (option("concat_dim")) {
        collective.concat_dim = index();
      } else if (option("reduction")) {
        collective.reduction = expect_name(in_, Reduction::logical_or, "a reduction");
      } else if (option("half")) {
        collective.half = expect_name(in_, Collective::Half::gather, "'scatter' or 'gather'");
      } else if (option("groups")) {
        in_.list("[", "]", [&] { collective.groups.push_back(integers()); });
      } else if (option("sources")) {
        collective.sources = integers();
      } else {
        in_.fail("expected a field of a collective");
      }
    }
    in_.expect(")");
    return collective;
  }

  Attribute constant() {
    if (in_.accept("None")) return {};
    if (in_.accept("True")) return true;
    if (in_.accept("False")) return false;
    if (in_.peek() == '"') return in_.string();
    if (in_.peek() == '[') return integers();
    if (in_.at_integer()) return in_.integer();
    if (in_.accept("floats")) {
      std::vector<double> list;
      in_.list("[", "]", [&] { list.push_back(in_.real()); });
      return list;
    }
    if (in_.accept("complex")) {
      in_.expect("(");
      const double real = in_.real();
      in_.expect(",");
      const double imaginary = in_.real();
      in_.expect(")");
      return std::complex(real, imaginary);
    }
    const std::string_view word = in_.peek_word();
    if (in_.peek() == '-' || std::isdigit(static_cast<unsigned char>(in_.peek())) != 0 || word == "inf" ||
        word == "nan")
      return in_.real();
    if (const std::optional<DType> dtype = accept_dtype(in_)) return *dtype;
    in_.fail("expected an argument's value");
  }

  DType dtype_after_colon() {
    const std::optional<DType> dtype = in_.accept(":") ? accept_dtype(in_) : DType::absent;
    if (!dtype) in_.fail("expected a dtype");
    return *dtype;
  }

  FusionBody::Op scalar_op(const FusionBody& body) {
    const bool is_number = in_.accept("$");
    const bool is_integer = in_.accept("int");
    FusionBody::Op op{.code = expect_name(in_, ScalarOp::threshold, "a scalar op"),
                      .is_integer = is_integer,
                      .is_number = is_number};
    op.dtype = dtype_after_colon();
    size_t inputs = 0;
    if (in_.peek() == '(') {
      in_.list("(", ")", [&] {
        if (inputs == op.inputs.size()) in_.fail("a scalar op has at most three inputs");
        op.inputs.at(inputs++) = static_cast<int>(in_.integer(0, std::ssize(body.ops) - 1));
      });
    }
    if (in_.accept("="))
      op.code == ScalarOp::scalar ? static_cast<void>(op.scalar = index())
                                  : static_cast<void>(op.value = in_.real());
    if (in_.peek() == '[') in_.list("[", "]", [&] { op.rows.push_back(integers()); });
    for (const SubDim& part : in_.accept("x") ? tiling() : Tiling{})
      op.width.size *= op.width.tiling.emplace_back(part).size;
    if (axes_of(op.width.tiling).empty()) op.width.tiling.clear();
    return op;
  }

  FusionBody body() {
    in_.expect("rows");
    FusionBody body{tiling(), {}};
    while (in_.accept(";")) body.ops.push_back(scalar_op(body));
    if (body.result_count() == 0) in_.fail("a body needs a result");
    return body;
  }

  // A lifted scalar gets its number in the program.
  Attribute attribute(Node& node) {
    if (at_operand()) return operand(node);
    if (in_.accept("$")) return Lifted{index(), dtype_after_colon()};
    if (in_.accept("new")) return Fresh{};
    if (in_.peek() == '(') {
      Operands list;
      in_.list("(", ")", [&] { list.push_back(operand(node)); });
      return list;
    }
    if (in_.accept("local")) {
      in_.expect("(");
      LocalSizes local{integers(), {}};
      in_.expect(",");
      local.sharding = sharding(local.sizes);
      in_.expect(")");
      return local;
    }
    if (in_.accept("{")) {
      auto bodies = std::make_shared<FusionBodies>();
      do {
        bodies->push_back(body());
      } while (in_.accept("&"));
      in_.expect("}");
      return bodies;
    }
    if (const auto kind = accept_name(in_, Collective::Kind::collective_permute)) return collective(*kind);
    return constant();
  }

  void argument(Node& node, Call& call, int64_t result_count) {
    const size_t start = in_.position();
    Argument argument{"self"};
    if (!call.arguments.empty() || !at_operand()) {
      argument.name = in_.word("an argument's name");
      in_.expect("=");
    }
    if (call.find(argument.name) != nullptr) in_.fail_at(start, "'", argument.name, "' is given twice");
    argument.value = attribute(node);
    if (in_.accept("!")) argument.written_result = in_.at_integer() ? index() : 0;
    if (argument.written_result >= result_count)
      in_.fail_at(start, "the node has no result ", argument.written_result);
    call.arguments.push_back(std::move(argument));
  }

  // Counts the call's scalars from the first of them, whose number it gives.
  static int rebase_scalars(Call& call) {
    std::vector<Lifted*> scalars;
    for (Argument& argument : call.arguments) {
      if (auto* scalar = std::get_if<Lifted>(&argument.value)) scalars.push_back(scalar);
    }
    const int first = scalars.empty() ? 0 : std::ranges::min(scalars, {}, &Lifted::index)->index;
    for (Lifted* scalar : scalars) scalar->index -= first;
    return first;
  }

  void flag(Node& node, Call& call) {
    if (in_.accept("pointwise")) {
      call.pointwise = true;
    } else if (in_.accept("in_bounds")) {
      call.in_bounds = true;
    } else if (in_.accept("may_fail")) {
      node.may_fail = true;
    } else if (in_.accept("gathered")) {
      node.gathered = true;
    } else if (in_.accept("updates_parameter")) {
      node.updates_parameter = true;
    } else if (in_.accept("per_process")) {
      node.scope.per_process = true;
    } else if (option("microbatch")) {
      node.scope.microbatch = index();
    } else if (option("tile")) {
      node.tile = in_.integer();
    } else if (option("module")) {
      node.scope.module = intern_module(in_.string());
    } else if (option("origin")) {
      node.origin = index(-1);
    } else if (option("line")) {
      node.location = location();
    } else {
      node.scope.phase = expect_name(in_, Phase::update, "a node's flag or the end of the line");
    }
  }

  CallPtr shared(const Call& call, const Node& node) {
    const auto type = [&](ValueId id) {
      return concat(static_cast<int>(graph_.type(id).dtype), bracketed(graph_.type(id).shape));
    };
    std::vector<CallPtr>& alike =
        calls_[concat(call.op, " ", join(node.operands, "", type), " ", join(node.results, "", type))];
    const auto known = std::ranges::find_if(alike, [&](const CallPtr& each) { return *each == call; });
    return known != alike.end() ? *known : alike.emplace_back(std::make_shared<Call>(call));
  }

  void statement() {
    std::vector<Definition> results;
    if (in_.peek() == '%') {
      do {
        results.push_back(definition());
      } while (in_.accept(","));
      in_.expect("=");
    }
    if (results.size() == 1 && in_.accept("input")) {
      graph_.inputs.push_back(define(std::move(results[0])));
      return;
    }
    Node node{.origin = static_cast<int>(graph_.nodes.size())};
    Call call{std::string(in_.word("an op", ":."))};
    in_.list("(", ")", [&] { argument(node, call, std::ssize(results)); });
    node.first_scalar = rebase_scalars(call);
    while (in_.peek() != '\n') flag(node, call);
    for (Definition& result : results) node.results.push_back(define(std::move(result)));
    node.call = shared(call, node);
    graph_.nodes.push_back(std::move(node));
  }

  Scanner in_;
  Graph graph_;
  std::vector<bool> defined_;
  std::map<std::string_view, ValueId> names_;
  std::map<int, const DeviceOrder*> orders_;
  // By op and types.
  std::map<std::string, std::vector<CallPtr>> calls_;
};

}  // namespace

Graph parse_graph(std::string_view text) { return GraphParser(text).run(); }

}  // namespace plait
