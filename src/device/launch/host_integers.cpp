#include "device/launch/host_integers.h"

#include <ATen/core/LegacyTypeDispatch.h>

#include <ranges>

#include "device/launch/flush.h"
#include "ir/ops.h"
#include "runtime/cpu/backend.h"

namespace plait {
namespace {

constexpr int64_t kMaxBytes = 16 << 20;

// Integers, unlike reals, come out the same on every device.
std::optional<Trace> ancestors_on_host(const Trace& trace, const Lazy& wanted) {
  std::unordered_set<const Lazy*> needed{&wanted};
  Trace found;
  int64_t bytes = 0;
  for (const Entry& entry : trace.entries | std::views::reverse) {
    if (std::ranges::count_if(entry.results, [&](const LazyPtr& value) { return needed.erase(value.get()) > 0; }) ==
        0)
      continue;
    if (entry.signature->body) return std::nullopt;
    for (const Lazies* values : {&entry.operands, &entry.results}) {
      for (const LazyPtr& value : *values) {
        bytes += value->type->bytes();
        if (value->buffer || value->error || value->per_device || !is_integral(value->type->dtype) ||
            bytes > kMaxBytes)
          return std::nullopt;
        if (values == &entry.operands && value->is_pending()) needed.insert(value.get());
      }
    }
    found.entries.push_back(entry);
    if (needed.empty()) break;
  }
  std::ranges::reverse(found.entries);
  return needed.empty() ? std::optional(std::move(found)) : std::nullopt;
}

void run_whole(const Graph& graph, const Node& node, const std::vector<c10::IValue>& scalars,
               std::vector<at::Tensor>& values) {
  static Backend& host = *cpu::make_backend(1).release();
  std::vector<Shape> shapes;
  for (const ValueId id : node.results) shapes.push_back(graph.type(id).shape);
  Frame frame{
      graph, node, 0, host, host.stream(0), shapes, scalars.data() + node.first_scalar, {}, Tensors(shapes.size())};
  for (int i = 0; i < std::ssize(node.operands); ++i) {
    const at::Tensor& operand = values[node.operands[i]];
    frame.operands.push_back(node.call->writes(i) ? operand.clone(at::MemoryFormat::Contiguous) : operand);
  }
  node.is(ops::kConstrain) ? static_cast<void>(frame.results = frame.operands)
                           : host.kernel_for(graph, node)(frame);
  for (int r = 0; r < std::ssize(shapes); ++r) values[node.results[r]] = frame.results[r].to(frame.result_dtype(r));
}

}  // namespace

at::Tensor evaluate_on_host(const Trace& trace, const Lazy& wanted) {
  if (!wanted.is_pending() || wanted.from_parameter) return {};
  std::optional<Trace> ancestors = ancestors_on_host(trace, wanted);
  if (!ancestors) return {};
  const at::AutoDispatchBelowADInplaceOrView below_autograd;
  const c10::impl::ExcludeDispatchKeyGuard no_python(c10::python_ks);
  const Flush flush(*ancestors, &wanted);
  Graph graph = flush.graph();
  for (Value& value : graph.values) value.sharding = Sharding::replicated(value.type.rank());
  std::vector<at::Tensor> values(graph.values.size());
  for (size_t i = 0; i < graph.inputs.size(); ++i) values[graph.inputs[i]] = flush.input_values()[i]->host;
  const std::vector<c10::IValue> scalars = flush.scalars();
  try {
    for (const Node& node : graph.nodes) run_whole(graph, node, scalars, values);
  } catch (const c10::Error&) {
    // The devices will meet the same error, and undo what came after it.
    return {};
  }
  const Lazies& results = flush.running().back()->results;
  const auto place = std::ranges::find_if(results, [&](const LazyPtr& result) { return result.get() == &wanted; });
  return values[graph.nodes.back().results[place - results.begin()]].contiguous();
}

}  // namespace plait
