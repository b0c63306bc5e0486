#include "runtime/cuda/body_printer.h"

#include <algorithm>
#include <bit>
#include <functional>
#include <map>

#include "base/message.h"

namespace plait::cuda {
namespace {

using enum ScalarOp;
using Rows = KernelShape::Rows;

// From CUDA 12.1 on.
constexpr int64_t kMaxArgumentWords = 32764 / 8;

std::string real_expression(ScalarOp code, const std::string& a, const std::string& b, const std::string& c) {
  switch (code) {
    case neg: return "-" + a;
    case abs: return concat("fabsf(", a, ")");
    case sigmoid: return concat("1.0f / (1.0f + expf(-", a, "))");
    case div: return concat(a, " / ", b);
    case fma: return concat("fmaf(", a, ", ", b, ", ", c, ")");
    case add: return concat(a, " + ", b);
    case sub: return concat(a, " - ", b);
    case mul: return concat(a, " * ", b);
    default: return concat(to_string(code), "f(", a, ")");
  }
}

// Unsigned arithmetic wraps round, as PyTorch's does.
std::string integer_expression(ScalarOp code, const std::string& a, const std::string& b, const std::string& c) {
  if (code == abs) return concat(a, " < 0 ? -(u64)", a, " : ", a);
  if (code == fma) return concat("(u64)", a, " * ", b, " + ", c);
  return real_expression(code, "(u64)" + a, b, c);
}

std::string expression(const FusionBody::Op& op, const std::string& a, const std::string& b, const std::string& c) {
  switch (op.code) {
    case copy:
    case slice:
    case to_real:
    case to_integer: return a;
    case round: return concat("value_of(element_of<", element_type(op.dtype), ">(", a, "))");
    case max: return concat("larger(", a, ", ", b, ")");
    case min: return concat("smaller(", a, ", ", b, ")");
    case eq: return concat(a, " == ", b);
    case ne: return concat(a, " != ", b);
    case lt: return concat(a, " < ", b);
    case le: return concat(a, " <= ", b);
    case select: return concat(a, " != 0.0f ? ", b, " : ", c);
    default: return op.is_integer ? integer_expression(op.code, a, b, c) : real_expression(op.code, a, b, c);
  }
}

// A value that is the same along a row is the variable s and its op's number. Any other is printed as an array, for
// the columns at which it is asked for, so a slice or a join only asks at other columns.
class Printer {
 public:
  Printer(const FusionBody& body, const Walk& walk, const KernelShape& shape)
      : ops_(body.ops),
        walk_(walk),
        shape_(shape),
        column_type_(walk.by_rows ? "int" : "i64"),
        levels_(ops_.size()) {
    for (size_t i = 0; i < ops_.size(); ++i) {
      for (const int input : ops_[i].inputs) levels_[i] = std::max(levels_[i], input < 0 ? 0 : levels_[input]);
      levels_[i] += reduces_row(ops_[i].code) ? 1 : 0;
    }
  }

  PrintedKernel run(int64_t bodies) {
    line("const int lane = threadIdx.x % ", shape_.lanes, ", line = threadIdx.x / ", shape_.lanes, ";");
    line("const unsigned tile_blocks = ", shape_.rows == Rows::tiled ? word({Word::Kind::tile_blocks}) : "1",
         ", row_blocks = ", is_flat() ? "1" : word({Word::Kind::row_blocks}), ";");
    line("const unsigned tile_block = ", is_flat() ? "block" : "block % tile_blocks",
         ", row_block = ", is_flat() ? "0" : "block / tile_blocks", ";");
    for (const int i : ops_that([](ScalarOp code) { return sums_rows(code); }))
      line("float sum", i, ops_[i].code == total ? "" : concat("[", shape_.chunks, "][", shape_.vector, "]"),
           " = {};");
    open_row();
    for (int level = 0; level <= std::ranges::max(levels_); ++level) {
      if (level > 0) reduce_rows(level);
      for (int i = 0; i < std::ssize(ops_); ++i) {
        if (levels_[i] == level && !varies(i) && !is_result(ops_[i].code) && !reduces_row(ops_[i].code))
          print_uniform(i);
      }
      if (level == 0 && shape_.rows == Rows::resident) load_early();
    }
    print_results();
    if (shape_.lanes > 32 && shape_.rows != Rows::tiled) line("__syncthreads();");
    line("}");
    if (shape_.column_sums > 0) finish_column_sums();
    if (shape_.totals > 0) finish_totals();
    return framed(bodies);
  }

