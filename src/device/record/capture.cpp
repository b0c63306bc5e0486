#include "device/record/capture.h"

#include <c10/core/GradMode.h>
#include <c10/util/ScopeExit.h>

#include "base/hash.h"
#include "device/record/backward_lines.h"
#include "device/record/recorder.h"
#include "device/torch/generator.h"

namespace plait {
namespace {

// A tensor's place in its storage.
struct Geometry {
  Shape sizes;
  Shape strides;
  int64_t offset;
  c10::ScalarType dtype;

  static Geometry of(const at::Tensor& t) {
    return {t.sizes().vec(), t.strides().vec(), t.storage_offset(), t.scalar_type()};
  }

  at::Tensor in(c10::Storage storage) const {
    return tensor_over(std::move(storage), sizes, strides, dtype, offset);
  }
};

// Whether all that matters of the tensor is its geometry and its storage's value. Needs the engine's mutex.
bool is_ordinary(const at::Tensor& tensor) {
  if (!is_plait(tensor) || tensor.is_conj() || tensor.is_neg() || tensor._is_zerotensor()) return false;
  const Cell& cell = cell_of(tensor);
  return cell.view_annotations.empty() && cell.content().value && !cell.content().value->per_device;
}

std::vector<at::Tensor> tensors_of(const CapturedFunction::Results& results) {
  std::vector<at::Tensor> tensors;
  for (const auto& result : results) {
    if (const auto* tensor = std::get_if<at::Tensor>(&result)) tensors.push_back(*tensor);
  }
  return tensors;
}

}  // namespace

struct CapturedFunction::Plan {
  struct Output {
    // Among the function's results.
    size_t place;
    // Numbers the inputs' storages, and then `made`.
    int storage;
    Geometry geometry;
  };
  // A new storage, whose value is an operand of the entry, or after those one of its results.
  struct Made {
    int value;
    LayoutPtr layout;
  };

  SignaturePtr signature;
  // The operands after the inputs. Tensors, so that their values count as held.
  std::vector<at::Tensor> constants;
  Scalars scalars;
  // Where each random op's seed and call are among the scalars.
  std::vector<size_t> draws;
  std::vector<Made> made;
  std::vector<Output> outputs;
  // The function's results, without the tensors.
  Results others;

