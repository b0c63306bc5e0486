#include "device/torch/op_traits.h"

#include <mutex>
#include <unordered_map>
#include <unordered_set>

#include "base/hash.h"
#include "compiler/ops/op_info.h"

namespace plait {
namespace {

// ATen often tags only the functional form of an op.
bool is_pointwise(const c10::OperatorHandle& op, const std::string& family) {
  static const std::unordered_set<std::string> tagged = [] {
    std::unordered_set<std::string> families;
    auto& dispatcher = c10::Dispatcher::singleton();
    for (const c10::OperatorName& name : dispatcher.getAllOpNames()) {
      const auto other = dispatcher.findSchema(name);
      if (other && other->hasTag(at::Tag::pointwise)) families.emplace(op_family(name.name));
    }
    families.erase("max");  // these also reduce
    families.erase("min");
    return families;
  }();
  return op.hasTag(at::Tag::pointwise) || tagged.contains(family);
}

bool runs_on_host(const c10::OperatorHandle& op, const std::string& family) {
  // `index` is tagged for its masks alone, on which its Meta kernel fails.
  if (op.hasTag(at::Tag::dynamic_output_shape) && family != "index" && family != "repeat_interleave") return true;
  // Their Meta kernels describe the results of other devices. `embedding_bag` itself does not call them.
  if (family.starts_with("_embedding_bag")) return true;
  for (const c10::Argument& argument : op.schema().arguments()) {
    if (argument.name() == "generator") return true;
  }
  return std::ranges::any_of(op.schema().returns(), [](const c10::Argument& returned) {
    return *returned.type() != *c10::TensorType::get() && *returned.type() != *c10::ListType::ofTensors();
  });
}

OpTraits examine(const c10::OperatorHandle& op) {
  OpTraits traits;
  traits.name = full_name(op);
  traits.name_hash = static_cast<int64_t>(hash_bytes(traits.name.data(), traits.name.size()));
  traits.family = op_family(traits.name);
  traits.pointwise = is_pointwise(op, traits.family);
  traits.runs_on_host = runs_on_host(op, traits.family);
  for (const c10::Argument& formal : op.schema().arguments()) {
    const auto optional = formal.type()->cast<c10::OptionalType>();
    const c10::TypeKind kind = (optional ? optional->getElementType() : formal.type())->kind();
    const bool numeric =
        kind == c10::TypeKind::NumberType || kind == c10::TypeKind::FloatType || kind == c10::TypeKind::TensorType;
    traits.arguments.push_back({
        .lifted = numeric && is_lifted(traits.family, formal.name(), traits.pointwise),
        .takes_cpu_indices = formal.name() == "indices" && kind == c10::TypeKind::ListType,
        .written = formal.alias_info() != nullptr && formal.alias_info()->isWrite(),
        .out = formal.is_out(),
    });
  }
  return traits;
}

}  // namespace

bool OpTraits::lifts_tensor(size_t argument, const at::Tensor& tensor) const {
  return tensor.is_cpu() && tensor.dim() == 0 && !arguments[argument].written &&
         (pointwise || arguments[argument].lifted || tensor.unsafeGetTensorImpl()->is_wrapped_number());
}

std::string full_name(const c10::OperatorHandle& op) { return c10::toString(op.operator_name()); }

const OpTraits& traits_of(const c10::OperatorHandle& op) {
  static std::mutex mutex;
  static auto& known = *new std::unordered_map<const c10::FunctionSchema*, OpTraits>;
  const std::scoped_lock lock(mutex);
  const auto found = known.find(&op.schema());
  return found != known.end() ? found->second : known.emplace(&op.schema(), examine(op)).first->second;
}

}  // namespace plait