 private:
  template <typename... Parts>
  void line(const Parts&... parts) {
    text_ << concat("  ", parts..., "\n");
  }

  // Among a row's columns, this goes before all arithmetic. The compiler moves no load across a division's branch.
  template <typename... Parts>
  void early_line(const Parts&... parts) {
    (outer_text_ ? *outer_text_ : text_) << concat("  ", parts..., "\n");
  }

  std::string word(Word wanted) {
    if (std::ranges::count(words_, wanted) == 0) words_.push_back(wanted);
    return concat("words[", std::ranges::find(words_, wanted) - words_.begin(), "]");
  }

  std::vector<int> ops_that(const auto& condition) const {
    std::vector<int> found;
    for (int i = 0; i < std::ssize(ops_); ++i) {
      if (condition(ops_[i].code)) found.push_back(i);
    }
    return found;
  }

  bool is_flat() const { return !walk_.by_rows && walk_.row_count() == 1; }
  bool varies(int i) const { return walk_.ops[i].varies; }
  int last_dim() const { return static_cast<int>(walk_.sizes.size()) - 1; }
  const char* type_of(int i) const { return ops_[i].is_integer ? "i64" : "float"; }
  std::string width_of(int i) {
    return walk_.by_rows ? concat(walk_.ops[i].columns) : word({Word::Kind::size, 0, last_dim()});
  }
  std::string address_of(int i) {
    return concat("(", ops_[i].code == load ? "const " : "", element_type(ops_[i].dtype), "*)",
                  word({Word::Kind::address, i}));
  }
  std::string step_of(int i) {
    return walk_.ops[i].strides.back() == 0  ? "0"
           : is_dense(ops_[i], walk_.ops[i]) ? "1"
                                             : word({Word::Kind::stride, i, last_dim()});
  }

  // Over the block's share of the rows or the tiles. Where it has only one, a loop would cost registers.
  void open_loop(const char* type, const char* name, const char* kind, int step, const std::string& end) {
    const std::string head =
        concat(type, " ", name, " = (", type, ")", kind, "_block * ", step, "; ", name, " < ", end);
    shape_.has_few_blocks() ? line("for (", head, "; ", name, " += (", type, ")", kind, "_blocks * ", step, ") {")
                            : line("if (", head, ") {");
  }

  // A line past the last row works on the last, so that it reaches every barrier, and is not `live`.
  void open_row() {
    const char* type = has_many_rows(walk_) ? "u64" : "unsigned";
    line("const ", type, " rows = ", is_flat() ? "1" : word({Word::Kind::row_count}), ";");
    open_loop(type, "top", "row", shape_.lines, "rows");
    line("const bool live = top + line < rows;");
    line(type, " at0 = live ? top + line : rows - 1;");
    for (int d = last_dim() - 1; d > 0; --d) {
      const std::string size = concat("(", type, ")", word({Word::Kind::size, 0, d}));
      line("const ", type, " at", d, " = at0 % ", size, "; at0 /= ", size, ";");
    }
    for (const int i : ops_that(has_strides)) {
      const bool is_tensor = ops_[i].code == load || ops_[i].code == store;
      std::string start = is_tensor ? address_of(i) : word({Word::Kind::first_index, i});
      for (int d = 0; d < last_dim(); ++d) {
        if (walk_.ops[i].strides[d] != 0) start += concat(" + (i64)at", d, " * ", word({Word::Kind::stride, i, d}));
      }
      line("const auto row", i, " = ", start, ";");
    }
  }