  Plan(const std::vector<at::Tensor>& stand_ins, const Lazies& given, const std::vector<Entry>& entries,
       const Results& results) {
    std::unordered_map<const Lazy*, int> numbers;
    for (const LazyPtr& value : given) numbers.emplace(value.get(), numbers.size());
    std::unordered_set<const Lazy*> inner;
    const auto note_constant = [&](const LazyPtr& value) {
      if (!inner.contains(value.get()) && numbers.emplace(value.get(), numbers.size()).second)
        constants.push_back(new_tensor(contiguous_layout(*value->type), value));
    };
    for (const Entry& entry : entries) {
      std::ranges::for_each(entry.operands, note_constant);
      for (const LazyPtr& result : entry.results) inner.insert(result.get());
    }
    for (const Result& result : results) {
      if (const auto* tensor = std::get_if<at::Tensor>(&result)) note_constant(cell_of(*tensor).content().value);
    }
    const auto operand_count = static_cast<int>(numbers.size());

    auto body = std::make_shared<Body>();
    Key key;
    for (const Entry& entry : entries) {
      Body::Step& step =
          body->steps.emplace_back(entry.signature, std::vector<int>{}, static_cast<int>(scalars.size()));
      for (const LazyPtr& operand : entry.operands) step.operands.push_back(numbers.at(operand.get()));
      for (const LazyPtr& result : entry.results) numbers.emplace(result.get(), numbers.size());
      if (entry.signature->call->op == ops::kRandom) draws.push_back(scalars.size());
      scalars.append(entry.scalars.begin(), entry.scalars.end());
      body->constrains |= entry.signature->constraint != nullptr;
      key.push_back(entry.signature->id);
      append_list(key, step.operands);
    }

    Signature whole{0, std::make_shared<Call>("a compiled function")};
    std::unordered_map<const Cell*, int> storages;
    for (const at::Tensor& stand_in : stand_ins) storages.emplace(&cell_of(stand_in), storages.size());
    for (size_t r = 0; r < results.size(); ++r) {
      const bool is_tensor = std::holds_alternative<at::Tensor>(results[r]);
      others.push_back(is_tensor ? Result() : results[r]);
      if (!is_tensor) continue;
      const auto& result = std::get<at::Tensor>(results[r]);
      const auto [place, added] = storages.emplace(&cell_of(result), storages.size());
      outputs.push_back({r, place->second, Geometry::of(result)});
      if (!added) continue;
      const Content& content = cell_of(result).content();
      const int number = numbers.at(content.value.get());
      const auto known = std::ranges::find(body->results, number);
      const auto index = static_cast<int>(known - body->results.begin());
      made.push_back({number < operand_count ? number : operand_count + index, content.layout});
      if (number < operand_count || known != body->results.end()) continue;
      body->results.push_back(number);
      whole.results.push_back(content.layout);
    }
    append_list(key, body->results);
    whole.id = static_cast<int64_t>(mix(hash_of(key), operand_count));
    whole.body = std::move(body);
    signature = std::make_shared<Signature>(std::move(whole));
  }
};

CapturedFunction::PlanPtr CapturedFunction::capture(const Function& function,
                                                    const std::vector<at::Tensor>& inputs) {
  std::vector<at::Tensor> stand_ins;
  Lazies given;
  {
    const Recorder lock;
    for (const at::Tensor& input : inputs) {
      const LayoutPtr& layout = cell_of(input).content().layout;
      given.push_back(std::make_shared<Lazy>(type_of(layout)));
      stand_ins.push_back(Geometry::of(input).in(new_tensor(layout, given.back()).storage()));
    }
  }
  Trace trace;
  Results results;
  try {
    at::Generator generator = default_generator();
    const auto restore = c10::make_scope_exit([&, calls = generator.get_offset()] { generator.set_offset(calls); });
    const Engine::Diversion diversion(trace);
    results = function(stand_ins);
    for (const at::Tensor& result : tensors_of(results)) {
      if (is_plait(result)) Recorder().read_whole(result);  // one that is still empty gets its zeros
    }
  } catch (const std::exception& error) {
    if (!Engine::get().dismiss(error)) throw;
    return nullptr;  // an error of the function's own comes again when it is run
  }
  // Outside the mutex, since copying a tensor's handle may touch its Python object.
  const std::vector<at::Tensor> tensors = tensors_of(results);
  const Recorder lock;
  for (size_t i = 0; i < inputs.size(); ++i) {
    if (cell_of(stand_ins[i]).content().value != given[i]) return nullptr;
  }
  const auto is_nested = [](const Entry& entry) { return entry.signature->body || entry.signature->per_device; };
  if (std::ranges::any_of(trace.entries, is_nested) || !std::ranges::all_of(tensors, is_ordinary)) return nullptr;
  return std::make_shared<Plan>(stand_ins, given, trace.entries, results);
}

CapturedFunction::Results CapturedFunction::replay(const Plan& plan, const std::vector<at::Tensor>& inputs) {
  // An autograd function's body runs without gradients, but to the engine this is a forward pass.
  const c10::AutoGradMode as_a_forward_pass(!in_backward());
  Engine::get().flush_if_due(std::vector<c10::IValue>(inputs.begin(), inputs.end()));
  Scalars scalars = plan.scalars;
  for (const size_t place : plan.draws) {
    const RandomCall taken = next_random_call(std::nullopt);
    scalars[place] = static_cast<int64_t>(taken.seed);
    scalars[place + 1] = static_cast<int64_t>(taken.call);
  }
  std::vector<c10::Storage> storages;
  for (const at::Tensor& input : inputs) storages.push_back(input.storage());
  {
    Recorder recorder;
    Lazies values;
    for (const auto* tensors : {&inputs, &plan.constants}) {
      for (const at::Tensor& tensor : *tensors) values.push_back(recorder.read_whole(tensor));
    }
    values.append(recorder.append(plan.signature, values, std::move(scalars)));
    for (const Plan::Made& made : plan.made) storages.push_back(new_storage(made.layout, values[made.value]));
  }
  Results results = plan.others;
  for (const Plan::Output& output : plan.outputs)
    results[output.place] = output.geometry.in(storages[output.storage]);
  return results;
}

std::optional<CapturedFunction::Results> CapturedFunction::call(const Function& function,
                                                                const std::vector<at::Tensor>& inputs,
                                                                const Key& numbers) {
  Key key = numbers;
  key.push_back(static_cast<int64_t>(c10::get_default_dtype_as_scalartype()));
  std::optional<PlanPtr> plan;
  {
    const Recorder lock;
    for (const at::Tensor& input : inputs) {
      if (!is_ordinary(input)) return std::nullopt;
      const Layout& layout = *cell_of(input).content().layout;
      append_geometry(key, input);
      key.push_back(has_layout(input, layout) ? -1 : input.storage_offset());
      if (key.back() < 0) continue;
      append_key(key, layout.type);
      append_list(key, layout.strides);
    }
    if (const PlanPtr* known = plans_.find(key)) plan = *known;
  }
  if (!plan) {
    plan = capture(function, inputs);
    const Recorder lock;
    plans_.insert(std::move(key), *plan);
  }
  return *plan ? std::optional(replay(**plan, inputs)) : std::nullopt;
}

}  // namespace plait