  std::string number(int i) {
    const FusionBody::Op& op = ops_[i];
    if (op.code != constant)
      return op.is_integer ? word({Word::Kind::number, i})
                           : concat("__uint_as_float((unsigned)", word({Word::Kind::number, i}), ")");
    if (op.is_integer) return concat(static_cast<int64_t>(op.value), "ll");
    return concat("__uint_as_float(0x", std::hex, std::bit_cast<uint32_t>(static_cast<float>(op.value)), "u) /* ",
                  op.value, " */");
  }

  void print_uniform(int i) {
    const FusionBody::Op& op = ops_[i];
    const auto input = [&](int k) { return concat("s", op.inputs[k]); };
    std::string value;
    if (op.is_number) {
      value = number(i);
    } else if (op.code == pick) {
      const std::string column =
          new_column(concat("clamped<i64>(", input(1), ", ", width_of(op.inputs[0]), " - 1)"));
      value = varies(op.inputs[0]) ? array(op.inputs[0], column, 1) + "[0]" : input(0);
    } else {
      value = has_strides(op.code) ? array(i, "0", 1) + "[0]" : expression(op, input(0), input(1), input(2));
    }
    line("const ", type_of(i), " s", i, " = ", value, ";");
  }

  std::string new_column(const std::string& value) {
    const auto [entry, added] = known_.try_emplace(value, concat("c", names_));
    if (added) early_line("const ", column_type_, " c", names_++, " = ", value, ";");
    return entry->second;
  }

  // Element i of the op's values from that column on.
  std::string element(int i, const std::string& column, int count) {
    return i < 0 ? "" : varies(i) ? array(i, column, count) + "[i]" : concat("s", i);
  }

  std::string array(int i, const std::string& column, int count) {
    const std::string key = concat(i, " ", column, " ", count);
    if (const auto known = known_.find(key); known != known_.end()) return known->second;
    const FusionBody::Op& op = ops_[i];
    const auto [a, b, c] = op.inputs;
    if (op.code == slice) return known_[key] = array(a, new_column(concat(column, " + s", b)), count);
    const std::string name = concat("v", names_++);
    std::string fill;
    if (op.code == load) {
      fill = concat("load<", is_dense(op, walk_.ops[i]) ? "true" : "false", ">(", name, ", row", i, ", (",
                    column_type_, ")", column, ", (", column_type_, ")", varies(i) ? width_of(i) : "1", ", ",
                    step_of(i), ")");
    } else if (op.code == bernoulli) {
      fill = concat("bernoulli<", is_dense(op, walk_.ops[i]) && count > 1 ? "true" : "false", ">(", name, ", s", a,
                    ", s", b, ", s", c, ", row", i, " + (i64)", column, " * ", step_of(i), ", ", step_of(i), ")");
    } else {
      const std::string value = each_value(i, column, count);
      fill = concat("EACH(i, ", count, ") ", name, "[i] = ", value);
    }
    const std::string statement = concat(type_of(i), " ", name, "[", count, "]; ", fill, ";");
    op.code == load ? early_line(statement) : line(statement);
    return known_[key] = name;
  }

  std::string each_value(int i, const std::string& column, int count) {
    const FusionBody::Op& op = ops_[i];
    const auto [a, b, c] = op.inputs;
    if (op.code == index) return concat("row", i, " + (i64)(", column, " + i) * ", step_of(i));
    const std::string first = element(a, column, count);
    if (op.code == ScalarOp::join || op.code == paste) {
      const std::string moved = new_column(concat(column, " - ", op.code == paste ? concat("s", c) : width_of(a)));
      const std::string second = element(b, moved, count);
      return concat(moved, " >= 0 && ", moved, " < ", width_of(b), " ? ", second, " : ", first);
    }
    const std::string second = element(b, column, count);
    return expression(op, first, second, element(c, column, count));
  }

  // Calls `visit` with this thread's columns in each tile that the block takes of a row of that width.
  void over_columns(const std::string& width, const std::function<void(const std::vector<std::string>&)>& visit) {
    const bool loops = shape_.rows != Rows::resident;
    const auto outside = known_;
    if (loops) open_loop(column_type_, "start", "tile", shape_.tile(), width);
    std::vector<std::string> columns;
    for (int k = 0; k < shape_.chunks; ++k)
      columns.push_back(
          new_column(concat(loops ? "start + " : "", "(", k * shape_.lanes, " + lane) * ", shape_.vector)));
    outer_text_ = std::exchange(text_, {});
    visit(columns);
    const std::string arithmetic = std::exchange(text_, std::move(*outer_text_)).str();
    outer_text_.reset();
    text_ << arithmetic;
    if (!loops) return;
    line("}");
    known_ = outside;
  }

  // The compiler moves no load across a barrier.
  void load_early() {
    if (!ops_that(moves_columns).empty()) return;
    over_columns("", [&](const std::vector<std::string>& columns) {
      for (const int i : ops_that([](ScalarOp code) { return code == load; })) {
        for (const std::string& column : columns) element(i, column, shape_.vector);
      }
    });
  }

  std::string widest_input(const std::vector<int>& ops) {
    return width_of(
        ops_[std::ranges::max(ops, {}, [&](int i) { return walk_.ops[ops_[i].inputs[0]].columns; })].inputs[0]);
  }

  const char* combiner(int i) const { return ops_[i].code == row_max ? "larger<float>" : "plus"; }

  void accumulate(const std::string& into, int i, const std::string& column, const char* condition) {
    const int input = ops_[i].inputs[0];
    const std::string value = element(input, column, shape_.vector);
    const bool is_whole = walk_.by_rows && walk_.ops[input].columns % shape_.vector == 0;
    line("EACH(i, ", shape_.vector, ") if (", condition, column, is_whole ? "" : " + i", " < ", width_of(input),
         ") ", into, " = ", combiner(i), "(", into, ", ", value, ");");
  }

  // Leaves the result in every one of each `lanes` threads.
  void reduce_across(int lanes, const std::vector<int>& ops, const char* prefix) {
    for (const int i : ops) {
      line("__shared__ float shared", i, "[32]; ", prefix, i, " = reduce_in_warp<", lanes, ", ", combiner(i), ">(",
           prefix, i, ", shared", i, ");");
    }
    if (lanes <= 32) return;
    line("__syncthreads();");
    for (const int i : ops) line(prefix, i, " = reduce_warps<", lanes, ", ", combiner(i), ">(shared", i, ");");
  }

  void reduce_rows(int level) {
    std::vector<int> reductions = ops_that(reduces_row);
    std::erase_if(reductions, [&](int i) { return levels_[i] != level; });
    for (const int i : reductions)
      line("float s", i, " = ", ops_[i].code == row_max ? "__uint_as_float(0xff800000u)" : "0.0f", ";");
    over_columns(widest_input(reductions), [&](const std::vector<std::string>& columns) {
      for (const std::string& column : columns) {
        for (const int i : reductions) accumulate(concat("s", i), i, column, "");
      }
    });
    reduce_across(shape_.lanes, reductions, "s");
  }

  // A result may overwrite an operand, so the stores come last.
  void print_results() {
    std::vector<int> results = ops_that(is_result);
    const auto is_wide = [&](int i) {
      return !walk_.by_rows || walk_.ops[i].columns > 1 || ops_[i].code == column_sum || varies(ops_[i].inputs[0]);
    };
    const std::vector<int> narrow(std::ranges::stable_partition(results, is_wide).begin(), results.end());
    results.resize(results.size() - narrow.size());
    if (!results.empty()) {
      const int widest = std::ranges::max(results, {}, [&](int i) { return walk_.ops[i].columns; });
      over_columns(width_of(widest),
                   [&](const std::vector<std::string>& columns) { print_wide_results(results, columns); });
    }
    for (const int i : narrow) {
      const std::string value = concat("s", ops_[i].inputs[0]);
      line("if (live && lane == 0 && tile_block == 0) ",
           ops_[i].code == total
               ? concat("sum", i, " += ", value)
               : concat("*reach(row", i, ") = element_of<", element_type(ops_[i].dtype), ">(", value, ")"),
           ";");
    }
  }

  void print_wide_results(const std::vector<int>& results, const std::vector<std::string>& columns) {
    std::vector<std::string> stores;
    for (size_t k = 0; k < columns.size(); ++k) {
      for (const int i : results) {
        if (sums_rows(ops_[i].code)) {
          accumulate(concat("sum", i, ops_[i].code == total ? "" : concat("[", k, "][i]")), i, columns[k],
                     "live && ");
          continue;
        }
        const std::string value = element(ops_[i].inputs[0], columns[k], shape_.vector);
        const std::string name = concat("v", names_++);
        line(type_of(i), " ", name, "[", shape_.vector, "]; EACH(i, ", shape_.vector, ") ", name, "[i] = ", value,
             ";");
        stores.push_back(concat("store<", is_dense(ops_[i], walk_.ops[i]) ? "true" : "false", ">(", name, ", row",
                                i, ", ", columns[k], ", (", column_type_, ")", width_of(i), ", ", step_of(i),
                                ");"));
      }
    }
    for (const std::string& statement : stores) line("if (live) ", statement);
  }

  void finish_column_sums() {
    const std::vector<int> sums = ops_that([](ScalarOp code) { return code == column_sum; });
    const int tile = shape_.tile();
    const int64_t width = std::ssize(sums) * tile;
    line("const unsigned tile_rows = row_blocks + row_blocks / 8 + 4;");
    line("float* partials = (float*)", word({Word::Kind::partials}), " + (i64)tile_block * tile_rows * ", width,
         ";");
    if (shape_.lines > 1) line("__shared__ float lines[", shape_.lines, "][", tile, "];");
    for (int64_t s = 0; s < std::ssize(sums); ++s) {
      const std::string own = concat("partials + row_block * ", width, " + ", s * tile);
      const std::string column = concat("(k * ", shape_.lanes, " + lane) * ", shape_.vector);
      if (shape_.lines == 1) {
        line("EACH(k, ", shape_.chunks, ") store<true>(sum", sums[s], "[k], ", own, ", ", column, ", ", tile,
             ", 1);");
        continue;
      }
      line("__syncthreads();");
      line("EACH(k, ", shape_.chunks, ") EACH(i, ", shape_.vector, ") lines[line][", column, " + i] = sum", sums[s],
           "[k][i];");
      line("__syncthreads();");
      line("for (int c = threadIdx.x; c < ", tile, "; c += ", shape_.threads(),
           ") { float x = 0.0f; for (int i = 0; i < ", shape_.lines, "; ++i) x += lines[i][c]; *reach(", own,
           " + c) = x; }");
    }
    line("add_up<", shape_.threads(), ", ", width, ">(partials, (unsigned*)", word({Word::Kind::counters}),
         " + tile_block * tile_rows, row_blocks, row_block, [&](int place, float x) {");
    line("const int column = tile_block * ", tile, " + place % ", tile, ";");
    for (int64_t s = 0; s < std::ssize(sums); ++s) {
      const int i = sums[s];
      line("if (place / ", tile, " == ", s, " && column < ", width_of(i), ") *reach(", address_of(i),
           " + column) = element_of<", element_type(ops_[i].dtype), ">(x);");
    }
    line("});");
  }

  void finish_totals() {
    const std::vector<int> sums = ops_that([](ScalarOp code) { return code == total; });
    const int width = shape_.padded_totals();
    reduce_across(shape_.threads(), sums, "sum");
    line("float* totals = (float*)", word({Word::Kind::total_partials}), ";");
    line("const float own[", width, "] = {", plait::join(sums, ", ", [](int i) { return concat("sum", i); }), "};");
    line("if (threadIdx.x == 0) store<false>(own, totals + block * ", width, ", 0, ", width, ", 1);");
    line("add_up<", shape_.threads(), ", ", width, ">(totals, (unsigned*)", word({Word::Kind::total_counters}),
         ", tile_blocks * row_blocks, block, [&](int place, float x) {");
    for (size_t s = 0; s < sums.size(); ++s)
      line("if (place == ", s, ") *reach(", address_of(sums[s]), ") = element_of<",
           element_type(ops_[sums[s]].dtype), ">(x);");
    line("});");
  }

  // Such as fused_3to2_row_sum_rsqrt_768, for profiles.
  std::string name() const {
    std::string text =
        concat("fused_", ops_that([](ScalarOp code) { return code == load; }).size(), "to", walk_.results.size());
    std::vector<ScalarOp> named;
    for (const FusionBody::Op& op : ops_) {
      const bool is_telling = (op.code >= sqrt && op.code <= sigmoid) || (op.code >= row_sum && op.code <= paste) ||
                              op.code == bernoulli || sums_rows(op.code);
      if (is_telling && std::ranges::count(named, op.code) == 0)
        text += concat("_", to_string(named.emplace_back(op.code)));
    }
    return walk_.by_rows ? concat(text, "_", walk_.sizes.back()) : text;
  }

  PrintedKernel framed(int64_t bodies) {
    const int64_t fitting = kMaxArgumentWords / (std::ssize(words_) + 1);
    const int64_t capacity = std::min<int64_t>(bodies == 1 ? 1 : bodies <= 16 ? 16 : 128, fitting);
    std::ostringstream out;
    out << "struct Arguments { i64 first_block[" << capacity << "], words[" << capacity << "][" << words_.size()
        << "]; };\n"
        << "extern \"C\" __global__ void __launch_bounds__(" << shape_.threads() << ", " << shape_.least_blocks
        << ") " << name() << "(const __grid_constant__ Arguments arguments) {\n"
        << "  int body = 0;\n"
        << "  for (int step = " << std::bit_ceil(static_cast<uint64_t>(capacity)) / 2 << "; step > 0; step /= 2)\n"
        << "    if (body + step < " << capacity
        << " && arguments.first_block[body + step] <= blockIdx.x) body += step;\n"
        << "  const i64* words = arguments.words[body];\n"
        << "  const unsigned block = blockIdx.x - (unsigned)arguments.first_block[body];\n"
        << text_.str() << "}\n";
    return {{name(), out.str()}, std::move(words_), capacity};
  }

  const std::vector<FusionBody::Op>& ops_;
  const Walk& walk_;
  const KernelShape& shape_;
  const char* column_type_;
  // By op: how many reductions of rows must come one after another before it.
  std::vector<int> levels_;
  std::ostringstream text_;
  std::optional<std::ostringstream> outer_text_;
  std::vector<Word> words_;
  // The variables in scope, by what they hold.
  std::map<std::string, std::string> known_;
  int names_ = 0;
};

}  // namespace

const char* element_type(DType dtype) {
  switch (dtype) {
    case DType::bfloat16: return "bf16";
    case DType::float16: return "f16";
    case DType::float32: return "float";
    case DType::float64: return "double";
    case DType::boolean: return "flag";
    case DType::uint8: return "unsigned char";
    case DType::int8: return "signed char";
    case DType::int16: return "short";
    case DType::int32: return "int";
    case DType::int64: return "i64";
    default: throw std::invalid_argument("plait has no GPU kernel for " + to_string(dtype));
  }
}

PrintedKernel print_kernel(const FusionBody& body, const Walk& walk, const KernelShape& shape, int64_t bodies) {
  return Printer(body, walk, shape).run(bodies);
}

}  // namespace plait::cuda
